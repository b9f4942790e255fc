"""The settings of a build."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, SerializeAsAny, model_validator

from mmicl.episodes.fewshot import Labels, Shots, Ways
from mmicl.episodes.selection import SelectionConfig
from mmicl.io.config import Section, suggest, validate
from mmicl.layouts import Layout, find_layout
from mmicl.layouts.source import Source
from mmicl_data.build.executors import ExecutorName
from mmicl_data.build.mixing import Holdout, MixMethod

DEFAULT_SHOTS = 4
DEFAULT_DISTANCE = 6
MAX_EPISODES = 100_000_000
MAX_WORKERS = 1024
_RECURRING_PARTS = ("raven", "iconqa")
_LOCATIONS = {"path", "images", "leave_out"}


class SourceConfig(Section):
    """One source. Its layout's own keys, such as `path`, stand beside these."""

    kind: str
    """Its layout. Default: what its path is recognised as."""
    layout: SerializeAsAny[Layout]
    shots: Shots | None = None
    """Overrides the build's, even for a layout that takes no demonstrations by default."""
    selection: SelectionConfig | None = None
    """Overrides the build's."""
    weight: float = Field(1, ge=0, le=1e12)
    """Its share under `mix=weight`."""
    quota: int | None = Field(None, ge=0, le=MAX_EPISODES)
    """Its number of training episodes, under any mix."""
    leak_by: Literal["image", "row"] | None = None
    """What two splits may not share: any `image`, or all the images of a `row`. That is for puzzles
    whose panels or options recur by design. Default: `row` for RAVEN and IconQA, else `image`."""
    licence: str | None = None
    """For the data card."""
    ways: Ways = [5]
    """Classes in an N-way episode. Shots then count for each class. One value is exact in training.
    Of several, one is drawn for each episode. Those, the default, and the ways of held-out splits
    are lowered where there are too few classes."""
    labels: Labels = "names"
    """`made_up` gives the classes new words in each episode."""
    max_demonstrations: int | None = Field(None, ge=2)
    """Pairs of ways and shots that would make more are not drawn."""

    @classmethod
    def expand(cls, values: Any) -> Any:
        if not isinstance(values, dict) or "layout" in values:
            return values
        if "kind" not in values:
            if "path" not in values:
                return values
            values = values | {"kind": Source.resolve(values["path"], values).kind}
        layout = find_layout(str(values["kind"]))
        known = [*cls.model_fields.keys() - {"layout"}, *layout.model_fields]
        for key in values.keys() - known:
            raise ValueError(f"unknown key '{key}'. {suggest(str(key), known)}")
        keys = values.keys() & {"ways", "labels", "max_demonstrations"}
        if "classes" in layout.model_fields and (keys or "class_split" in values):
            values = values | {"classes": True}
        elif keys and not layout.has_classes:
            raise ValueError(
                f"{min(keys)} is only for sources of classes, and this is {values['kind']}"
            )
        theirs = {key: value for key, value in values.items() if key in layout.model_fields}
        ours = {key: value for key, value in values.items() if key not in theirs}
        return ours | {"layout": validate(layout, theirs, f"{values['kind']} source")}

    @property
    def leaks_by_row(self) -> bool:
        return self.leak_by == "row" if self.leak_by else self.kind in _RECURRING_PARTS

    @property
    def is_n_way(self) -> bool:
        return self.layout.by_class and self.layout.task in (None, "classification")


@dataclass(frozen=True)
class SettledSource:
    """A source's own settings, with what it takes from the build's."""

    name: str
    own: SourceConfig
    shots: list[int]
    """The numbers of shots to draw from."""
    exact: bool
    """Whether a shortfall of demonstrations is an error."""
    selection: SelectionConfig

    @property
    def uses_selector(self) -> bool:
        return any(self.shots) and not self.own.is_n_way


