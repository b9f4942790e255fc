"""What a rule task consists of: its rules, its one question, and a way to invent scenes."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from mmicl_data.generators.rules.canvas import Canvas


@dataclass(frozen=True)
class Scene:
    """What an image shows. One scene may be drawn several times."""

    name: str
    """Says all that it shows, and starts the names of its files."""
    answers: Mapping[str, str]
    """Under each rule. Rules that are never asked are here too, for demonstrations to exclude."""
    paint: Callable[[Canvas], None]


@dataclass(frozen=True)
class Task:
    question: str
    """The same under every rule."""
    taught: Mapping[str, str]
    """Training's rules by name, each with a question that states it."""
    unseen: tuple[str, ...]
    """The rules that only the test asks."""
    invent: Callable[[Sequence[str], random.Random], Scene]
    """Makes a random scene to ask under these rules."""
    options: tuple[str, ...] = ()
    """Every possible answer, if they are few."""
    too_alike: int = 2
    """An image that answers like the query under this many rules is not shown with its answer,
    which could then be copied without knowing the rule."""
