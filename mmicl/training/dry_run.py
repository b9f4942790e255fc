"""What a job would train and need, from its configs and a sample of its episodes."""

import time
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from mmicl.io.errors import UserError
from mmicl.models import weights
from mmicl.models.backbone import Backbone
from mmicl.models.checkpoint import find_checkpoint
from mmicl.models.emulation import is_emulated
from mmicl.models.hardware import choose_device, choose_dtype
from mmicl.models.loading import build_skeleton
from mmicl.shards.reader import Dataset
from mmicl.shards.streaming import open_dataset
from mmicl.training.budget import Device, Planner
from mmicl.training.config import TrainConfig
from mmicl.training.costs import Costs
from mmicl.training.data.examples import ExampleMaker
from mmicl.training.data.fitting import SIZE, Fitting, Verdict
from mmicl.training.data.layout import model_for
from mmicl.training.data.plan import BatchPlan

_SAMPLED = 512
_LONGEST = 16
_ASSUMED_TOKENS, _ASSUMED_TARGET = 2048, 16
_ASSUMED_GPU_RATE = 400e12
"""40% of an H100's peak in bf16."""
_SHARE_OF_MATMUL = 0.5
"""How much of the rate of a plain matrix product a whole step reaches."""


def describe_job(config: TrainConfig, ranks: int, gpu_gb: float | None = None) -> dict[str, Any]:
    """For this machine's device, or else for GPUs of `gpu_gb`."""
    try:
        dataset: Dataset | None = open_dataset(config.data)
    except UserError:  # The data may not be built yet.
        dataset = None
    init = config.init and find_checkpoint(config.init)
    backbone = build_skeleton(model_for(config, dataset, init) if dataset else config.model)
    config.check_model(backbone.config)
    groups, costs = backbone.choose_trainable(config.trainable), Costs.of(backbone)
    device, rate = _device(config, ranks, gpu_gb)
    steps = config.total_steps(dataset.count("train")) if dataset else config.steps
    if dataset and steps:
        usual, longest = _sample(config, dataset, backbone, steps)
    else:
        usual = longest = _assumed(config, backbone)
    padded = backbone.pads(packing=config.pack)
    every = np.concatenate([usual, longest]) if longest is not usual else usual
    budget = Planner(config, costs, device, ranks, padded).plan(every)
    lengths = np.resize(usual["tokens"], config.batch_size).tolist()
    job: dict[str, Any] = {
        "parameters": weights.count(backbone),
        "trainable": groups,
        "steps": steps,
        "ranks": ranks,
        "device": device.type,
        "device_gb": round(device.memory / 1e9, 1),
        "precision": "bf16" if device.dtype == torch.bfloat16 else "fp32",
        "measured": dataset is not None,
        "tokens": int(every["tokens"].max()),
        "mean_tokens": round(float(usual["tokens"].mean())),
        "micro_batch_tokens": budget.division.tokens,
        "accumulation": len(budget.division.divide(lengths)[0]),
        "gradient_checkpointing": budget.checkpointing,
        "memory_gb": {name: round(size / 1e9, 2) for name, size in budget.memory.items()},
        "problem": budget.problem,
    }
    if dataset and steps:
        episodes = steps * config.batch_size
        images = episodes * float(usual["images"].mean())
        distinct = min(images, dataset.manifest.pictures)
        work = episodes * costs.operations(usual, checkpointing=budget.checkpointing).mean()
        work += costs.image.frozen_work * (distinct if config.cache.enabled else images)
        cached = distinct * costs.image.features * device.dtype.itemsize
        job["seconds"] = round(float(work) / (rate * ranks))
        job["tflops"] = round(rate / 1e12, 3)
        job["cache_gb"] = round(cached / 1e9, 2) if config.cache.enabled else 0
    return job


