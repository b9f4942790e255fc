"""Fitting a job into a device's memory: the tokens of a micro-batch, and whether to recompute."""

import os
from dataclasses import dataclass

import numpy as np
import psutil
import torch

from mmicl.models.emulation import is_emulated
from mmicl.models.features import GPU_BATCH
from mmicl.training.config import TrainConfig
from mmicl.training.costs import Costs
from mmicl.training.data.division import Division

MOST_TOKENS = {"cpu": 4096, "cuda": 16384}
"""A larger micro-batch is no faster."""
_USABLE = 0.85
"""The share of a device that is planned with. The rest is for fragments, and for our errors."""
_RUNTIME = {"cpu": 0.9e9, "cuda": 1.5e9}
"""Python with its libraries, or CUDA's context with its workspaces."""
_CPU_FRAGMENTS = 1.3
"""The C library cannot reuse all that was freed."""
_NF4_BYTES = 0.5 + 4 / 64  # Four bits for each weight, and a scale for every 64.
_FP32 = 4
_BUCKET = 50_000_000


@dataclass(frozen=True)
class Device:
    type: str
    memory: float
    """The bytes that one rank may use."""
    dtype: torch.dtype

    @classmethod
    def of(cls, device: torch.device, dtype: torch.dtype, config: TrainConfig) -> "Device":
        if config.memory_gb:
            return cls(device.type, config.memory_gb * 1e9, dtype)
        if device.type == "cuda":
            return cls("cuda", torch.cuda.get_device_properties(device).total_memory, dtype)
        neighbours = int(os.environ.get("LOCAL_SIZE", "1"))
        return cls("cpu", psutil.virtual_memory().total / neighbours, dtype)


@dataclass(frozen=True)
class Budget:
    division: Division
    checkpointing: bool
    memory: dict[str, float]
    """The bytes on each rank at the peak, by what holds them."""
    problem: str | None
    """Why the job does not fit, with the remedy."""


def bucket_size(costs: Costs) -> int:
    """How many gradients DeepSpeed sends at once. Its own default would take a gigabyte."""
    return min(costs.trained, _BUCKET)


