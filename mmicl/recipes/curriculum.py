"""A curriculum: phases of training, each with its data, ways and resolution."""

from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from mmicl.api.arguments import Settings
from mmicl.episodes.fewshot import Shots, Ways
from mmicl.io.config import Section, merge, suggest
from mmicl.io.errors import UserError
from mmicl.layouts import find_layout
from mmicl.layouts.folders.class_folders import ClassFolders
from mmicl_data.build.config import absolute

GENERATED: dict[str, Settings] = {
    "rules": {"path": "rules/train/{}.jsonl", "task": "verbatim"},
    # The answers' form changes with each episode, so they are kept as they are written.
    "documents": {"path": "documents/{}.jsonl", "task": "fields", "answer_form": "text"},
}
"""How a build reads a table of each folder that a recipe can generate."""


class Phase(Section):
    """One build, and one training that starts from the phase before."""

    steps: int = Field(ge=1)
    """Updates to make. Each has episodes of its own."""
    data: dict[str, Annotated[float, Field(ge=0)]] = Field(min_length=1)
    """Each source's weight among the episodes. Ordinary questions here are replayed against
    forgetting."""
    ways: Ways = [5]
    """Classes in an episode, for the sources of classes. One value is drawn for each episode."""
    shots: Shots = [1]
    """Demonstrations of each class, likewise."""
    max_demonstrations: int | None = Field(None, ge=2)
    """Pairs of ways and shots that would make more are not drawn."""
    resolution: int | None = Field(None, ge=8)
    """The model sees at most this many pixels, squared, of an image. Default: its own number."""
    images_per_class: int | None = Field(None, ge=2)
    """Read only so many, since encoding an image can cost more than training on it."""
    train: Settings = {}
    """Changes to the recipe's `tuning`."""

    @model_validator(mode="after")
    def _can_draw(self) -> Self:
        if not self.shapes:
            raise ValueError("no pair of ways and shots is within max_demonstrations")
        if not any(self.data.values()):
            raise ValueError("every source in data has the weight 0")
        return self

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """The pairs of ways and shots that are drawn."""
        most = self.max_demonstrations
        pairs = product(self.ways, self.shots)
        return [(ways, shots) for ways, shots in pairs if most is None or ways * shots <= most]

    def sources(self, known: Mapping[str, Settings]) -> dict[str, Settings]:
        """The sources of this phase's build."""
        drawn_on = {}
        for name, weight in self.data.items():
            if name not in known:
                raise UserError(f"A phase names the source '{name}'. {suggest(name, known)}")
            layout = find_layout(str(known[name]["kind"]))
            own: Settings = {"weight": weight, "shots": [0]}
            if layout.has_classes or known[name].get("classes"):
                own |= {"ways": self.ways, "shots": self.shots, "labels": "made_up"}
                own["max_demonstrations"] = self.max_demonstrations
            if issubclass(layout, ClassFolders):
                own["images_per_class"] = self.images_per_class
            if weight:
                drawn_on[name] = own | known[name]
        return drawn_on


def by_name(phases: Any) -> Any:
    """A list of phases as a mapping by name. `phases.NAME=null` takes one out."""
    if isinstance(phases, list):
        return {f"phase{number}": phase for number, phase in enumerate(phases, 1)}
    if isinstance(phases, dict):
        return {name: phase for name, phase in phases.items() if phase is not None}
    return phases


def locate(source: Settings, data: Path, out: Path, class_split: Settings) -> Settings:
    """A recipe's source as a build takes it: with its kind, and with absolute paths."""
    own = dict(source)
    for folder, reading in GENERATED.items():
        if table := own.pop(folder, None):
            path = str(out / reading["path"].format(table))
            own = {"kind": "table"} | reading | {"path": path} | own
    own = {"kind": "class_folders"} | own
    if issubclass(layout := find_layout(str(own["kind"])), ClassFolders):
        # Validation follows what is taught, so replayed questions stay out of it.
        splits = ["train", "validation"] if layout.has_classes else ["train"]
        own = merge({"class_split": class_split, "splits": splits}, own)
    located: Settings = absolute(data, own)
    return located
