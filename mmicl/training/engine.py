"""The DeepSpeed engine: starting it, making one checked update, and its state by weight name."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import deepspeed
import torch
from deepspeed import utils as zero
from torch import Tensor

from mmicl.episodes.records import Episode
from mmicl.models import surgery, weights
from mmicl.models.backbone import Backbone
from mmicl.models.running.language import TokenLoss, cross_entropy
from mmicl.models.transformers_compat import is_layer
from mmicl.training.config import TrainConfig
from mmicl.training.data.batches import MicroBatch
from mmicl.training.ranks import deepspeed_compat
from mmicl.training.ranks.world import World

MOMENTS = ("exp_avg", "exp_avg_sq")
Loss = Callable[[Sequence[Episode]], TokenLoss]
"""Gives the loss for a micro-batch's episodes."""


@dataclass(frozen=True)
class Update:
    loss: float
    grad_norm: float

    @property
    def problem(self) -> str | None:
        """If there is one, the weights are spoilt, and must not be saved."""
        if not math.isfinite(self.loss):
            return f"the loss is {self.loss}"
        return None if 0 <= self.grad_norm < math.inf else "the gradients are not finite"


def _speed_switches(backbone: Backbone, config: TrainConfig, recompute: bool) -> None:
    surgery.fuse_norms(backbone.language_model)
    if recompute:  # The reentrant kind gives no gradients after frozen inputs.
        backbone.language_model.activation_checkpointing_enable({"use_reentrant": False})
    if config.compile:  # Layers are alike, so one graph serves all.
        backend = "inductor" if config.compile is True else config.compile
        for layer in backbone.language_model.modules():
            if is_layer(layer):
                # Of a T5 block, our packed pass calls only the feed-forward layer whole.
                part: Any = layer if backbone.is_causal else layer.layer[-1]
                part.compile(backend=backend, dynamic=True)


