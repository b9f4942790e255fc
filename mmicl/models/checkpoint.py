"""A checkpoint: `mmicl.json`, and in safetensors every weight that its bases do not hold."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from mmicl.io.config import merge, validate
from mmicl.io.errors import UserError
from mmicl.io.files import OWNER_FILE, Folder, write_bytes
from mmicl.io.images.decoding import content_hash
from mmicl.io.images.sets import ImageSet
from mmicl.models.config import ModelConfig
from mmicl.outputs import migrations
from mmicl.outputs.identity import counted, later_settings
from mmicl.outputs.owning import OutputFolder

FORMAT = "mmicl-checkpoint"
VERSION = 2
"""Version 2 adds the model's format, wording, pixel budget and quantization."""
INFO = "mmicl.json"
WEIGHTS = "weights.safetensors"
CHECKPOINTS = "checkpoints"
TRAINING_IMAGES = "mmicl-training-images.npy"
BEST = "best"
RUN_INFO = "run.json"
RUN_FORMAT = "mmicl-run"
EXPORT_INFO = "mmicl-export.json"
EXPORT_FORMAT = "mmicl-export"
RECIPE_INFO = "recipe.json"
RECIPE_FORMAT = "mmicl-recipe"
WAY_INFO = "way.json"
WAY_MODEL = "model"
"""The folder in which a way of answering holds its trained weights."""


class CheckpointInfo(BaseModel):
    format: str = FORMAT
    version: int = 1
    model: ModelConfig
    """With the slot id pinned."""
    revisions: dict[str, str]
    """The version of each base model."""
    tensors: list[str]
    fingerprint: str
    """A digest of the weights file's tensors."""
    step: int
    total_steps: int
    trained_classes: list[str] = []
    made_up_labels: bool = False
    validation_loss: float | None = None
    training_images: str = ""
    """The SHA-256 of the file that lists them. Earlier releases wrote none."""

    def record(self) -> dict[str, Any]:
        """What `mmicl.json` holds. A model that needs nothing newer is written as version 1."""
        return counted(self) | {"version": version_for(self.model)}


class ExportInfo(BaseModel):
    """What a full export adds to a stock model's files."""

    format: str = EXPORT_FORMAT
    version: int = 1
    settings: dict[str, Any]
    """Keys of `ModelConfig`."""
    fingerprint: str = ""
    """That of the checkpoint that it was made from."""
    trained_classes: list[str] = []
    made_up_labels: bool = False
    training_images: str = ""
    """As in a checkpoint."""


Info = TypeVar("Info", CheckpointInfo, ExportInfo)


def version_for(config: ModelConfig) -> int:
    return VERSION if later_settings(config) else 1


def trained_config(info: CheckpointInfo, config: ModelConfig | None = None) -> ModelConfig:
    """`config`, with the format and Q-Former text of a checkpoint unless it names others."""
    trained_format = migrations.checkpoint_format(info.model.format)
    config = (config or info.model).with_defaults(format=trained_format)
    config = config.unless_given(qformer_text=info.model.qformer_text)
    wording = info.model.wording | config.wording if config.format == "chat" else {}
    return config.model_copy(update={"wording": wording})


def exported_config(export: ExportInfo, config: ModelConfig) -> ModelConfig:
    """An export's own settings, and those that `config` was given."""
    given = config.model_dump(exclude_unset=True)
    saved = migrations.export_settings(export.settings)
    if given.get("format") == "mic":
        saved.pop("wording", None)
    return validate(ModelConfig, merge(saved, given), "model").with_defaults(format=saved["format"])


def checkpoint_folder(run: Path, step: int) -> Path:
    return run / CHECKPOINTS / f"step-{step:08}"


def list_checkpoints(run: Path) -> list[Path]:
    """A run's whole checkpoints, oldest first."""
    paths = sorted((run / CHECKPOINTS).glob("step-" + "[0-9]" * 8))
    return [path for path in paths if (path / INFO).is_file() and (path / WEIGHTS).is_file()]


def best_checkpoint(checkpoints: list[Path]) -> Path | None:
    """The one with the lowest validation loss."""
    losses = [(read_info(path).validation_loss, path) for path in checkpoints]
    return min(((x, path) for x, path in losses if x is not None), default=(0, None))[1]


def read_info(checkpoint: Path) -> CheckpointInfo:
    return _read(CheckpointInfo, checkpoint / INFO, FORMAT)


def read_export(folder: Path) -> ExportInfo | None:
    path = folder / EXPORT_INFO
    return _read(ExportInfo, path, EXPORT_FORMAT) if path.is_file() else None


