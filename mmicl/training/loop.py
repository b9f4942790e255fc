"""The training loop. It never asks which stage or which model family it is running."""

import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from mmicl.errors import TrainingError, note
from mmicl.files import Folder, cache_root, derive_seed
from mmicl.models.backbone import Backbone, FrozenEncoder
from mmicl.models.checkpoint import read_info
from mmicl.models.features import FeatureStore
from mmicl.models.hardware import choose_dtype
from mmicl.models.loading import build_model, load_model
from mmicl.progress import Progress
from mmicl.training.batches import Batches, Division
from mmicl.training.engine import Engine, World
from mmicl.training.job import KIND, Job
from mmicl.training.plan import BatchPlan
from mmicl.training.saving import OPTIMIZER, RunWriter, last_resumable

_COUNTS = (
    "target_tokens",
    "prompt_tokens",
    "padded_tokens",
    "dropped_demonstrations",
    "cut_targets",
)


def train(job: Job) -> None:
    world = World.join()
    with ExitStack() as stack:
        if world.rank == 0:
            stack.enter_context(Folder(job.config.out).claim(KIND, job.identity))
        world.wait()
        Trainer(job, world).run()
    torch.distributed.destroy_process_group()


class Trainer:
    def __init__(self, job: Job, world: World) -> None:
        self.job, self.world = job, world
        config = job.config
        precision = "fp32" if not config.zero_stage else config.precision
        dtype = choose_dtype(precision, world.device)
        resumed = last_resumable(config.out)
        self.start = read_info(resumed).step if resumed else 0
        origin = resumed or job.init
        model = (
            load_model(origin, dtype, config.model) if origin else build_model(config.model, dtype)
        )
        encoder = model.backbone.freeze(config.trainable, world.device, dtype)
        division = Division(config.batch_size, config.micro_batch_size, world.rank, world.size)
        self.batches = _make_batches(job, model.backbone, encoder, division)
        facts = _describe(job, model.backbone, world, dtype)
        self.writer = RunWriter(job, model, self.start, facts) if world.rank == 0 else None
        self.engine = Engine(model.backbone, config, division, world, dtype)
        if resumed:
            self._resume(resumed, model.own_weights)

    def run(self) -> None:
        total, config = self.job.total_steps, self.job.config
        with Progress("Training", total, self.start, quiet=self.writer is None) as progress:
            for step in range(self.start, total):
                try:
                    metrics = self.step(step, config.optimizer.rate(step, total))
                except TrainingError as error:
                    raise TrainingError(
                        f"Step {step + 1}: {error}. Earlier checkpoints are intact. "
                        "Try a lower optimizer.lr, or precision=fp32."
                    ) from None
                if self.writer:
                    self.writer.log(metrics)
                if (step + 1) % config.save_every == 0 or step + 1 == total:
                    self.save(step + 1)
                progress.advance(detail=f"loss {metrics['loss']:.3f}")
        if self.writer:
            note(f"Trained {total} steps: {config.out}")

    def step(self, step: int, lr: float) -> dict[str, Any]:
        began = time.perf_counter()
        torch.manual_seed(derive_seed(self.job.config.seed, "dropout", step, self.world.rank))
        data = self.batches.load(step)
        loaded = time.perf_counter()
        totals = self.world.total([data.counts[name] for name in _COUNTS])
        counts = {name: int(total) for name, total in zip(_COUNTS, totals, strict=True)}
        update = self.engine.update(data.micro_batches, counts["target_tokens"], lr)
        return {
            "step": step + 1,
            "loss": update.loss,
            "lr": lr,
            "grad_norm": update.grad_norm,
            "skipped": not update.applied,
            **counts,
            "seconds": round(time.perf_counter() - began, 4),
            "data_seconds": round(loaded - began, 4),
        }

    def save(self, step: int) -> None:
        weights = self.engine.weights()
        optimizer = self.engine.optimizer_state() if step < self.job.total_steps else None
        if self.writer:
            self.writer.save(step, weights, optimizer)

    def _resume(self, checkpoint: Path, weights: dict[str, torch.Tensor]) -> None:
        self.step(self.start, lr=0)
        self.engine.restore(weights, load_file(checkpoint / OPTIMIZER))
        if self.writer:
            note(f"Resuming after step {self.start}.")


def _make_batches(
    job: Job, backbone: Backbone, encoder: FrozenEncoder, division: Division
) -> Batches:
    config, cache, tokens = job.config, job.config.cache, backbone.tokens
    root = (cache.folder or cache_root() / "features") if cache.enabled else None
    features = FeatureStore(encoder, root, cache.max_gb * 1e9 / max(job.dataset.image_count, 1))
    plan = BatchPlan(job.dataset, config.batch_size, job.total_steps, config.seed, tokens.slots)
    return Batches(job.dataset, plan, division, tokens, features)


def _describe(job: Job, backbone: Backbone, world: World, dtype: torch.dtype) -> dict[str, Any]:
    """Print what will train, and return it for the run's record."""
    sizes = {name: p.numel() for name, p in backbone.named_parameters() if p.requires_grad}
    members = backbone.parameter_groups()
    groups = {group: sum(sizes[name] for name in members[group]) for group in job.config.trainable}
    precision = "bf16" if dtype == torch.bfloat16 else "fp32"
    if world.rank == 0:
        listed = ", ".join(f"{group} ({count:,})" for group, count in groups.items())
        note(f"Training {listed} on {world.size} × {world.device.type} in {precision}.")
    return {
        "trainable": groups,
        "ranks": world.size,
        "device": world.device.type,
        "precision": precision,
    }