class Engine:
    def __init__(
        self,
        backbone: Backbone,
        config: TrainConfig,
        world: World,
        dtype: torch.dtype,
        bucket: int,
        *,
        recompute: bool = False,
    ) -> None:
        self.backbone, self._world, self._sharded = backbone, world, config.zero_stage > 0
        self._stage, self._undo = config.zero_stage, ExitStack()
        self.trained = {n: p for n, p in weights.named_weights(backbone).items() if p.requires_grad}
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
            "train_micro_batch_size_per_gpu": 1,  # We say where each step ends.
            "gradient_accumulation_steps": 1,
            "gradient_clipping": settings.clip,
            "bf16": {"enabled": dtype == torch.bfloat16, "check_grad_overflow": False},
            "zero_optimization": {"reduce_bucket_size": bucket}
            | config.deepspeed.get("zero_optimization", {}),
            "zero_force_ds_cpu_optimizer": False,
        }
        # DeepSpeed's timer would wait for the GPU twice in each micro-batch.
        merged = {"timers": {"throughput": {"enabled": False}}} | config.deepspeed | derived
        _speed_switches(backbone, config, recompute)
        self._undo.enter_context(deepspeed_compat.without_looking_at_norms())
        if config.zero_stage == 3:
            self._undo.enter_context(deepspeed_compat.restoring_linear())
            deepspeed_compat.partition(backbone.parameters(), merged, dtype)
        else:
            weights.cast(backbone, world.device, dtype)
        buffers = [(m, n, b) for m in backbone.modules() for n, b in m.named_buffers(recurse=False)]
        self._engine, *_ = deepspeed.initialize(
            model=backbone.train(), optimizer=self._adam, config=merged
        )
        for module, name, buffer in buffers:  # In bf16, rotary frequencies would lose precision.
            setattr(module, name, buffer.to(world.device))

    def close(self) -> None:
        """Undo what was changed for the whole process."""
        self._undo.close()

    @torch.no_grad()
    def score(self, batch: MicroBatch) -> Tensor:
        """Log-probabilities with dropout off. Every rank must call it equally often."""
        self._engine.eval()
        scores: Tensor = self._engine(batch.inputs, batch.answers)
        self._engine.train()
        return scores

    def update(
        self,
        batches: Sequence[MicroBatch],
        target_tokens: float,
        lr: float,
        loss_of: Loss = lambda _: cross_entropy,
    ) -> Update:
        """One update on the loss per target token of the global batch. The host waits once."""
        engine = self._engine
        for group, scale in zip(self._adam.param_groups, self._scales, strict=True):
            group["lr"] = lr * scale
        factor = self._world.size / target_tokens  # DeepSpeed takes the mean of the ranks.
        summed = torch.zeros((), device=self._world.device)
        for batch in batches:
            engine.set_gradient_accumulation_boundary(batch is batches[-1])
            scores = engine(batch.inputs, batch.answers, loss_of(batch.episodes))
            loss = -scores.sum() * batch.weight
            engine.backward(loss * factor)
            summed += loss.detach()
            if batch is not batches[-1]:
                engine.step()  # Only counts the micro-batch.
        norm = None if self._sharded else self._plain_grad_norm()
        engine.step()
        norm = torch.as_tensor(engine.get_global_grad_norm() if norm is None else norm)
        mean = self._world.sum(summed) / target_tokens
        return Update(*torch.stack([mean, norm.to(mean).reshape(())]).tolist())

    def _plain_grad_norm(self) -> Tensor:
        gradients = [p.grad for p in self.trained.values() if p.grad is not None]
        return torch.nn.utils.get_total_norm(gradients)

    def trained_weights(self) -> dict[str, Tensor]:
        """The whole fp32 value of each trained weight, on rank 0. Every rank must call it."""
        weights = {}
        for name, parameter in self.trained.items():
            value = zero.safe_get_full_fp32_param(parameter) if self._sharded else parameter
            if self._world.rank == 0:
                weights[name] = value.detach().to("cpu", copy=True)
        return weights

    def optimizer_state(self) -> dict[str, Tensor]:
        """Adam's whole state, on rank 0. Every rank must call it."""
        counts = [state["step"] for state in self._adam.state.values()]
        if not counts:  # No update has been applied yet.
            return {}
        deepspeed_compat.link_optimizer_state(self._engine)
        tensors = {"step": counts[0].to("cpu", copy=True)}
        for name, parameter in self.trained.items():
            for moment in MOMENTS:
                if self._sharded:
                    value = zero.safe_get_full_optimizer_state(parameter, moment)
                else:
                    value = self._adam.state[parameter][moment]
                if self._world.rank == 0:
                    tensors[f"{moment}/{name}"] = value.to("cpu", copy=True)
        return tensors

    def restore(
        self,
        values: Mapping[str, Tensor],
        state: Mapping[str, Tensor],
        batches: Sequence[MicroBatch],
    ) -> None:
        """Set master weights and Adam's state, whatever ranks or ZeRO stage they came from.

        Adam makes its state lazily, so one of any step's `batches` first gives an empty update.
        """
        self.update([replace(batches[0], weight=0)], 1, lr=0)
        deepspeed_compat.link_optimizer_state(self._engine)
        for name, parameter in self.trained.items():
            self._set(parameter, values[name])
            for moment in MOMENTS:
                value = state.get(f"{moment}/{name}", torch.zeros_like(values[name]))
                self._set(parameter, value, moment)
        for entry in self._adam.state.values():
            entry["step"].fill_(float(state.get("step", 0)))

    def _set(self, parameter: Tensor, value: Tensor, moment: str | None = None) -> None:
        """One of Adam's moments, or else the master weight, from its whole value."""
        value, ranks = value.to(self._world.device), self._world.size
        weight, state = zero.safe_set_full_fp32_param, zero.safe_set_full_optimizer_state
        if self._stage == 3:  # Those two fail where the ranks do not divide the weight's size.
            weight, state = zero.safe_set_local_fp32_param, zero.safe_set_local_optimizer_state
            padded = torch.nn.functional.pad(value.flatten(), (0, -value.numel() % ranks))
            value = padded.chunk(ranks)[self._world.rank]
        if self._sharded and moment:
            state(parameter, value, moment)
        elif self._sharded:
            weight(parameter, value)
        elif moment:
            self._adam.state[parameter][moment].copy_(value)
