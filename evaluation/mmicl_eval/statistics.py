"""Means with 95% intervals, resampling whole groups where questions share a picture."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

RESAMPLES = 2000
_Z = 1.959964


@dataclass(frozen=True)
class Estimate:
    mean: float
    low: float
    high: float


def proportion(hits: Sequence[bool], groups: Sequence[str]) -> Estimate:
    """A percentile bootstrap over groups, never narrower than Wilson's interval.

    Alone, the bootstrap gives no width at all when every answer is right.
    """
    values = np.asarray(hits, dtype=float)
    _, members = np.unique(groups, return_inverse=True)
    sums, sizes = np.bincount(members, values), np.bincount(members)
    rng = np.random.default_rng(0)
    draws = (rng.integers(len(sums), size=len(sums)) for _ in range(RESAMPLES))
    low, high = np.quantile(
        [sums[draw].sum() / sizes[draw].sum() for draw in draws], [0.025, 0.975]
    )
    mean, count = float(values.mean()), len(values)
    centre = mean + _Z**2 / (2 * count)
    spread = _Z * (mean * (1 - mean) / count + _Z**2 / (4 * count**2)) ** 0.5
    scale = 1 + _Z**2 / count
    low, high = (
        min(float(low), (centre - spread) / scale),
        max(float(high), (centre + spread) / scale),
    )
    return Estimate(mean, max(low, 0.0), min(high, 1.0))
