"""95% intervals and paired tests. Items that share a picture are resampled together."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

RESAMPLES = 1000
_Z = 1.959964
Measure = Callable[[np.ndarray], Mapping[str, float]]
Groups = Sequence[str] | np.ndarray
Shares = Mapping[str, np.ndarray | bool]
"""The metrics that are a percentage of some items, each with a mask of those items."""


def estimate(
    measure: Measure, groups: Groups, shares: Shares, among: np.ndarray | None = None
) -> dict[str, Any]:
    """`metrics`, and percentile bootstrap `intervals`, over the items that `among` marks.

    A share's interval is never narrower than Wilson's: alone, the bootstrap gives no width at all
    when every answer is right. A metric that these items leave undefined is left out.
    """
    rows = np.flatnonzero(np.ones(len(groups)) if among is None else among)
    names, members = np.unique(np.asarray(groups)[rows], return_inverse=True)
    rng, weights = np.random.default_rng(0), np.zeros(len(groups))

    def weighted(counts: np.ndarray) -> Mapping[str, float]:
        weights[rows] = counts[members]
        return measure(weights)

    point = {name: value for name, value in weighted(np.ones(len(names))).items() if value == value}
    draws = (rng.integers(len(names), size=len(names)) for _ in range(RESAMPLES))
    resampled = [weighted(np.bincount(draw, minlength=len(names))) for draw in draws]
    intervals = {}
    for name, value in point.items():
        with warnings.catch_warnings(action="ignore"):
            low, high = np.nanquantile([found[name] for found in resampled], [0.025, 0.975])
        if name in shares:
            counted = members[np.broadcast_to(shares[name], len(groups))[rows]]
            floor = _wilson(value / 100, len(counted) if low < high else len(set(counted)))
            low, high = min(low, 100 * floor[0]), max(high, 100 * floor[1])
        intervals[name] = [round(float(low), 6), round(float(high), 6)]
    metrics = {name: round(float(value), 6) for name, value in point.items()}
    return {"n": len(rows), "metrics": metrics, "intervals": intervals}


def _wilson(share: float, count: int) -> tuple[float, float]:
    centre, scale = share + _Z**2 / (2 * count), 1 + _Z**2 / count
    spread = _Z * math.sqrt(max(share * (1 - share), 0) / count + _Z**2 / (4 * count**2))
    return max((centre - spread) / scale, 0), min((centre + spread) / scale, 1)


def mean_percent(
    values: np.ndarray, groups: Groups, counts: np.ndarray | float = 1.0
) -> tuple[float, list[float]]:
    """The mean credit in percent, and its interval. `counts` says how much each item counts."""
    shares = {"mean": True} if values.max() <= 1 and values.min() >= 0 else {}
    found = estimate(
        lambda weights: {"mean": 100 * np.average(values, weights=weights * counts)}, groups, shares
    )
    return found["metrics"]["mean"], found["intervals"]["mean"]


@dataclass(frozen=True)
class Gain:
    """How much one condition beats another on the same items, in points."""

    points: float
    interval: tuple[float, float]
    p: float
    """One-sided: the chance of such a gain if each group's were as likely to be a loss."""


def gain(better: np.ndarray, worse: np.ndarray, groups: Groups) -> Gain:
    _, members = np.unique(groups, return_inverse=True)
    sums, sizes = np.bincount(members, better - worse), np.bincount(members)
    mean, count = sums.sum() / sizes.sum(), len(sums)
    error = math.sqrt(np.square(sums - mean * sizes).sum() * count / max(count - 1, 1))
    # With no difference seen, up to 3 in `count` groups may still differ.
    spread = _Z * error / sizes.sum() if error > 1e-9 else min(3 / count, 1)
    z = sums.sum() / math.sqrt(sums @ sums) if np.abs(sums).max() > 1e-9 else -math.inf
    interval = round(100 * float(mean - spread), 6), round(100 * float(mean + spread), 6)
    return Gain(round(100 * float(mean), 6), interval, 0.5 * math.erfc(z / math.sqrt(2)))
