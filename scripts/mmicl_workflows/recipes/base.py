"""What all recipes have: settings for each command, and their spelling as its arguments."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import Field

from mmicl.config import Section, merge
from mmicl.training.config import TrainConfig, load_training

Settings = dict[str, Any]
Command = list[str]


class Recipe(Section, ABC):
    """Each section holds `key=value` settings for one command."""

    data: str | None = None
    """For quickstart, class folders; by default, generated scenes. With arms, the folder that
    holds the data sets."""
    seed: int = 0
    model: str | Settings
    """For both stages, whatever their configs name."""
    ranks: int = Field(1, ge=1)
    captions: Settings = {}
    """The build for Stage I."""
    episodes: Settings = {}
    """The build for Stage II. With arms, each build's `config` names a data config or a table."""
    stage1: Settings | None = None
    """`config` names the training config; the other keys change it."""
    stage2: Settings = {}
    evaluate: Settings = {}
    """With arms, `config` names the suite."""

    def check_data(self) -> None:
        """Refuse data that a late step would miss. A dry run needs none."""

    @abstractmethod
    def check(self, out: Path) -> dict[str, TrainConfig]:
        """Find every mistake in the settings, before any long work. Returns each training's."""

    @abstractmethod
    def commands(self, out: Path) -> Iterator[Command]: ...

    @abstractmethod
    def record(self) -> Settings:
        """What the output folder says of itself: the `model` that it stands for, and that model's
        `results`."""

    def train(self, stage: str, settings: Settings, given: Settings) -> Command:
        config, changes = split_config(settings, stage)
        changes = {"seed": self.seed} | merge({"model": self.model} | given, changes)
        return ["train", "--config", config, "--ranks", str(self.ranks), *words(changes)]

    def training(self, stage: str, settings: Settings) -> TrainConfig:
        """A stage's settings, as far as they are known before the earlier steps have run."""
        config, changes = split_config(settings, stage)
        given = {"data": "", "out": "", "model": self.model}
        return load_training(config, words(merge(given, changes)))


def split_config(settings: Settings, default: str) -> tuple[str, Settings]:
    """The file or preset that a section names, and its changes to it."""
    changes = {key: value for key, value in settings.items() if key != "config"}
    return str(settings.get("config", default)), changes


def places(model: Path, data: Path | str, out: Path) -> list[str]:
    """The options of an evaluation or an audit."""
    return ["--model", str(model), "--data", str(data), "--out", str(out)]


def words(settings: Mapping[str, Any], prefix: str = "") -> list[str]:
    found = []
    for key, value in settings.items():
        if isinstance(value, dict):
            found += words(value, f"{prefix}{key}.")
        elif isinstance(value, list) and value and all(isinstance(item, int) for item in value):
            found.append(f"{prefix}{key}={','.join(map(str, value))}")
        else:
            text = value if isinstance(value, str | Path) else json.dumps(value)
            found.append(f"{prefix}{key}={text}")
    return found