class DataConfig(Section):
    sources: dict[str, SourceConfig] = Field(min_length=1)
    """By name. `sources.NAME=null` takes one out of a preset."""
    root: str = ""
    """What the sources' paths are relative to. Default: the config file's folder."""
    shots: Shots | None = None
    """Demonstrations in an episode. One value is exact. Of several, one is drawn for each episode,
    and lowered if the source has too few. Default: up to 4; for classes, 1."""
    selection: SelectionConfig = SelectionConfig()
    mix: MixMethod = "all"
    """Shares of the training episodes: by size (`all`), by its square root, by `weight`, or by
    each source's `quota`."""
    episodes: int | None = Field(None, ge=1, le=MAX_EPISODES)
    """Training episodes, up to 100 million. Default: as many as there are training rows."""
    holdout: Holdout = Holdout()
    exclude: list[str | SourceConfig] = []
    """Evaluation sets whose images must stay out: folders, tables, data sets or sources."""
    exclude_distance: int = Field(DEFAULT_DISTANCE, ge=0, le=32)
    """Images count as the same if their 64-bit perceptual hashes differ in so few bits."""
    templates: list[str] = []
    """YAML files of more templates, by task."""
    declarations: bool = True
    """Ablation: off, images have no name and no proxy."""
    interconnected: bool = True
    """Ablation: off, a crop becomes its name and box in words, and a clip its middle frame."""
    in_context: bool = True
    """Ablation: off, there are no demonstrations."""
    on_error: Literal["stop", "skip"] = "stop"
    """`skip` lists bad rows in the data card, and goes on."""
    tokenizer: str | None = None
    """A model's preset, hub name or folder. A row that its tokenizer cannot spell is a bad row.
    Training checks its own model's answers in any case."""
    seed: int = 0
    """Decides the queries' order, demonstrations, templates and made-up labels, but no split."""
    shard_episodes: int = Field(2000, ge=1, le=10**12)
    """Episodes in a shard."""
    shard_megabytes: float = Field(128, gt=0, le=1e9)
    """Size of a media shard."""
    executor: ExecutorName = "local"
    """Where the workers run: in this machine's processes, or on Ray."""
    workers: int | None = Field(None, ge=1, le=MAX_WORKERS)
    """Default: all cores."""
    ray_address: str | None = None
    """Default: `RAY_ADDRESS`, or a new local Ray."""

    @classmethod
    def expand(cls, values: Any) -> Any:
        if not isinstance(values, dict) or not isinstance(values.get("sources"), dict):
            return values
        root = Path(str(values.get("root") or "")).expanduser()
        changed: dict[str, Any] = {
            "sources": {k: absolute(root, v) for k, v in values["sources"].items() if v is not None}
        }
        for key in ("exclude", "templates"):
            given = values.get(key) or []
            changed[key] = [
                absolute(root, item) for item in (given if isinstance(given, list) else [given])
            ]
        return values | changed

    @model_validator(mode="after")
    def _quotas_given(self) -> "DataConfig":
        for name, source in self.sources.items():
            if self.mix == "quota" and source.quota is None:
                raise ValueError(f"mix=quota needs sources.{name}.quota")
        if sum(source.quota or 0 for source in self.sources.values()) > MAX_EPISODES:
            raise ValueError(f"the quotas add up to more than {MAX_EPISODES:,} episodes")
        return self

    @model_validator(mode="after")
    def _all_have_an_effect(self) -> "DataConfig":
        for name, source in self.sources.items():
            if source.weight != 1 and self.mix != "weight":
                raise ValueError(f"sources.{name}.weight has no effect without mix=weight")
            if source.is_n_way and source.selection and source.selection.compares_samples:
                raise ValueError("N-way episodes are balanced, and take no other selection")
        if not self.exclude and self.exclude_distance != DEFAULT_DISTANCE:
            raise ValueError("exclude_distance has no effect without exclude")
        if self.ray_address and self.executor != "ray":
            raise ValueError("ray_address has no effect without executor=ray")
        if self.in_context:  # An ablation is applied over settings that it makes idle.
            self._check_demonstration_settings()
        return self

    def _check_demonstration_settings(self) -> None:
        sources = self.settled_sources()
        if any(self.shots or ()) and not any(
            own.layout.takes_demonstrations or own.shots for own in self.sources.values()
        ):
            raise ValueError(
                "shots has no effect: these layouts take demonstrations only from their own "
                f"setting, such as sources.{sources[0].name}.shots"
            )
        for source in sources:
            if source.own.labels == "made_up" and source.own.is_n_way and not any(source.shots):
                raise ValueError(f"the made-up labels of '{source.name}' need shots to show them")
            own = source.own.selection
            if own and own.compares_samples and not source.uses_selector:
                raise ValueError(f"the selection of '{source.name}' has no effect without shots")
        if self.selection.compares_samples and not any(s.uses_selector for s in sources):
            raise ValueError("selection has no effect: no source has shots, other than N-way ones")

    def settled_sources(self) -> list[SettledSource]:
        return [
            SettledSource(name, own, *self._shots_for(own), own.selection or self.selection)
            for name, own in self.sources.items()
        ]

    def _shots_for(self, source: SourceConfig) -> tuple[list[int], bool]:
        layout = source.layout
        given = source.shots or (self.shots if layout.takes_demonstrations else [0])
        if not self.in_context:
            return [0], True
        if given:
            return given, len(given) == 1
        if layout.by_class:
            return [1 if source.is_n_way else 0], False
        return [DEFAULT_SHOTS], False

    def settings(self) -> dict[str, Any]:
        """What decides the result, apart from the data itself: no paths, and no executor."""
        free = {"root", "exclude", "templates", "executor", "workers", "ray_address"}
        free |= {"tokenizer"}
        settings = self.model_dump(mode="json", exclude=free, exclude_defaults=True)
        for source in settings["sources"].values():
            source |= {k: v for k, v in source.pop("layout").items() if k not in _LOCATIONS}
        return settings


def absolute(root: Path, value: Any) -> Any:
    """A path, or a source's paths, made absolute so that every worker finds them."""
    if isinstance(value, dict):
        hub = value.get("kind") == "datasets" and not (root / str(value.get("path"))).exists()
        keys = value.keys() & (_LOCATIONS - {"path"} if hub else _LOCATIONS)
        return value | {key: absolute(root, value[key]) for key in keys}
    if isinstance(value, str) and "://" not in value:
        return os.path.abspath(root / Path(value).expanduser())  # noqa: PTH100 - keeps links
    return value
