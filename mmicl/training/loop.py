"""The training loop. It never asks which stage or which model family it is running."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from mmicl.errors import TrainingError, note
from mmicl.io.files import LOCK, OWNER_FILE, Folder, cache_root, derive_seed
from mmicl.io.progress import Progress
from mmicl.models.checkpoint import read_info
from mmicl.models.features import FeatureStore
from mmicl.models.hardware import choose_dtype, peak_memory
from mmicl.models.loading import build_model, load_model
from mmicl.training import stopping
from mmicl.training.batches import Batches, Division, Fetched
from mmicl.training.engine import Engine
from mmicl.training.fitting import Fitting, Share
from mmicl.training.job import KIND, Job
from mmicl.training.plan import BatchPlan
from mmicl.training.saving import OPTIMIZER, RunWriter, last_resumable
from mmicl.training.trackers import open_trackers
from mmicl.training.validation import choose_episodes, validate
from mmicl.training.world import World

_COUNTS = ("target_tokens", "tokens", "padded_tokens", "dropped_demonstrations", "cut_targets")
_SAMPLED = 64


def train(job: Job, world: World, stop: threading.Event | None = None) -> None:
    """Run a job to its end, or until `stop` is set on any rank."""
    with ExitStack() as stack:
        if world.rank == 0:
            stack.enter_context(Folder(job.config.out).claim(KIND, job.identity))
            stack.callback(_release_if_unused, job.config.out)
        world.wait()
        Trainer(job, world, stack).run(stop or threading.Event())


def _release_if_unused(out: Path) -> None:
    """A run that was refused before it wrote anything may be started with other settings."""
    if {path.name for path in out.iterdir()} <= {OWNER_FILE, LOCK}:
        (out / OWNER_FILE).unlink(missing_ok=True)


class Trainer:
    def __init__(self, job: Job, world: World, stack: ExitStack) -> None:
        self.job, self.world, config = job, world, job.config
        dtype = choose_dtype(config.precision if config.zero_stage else "fp32", world.device)
        resumed = last_resumable(config.out)
        self.start = read_info(resumed).step if resumed else 0
        origin, loaded_as = resumed or job.init, None if config.zero_stage == 3 else dtype
        settings = config.model if job.init else config.model.seeded(config.seed)
        if origin:
            model = load_model(origin, loaded_as, settings, config.seed)
        else:
            model = build_model(settings, loaded_as, seed=config.seed)
        backbone, cache = model.backbone, config.cache
        config.check_model(backbone.config)
        groups = backbone.choose_trainable(config.trainable)
        self.features = FeatureStore(
            backbone.detach_encoder(world.device, dtype),
            (cache.folder or cache_root() / "features") if cache.enabled else None,
            cache.max_gb and cache.max_gb * 1e9,
            job.dataset.manifest.pictures,
        )
        division = Division(config.micro_batch_size, world.rank, world.size)
        slots = backbone.tokens.slots
        self.plan = BatchPlan(
            job.dataset,
            config.batch_size,
            job.total_steps,
            config.seed,
            slots,
            grouped=config.group_by_length,
        )
        share = Share(world.rank, world.size, world.total)
        fitting = Fitting(config, job.dataset, backbone.tokens, share)
        self.plan.skip(fitting.too_long("training", self.plan.episodes()))
        self.held_out = choose_episodes(fitting) if config.validation.every else []
        packs = not backbone.is_causal or backbone.decoder.packs
        if config.pack and not packs and world.rank == 0:
            note(backbone.slow_paths()[0])
        self.batches = Batches(
            job.dataset,
            backbone,
            self.features,
            division,
            packed=config.pack and packs,
            readers=config.readers,
            loss_on=config.loss_on,
        )
        stack.enter_context(closing(self.batches))
        if not origin:
            backbone.start_from(self._first_features)
        self.writer = None
        if world.rank == 0:
            trackers = open_trackers(job, self.start, stack)
            self.writer = RunWriter(job, model, self.start, _facts(groups, world, dtype), trackers)
        self.engine = stack.enter_context(closing(Engine(backbone, config, division, world, dtype)))
        if resumed:
            batches = self.batches.finish(next(self.stream(self.start, self.start + 1)))
            self.engine.restore(model.own_weights, load_file(resumed / OPTIMIZER), batches)
            self._note(f"Resuming after step {self.start}.")

    def _first_features(self) -> torch.Tensor:
        """Of the first images that training will show: the same on every rank."""
        dataset, steps = self.job.dataset, range(self.job.total_steps)
        places = islice((place for step in steps for place in self.plan.batch(step)), _SAMPLED)
        hashes = [image.hash for place in places for image in dataset.episode(*place).query.images]
        found = self.features.get(list(dict.fromkeys(hashes))[:_SAMPLED], dataset.image)
        shape = self.features.encoder.stages[-1].shape
        return torch.stack(found) if found else torch.zeros(0, *shape)

    def stream(self, start: int, stop: int) -> Iterator[Fetched]:
        return self.batches.stream(map(self.plan.batch, range(start, stop)))

    def run(self, stop: threading.Event) -> None:
        total, config = self.job.total_steps, self.job.config
        every = config.validation.every
        initial = self.validate(0) if every and not self.start else {}
        if self.writer and initial:
            self.writer.track(0, initial)
        stream = self.stream(self.start, total)
        with Progress("Training", total, self.start, quiet=self.writer is None) as progress:
            for step in range(self.start + 1, total + 1):
                metrics = self.step(step - 1, stream, config.optimizer.rate(step - 1, total))
                if step == 1:  # The log has one line for each update.
                    metrics |= {f"initial_{key}": value for key, value in initial.items()}
                if every and (step % every == 0 or step == total):
                    metrics |= self.validate(step)
                best = self.writer.log(metrics) if self.writer else False
                best, stopped = map(bool, self.world.total([best, stop.is_set()]))
                if best or stopped or step % config.save_every == 0 or step == total:
                    self.save(step, metrics.get("validation_loss"))
                progress.advance(detail=f"loss {metrics['loss']:.3f}")
                if stopped and step < total:
                    self._note(f"Stopped and saved after step {step}. The same command carries on.")
                    raise SystemExit(stopping.STATUS)
        self._note(f"Trained {total} steps: {config.out}")

    def step(self, step: int, stream: Iterator[Fetched], lr: float) -> dict[str, Any]:
        """The update after `step` finished ones."""
        began, fetched = time.perf_counter(), next(stream)
        read, batches = time.perf_counter(), self.batches.finish(fetched)
        encoded = time.perf_counter()
        totals = self.world.total([fetched.counts[name] for name in _COUNTS])
        counts = {name: int(total) for name, total in zip(_COUNTS, totals, strict=True)}
        torch.manual_seed(derive_seed(self.job.config.seed, "dropout", step, self.world.rank))
        try:
            update = self.engine.update(batches, counts["target_tokens"], lr)
        except TrainingError as error:
            raise TrainingError(
                f"Step {step + 1}: {error}. Earlier checkpoints are intact. "
                "Try a lower optimizer.lr, or precision=fp32."
            ) from None
        seconds, padded = time.perf_counter() - began, counts.pop("padded_tokens")
        return {
            "step": step + 1,
            "loss": update.loss,
            "lr": lr,
            "grad_norm": update.grad_norm,
            "skipped": not update.applied,
            **counts,
            "padding_share": round(1 - counts["tokens"] / padded, 4),
            "episodes_per_second": round(self.job.config.batch_size / seconds, 3),
            "seconds": round(seconds, 4),
            "data_wait_seconds": round(read - began, 4),
            "encoding_seconds": round(encoded - read, 4),
            "peak_memory_gb": round(peak_memory(self.world.device) / 1e9, 3),
        }

    def validate(self, step: int) -> dict[str, float]:
        size = self.job.config.batch_size
        found = validate(self.held_out, size, self.batches, self.engine, self.world)
        right = found.get("validation_accuracy")
        accuracy = "" if right is None else f", accuracy {right:.1%}"
        self._note(f"Step {step}: validation loss {found['validation_loss']:.3f}{accuracy}")
        return found

    def save(self, step: int, validation_loss: float | None = None) -> None:
        weights = self.engine.trained_weights()
        optimizer = self.engine.optimizer_state() if step < self.job.total_steps else None
        if self.writer:
            self.writer.save(step, weights, optimizer, validation_loss)
        self.world.wait()  # A rank that exits makes the launcher end the others.

    def _note(self, message: str) -> None:
        if self.writer:
            note(message)


def _facts(groups: dict[str, int], world: World, dtype: torch.dtype) -> dict[str, Any]:
    """Print what will train, and return it for the run's record."""
    precision, device = "bf16" if dtype == torch.bfloat16 else "fp32", world.device.type
    listed = ", ".join(f"{group} ({count:,})" for group, count in groups.items())
    note(f"Training {listed} on {world.size} × {device} in {precision}.")
    return {"trainable": groups, "ranks": world.size, "device": device, "precision": precision}
