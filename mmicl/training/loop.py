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

from mmicl.io.errors import TrainingError, UserError, note
from mmicl.io.files import cache_root, derive_seed
from mmicl.io.progress import Progress
from mmicl.models.backbone import Backbone
from mmicl.models.checkpoint import RUN_INFO, checkpoint_folder, read_info
from mmicl.models.emulation import fast_products
from mmicl.models.features import FeatureStore
from mmicl.models.hardware import choose_dtype, peak_memory
from mmicl.models.loading import LoadedModel, build_model, load_model
from mmicl.outputs.owning import OutputFolder
from mmicl.training.budget import Budget, Device, Planner, bucket_size
from mmicl.training.costs import Costs
from mmicl.training.data.batches import Batches, Fetched
from mmicl.training.data.examples import ExampleMaker
from mmicl.training.data.fitting import Fitting, Share, describe
from mmicl.training.data.layout import model_for
from mmicl.training.data.plan import BatchPlan
from mmicl.training.engine import Engine
from mmicl.training.extensions import Callback, Extensions, Step
from mmicl.training.job import KIND, METRICS, Job
from mmicl.training.ranks import stopping
from mmicl.training.ranks.world import World
from mmicl.training.saving import OPTIMIZER, RunWriter, last_resumable
from mmicl.training.trackers import FOLDERS, open_trackers
from mmicl.training.validation import Validation

_COUNTS = ("target_tokens", "tokens", "dropped_demonstrations")
_SAMPLED = 64


def train(
    job: Job, world: World, stop: threading.Event | None = None, benchmark: Callback | None = None
) -> None:
    """Run a job to its end, or until `stop` is set on any rank."""
    with ExitStack() as stack:
        if world.rank == 0:
            out, reusable = OutputFolder(job.config.out), (RUN_INFO, METRICS, *FOLDERS)
            stack.enter_context(out.claim(KIND, job.identity, reusable=reusable))
        world.wait()
        Trainer(job, world, stack, benchmark).run(stop or threading.Event())


