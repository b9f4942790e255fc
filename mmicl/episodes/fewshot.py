"""N-way K-shot episodes, drawn in the same way for training and for evaluation."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain, islice
from typing import Annotated, Literal

import numpy as np
from pydantic import BeforeValidator, Field

from mmicl.episodes.records import Template
from mmicl.episodes.selection import Guard, Pool
from mmicl.io.config import PRESETS, as_list, read_yaml
from mmicl.io.errors import UserError, note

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
        return [names[place if place < places[name] else place + 1] for place in drawn]

    @cached_property
    def _pools(self) -> dict[str, Pool]:
        return {}

    def pool(self, name: str, guard: Guard) -> Pool:
        if name not in self._pools:
            self._pools[name] = Pool(np.asarray(self[name]), guard)
        return self._pools[name]


def draw_episode(
    members: Mapping[str, Sequence[int]],
    query: int,
    query_class: str,
    shape: tuple[int, int],
    rng: random.Random,
    guard: Guard | None = None,
) -> Draw:
    """Draw `shape` = (ways, shots) for a query. Every class needs more than `shots` members.

    For many episodes, give `members` as `Classes`. With a `guard`, no demonstration shares the
    query's group.
    """
    ways, shots = shape
    members = members if isinstance(members, Classes) else Classes(members)
    classes = [query_class, *members.others(query_class, ways - 1, rng)]
    rng.shuffle(classes)
    demonstrations = []
    for name in classes:
        drawn = [members[name][i] for i in rng.sample(range(len(members[name])), shots + 1)]
        allowed = (index for index in drawn if index != query)
        if guard:
            more = members.pool(name, guard).allowed(query, shots, rng)
            shown = list(islice(guard.filter(query, chain(allowed, more)), shots))
        else:
            shown = list(islice(allowed, shots))
        if len(shown) < shots:
            raise UserError(
                f"The class '{name}' has {len(shown)} images outside the group of a query, and "
                f"needs {shots}. Lower the shots."
            )
        demonstrations += shown
    rng.shuffle(demonstrations)
    return Draw(classes, demonstrations)
