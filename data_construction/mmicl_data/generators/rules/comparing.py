"""Outlier detection and same-or-different: figures, compared in one hidden respect."""

import random
from collections.abc import Mapping, Sequence
from functools import partial

from mmicl_data.generators.drawing import COLOURS, Point
from mmicl_data.generators.rules.canvas import Canvas
from mmicl_data.generators.rules.task import Scene, Task
from mmicl_data.generators.wording import YES_NO

Look = dict[str, str]
"""A figure's value in each respect."""

_RADII = {"big": 0.22, "small": 0.115}
_VALUES = {
    "colour": tuple(COLOURS),
    "shape": ("circle", "square", "triangle", "star"),
    "size": tuple(_RADII),
    "pattern": ("plain", "striped"),
    "ground": ("light", "dark"),
}
_TAUGHT, _UNSEEN = ("colour", "shape", "size"), ("pattern", "ground")
_CORNERS = {
    "top left": (0.25, 0.25),
    "top right": (0.75, 0.25),
    "bottom left": (0.25, 0.75),
    "bottom right": (0.75, 0.75),
}
_SIDES = ((0.25, 0.5), (0.75, 0.5))


def _start(rules: Sequence[str], rng: random.Random) -> tuple[list[str], Look]:
    """Three respects for a scene to vary in, and the look that it starts from."""
    varied = [*rules, *_TAUGHT][:3]
    free = {*varied, "shape"}
    return varied, {key: rng.choice(vs) if key in free else vs[0] for key, vs in _VALUES.items()}


def _changed(look: Look, respects: Sequence[str], rng: random.Random) -> Look:
    return look | {key: rng.choice([v for v in _VALUES[key] if v != look[key]]) for key in respects}


def _scene(figures: Mapping[Point, Look], answers: Mapping[str, str]) -> Scene:
    name = "_".join("-".join(look.values()) for look in figures.values())
    return Scene(name, answers, partial(_paint, figures))


def _paint(figures: Mapping[Point, Look], canvas: Canvas) -> None:
    for centre, look in figures.items():
        if look["ground"] == "dark":
            canvas.tile(centre, 0.245, "black")
        place, radius = canvas.near(centre, 0.015), _RADII[look["size"]]
        striped = look["pattern"] == "striped"
        canvas.figure(place, radius, look["shape"], look["colour"], striped=striped)


def _outliers(rules: Sequence[str], rng: random.Random) -> Scene:
    """Four figures. Three of them are each the odd one in another respect."""
    varied, usual = _start(rules, rng)
    odd = dict(zip(varied, rng.sample(list(_CORNERS), len(varied)), strict=True))
    looks = {corner: _changed(usual, [respect], rng) for respect, corner in odd.items()}
    return _scene({centre: looks.get(corner, usual) for corner, centre in _CORNERS.items()}, odd)


def _pair(rules: Sequence[str], rng: random.Random) -> Scene:
    """Two figures that differ in one or two respects."""
    varied, left = _start(rules, rng)
    right = _changed(left, rng.sample(varied, rng.randint(1, 2)), rng)
    answers = {respect: YES_NO[left[respect] != right[respect]] for respect in _VALUES}
    answers |= {f"other {respect}": YES_NO[left[respect] == right[respect]] for respect in _VALUES}
    return _scene(dict(zip(_SIDES, (left, right), strict=True)), answers)


OUTLIER = Task(
    question="Where is the odd one?",
    taught={respect: f"Where is the odd {respect}?" for respect in _TAUGHT},
    unseen=_UNSEEN,
    invent=_outliers,
    options=tuple(_CORNERS),
)
SAME = Task(
    question="Do they match?",
    taught={respect: f"Do they match in {respect}?" for respect in _TAUGHT},
    unseen=_UNSEEN,
    invent=_pair,
    options=YES_NO,
    too_alike=3,
)