class Trainer:
    def __init__(
        self, job: Job, world: World, stack: ExitStack, benchmark: Callback | None = None
    ) -> None:
        self.job, self.world, config = job, world, job.config
        self.extensions = Extensions(job, benchmark)
        dtype = choose_dtype(config.precision if config.zero_stage else "fp32", world.device)
        stack.enter_context(fast_products(world.device, dtype))
        resumed = last_resumable(config.out)
        self.start = read_info(resumed).step if resumed else 0
        model = self._load(resumed, dtype)
        backbone = model.backbone
        groups = backbone.choose_trainable(config.trainable)
        costs = Costs.of(backbone)
        self._measure_episodes(backbone)
        self.budget = self._fit_memory(backbone, costs, dtype)
        self.batches = stack.enter_context(closing(self._open_batches(backbone, dtype)))
        if not resumed and not job.init:
            backbone.start_from(self._first_features)
        self.writer = None
        if world.rank == 0:
            facts = _facts(groups, world, dtype, self.budget)
            self.writer = RunWriter(
                job, model, self.start, facts, open_trackers(job, self.start, stack)
            )
        self.engine = Engine(
            backbone, config, world, dtype, bucket_size(costs), recompute=self.budget.checkpointing
        )
        stack.callback(self.engine.close)
        if resumed:
            batches = self.batches.finish(next(self.stream(self.start, self.start + 1)))
            self.engine.restore(model.own_weights, load_file(resumed / OPTIMIZER), batches)
            self._note(f"Resuming after step {self.start}.")

    def _load(self, resumed: Path | None, dtype: torch.dtype) -> LoadedModel:
        config = self.job.config
        loaded_as = None if config.zero_stage == 3 else dtype
        settings = model_for(config, self.job.dataset, self.job.init, resumed)
        if not self.job.init:
            settings = settings.seeded(config.seed)
        if checkpoint := resumed or self.job.init:
            model = load_model(checkpoint, loaded_as, settings, config.seed)
        else:
            model = build_model(settings, loaded_as, seed=config.seed)
        config.check_model(model.backbone.config)
        return model

    def _measure_episodes(self, backbone: Backbone) -> None:
        job, config, world = self.job, self.job.config, self.world
        self.plan = BatchPlan(
            job.dataset,
            config.batch_size,
            job.total_steps,
            config.seed,
            backbone.tokens.slots,
            grouped=config.group_by_length,
        )
        self.maker = ExampleMaker(
            backbone.tokens, config.loss_on, config.keep_demonstrations, config.respell
        )
        share = Share(world.rank, world.size, world.gather)
        fitting = Fitting(config, job.dataset, self.maker, share, [*job.revisions.values()])
        self.sizes = fitting.measure("training", self.plan.episodes())
        self.plan.skip(self.sizes.skipped)
        self.validation = Validation(fitting) if config.validation.every else None

    def _fit_memory(self, backbone: Backbone, costs: Costs, dtype: torch.dtype) -> Budget:
        config, world = self.job.config, self.world
        devices = world.gather(Device.of(world.device, dtype, config))
        smallest = min(devices, key=lambda device: device.memory)
        padded = backbone.pads(packing=config.pack)
        budget = Planner(config, costs, smallest, world.size, padded).plan(self.sizes.usable)
        if budget.problem:
            raise UserError(budget.problem)
        return budget

    def _open_batches(self, backbone: Backbone, dtype: torch.dtype) -> Batches:
        config, dataset, cache = self.job.config, self.job.dataset, self.job.config.cache
        self.features = FeatureStore(
            backbone.detach_encoder(self.world.device, dtype),
            (cache.folder or cache_root() / "features") if cache.enabled else None,
            cache.max_gb and cache.max_gb * 1e9,
            dataset.manifest.pictures,
        )
        return Batches(
            dataset,
            self.features,
            self.budget.division,
            self.world.rank,
            packed=config.pack and backbone.packs,
            readers=config.readers,
        )

    def _first_features(self) -> torch.Tensor:
        """Of the first images that training will show: the same on every rank."""
        dataset, steps = self.job.dataset, range(self.job.total_steps)
        places = islice((place for step in steps for place in self.plan.batch(step)), _SAMPLED)
        hashes = [image.hash for place in places for image in dataset.episode(*place).query.images]
        features = self.features.get(list(dict.fromkeys(hashes))[:_SAMPLED], dataset.image)
        shape = self.features.encoder.stages[-1].shape
        return torch.stack(features) if features else torch.zeros(0, *shape)

    def stream(self, start: int, stop: int) -> Iterator[Fetched]:
        return self.batches.stream(map(self.plan.batch, range(start, stop)), self.maker, self.sizes)

    def run(self, stop: threading.Event) -> None:
        total, config = self.job.total_steps, self.job.config
        initial = {} if self.start else self.validate(0)
        if self.writer and initial:
            self.writer.track(0, initial)
        stream = self.stream(self.start, total)
        with Progress("Training", total, self.start, quiet=self.writer is None) as progress:
            for step in range(self.start + 1, total + 1):
                metrics = self.step(step - 1, stream, config.optimizer.rate(step - 1, total))
                if step == 1:  # The log has one line for each update.
                    metrics |= {f"initial_{key}": value for key, value in initial.items()}
                metrics |= self.validate(step)
                best = self.writer.log(metrics) if self.writer else False
                best, stopped = map(bool, self.world.total([best, stop.is_set()]))
                saved = None
                if best or stopped or config.saves_after(step, total):
                    saved = self.save(step, metrics.get("validation_loss"))
                if stopped and step < total:
                    self._note(f"Stopped and saved after step {step}. The same command carries on.")
                    raise SystemExit(stopping.STATUS)
                self.call_back(step, metrics, saved)
                progress.advance(detail=f"loss {metrics['loss']:.3f}")
        self._note(f"Trained {total} steps: {config.out}")

    def step(self, step: int, stream: Iterator[Fetched], lr: float) -> dict[str, Any]:
        """The update after `step` finished ones."""
        began, fetched = time.perf_counter(), next(stream)
        read = time.perf_counter()
        counts = {n: int(fetched.sizes[n].sum()) for n in _COUNTS}
        try:
            batches = self.batches.finish(fetched)
            encoded = time.perf_counter()
            torch.manual_seed(derive_seed(self.job.config.seed, "dropout", step, self.world.rank))
            update = self.engine.update(batches, counts["target_tokens"], lr, self.extensions.loss)
        except torch.OutOfMemoryError:
            raise TrainingError(self._out_of_memory(step, fetched)) from None
        if problem := update.problem:
            raise TrainingError(
                f"Step {step + 1}: {problem}, so nothing of it is kept. Earlier checkpoints are "
                "intact. Carry on with precision=fp32, or start anew with a lower optimizer.lr."
            )
        seconds = time.perf_counter() - began
        return {
            "step": step + 1,
            "loss": update.loss,
            "lr": lr,
            "grad_norm": update.grad_norm,
            **counts,
            "micro_batches": len(batches),
            "padding_share": round(fetched.padding / (counts["tokens"] + fetched.padding), 4),
            "episodes_per_second": round(self.job.config.batch_size / seconds, 3),
            "seconds": round(seconds, 4),
            "data_wait_seconds": round(read - began, 4),
            "encoding_seconds": round(encoded - read, 4),
            "peak_memory_gb": round(peak_memory(self.world.device) / 1e9, 3),
        }

    def _out_of_memory(self, step: int, fetched: Fetched) -> str:
        division, lengths = self.budget.division, fetched.sizes["tokens"].tolist()
        own = division.divide(lengths)[self.world.rank]
        fullest = max(own, key=lambda rows: division.cost([lengths[row] for row in rows]))
        longest = max(fullest or range(len(lengths)), key=lengths.__getitem__)
        tokens = division.cost([lengths[row] for row in fullest])
        if len(fullest) > 1:
            remedy = f"Carry on with micro_batch_tokens={tokens // 2}, which changes no result."
        elif not self.budget.checkpointing:
            remedy = "Carry on with gradient_checkpointing=true, which changes no result."
        else:
            remedy = "Carry on with deepspeed=zero3, or start anew with a lower model.max_tokens."
        episode = describe(self.job.dataset, self.plan.batch(step)[longest])
        return (
            f"Step {step + 1} ran out of memory, with micro-batches of up to {tokens:,} tokens. "
            f"The longest episode is {episode}, with {lengths[longest]:,} tokens. Earlier "
            f"checkpoints are intact. {remedy}"
        )

    def validate(self, step: int) -> dict[str, float]:
        """If it is due."""
        every = self.job.config.validation.every
        if not self.validation or not every or (step % every and step < self.job.total_steps):
            return {}
        metrics = self.validation.run(self.batches, self.engine, self.world)
        right = metrics.get("validation_accuracy")
        accuracy = "" if right is None else f", accuracy {right:.1%}"
        self._note(f"Step {step}: validation loss {metrics['validation_loss']:.3f}{accuracy}")
        return metrics

    def save(self, step: int, validation_loss: float | None = None) -> Path:
        weights = self.engine.trained_weights()
        optimizer = self.engine.optimizer_state() if step < self.job.total_steps else None
        if self.writer:
            self.writer.save(step, weights, optimizer, validation_loss)
        self.world.wait()  # A rank that exits makes the launcher end the others.
        return checkpoint_folder(self.job.config.out, step)

    def call_back(self, step: int, metrics: dict[str, Any], saved: Path | None) -> None:
        job, model, rank = self.job, self.engine.backbone, self.world.rank
        state = Step(step, job.total_steps, metrics, model, job.config.out, saved, rank)
        if (added := self.extensions.after(state)) and self.writer:
            self.writer.add_to_last(metrics, added)

    def _note(self, message: str) -> None:
        if self.writer:
            note(message)


def _facts(
    groups: dict[str, int], world: World, dtype: torch.dtype, budget: Budget
) -> dict[str, Any]:
    """Print what will train, and return it for the run's record."""
    precision, device = "bf16" if dtype == torch.bfloat16 else "fp32", world.device.type
    listed = ", ".join(f"{group} ({count:,})" for group, count in groups.items())
    recomputing = ", with gradient checkpointing" if budget.checkpointing else ""
    note(
        f"Training {listed} on {world.size} × {device} in {precision}, up to "
        f"{budget.division.tokens:,} tokens at a time{recomputing}."
    )
    return {
        "trainable": groups,
        "ranks": world.size,
        "device": device,
        "precision": precision,
        "micro_batch_tokens": budget.division.tokens,
        "gradient_checkpointing": budget.checkpointing,
    }
