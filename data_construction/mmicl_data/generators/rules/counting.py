"""Counting: discs of three colours, of which one hidden colour counts."""

import random
from collections.abc import Sequence
from functools import partial

from mmicl_data.generators.rules.canvas import Canvas
from mmicl_data.generators.rules.task import Scene, Task

_TAUGHT, _UNSEEN = ("red", "green", "blue"), ("yellow", "purple")
_COUNTS = range(4)
_ACROSS = 4


def _discs(rules: Sequence[str], rng: random.Random) -> Scene:
    """No two of the three colours have the same count."""
    colours = [*rules, *rng.sample(_TAUGHT, 3 - len(rules))]
    counts = dict(zip(colours, rng.sample(_COUNTS, 3), strict=True))
    cells = [colour for colour, count in counts.items() for _ in range(count)]
    cells = rng.sample(cells + [""] * (_ACROSS**2 - len(cells)), _ACROSS**2)
    present = [count for count in counts.values() if count]
    answers = dict.fromkeys(_TAUGHT + _UNSEEN, 0) | counts
    answers |= {"all": sum(present), "colours": len(present)}
    answers |= {"commonest": max(present), "rarest": min(present)}
    name = "".join(colour[:1] or "o" for colour in cells)
    return Scene(name, {rule: str(n) for rule, n in answers.items()}, partial(_paint, cells))


def _paint(cells: Sequence[str], canvas: Canvas) -> None:
    for number, colour in enumerate(cells):
        if colour:
            row, column = divmod(number, _ACROSS)
            centre = (column + 0.5) / _ACROSS, (row + 0.5) / _ACROSS
            canvas.figure(canvas.near(centre, 0.01), 0.105, "circle", colour)


COUNTING = Task(
    question="How many?",
    taught={colour: f"How many are {colour}?" for colour in _TAUGHT},
    unseen=_UNSEEN,
    invent=_discs,
    options=tuple(map(str, _COUNTS)),
)
