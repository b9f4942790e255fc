"""What a run writes: its record, its metrics log and its checkpoints."""

import math
import os
import shutil
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from mmicl.io.errors import TrainingError, UserError, note
from mmicl.io.files import (
    PARTIAL,
    append_bytes,
    to_json,
    to_json_lines,
    write_bytes,
    writing,
)
from mmicl.io.images.sets import ImageSet
from mmicl.io.version import __version__
from mmicl.models import checkpoint as stored
from mmicl.models.checkpoint import RUN_FORMAT, RUN_INFO
from mmicl.models.hub import fetch_bases
from mmicl.models.loading import LoadedModel
from mmicl.models.weights import named_weights, tensor_fingerprint
from mmicl.outputs.owning import new_folder
from mmicl.predictors.loading import known_training_images
from mmicl.training.damage import checkpoint_damage, read_log
from mmicl.training.job import METRICS, Job
from mmicl.training.trackers import Tracker

OPTIMIZER = "optimizer.safetensors"


def last_resumable(run: Path) -> Path | None:
    """The newest checkpoint that is whole."""
    for checkpoint in sorted((run / stored.CHECKPOINTS).glob("step-" + "[0-9]" * 8), reverse=True):
        if not (damage := checkpoint_damage(checkpoint)):
            damage = _optimizer_damage(checkpoint / OPTIMIZER)
        if not damage:
            return checkpoint
        note(f"Passing over {checkpoint}: {damage}")
    return None


def _optimizer_damage(path: Path) -> str | None:
    """Earlier releases recorded no fingerprint of the optimizer's state."""
    try:
        with safe_open(path, "pt") as file:
            recorded = (file.metadata() or {}).get("fingerprint")
        actual = tensor_fingerprint(load_file(path))
    except (OSError, SafetensorError) as error:
        return f"{path} cannot be read: {error}"
    return None if recorded in (None, actual) else f"{path} was altered after it was saved."


class RunWriter:
    """Used by rank 0 alone."""

    def __init__(
        self,
        job: Job,
        model: LoadedModel,
        start: int,
        facts: Mapping[str, Any],
        trackers: Sequence[Tracker],
    ) -> None:
        self._job, self._model, self._out, self._trackers = job, model, job.config.out, trackers
        self._shapes = {name: p.shape for name, p in named_weights(model.backbone).items()}
        self._shapes |= {name: tensor.shape for name, tensor in model.own_weights.items()}
        self._training_images = _training_images(job)
        record = {
            "format": RUN_FORMAT,
            "version": 1,
            "config": job.config.model_dump(mode="json"),
            "data_fingerprint": job.dataset.manifest.fingerprint,
            "data_sources": job.dataset.manifest.sources,
            "total_steps": job.total_steps,
            "revisions": model.revisions,
            "versions": {"mmicl": __version__}
            | {name: version(name) for name in ("torch", "transformers", "deepspeed")},
            **facts,
        }
        write_bytes(self._out / RUN_INFO, to_json(record))
        log = self._out / METRICS  # Steps after the checkpoint will be made again.
        steps = [metrics for metrics in read_log(log) if metrics["step"] <= start]
        if len(steps) < start:
            note(f"{log} is damaged: it has {len(steps)} of the first {start} steps.")
        write_bytes(log, to_json_lines(steps))
        losses = (metrics.get("validation_loss", math.inf) for metrics in steps)
        self._best: float = min(losses, default=math.inf)

    def log(self, metrics: Mapping[str, Any]) -> bool:
        """Record a step. Returns whether its validation loss is the best so far."""
        append_bytes(self._out / METRICS, to_json_lines([metrics]))
        self.track(metrics["step"], metrics)
        before, self._best = self._best, min(self._best, metrics.get("validation_loss", math.inf))
        return self._best < before

    def add_to_last(self, metrics: Mapping[str, Any], added: Mapping[str, float]) -> None:
        """Add figures to the step that was logged last, as `metrics`."""
        log = self._out / METRICS
        with writing(log):
            os.truncate(log, log.stat().st_size - len(to_json_lines([metrics])))
        append_bytes(log, to_json_lines([{**metrics, **added}]))
        self.track(metrics["step"], added)

    def track(self, step: int, metrics: Mapping[str, Any]) -> None:
        own = (key for key in metrics if not key.startswith(("step", "initial_")))
        values = {key: float(metrics[key]) for key in own if metrics[key] is not None}
        for tracker in self._trackers:
            tracker(step, values)

    def save(
        self,
        step: int,
        trained: dict[str, Tensor],
        optimizer: dict[str, Tensor] | None,
        validation_loss: float | None,
    ) -> None:
        """Write a checkpoint under a temporary name, rename it, and only then drop older ones."""
        for name, tensor in trained.items():
            if tensor.shape != self._shapes[name] or not torch.isfinite(tensor).all():
                raise TrainingError(f"{name} is incomplete or not finite, so nothing was saved")
        tensors = self._model.own_weights | trained
        info = self._info(step, tensors).record() | {"validation_loss": validation_loss}
        # One that is there already is damaged, and resuming passed over it.
        target = stored.checkpoint_folder(self._out, step)
        with new_folder(target, replace=True) as partial:
            _save_tensors(tensors, partial / stored.WEIGHTS)
            if optimizer is not None:
                _save_tensors(
                    optimizer, partial / OPTIMIZER, {"fingerprint": tensor_fingerprint(optimizer)}
                )
            info["training_images"] = stored.write_training_images(partial, self._training_images)
            write_bytes(partial / stored.INFO, to_json(info))
        earlier = [path for path in stored.list_checkpoints(self._out) if path <= target]
        best = stored.best_checkpoint([path for path in earlier if _has_record(path)])
        kept = {*earlier[-self._job.config.keep_checkpoints :], best}
        for old in set(earlier) - kept:
            shutil.rmtree(old.rename(self._out / f".{old.name}{PARTIAL}"))

    def _info(self, step: int, tensors: dict[str, Tensor]) -> stored.CheckpointInfo:
        manifest, before = self._job.dataset.manifest, self._job.init_info
        classes = {*manifest.classes.get("train", []), *(before.trained_classes if before else [])}
        return stored.CheckpointInfo(
            model=self._model.backbone.config,
            revisions=self._model.revisions,
            tensors=sorted(tensors),
            fingerprint=tensor_fingerprint(tensors),
            step=step,
            total_steps=self._job.total_steps,
            trained_classes=sorted(classes),
            made_up_labels=manifest.made_up_labels,
        )


def _training_images(job: Job) -> ImageSet:
    """Those of the job's data, of the checkpoint that it starts from, and of bases that we made."""
    earlier = [base.folder for base in fetch_bases(job.config.model, job.revisions).values()]
    if job.init:
        earlier.append(job.init)
    images = job.dataset.training_images()
    for folder in earlier:
        images |= known_training_images(folder)
    return images


def _has_record(checkpoint: Path) -> bool:
    try:
        stored.read_info(checkpoint)
    except UserError:
        return False
    return True


def _save_tensors(
    tensors: dict[str, Tensor], path: Path, metadata: dict[str, str] | None = None
) -> None:
    with writing(path):
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, metadata)
        with path.open("rb") as stream:
            os.fsync(stream.fileno())
