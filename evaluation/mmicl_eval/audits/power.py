"""What an audit can detect four times in five: beforehand from its size, then from its data."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from scipy.special import ndtri, stdtrit

from mmicl.io.errors import note
from mmicl_eval.metrics.statistics import count_draws
from mmicl_eval.pid.shares import CLEAR
from mmicl_eval.pid.unique import Unique

POWER = 0.8
_LEAD = CLEAR + float(ndtri(POWER))
_DISAGREEING = 0.5
"""Two conditions that are right independently, and half the time, differ on this many questions."""


def _independent(groups: np.ndarray) -> float:
    """What the questions are worth if those that share an image, or a draw, are answered alike."""
    sizes = np.unique(groups.reshape(len(groups), -1)[:, 0], return_counts=True)[1]
    worth = float(sizes.sum() ** 2 / (sizes @ sizes))
    return min(worth, count_draws(groups) or worth)


def _errors(level: float, count: float) -> float:
    """How many standard errors an effect must be, for a one-sided test at `level` to find it."""
    freedom = max(count - 1, 1)
    return float(stdtrit(freedom, 1 - level) + stdtrit(freedom, POWER))


def plan_scores(groups: np.ndarray, level: float) -> dict[str, Any]:
    """Say what difference in accuracy these questions can show, before a model is loaded."""

    def points(count: float) -> float:
        return min(100 * _errors(level, count) * math.sqrt(_DISAGREEING / count), 100)

    return _announce(groups, points, 10, "points", "If answers are only right or wrong, ")


def plan_information(groups: np.ndarray) -> dict[str, Any]:
    """Say what lead in unique information these questions can show, before a model is loaded.

    From N samples, a mutual information of I nats has a variance of about 2I/N.
    """
    return _announce(groups, lambda count: 2 * _LEAD**2 / math.log(2) / count, 0.2, "bits")


def _announce(
    groups: np.ndarray, least: Callable[[float], float], effect: float, unit: str, premise: str = ""
) -> dict[str, Any]:
    """`least` gives the least effect that so many independent questions detect."""
    needed = next(count for count in range(10, 10**6, 10) if least(count) <= effect)
    expected = [round(least(count), 6) for count in (len(groups), _independent(groups))]
    best, worst = (_amount(value, unit) for value in expected)
    shared = "" if worst == best else f", or {worst} if those that share images are answered alike"
    note(
        f"{premise}{len(groups):,} questions can detect a difference of about {best}{shared}. "
        f"One of {effect:g} {unit} needs {needed:,} questions, each on its own image."
    )
    return {"unit": unit, "expected": expected, "effect": effect, "needed": needed}


def _amount(value: float, unit: str) -> str:
    return f"{value:.{2 if unit == 'bits' else 0}f} {unit}"


def _reached(plan: dict[str, Any], least: float) -> dict[str, Any]:
    text = f"A difference of {_amount(least, plan['unit'])} would have been found four times in "
    text += "five. Detecting half as much takes up to four times the images."
    return plan | {"detectable": round(least, 6), "text": text}


def of_scores(
    plan: dict[str, Any],
    gains: Mapping[str, Mapping[str, Any]],
    groups: np.ndarray,
    level: float,
    parts: float = 1,
) -> dict[str, Any]:
    """The plan, and what the noisiest of the verdict's paired differences could detect.

    An answer has so many `parts`, such as fields, of which one can change alone.
    """
    count = count_draws(groups) or len(np.unique(groups.reshape(len(groups), -1)[:, 0]))
    margin = max(abs(end - gain["points"]) for gain in gains.values() for end in gain["interval"])
    error = margin / float(stdtrit(max(count - 1, 1), 0.975))
    errors = _errors(level, count)
    fewest = 100 * errors**2 / count / parts  # Even with no noise, so many answers must change.
    return _reached(plan, min(max(errors * error, fewest), 100))


def of_information(plan: dict[str, Any], unique: Unique) -> dict[str, Any]:
    """The plan, and the lead that this sample could detect. A lead brings noise of its own."""
    return _reached(plan, max(_LEAD * unique.lead_error, plan["expected"][0]))