def _device(config: TrainConfig, ranks: int, gpu_gb: float | None) -> tuple[Device, float]:
    """A rank's device, and the operations that it makes in a second."""
    precision = config.precision if config.zero_stage else "fp32"
    if gpu_gb:
        dtype = torch.float32 if precision == "fp32" else torch.bfloat16
        slower = 15 if precision == "fp32" else 1
        return Device("cuda", gpu_gb * 1e9, dtype), _ASSUMED_GPU_RATE / slower
    own = choose_device()
    device = Device.of(own, choose_dtype(precision, own), config)
    rate = _SHARE_OF_MATMUL * _matmul_rate(own, device.dtype)
    if own.type == "cuda":
        return device, rate
    if not config.memory_gb:  # The ranks share this machine.
        device = replace(device, memory=device.memory / ranks)
    return device, rate / ranks


def _matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    if is_emulated(device, dtype):
        dtype = torch.float32
    side, seconds = 8192 if device.type == "cuda" else 1024, []
    matrix = torch.rand(side, side, device=device, dtype=dtype)
    for _ in range(4):
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - began)
    return float(2 * side**3 / min(seconds))


def _sample(
    config: TrainConfig, dataset: Dataset, backbone: Backbone, steps: int
) -> tuple[np.ndarray, np.ndarray]:
    """The sizes of a fair sample of the run's episodes, and of those that look the longest."""
    plan = BatchPlan(dataset, config.batch_size, steps, config.seed, backbone.tokens.slots)
    usual, longest = plan.sample(_SAMPLED), plan.longest(_LONGEST)
    positions: dict[str, list[int]] = {}
    for shard, position in sorted({*usual, *longest}):
        positions.setdefault(shard, []).append(position)
    maker = ExampleMaker(
        backbone.tokens, config.loss_on, config.keep_demonstrations, config.respell
    )
    chosen = {shard: np.array(some) for shard, some in positions.items()}
    sizes = Fitting(config, dataset, maker).measure("sampled", chosen)
    parts = sizes.of(usual), sizes.of(sorted(set(longest) - set(usual)))
    first, second = (part[part["verdict"] == Verdict.FITS] for part in parts)
    return (first, second) if len(first) else (second, second)


def _assumed(config: TrainConfig, backbone: Backbone) -> np.ndarray:
    tokens = min(backbone.config.max_tokens or _ASSUMED_TOKENS, _ASSUMED_TOKENS)
    images = min(backbone.config.max_images, 8, tokens // backbone.tokens.slots)
    return np.array([(Verdict.FITS, tokens, _ASSUMED_TARGET, images, 0)] * config.batch_size, SIZE)


def job_text(job: dict[str, Any]) -> str:
    memory = job["memory_gb"]
    episodes = f"{job['mean_tokens']:,} tokens on average, and up to {job['tokens']:,}"
    if not job["measured"]:
        episodes = f"taken to be {job['tokens']:,} tokens, until the data set is built"
    recomputing = ", with gradient checkpointing" if job["gradient_checkpointing"] else ""
    lines = [
        f"{job['parameters']:,} weights, of which these train:",
        *(f"  {group:<18}{count:>16,}" for group, count in job["trainable"].items()),
        f"Episodes: {episodes}",
        f"Steps: {job['steps'] or 'unknown until the data set is built'}, on {job['ranks']} × "
        f"{job['device']} of {job['device_gb']:g} GB; {job['accumulation']} micro-batches each, of "
        f"up to {job['micro_batch_tokens']:,} tokens{recomputing}",
        f"Estimated memory per rank, in {job['precision']}: {sum(memory.values()):.1f} GB",
        *(f"  {name:<18}{size:>13.1f} GB" for name, size in memory.items()),
    ]
    if "seconds" in job:
        hours, minutes = divmod(max(1, round(job["seconds"] / 60)), 60)
        lines.append(
            f"Estimated time: {hours} h {minutes} min, at {job['tflops']:g} TFLOP/s a rank"
        )
        lines.append(f"Cached features: {job['cache_gb']:g} GB")
    if job["problem"]:
        lines.append(f"It does not fit. {job['problem']}")
    return "\n".join(lines)
