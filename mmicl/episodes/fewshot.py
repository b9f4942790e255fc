"""N-way K-shot episodes, drawn in the same way for training and for evaluation."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from mmicl.config import PRESETS, as_list, read_yaml
from mmicl.episodes.records import Template
from mmicl.errors import UserError, note

Labels = Literal["names", "made_up"]
Ways = Annotated[
    list[Annotated[int, Field(ge=2, le=1000)]], BeforeValidator(as_list), Field(min_length=1)
]
Shots = Annotated[
    list[Annotated[int, Field(ge=0, le=1000)]], BeforeValidator(as_list), Field(min_length=1)
]

# A declaration, a label and a full stop. With made-up labels an instruction adds only cost.
TERSE = Template("", after_image="", after_answer=".")


@cache
def label_words(split: str) -> tuple[str, ...]:
    """Words for made-up labels. The splits share none, so a test label was never a target."""
    return tuple(read_yaml(PRESETS / "labels.yaml")[split].split())


def made_up_labels(classes: Sequence[str], split: str, rng: random.Random) -> dict[str, str]:
    """A fresh word for each class, none of them the name of one of the classes."""
    taken = {name.lower() for name in classes}
    words = [word for word in label_words(split) if word not in taken]
    if len(classes) > len(words):
        raise UserError(
            f"Made-up labels serve at most {len(words)} classes in one {split} episode."
        )
    return dict(zip(classes, rng.sample(words, len(classes)), strict=True))


def lower_ways(ways: Sequence[int], classes: int, split: str) -> list[int]:
    """The numbers of ways that this many classes allow. Says so when it lowers one."""
    if classes < 2:
        raise UserError(
            f"The {split} split has {classes} classes, and an episode needs at least 2."
        )
    if max(ways) > classes:
        note(
            f"The {split} split has only {classes} classes: lowering {max(ways)} ways to {classes}."
        )
    return [min(count, classes) for count in ways]


@dataclass(frozen=True)
class Draw:
    """The classes of one episode and its demonstrations, both in random order."""

    classes: list[str]
    demonstrations: list[int]


class Classes(dict[str, Sequence[int]]):
    """Each class's members, which must not change. Others are drawn without listing them all."""

    @cached_property
    def _order(self) -> tuple[list[str], dict[str, int]]:
        return list(self), {name: place for place, name in enumerate(self)}

    def others(self, name: str, count: int, rng: random.Random) -> list[str]:
        names, places = self._order
        drawn = rng.sample(range(len(names) - 1), count)
        return [names[place + (place >= places[name])] for place in drawn]


def draw_episode(
    members: Mapping[str, Sequence[int]],
    query: int,
    query_class: str,
    shape: tuple[int, int],
    rng: random.Random,
) -> Draw:
    """Draw `shape` = (ways, shots) for a query. Every class needs more than `shots` members.

    For many episodes, give `members` as `Classes`.
    """
    ways, shots = shape
    members = members if isinstance(members, Classes) else Classes(members)
    classes = [query_class, *members.others(query_class, ways - 1, rng)]
    rng.shuffle(classes)
    demonstrations = []
    for name in classes:
        drawn = [members[name][i] for i in rng.sample(range(len(members[name])), shots + 1)]
        demonstrations += [index for index in drawn if index != query][:shots]
    rng.shuffle(demonstrations)
    return Draw(classes, demonstrations)
