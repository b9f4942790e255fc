"""95% intervals and paired tests.

Items are not independent. Those that share an image are resampled together, and so are those that
share a draw of demonstrations.
"""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from scipy.special import stdtr, stdtrit

RESAMPLES = 1000
_Z = 1.959964
_NOTHING = 1e-9
Measure = Callable[[np.ndarray], Mapping[str, float]]
Groups = Sequence[str] | np.ndarray
"""Each item's image. Or a row for each item: its image, then its draw in each run, or ""."""
Shares = Mapping[str, np.ndarray | bool]
"""The metrics that are a percentage of some items, each with a mask of those items."""


def _numbered(names: np.ndarray) -> np.ndarray:
    return np.asarray(np.unique(names, return_inverse=True)[1], dtype=np.int64)


class _Clusters:
    """The ways in which some items belong together, each as a number for every item."""

    def __init__(self, groups: Groups) -> None:
        images, *runs = np.asarray(groups).reshape(len(groups), -1).T
        self.images, counted = _numbered(images), []
        for names in runs:
            if (drawn := names != "").any():
                sizes = np.bincount(_numbered(names[drawn]))
                count = round(sizes.sum() ** 2 / (sizes @ sizes))  # Uneven draws count as fewer.
                counted.append((count, _numbered(np.where(drawn, _numbered(names), ~self.images))))
        counted.sort(key=lambda pair: pair[0])
        self.draws = [members for _, members in counted]
        self.count: int = counted[0][0] if counted else int(self.images.max()) + 1
        """The draws of the run with the fewest, or else the images."""
        self.critical = float(stdtrit(max(self.count - 1, 1), 0.975))

    def variance(self, of: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """`of` gives the variance if only one kind of cluster mattered.

        To that between draws is added what images, and other runs' draws, share across them.
        """
        if not self.draws:
            return of(self.images)
        main, *others = self.draws

        def split(members: np.ndarray) -> np.ndarray:
            return _numbered(members * len(main) + main)

        total = np.maximum(of(main), of(split(self.images)))
        for members in (self.images, *others):
            total = total + np.maximum(of(members) - of(split(members)), 0)
        return np.asarray(total)


class _Bootstrap:
    """A measure over the items that `among` marks, without metrics that they leave undefined."""

    def __init__(self, measure: Measure, groups: Groups, among: np.ndarray | None = None) -> None:
        self.rows = np.flatnonzero(np.ones(len(groups)) if among is None else among)
        self.clusters = _Clusters(np.asarray(groups)[self.rows])
        self._measure, self._weights = measure, np.zeros(len(groups))
        metrics = self._at(1.0)
        self.point = {name: value for name, value in metrics.items() if not np.isnan(value)}
        self._resampled = cache(self._resample)

    def _at(self, weights: np.ndarray | float) -> Mapping[str, float]:
        self._weights[self.rows] = weights
        return self._measure(self._weights)

    def _resample(self, key: bytes) -> np.ndarray:
        members, rng = np.frombuffer(key, np.int64), np.random.default_rng(0)
        count = members.max() + 1
        picks = (rng.integers(count, size=count) for _ in range(RESAMPLES))
        resampled = (self._at(np.bincount(pick, minlength=count)[members]) for pick in picks)
        return np.array(
            [[metrics[name] for name in self.point] for metrics in resampled], dtype=float
        )

    def percentiles(self) -> dict[str, list[float]]:
        with warnings.catch_warnings(action="ignore"):
            resampled = self._resampled(self.clusters.images.tobytes())
            bounds = [np.nanquantile(column, [0.025, 0.975]).tolist() for column in resampled.T]
        return dict(zip(self.point, bounds, strict=True))

    def margins(self) -> dict[str, float]:
        """Student's t times each standard error. It is 0 where the clusters show no spread."""

        def variance(members: np.ndarray) -> np.ndarray:
            count = members.max() + 1
            with warnings.catch_warnings(action="ignore"):
                variances = np.nanvar(self._resampled(members.tobytes()), axis=0)
            return np.asarray(np.nan_to_num(variances) * count / max(count - 1, 1))

        if self.clusters.count <= 1:
            return dict.fromkeys(self.point, 0.0)
        errors = np.sqrt(self.clusters.variance(variance))
        margins = np.where(errors > _NOTHING, self.clusters.critical * errors, 0.0)
        return dict(zip(self.point, margins.tolist(), strict=True))

    def result(self, intervals: Mapping[str, Sequence[float]]) -> dict[str, Any]:
        return {
            "n": len(self.rows),
            "metrics": {name: _rounded(value) for name, value in self.point.items()},
            "intervals": {name: [*map(_rounded, pair)] for name, pair in intervals.items()},
        }


def _rounded(value: float) -> float:
    return round(float(value), 6) + 0.0  # Never -0.


def estimate(
    measure: Measure, groups: Groups, shares: Shares, among: np.ndarray | None = None
) -> dict[str, Any]:
    """`metrics`, and percentile bootstrap `intervals`, over the items that `among` marks.

    A share's interval is never narrower than Wilson's: alone, the bootstrap gives no width at all
    when every answer is right. Draws of demonstrations, being few, widen it by Student's t.
    """
    bootstrap = _Bootstrap(measure, groups, among)
    clusters, intervals = bootstrap.clusters, bootstrap.percentiles()
    margins = bootstrap.margins() if clusters.draws else {}
    for name, value in bootstrap.point.items():
        low, high = bounds = intervals[name]
        if name in shares:
            counted = clusters.images[np.broadcast_to(shares[name], len(groups))[bootstrap.rows]]
            bounds += _wilson(value, len(counted) if low < high else len(set(counted)))
        if name in margins and name in shares:
            # As many independent items would be as sure. At worst, a whole draw counts as one.
            worth = value * (100 - value) * (_Z / margins[name]) ** 2 if margins[name] else 0
            bounds += _wilson(value, max(worth, clusters.count))
        elif name in margins:
            margin = margins[name] or abs(value) * min(3 / clusters.count, 1)
            bounds += [value - margin, value + margin]
        intervals[name] = [min(bounds), max(bounds)]
    return bootstrap.result(intervals)


def _wilson(percent: float, count: float) -> list[float]:
    share = percent / 100
    centre, scale = share + _Z**2 / (2 * count), 1 + _Z**2 / count
    spread = _Z * math.sqrt(max(share * (1 - share), 0) / count + _Z**2 / (4 * count**2))
    return [100 * max((centre - spread) / scale, 0), 100 * min((centre + spread) / scale, 1)]


def _mean(values: np.ndarray, counts: np.ndarray | float) -> Measure:
    def measure(weights: np.ndarray) -> dict[str, float]:
        weights = weights * counts
        return {"mean": 100 * ((values * weights).sum() / weights.sum())}

    return measure


def _is_share(*columns: np.ndarray) -> Shares:
    return {"mean": True} if all(c.min() >= 0 and c.max() <= 1 for c in columns) else {}


def mean_percent(
    values: np.ndarray, groups: Groups, counts: np.ndarray | float = 1.0
) -> tuple[float, list[float]]:
    """The mean credit in percent, and its interval. `counts` says how much each item counts."""
    # Wilson's interval would take an answer of several fields for one that is right or wrong.
    has_parts = np.max(counts) > 1 and not np.isin(values, (0, 1)).all()
    mean = estimate(_mean(values, counts), groups, {} if has_parts else _is_share(values))
    return mean["metrics"]["mean"], mean["intervals"]["mean"]


def difference(
    first: Measure,
    second: Measure,
    groups: Groups,
    shares: Shares,
    among: np.ndarray | None = None,
    *,
    alike: bool,
) -> dict[str, Any]:
    """The second's `metrics` minus the first's, with `intervals`: the method of every comparison.

    An interval is Student's t times the paired bootstrap's standard error. What was not seen may
    yet be true of 3 in as many clusters as there are, so a share's is at least that wide. Only
    where the two are `alike`, with the same credit for each item, may it have no width.
    """

    def gap(weights: np.ndarray) -> dict[str, float]:
        before = first(weights)
        return {name: value - before[name] for name, value in second(weights).items()}

    bootstrap, intervals = _Bootstrap(gap, groups, among), {}
    clusters = bootstrap.clusters
    for name, margin in bootstrap.margins().items():
        value, limit = bootstrap.point[name], 100 if name in shares else math.inf
        count = clusters.images.max() + 1 if margin else clusters.count
        if name in shares and (margin or abs(value) > _NOTHING or not alike):
            margin = max(margin, 300 / count)
        elif not margin:
            whole = first(np.ones(len(groups)) * (True if among is None else among))[name]
            margin = 3 / count * max(abs(value), 0 if alike else abs(whole))
        intervals[name] = [max(value - margin, -limit), min(value + margin, limit)]
    return bootstrap.result(intervals)


def p_value(gains: np.ndarray, groups: Groups) -> float:
    """One-sided: the chance of such gains if each cluster's were as likely to be a loss."""
    clusters = _Clusters(groups)
    sums = np.bincount(clusters.images, gains)
    if np.abs(sums).max() <= _NOTHING:
        return 1.0
    p = 0.5 * math.erfc(sums.sum() / math.sqrt(2 * sums @ sums))
    if not clusters.draws:
        return p

    def variance(members: np.ndarray) -> np.ndarray:
        spread = np.bincount(members, gains - gains.mean())
        return np.asarray(spread @ spread * len(spread) / max(len(spread) - 1, 1))

    error = math.sqrt(clusters.variance(variance))
    if clusters.count == 1 or error <= _NOTHING:
        return max(p, math.ldexp(1, -clusters.count))
    return max(p, float(stdtr(clusters.count - 1, -gains.sum() / error)))


@dataclass(frozen=True)
class Gain:
    """How much one condition beats another on the same items, in points."""

    points: float
    interval: tuple[float, float]
    p: float
    """One-sided."""


def gain(
    better: np.ndarray, worse: np.ndarray, groups: Groups, counts: np.ndarray | float = 1.0
) -> Gain:
    """The `difference` of two mean credits. `counts` says how much each item counts."""
    means = (_mean(worse, counts), _mean(better, counts))
    alike = np.allclose(better, worse)
    gained = difference(*means, groups, _is_share(better, worse), alike=alike)
    low, high = gained["intervals"]["mean"]
    return Gain(gained["metrics"]["mean"], (low, high), p_value((better - worse) * counts, groups))


def count_draws(groups: Groups) -> int:
    """How many draws of demonstrations the intervals rest on: 0 if no queries share one."""
    clusters = _Clusters(groups)
    return clusters.count if clusters.draws else 0