def read_training_images(folder: Path) -> ImageSet:
    """The images that a checkpoint or an export was trained on, in every run that led to it.

    It is empty for a stock model, and for one of a release that kept no such list.
    """
    info = read_info(folder) if (folder / INFO).is_file() else read_export(folder)
    if not info or not info.training_images:
        return ImageSet()
    path = folder / TRAINING_IMAGES
    data = path.read_bytes() if path.is_file() else b""
    if content_hash(data) != info.training_images:
        raise UserError(f"{path} is missing or was altered. Copy the model's folder again, whole.")
    return ImageSet.from_bytes(data)


def write_training_images(folder: Path, images: ImageSet) -> str:
    """Write the list into a checkpoint or export. Returns `training_images` for its record."""
    if not images:
        return ""
    data = images.to_bytes()
    write_bytes(folder / TRAINING_IMAGES, data)
    return content_hash(data)


def _read(kind: type[Info], path: Path, format_name: str) -> Info:
    record = Folder(path.parent).read_record(path.name, format_name, VERSION)
    try:
        return kind.model_validate(record)
    except ValidationError as error:
        problem = error.errors()[0]
        cause = f"{problem['loc']}: {problem['msg']}"
        raise UserError(f"{path} is damaged: {cause}") from None


def is_ours(path: Path) -> bool:
    """Whether a path names a checkpoint, a run or a recipe's output, finished or not."""
    if (path / WAY_INFO).is_file():
        path = _last_stage(path)
    signs = (path / INFO, path / RECIPE_INFO, path / CHECKPOINTS, path / OWNER_FILE)
    best = path.name == BEST and (_last_stage(path.parent) / CHECKPOINTS).exists()
    return best or (any(sign.exists() for sign in signs) and not (path / EXPORT_INFO).exists())


def read_recipe(out: Path) -> dict[str, Any]:
    if not (out / RECIPE_INFO).is_file():
        raise UserError(f"{out} is not the output of mmicl run.")
    return Folder(out).read_record(RECIPE_INFO, RECIPE_FORMAT)


def recipe_product(path: Path) -> Path:
    """The run or the way of answering that a recipe's output stands for. Any other path stays."""
    return path / read_recipe(path)["model"] if (path / RECIPE_INFO).is_file() else path


def _last_stage(path: Path) -> Path:
    """The run that a recipe's output or a way of answering stands for. Any other path stays."""
    path = recipe_product(path)
    holds_weights = (path / WAY_INFO).is_file() and (path / WAY_MODEL).is_dir()
    return path / WAY_MODEL if holds_weights else path


def find_checkpoint(path: Path) -> Path:
    """The checkpoint that a path stands for: itself, a run's last, or a recipe's last stage's.

    `RUN/best` is the one with the lowest validation loss. An unfinished run stands for none.
    """
    if path.name == BEST and not path.exists():
        if best := best_checkpoint(list_checkpoints(_last_stage(path.parent))):
            return best
        raise UserError(f"{path.parent} has no validated checkpoint. Set validation.every=N.")
    if ((path := _last_stage(path)) / INFO).is_file():
        return path
    if not (checkpoints := list_checkpoints(path)):
        problem = "holds no checkpoint" if path.exists() else "does not exist"
        raise UserError(
            f"{path} {problem}. Give a training run, a checkpoint or a recipe's output."
        )
    last = checkpoints[-1]
    if (info := read_info(last)).step < info.total_steps:
        raise UserError(
            f"The run {path} is unfinished: step {info.step:,} of {info.total_steps:,}. Finish it "
            f"with the same command, or name the checkpoint: {last}"
        )
    return last


def lineage(checkpoint: Path | None) -> Iterator[tuple[Path, dict[str, Any] | None]]:
    """A checkpoint, and then those that it started from, as far as they still are.

    Each comes with its `run.json`, unless it lies apart from its run.
    """
    seen = set()
    while checkpoint and (folder := checkpoint.resolve()) not in seen:
        seen.add(folder)
        run = folder.parent.parent
        if folder.parent.name != CHECKPOINTS or not (run / RUN_INFO).is_file():
            yield folder, None
            return
        record = Folder(run).read_record(RUN_INFO, RUN_FORMAT)
        yield folder, record
        checkpoint = _start_of(run, record["config"])


def places_of(written: str, run: Path) -> list[Path]:
    """Where a path in a run's settings may be.

    It was written from another working folder, and it may have moved together with the run.
    """
    path = Path(written)
    return [path, *(parent / path for parent in run.parents), run.parent / path.name]


def _start_of(run: Path, config: dict[str, Any]) -> Path | None:
    """The checkpoint that a run began with, by its weights: its path may hold others by now."""
    if not config["init"] or not (run / OWNER_FILE).is_file():
        return None
    weights = OutputFolder(run).identity().get("init")
    for place in places_of(config["init"], run):
        with suppress(UserError, OSError):
            for checkpoint in _checkpoints_of(place):
                if read_info(checkpoint).fingerprint == weights:
                    return checkpoint
    return None


def _checkpoints_of(place: Path) -> Iterator[Path]:
    yield from list_checkpoints(place)
    yield find_checkpoint(place)
