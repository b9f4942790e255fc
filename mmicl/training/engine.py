"""The DeepSpeed engine: starting it, making one checked update, and its state by weight name."""

import logging
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import deepspeed
import torch
from deepspeed import utils as zero
from deepspeed.accelerator import get_accelerator
from torch import Tensor, distributed

from mmicl.errors import TrainingError, UserError
from mmicl.models.backbone import Backbone
from mmicl.training.batches import Division, MicroBatch
from mmicl.training.config import TrainConfig

MOMENTS = ("exp_avg", "exp_avg_sq")
MAX_SKIPS_IN_A_ROW = 5


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device

    @classmethod
    def join(cls) -> "World":
        if "RANK" not in os.environ:
            raise UserError("Start training with `deepspeed train.py` or `mmicl train`.")
        zero.logger.setLevel(logging.ERROR)
        # DeepSpeed would compile a shared-memory extension on a CPU. Plain gloo needs no compiler.
        deepspeed.ops.__compatible_ops__ = {}
        accelerator, local_rank = get_accelerator(), int(os.environ.get("LOCAL_RANK", "0"))
        device = torch.device(accelerator.device_name(local_rank))
        if device.type != "cpu":
            accelerator.set_device(local_rank)
        if "OMP_NUM_THREADS" not in os.environ:
            neighbours = int(os.environ.get("LOCAL_SIZE", "1"))
            torch.set_num_threads(max(1, torch.get_num_threads() // neighbours))
        deepspeed.init_distributed(verbose=False)
        return cls(distributed.get_rank(), distributed.get_world_size(), device)

    def total(self, values: Sequence[float]) -> list[float]:
        """Each value summed over the ranks. Every rank must call it."""
        tensor = torch.tensor(values, dtype=torch.float64, device=self.device)
        distributed.all_reduce(tensor)
        return tensor.tolist()

    def wait(self) -> None:
        self.total([0])


@dataclass(frozen=True)
class Update:
    loss: float
    grad_norm: float | None
    applied: bool


class Engine:
    def __init__(
        self,
        backbone: Backbone,
        config: TrainConfig,
        division: Division,
        world: World,
        dtype: torch.dtype,
    ) -> None:
        self._world, self._division, self._sharded = world, division, config.zero_stage > 0
        self._skips_in_a_row = 0
        self.trained = {n: p for n, p in backbone.named_parameters() if p.requires_grad}
        members, settings = backbone.parameter_groups(), config.optimizer
        groups = list(dict.fromkeys(config.trainable))
        self._scales = [settings.lr_scale.get(group, 1.0) for group in groups]
        self._adam = torch.optim.AdamW(
            [{"params": [self.trained[name] for name in members[group]]} for group in groups],
            betas=settings.betas,
            weight_decay=settings.weight_decay,
            fused=True,
        )
        derived = {
            "train_micro_batch_size_per_gpu": division.micro_batch_size,
            "gradient_accumulation_steps": division.accumulation,
            "gradient_clipping": settings.clip,
            "bf16": {"enabled": dtype == torch.bfloat16, "check_grad_overflow": True},
            "zero_force_ds_cpu_optimizer": False,
        }
        self._engine, *_ = deepspeed.initialize(
            model=backbone.train(), optimizer=self._adam, config=config.deepspeed | derived
        )

    def update(self, batches: Sequence[MicroBatch], target_tokens: float, lr: float) -> Update:
        """One update on the loss per target token of the global batch."""
        engine = self._engine
        for group, scale in zip(self._adam.param_groups, self._scales, strict=True):
            group["lr"] = lr * scale
        # DeepSpeed averages over ranks and micro-batches, where we want the sum.
        factor = self._world.size * self._division.accumulation / target_tokens
        summed = torch.zeros((), device=self._world.device)
        for batch in batches:
            loss = engine(batch.inputs, batch.targets) * batch.weight
            engine.backward(loss * factor)
            summed += loss.detach()
            if batch is not batches[-1]:
                engine.step()  # Only counts the micro-batch.
        mean_loss = self._world.total([float(summed)])[0] / target_tokens
        if not math.isfinite(mean_loss):
            raise TrainingError(f"the loss is {mean_loss}, so the update was not made")
        norm = None if self._sharded else self._plain_grad_norm()
        engine.step()
        return self._check(mean_loss, engine.get_global_grad_norm() if self._sharded else norm)

    def _plain_grad_norm(self) -> float:
        gradients = [p.grad for p in self.trained.values() if p.grad is not None]
        return float(torch.nn.utils.get_total_norm(gradients))

    def _check(self, loss: float, norm: float | Tensor | None) -> Update:
        """A finite loss can have non-finite gradients. DeepSpeed then skips the update, or not."""
        if not self._engine.was_step_applied():
            self._skips_in_a_row += 1
            if self._skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
                raise TrainingError(
                    f"the gradients were not finite {MAX_SKIPS_IN_A_ROW} times running"
                )
            return Update(loss, None, applied=False)
        self._skips_in_a_row = 0
        if norm is None or not 0 <= float(norm) < math.inf:
            raise TrainingError("the gradients are not finite")
        return Update(loss, float(norm), applied=True)

    def weights(self) -> dict[str, Tensor]:
        """The whole fp32 value of each trained weight, on rank 0. Every rank must call it."""
        found = {}
        for name, parameter in self.trained.items():
            value = zero.safe_get_full_fp32_param(parameter) if self._sharded else parameter
            if self._world.rank == 0:
                found[name] = value.detach().to("cpu", copy=True)
        return found

    def optimizer_state(self) -> dict[str, Tensor]:
        """Adam's whole state, on rank 0. Every rank must call it."""
        counts = [state["step"] for state in self._adam.state.values()]
        if not counts:  # No update has been applied yet.
            return {}
        found = {"step": counts[0].to("cpu", copy=True)}
        for name, parameter in self.trained.items():
            for moment in MOMENTS:
                if self._sharded:
                    value = zero.safe_get_full_optimizer_state(parameter, moment)
                else:
                    value = self._adam.state[parameter][moment]
                if self._world.rank == 0:
                    found[f"{moment}/{name}"] = value.to("cpu", copy=True)
        return found

    def restore(self, weights: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> None:
        """Set master weights and Adam's state, whatever ranks or ZeRO stage they came from.

        Adam makes its state lazily, so one update, at rate 0, must come first.
        """
        for name, parameter in self.trained.items():
            if self._sharded:
                zero.safe_set_full_fp32_param(parameter, weights[name].to(self._world.device))
            for moment in MOMENTS:
                value = state.get(f"{moment}/{name}", torch.zeros_like(weights[name]))
                if self._sharded:
                    zero.safe_set_full_optimizer_state(parameter, value, moment)
                else:
                    self._adam.state[parameter][moment].copy_(value)
        for entry in self._adam.state.values():
            entry["step"].fill_(float(state.get("step", 0)))
