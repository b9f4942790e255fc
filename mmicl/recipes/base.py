"""What every kind of recipe has, and what the kinds with the paper's two stages share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

from pydantic import Field

from mmicl.api.arguments import Settings, words
from mmicl.io.config import Section, merge, validate
from mmicl.io.errors import UserError
from mmicl.layouts.source import Source
from mmicl.recipes import steps
from mmicl.recipes.steps import Step
from mmicl.training.config import TrainConfig, load_training


class Recipe(Section, ABC):
    """Each section of a recipe holds the settings of one workflow."""

    data: str | None = None
    """Class folders; for quickstart, generated scenes by default. For adapt, any labelled rows.
    With arms, the folder that holds the data sets."""
    seed: int = 0
    """For every step."""
    model: str | Settings
    """For every training, whatever its config names."""
    ranks: int | None = Field(None, ge=1)
    """Processes that train, and that share each evaluation. Default: one for each visible GPU."""

    @classmethod
    def load(cls, name: str, values: Settings, changes: Settings) -> Self:
        """The recipe of a file's values and a user's changes."""
        return validate(cls, merge(values, changes), name)

    def title(self, name: str) -> str:
        """Starts the name of the default output folder."""
        return Path(name).stem

    def check_data(self) -> None:
        """Refuse data that a late step would miss. A dry run needs none."""

    @abstractmethod
    def check(self, out: Path) -> dict[str, TrainConfig]:
        """Find every mistake in the settings, before any long work. Returns each training's."""

    @abstractmethod
    def steps(self, out: Path) -> Iterator[Step]:
        """The steps before the report, in order. A dry run lists them, and runs none."""

    @abstractmethod
    def record(self) -> Settings:
        """What the output folder says of itself: the `model` that it stands for, and that model's
        `results`."""

    @classmethod
    @abstractmethod
    def report(cls, out: Path) -> str:
        """Write `report.html` and the figures from the finished folder alone. Returns a summary."""

    def train(self, stage: str, settings: Settings, given: Settings) -> Step:
        """`stage` is the config if `settings` name none. `given` has `data`, `out` and `init`."""
        config, changes = split_config(settings, stage)
        _refuse_changes_to(given, changes)
        changes = {"seed": self.seed} | merge({"model": self.model} | given, changes)
        return steps.train(config, self.ranks, changes)

    def asking(self, out: Path) -> Settings:
        """What all its evaluations and audits share."""
        return {"answers": out / "answers"} | ({"ranks": self.ranks} if self.ranks else {})

    def training(self, stage: str, settings: Settings, *, follows: bool = False) -> TrainConfig:
        """A stage's settings, as far as they are known before the earlier steps have run.

        One that `follows` another starts from it.
        """
        config, changes = split_config(settings, stage)
        _refuse_changes_to(["data", "out", "init"] if follows else ["data", "out"], changes)
        given = {"data": "", "out": "", "model": self.model}
        return load_training(config, words(merge(given, changes)))


def _refuse_changes_to(keys: Iterable[str], changes: Settings) -> None:
    for key in sorted(keys):
        if key in changes:
            raise UserError(f"The recipe sets a training's {key} itself. Leave out {key}=.")


class TwoStages(Recipe, ABC):
    captions: Settings = {}
    """The build for Stage I."""
    episodes: Settings = {}
    """The build for Stage II. With arms, each build's `config` names a data config or a table."""
    stage1: Settings | None = None
    """`config` names the training config; the other keys change it."""
    stage2: Settings = {}
    """As `stage1`."""
    evaluate: Settings = {}
    """The evaluation's settings. With arms, `config` names the suite."""


def as_class_folders(data: Path) -> Settings:
    """Makes an evaluation read a folder as its build did, where it might be taken for another."""
    is_plain = not data.is_dir() or Source.resolve(data).kind == "class_folders"
    return {} if is_plain else {"layout": {"kind": "class_folders"}}


def split_config(settings: Settings, default: str) -> tuple[str, Settings]:
    """The file or preset that a section names, and its changes to it."""
    changes = {key: value for key, value in settings.items() if key != "config"}
    return str(settings.get("config", default)), changes