@dataclass(frozen=True)
class Planner:
    config: TrainConfig
    costs: Costs
    device: Device
    ranks: int
    padded: bool

    def plan(self, sizes: np.ndarray) -> Budget:
        """For episodes of these sizes. Recomputing is slower, so `auto` does it only to fit."""
        asked = self.config.gradient_checkpointing
        if asked != "auto":
            return self._plan(sizes, checkpointing=asked)
        plain = self._plan(sizes, checkpointing=False)
        if sum(plain.memory.values()) <= _USABLE * self.device.memory:
            return plain
        recomputing = self._plan(sizes, checkpointing=True)
        return min(plain, recomputing, key=lambda budget: sum(budget.memory.values()))

    def _plan(self, sizes: np.ndarray, *, checkpointing: bool) -> Budget:
        config, device, memory = self.config, self.device, self._lasting()
        needs = self.costs.activations(
            sizes, device.dtype.itemsize, checkpointing=checkpointing, on_cpu=device.type == "cpu"
        )
        if device.type == "cpu":
            needs = needs * _CPU_FRAGMENTS
        longest, per_token = int(sizes["tokens"].max()), float((needs / sizes["tokens"]).max())
        room = _USABLE * device.memory - sum(memory.values())
        fitting = min(int(room / per_token), MOST_TOKENS.get(device.type, MOST_TOKENS["cuda"]))
        tokens = config.micro_batch_tokens or max(fitting, 1)
        division = Division(tokens, config.micro_batch_size, self.padded, self.ranks)
        share = -(-config.batch_size // self.ranks)
        fullest = np.resize(np.sort(needs)[::-1], min(share, config.micro_batch_size or share))
        activations = max(float(needs.max()), min(tokens * per_token, float(fullest.sum())))
        passing = self._passing() | {"activations": activations}
        peak = max(passing, key=passing.__getitem__)
        memory[peak] = passing[peak]
        problem = None
        if (total := sum(memory.values())) > device.memory:
            parts = ", ".join(f"{name} {size / 1e9:.1f}" for name, size in memory.items())
            problem = (
                f"This job needs about {total / 1e9:.1f} GB on each rank ({parts}), and has "
                f"{device.memory / 1e9:.1f}. Its longest episode takes {longest:,} tokens. "
                f"{self._remedy(memory, longest)}"
            )
        return Budget(division, checkpointing, memory, problem)

    def _lasting(self) -> dict[str, float]:
        """What a rank holds all the time."""
        config, costs, size = self.config, self.costs, self.device.dtype.itemsize
        weights: float = size * costs.weights
        if config.model.quantization:
            weights -= (size - _NF4_BYTES) * costs.layer_weights
        working_copy = 2 * size * costs.largest_weight if config.zero_stage == 3 else 0
        if self.device.type == "cpu" and is_emulated(torch.device("cpu"), self.device.dtype):
            working_copy += _FP32 * costs.largest_weight
        summed = config.deepspeed.get("data_types", {}).get("grad_accum_dtype")
        gradients = (_FP32 if summed == "fp32" else size) * costs.trained * self._share(2)
        copies = 3 if config.zero_stage else 2  # Adam's two moments, and the master weights.
        return {
            "runtime": _RUNTIME.get(self.device.type, _RUNTIME["cuda"]) + working_copy,
            "frozen encoder": size * costs.encoder_weights,
            "weights": weights * self._share(3, "offload_param"),
            "gradients": gradients + _FP32 * bucket_size(costs),
            "optimizer": copies * _FP32 * costs.trained * self._share(1, "offload_optimizer"),
        }

    def _passing(self) -> dict[str, float]:
        """What it holds at other times than the activations."""
        costs, size, on_cpu = self.costs, self.device.dtype.itemsize, self.device.type == "cpu"
        passing = {
            "encoding": size * costs.image.working * (1 if on_cpu else GPU_BATCH),
            "update": _FP32 * costs.trained * self._share(1, "offload_optimizer"),
        }
        if on_cpu:  # Weights and moments take the gradients' place. A GPU's go to the host.
            passing["saving"] = 2 * _FP32 * costs.trained
        if self.config.benchmark:
            passing["benchmark"] = size * (costs.weights + costs.encoder_weights)
        return passing

    def _share(self, from_stage: int, offload: str = "") -> float:
        zero = self.config.deepspeed.get("zero_optimization", {})
        if zero.get(offload, {}).get("device", "none") != "none" and self.device.type != "cpu":
            return 0
        return 1 / self.ranks if self.config.zero_stage >= from_stage else 1

    def _remedy(self, memory: dict[str, float], longest: int) -> str:
        config, chat = self.config, not self.costs.answer_layers
        if sum(self._lasting().values()) < _USABLE * self.device.memory:
            if "benchmark" in memory:
                return "The benchmark loads a second copy of the model: set benchmark=null."
            if (config.micro_batch_tokens or 0) > longest:
                return "Lower micro_batch_tokens, or leave it out."
            if config.gradient_checkpointing is False:
                return "Set gradient_checkpointing=true."
            if "activations" in memory:
                return f"Shorten the episodes with model.max_tokens={longest // 2}."
        if self.device.type == "cpu":
            return "Train fewer weights, as --config lora does, or a smaller model."
        if self.ranks > 1 and config.zero_stage < 3 and not config.model.quantization:
            return "Set deepspeed=zero3, which divides the weights among the ranks."
        if memory["optimizer"] > memory["weights"] / 2:
            return "Set deepspeed=zero2-offload, or train adapters with --config lora."
        if chat and not config.model.quantization and config.model.lora:
            return "Hold the weights in 4 bits, with --config qlora."
        return "Set deepspeed=zero3-offload, or use more GPUs or a smaller model."
