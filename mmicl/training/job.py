"""A training job, checked as far as it can be before torch loads."""

from collections.abc import Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mmicl.io.errors import UserError, note
from mmicl.io.files import Folder
from mmicl.models.checkpoint import (
    RUN_FORMAT,
    RUN_INFO,
    CheckpointInfo,
    checkpoint_folder,
    find_checkpoint,
    list_checkpoints,
    read_info,
)
from mmicl.models.hub import fetch_bases
from mmicl.outputs.owning import OutputFolder
from mmicl.shards.reader import Dataset
from mmicl.shards.streaming import open_dataset
from mmicl.training.config import TrainConfig, load_training
from mmicl.training.damage import checkpoint_damage, read_log

KIND = "training run"
METRICS = "metrics.jsonl"
# These may change when a run resumes: they decide how it is computed, not what.
_FREE_SETTINGS = {
    "out",
    "micro_batch_size",
    "micro_batch_tokens",
    "memory_gb",
    "precision",
    "deepspeed",
    "cache",
    "pack",
    "gradient_checkpointing",
    "compile",
    "readers",
    "log_to",
    "save_every",
    "keep_checkpoints",
    "too_long",
    "unspellable",
    "callbacks",
    "benchmark",
}


@dataclass(frozen=True)
class Job:
    config: TrainConfig
    dataset: Dataset
    init: Path | None
    init_info: CheckpointInfo | None
    revisions: dict[str, str]

    @property
    def total_steps(self) -> int:
        return self.config.total_steps(self.dataset.count("train"))

    @property
    def identity(self) -> dict[str, Any]:
        """What makes two jobs the same. Data and weights count by content, not by path."""
        settings = self.config.model_dump(
            mode="json", exclude=_FREE_SETTINGS, exclude_defaults=True
        )
        settings["model"].pop("pretrained", None)
        return settings | {
            "data": self.dataset.manifest.fingerprint,
            "init": self.init_info and self.init_info.fingerprint,
            "revisions": list(self.revisions.values()),
        }

    def report_if_finished(self) -> bool:
        """Whether the last step's weights are saved and whole. If so, name any other damage.

        Damaged weights are trained again, from the newest checkpoint that is whole.
        """
        out, total = self.config.out, self.total_steps
        last = checkpoint_folder(out, total)
        if not last.is_dir() or checkpoint_damage(last):
            return False
        problems = [checkpoint_damage(path) for path in list_checkpoints(out) if path != last]
        if (logged := len(read_log(out / METRICS))) < total:
            problems.append(f"{out / METRICS} is damaged: it has {logged} of {total} steps.")
        try:
            Folder(out).read_record(RUN_INFO, RUN_FORMAT)
        except (UserError, FileNotFoundError):
            problems.append(f"{out / RUN_INFO} is missing or damaged.")
        note(f"{out} is already trained.")
        for problem in filter(None, problems):
            note(f"{problem}\nThe last weights are whole. Only a new run writes that file again.")
        return True


def prepare_job(source: str, overrides: Iterable[str] = ()) -> Job:
    config = load_training(source, overrides)
    dataset = open_dataset(config.data)
    dataset.shards("train")
    if config.validation.every:
        dataset.shards("validation")
    if "wandb" in config.log_to and not find_spec("wandb"):
        raise UserError("log_to=wandb needs mmicl's extra [wandb].")
    out = OutputFolder(config.out)
    out.check_owner(KIND)
    init = config.init and find_checkpoint(config.init)
    info = read_info(init) if init else None
    bases = fetch_bases(config.model, info.revisions if info else None)
    job = Job(config, dataset, init, info, {name: base.revision for name, base in bases.items()})
    out.check_owner(KIND, job.identity)
    _check_qformer_text(config)
    return job


def _check_qformer_text(config: TrainConfig) -> None:
    """A job's identity cannot tell `none` from the default, which may be another."""
    if "qformer_text" not in config.model.model_fields_set:
        return
    for path in list_checkpoints(config.out):
        try:
            before = read_info(path).model.qformer_text
        except UserError:  # Resuming passes over a damaged checkpoint, and says so.
            continue
        if before != config.model.qformer_text:
            raise UserError(
                f"{config.out} was trained with model.qformer_text={before}. "
                "Give that, or choose another folder."
            )
