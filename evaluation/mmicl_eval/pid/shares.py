"""The published pipeline, from vectors to each input's share, and whether it can be trusted."""

import math
import warnings
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from mmicl.io.errors import UserError
from mmicl_eval.pid.resampling import Groups
from mmicl_eval.pid.solver import Decomposition, Record, decompose

MIN_SAMPLES = 50
REDRAWS = 10
PERMUTATIONS = 20
_T = 2.262  # Student's 97.5% point for REDRAWS - 1 degrees of freedom.
CLEAR = 3.5  # Standard deviations by which a figure must stand out from its noise.
_ROUGH = 5e-4  # Bits. Resampled tables need no more.


@dataclass(frozen=True)
class Contributions(Record):
    share1: float
    """The published score: U1 / (U1 + U2 + 10⁻⁶)."""
    share2: float
    verdict: str
    """`x1`, `x2`, `balanced` or `undetermined`."""
    reason: str
    interval1: tuple[float, float]
    """95%, for `share1`, over resampling and clustering anew."""
    parts: Decomposition
    null: Decomposition
    """The mean with Y permuted: what sampling alone gives."""
    clusters: int


def _checked(name: str, values: ArrayLike, count: int | None = None) -> np.ndarray:
    array = np.asarray(values, dtype=float)
    if array.ndim not in (1, 2) or len(array) != (count or len(array)):
        raise UserError(f"{name} must have the shape (N, d), with the same N for all three.")
    if len(array) < MIN_SAMPLES:
        raise UserError(f"{len(array)} samples are too few to decompose: {MIN_SAMPLES} are needed.")
    if not np.isfinite(array).all():
        raise UserError(f"{name} has values that are not finite, so it cannot be clustered.")
    return array.reshape(len(array), -1)


def checked(x1: ArrayLike, x2: ArrayLike, y: ArrayLike) -> list[np.ndarray]:
    output = _checked("y", y)
    return [_checked("x1", x1, len(output)), _checked("x2", x2, len(output)), output]


def usual_clusters(samples: int) -> int:
    return round(math.cbrt(samples))


def cluster(values: np.ndarray, count: int, seed: int) -> np.ndarray:
    from sklearn.cluster import KMeans

    with warnings.catch_warnings(action="ignore"):  # There may be fewer distinct points.
        return np.asarray(KMeans(count, n_init=1, random_state=seed).fit_predict(values))


def _count(labels: list[np.ndarray], size: int) -> np.ndarray:
    cells = np.ravel_multi_index(labels, (size,) * 3)
    return np.bincount(cells, minlength=size**3).reshape(size, size, size)


def roughly(labels: list[np.ndarray], size: int) -> Decomposition:
    return decompose(_count(labels, size), tolerance=_ROUGH)


def _share(parts: Decomposition) -> float:
    return parts.unique1 / (parts.unique1 + parts.unique2 + 1e-6)


def contributions(
    x1: ArrayLike, x2: ArrayLike, y: ArrayLike, seed: int = 0, *, clusters: int | None = None
) -> Contributions:
    """Cluster each of the three apart, into N^(1/3) clusters by default, and decompose."""
    x1, x2, y = checked(x1, x2, y)
    return grouped_contributions(x1, x2, y, Groups(range(len(y))), seed, clusters)


def grouped_contributions(
    x1: np.ndarray,
    x2: np.ndarray,
    y: np.ndarray,
    groups: Groups,
    seed: int = 0,
    clusters: int | None = None,
) -> Contributions:
    """The same, with an interval and a null that keep each group of samples whole."""
    arrays = checked(x1, x2, y)
    size, rng = clusters or usual_clusters(len(y)), np.random.default_rng(seed)
    if not 2 <= size <= len(y) // 2:
        raise UserError(f"{len(y)} samples cannot fill {size} clusters.")

    def labels(rows: np.ndarray | slice) -> list[np.ndarray]:
        state = int(rng.integers(2**31))
        return [cluster(array[rows], size, state) for array in arrays]

    own = labels(slice(None))
    parts = decompose(_count(own, size))
    redrawn = [roughly(labels(groups.resampled(rng)), size) for _ in range(REDRAWS)]
    permuted = [
        roughly([*own[:2], own[2][groups.permuted(rng)]], size) for _ in range(PERMUTATIONS)
    ]
    share = _share(parts)
    spread = _T * float(np.std([*map(_share, redrawn)], ddof=1))
    interval = max(share - spread, 0.0), min(share + spread, 1.0)
    constant = [name for name, each in zip(("x1", "x2", "y"), own, strict=True) if not each.any()]
    verdict, reason = judge(
        parts.unique1 + parts.unique2,
        np.array([each.unique1 + each.unique2 for each in permuted]),
        parts.unique1 - parts.unique2,
        float(np.std([each.unique1 - each.unique2 for each in redrawn], ddof=1)),
        interval,
    )
    if constant:
        verdict, reason = "undetermined", f"{constant[0]} is constant"
    null = Decomposition(*np.mean([list(each.values()) for each in permuted], axis=0).tolist())
    other = parts.unique2 / (parts.unique1 + parts.unique2 + 1e-6)
    return Contributions(share, other, verdict, reason, interval, parts, null, size)


def judge(
    total: float, permuted: np.ndarray, lead: float, error: float, interval: tuple[float, float]
) -> tuple[str, str]:
    """The verdict and its reason.

    `total` is the sum of the unique parts, and `permuted` has it for each permuted output. `lead`
    is X1's part less X2's, with its standard `error`. `interval` is that of X1's share.
    """
    if total <= permuted.mean() + CLEAR * permuted.std(ddof=1) + 2 * _ROUGH:
        return "undetermined", "the unique information is no more than a permuted output gives"
    if abs(lead) > CLEAR * error and (interval[0] > 0.6 or interval[1] < 0.4):
        return "x1" if lead > 0 else "x2", "its lead holds over resampling"
    if interval[0] > 0.25 and interval[1] < 0.75:
        return "balanced", "each input has at least a quarter of the unique information"
    return "undetermined", "the share moves too much with the sample"
