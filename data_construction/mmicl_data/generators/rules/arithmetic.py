"""Operator induction and clock arithmetic: two numbers, and a hidden way to combine them."""

import math
import random
from collections.abc import Sequence
from functools import partial

from mmicl_data.generators.drawing import Point
from mmicl_data.generators.rules.canvas import Canvas
from mmicl_data.generators.rules.task import Scene, Task

_HOURS = range(1, 13)
_MIDDLE = (0.5, 0.5)


def _results(first: int, second: int, names: tuple[str, str]) -> dict[str, str]:
    """The answer under each rule. `names` are the rules that give one of the numbers itself."""
    results = {
        "sum": first + second,
        "difference": abs(first - second),
        "product": first * second,
        "larger": max(first, second),
        "smaller": min(first, second),
        "first minus second": first - second,
        "second minus first": second - first,
        names[0]: first,
        names[1]: second,
    }
    return {rule: str(result) for rule, result in results.items()}


def _expression(_rules: Sequence[str], rng: random.Random) -> Scene:
    left, right = rng.randint(1, 9), rng.randint(1, 9)
    answers = _results(left, right, ("left", "right"))
    return Scene(f"{left}-{right}", answers, partial(_paint_expression, left, right))


def _paint_expression(left: int, right: int, canvas: Canvas) -> None:
    height = canvas.rng.uniform(0.5, 0.6)
    canvas.text(canvas.near((0.2, 0.5), 0.02), height, str(left), "black")
    canvas.text(_MIDDLE, 0.3, "?", "grey")
    canvas.text(canvas.near((0.8, 0.5), 0.02), height, str(right), "black")


def _clock(_rules: Sequence[str], rng: random.Random) -> Scene:
    blue, red = rng.sample(_HOURS, 2)
    answers = _results(blue, red, ("blue", "red"))
    return Scene(f"blue{blue}-red{red}", answers, partial(_paint_clock, {blue: "blue", red: "red"}))


def _paint_clock(hands: dict[int, str], canvas: Canvas) -> None:
    x, y = centre = canvas.near(_MIDDLE, 0.01)

    def place(hour: int) -> Point:
        turn = 2 * math.pi * hour / len(_HOURS)
        return x + 0.375 * math.sin(turn), y - 0.375 * math.cos(turn)

    canvas.ring(centre, 0.485)
    for hour in _HOURS:
        if hour in hands:
            canvas.line(centre, place(hour), 0.04, hands[hour])
            canvas.figure(place(hour), 0.098, "circle", hands[hour])
            canvas.text(place(hour), 0.145, str(hour), "white")
        else:
            canvas.text(place(hour), 0.09, str(hour), "grey")
    canvas.figure(centre, 0.035, "circle", "black")


_STATED = {"sum": "What is the sum?", "difference": "What is the difference?"}

OPERATOR = Task(
    question="What is the result?",
    taught=_STATED | {"product": "What is the product?"},
    unseen=("larger", "smaller"),
    invent=_expression,
)
CLOCK = Task(
    question="What does the clock give?",
    taught=_STATED | {hand: f"What is the {hand} number?" for hand in ("blue", "red")},
    unseen=("larger", "smaller"),
    invent=_clock,
)
