"""A checkpoint: `mmicl.json`, and in safetensors every weight that its bases do not hold."""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from mmicl.errors import UserError, note
from mmicl.files import Folder
from mmicl.models.config import ModelConfig

FORMAT = "mmicl-checkpoint"
VERSION = 1
INFO = "mmicl.json"
WEIGHTS = "weights.safetensors"
CHECKPOINTS = "checkpoints"
RECIPE_INFO = "recipe.json"
RECIPE_FORMAT = "mmicl-recipe"


class CheckpointInfo(BaseModel):
    format: str = FORMAT
    version: int = VERSION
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


def checkpoint_folder(run: Path, step: int) -> Path:
    return run / CHECKPOINTS / f"step-{step:08}"


def list_checkpoints(run: Path) -> list[Path]:
    """A run's whole checkpoints, oldest first."""
    found = sorted((run / CHECKPOINTS).glob("step-" + "[0-9]" * 8))
    return [path for path in found if (path / INFO).is_file() and (path / WEIGHTS).is_file()]


def read_info(checkpoint: Path) -> CheckpointInfo:
    record = Folder(checkpoint).read_record(INFO, FORMAT, VERSION)
    try:
        return CheckpointInfo.model_validate(record)
    except ValidationError as error:
        problem = error.errors()[0]
        cause = f"{problem['loc']}: {problem['msg']}"
        raise UserError(f"{checkpoint / INFO} is damaged: {cause}") from None


def find_checkpoint(path: Path) -> Path:
    """The checkpoint that a path stands for: itself, a run's last, or a recipe's last stage's."""
    if (path / RECIPE_INFO).is_file():
        path = path / Folder(path).read_record(RECIPE_INFO, RECIPE_FORMAT)["model"]
    if (path / INFO).is_file():
        return path
    if not (found := list_checkpoints(path)):
        problem = "holds no checkpoint" if path.exists() else "does not exist"
        raise UserError(
            f"{path} {problem}. Give a training run, a checkpoint or a recipe's output."
        )
    if (info := read_info(found[-1])).step < info.total_steps:
        note(f"The run {path} is unfinished: using step {info.step} of {info.total_steps}.")
    return found[-1]
