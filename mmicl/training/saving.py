"""What a run writes: its record, its metrics log and its checkpoints."""

import json
import os
import shutil
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from mmicl.errors import TrainingError, UserError, note
from mmicl.files import PARTIAL, to_json, write_bytes
from mmicl.models import checkpoint as stored
from mmicl.models.loading import LoadedModel, read_weights
from mmicl.models.weights import tensor_fingerprint
from mmicl.training.job import METRICS, RUN_INFO, Job

OPTIMIZER = "optimizer.safetensors"


def last_resumable(run: Path) -> Path | None:
    """The newest checkpoint that is whole."""
    for checkpoint in reversed(stored.list_checkpoints(run)):
        try:
            read_weights(checkpoint)
            load_file(checkpoint / OPTIMIZER)
        except (UserError, OSError, SafetensorError) as error:
            note(f"Passing over {checkpoint}: {error}")
        else:
            return checkpoint
    return None


class RunWriter:
    """Used by rank 0 alone."""

    def __init__(self, job: Job, model: LoadedModel, start: int, facts: Mapping[str, Any]) -> None:
        self._job, self._model, self._out = job, model, job.config.out
        self._shapes = {name: p.shape for name, p in model.backbone.named_parameters()}
        self._shapes |= {name: tensor.shape for name, tensor in model.own_weights.items()}
        record = {
            "format": "mmicl-run",
            "version": 1,
            "config": job.config.model_dump(mode="json"),
            "data_fingerprint": job.dataset.manifest.fingerprint,
            "revisions": model.revisions,
            "versions": {
                name: version(name) for name in ("mmicl", "torch", "transformers", "deepspeed")
            },
            **facts,
        }
        write_bytes(self._out / RUN_INFO, to_json(record))
        log = self._out / METRICS
        lines = log.read_bytes().splitlines(keepends=True) if log.exists() else []
        write_bytes(log, b"".join(lines[:start]))  # Steps after the checkpoint will be made again.

    def log(self, metrics: Mapping[str, Any]) -> None:
        with (self._out / METRICS).open("a") as stream:
            stream.write(json.dumps(metrics) + "\n")

    def save(
        self, step: int, trained: dict[str, Tensor], optimizer: dict[str, Tensor] | None
    ) -> None:
        """Write a checkpoint under a temporary name, rename it, and only then drop older ones."""
        for name, tensor in trained.items():
            if tensor.shape != self._shapes[name] or not torch.isfinite(tensor).all():
                raise TrainingError(f"{name} is incomplete or not finite, so nothing was saved")
        tensors = self._model.own_weights | trained
        partial = self._out / f".step-{step}{PARTIAL}"
        partial.mkdir(exist_ok=True)
        _save_tensors(tensors, partial / stored.WEIGHTS)
        if optimizer is not None:
            _save_tensors(optimizer, partial / OPTIMIZER)
        write_bytes(partial / stored.INFO, to_json(self._info(step, tensors).model_dump()))
        target = stored.checkpoint_folder(self._out, step)
        target.parent.mkdir(exist_ok=True)
        shutil.rmtree(target, ignore_errors=True)  # A damaged one that resuming passed over.
        partial.rename(target)
        earlier = [path for path in stored.list_checkpoints(self._out) if path <= target]
        for old in earlier[: -self._job.config.keep_checkpoints]:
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


def _save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)
    except SafetensorError as error:
        raise TrainingError(f"{path} cannot be written: {error}") from None
    with path.open("rb") as stream:
        os.fsync(stream.fileno())
