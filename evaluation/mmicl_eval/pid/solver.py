"""The BROJA decomposition of a table p(x1, x2, y), by a solver that certifies its accuracy.

Among all q with p's (x1, y) and (x2, y) marginals, it finds the largest H_q(Y | X1, X2). The
optimum has the form q = r(x1, x2) a(x1, y) b(x2, y), so a sweep is three small matrix products.
Any a and b give an upper bound, and any q rounded onto the marginals gives a lower one.
"""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import entr

from mmicl.io.errors import UserError

MAX_CELLS = 8_000_000
MAX_SWEEPS = 400_000
_TINY = 1e-100
_SWEEPS_BETWEEN_CHECKS = 25
_MOST_STRIDE = 100


class Record(Mapping[str, Any]):
    """A dataclass whose fields are also its keys."""

    def _fields(self: Any) -> dict[str, Any]:
        return asdict(self)

    def __getitem__(self, name: str) -> Any:
        return self._fields()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields())

    def __len__(self) -> int:
        return len(self._fields())


@dataclass(frozen=True)
class Decomposition(Record):
    """In bits. The four parts add up to I(X1, X2; Y)."""

    redundancy: float
    unique1: float
    unique2: float
    synergy: float
    error: float
    """No part is further than this from its true value."""


def decompose(p: ArrayLike, *, tolerance: float = 5e-5, solver: str = "fast") -> Decomposition:
    """Decompose `p[x1, x2, y]`, given as probabilities or counts. `solver` may be `cvxpy`."""
    table = _checked(p)
    if solver not in ("fast", "cvxpy"):
        raise UserError(f"Unknown solver '{solver}'. Use fast or cvxpy.")
    best, error = _solve(table, tolerance) if solver == "fast" else _solve_with_cvxpy(table)
    given1, given2 = _conditional(table.sum(1)), _conditional(table.sum(0))
    redundancy = _conditional(table.sum((0, 1))) - given1 - given2 + best
    parts = redundancy, given2 - best, given1 - best, best - _conditional(table)
    return Decomposition(*(max(float(part), 0.0) for part in (*parts, error)))


def _checked(p: ArrayLike) -> np.ndarray:
    table = np.asarray(p, dtype=float)
    if table.ndim != 3 or table.size > MAX_CELLS:
        raise UserError(f"Give a table p[x1, x2, y] of at most {MAX_CELLS:,} cells.")
    if not np.isfinite(table).all() or (table < 0).any() or not table.sum() > 0:
        raise UserError("A table must hold finite values, none negative and not all zero.")
    used = (table.sum(axes) > 0 for axes in ((1, 2), (0, 2), (0, 1)))
    return np.asarray(table[np.ix_(*used)] / table.sum())


def _conditional(joint: np.ndarray) -> float:
    """The entropy of the last axis given the others, in bits."""
    return float((entr(joint).sum() - entr(joint.sum(-1)).sum()) / np.log(2))


def _solve(p: np.ndarray, tolerance: float) -> tuple[float, float]:
    try:
        with np.errstate(over="raise", divide="raise", invalid="raise"):
            return _sweep(p, tolerance, _MOST_STRIDE)
    except FloatingPointError:  # On a rare sparse table, momentum swings ever wider.
        return _sweep(p, tolerance, 1)


def _sweep(p: np.ndarray, tolerance: float, most: int) -> tuple[float, float]:
    first, second = p.sum(1), p.sum(0)
    r, b = np.ones(p.shape[:2]), np.ones_like(second)
    lower, upper = _conditional(p), min(_conditional(first), _conditional(second))
    stride = 1.0
    before = np.ones_like(r)
    last_gap = np.inf
    for sweep in range(MAX_SWEEPS):
        if upper - lower <= tolerance:
            break
        a = first / (r @ b)
        b = second / (r.T @ a)
        growth = np.maximum(a @ b.T, _TINY)
        if sweep % _SWEEPS_BETWEEN_CHECKS == 0:
            reached = _lower_bound(r[:, :, None] * a[:, None] * b, first, second)
            bound = _upper_bound(a, b, growth, first, second)
            lower = max(lower, reached)
            upper = min(upper, bound)
            gap = bound - reached
            # Momentum pays while the gap shrinks. When it grows, the plain update takes over.
            stride, last_gap = (min(stride * 1.5 + 1, most) if gap < last_gap else 1.0), gap
        before = growth * before ** (1 - 1 / stride)
        r = np.maximum(r * before, _TINY)
    return lower, max(upper - lower, 0.0)


def _upper_bound(
    a: np.ndarray, b: np.ndarray, growth: np.ndarray, first: np.ndarray, second: np.ndarray
) -> float:
    """With each row of `a` scaled so that Σ_y a·b ≤ 1, this cross-entropy bounds the entropy."""
    logs = first * np.log2(np.maximum(a, _TINY)), second * np.log2(np.maximum(b, _TINY))
    return float(first.sum(1) @ np.log2(growth.max(1)) - logs[0].sum() - logs[1].sum())


def _lower_bound(q: np.ndarray, first: np.ndarray, second: np.ndarray) -> float:
    """Shrink q to within the marginals, and spread what is missing as a product."""
    q = q * np.minimum(first / np.maximum(q.sum(1), _TINY), 1)[:, None]
    short1, short2 = np.maximum(first - q.sum(1), 0), np.maximum(second - q.sum(0), 0)
    return _conditional(q + short1[:, None] * short2 / np.maximum(short2.sum(0), _TINY))


def _solve_with_cvxpy(p: np.ndarray) -> tuple[float, float]:
    """The same optimum as an exponential-cone programme, over the cells that can be non-zero."""
    try:
        import cvxpy
    except ImportError:
        raise UserError("solver=cvxpy needs mmicl's extra [cvxpy].") from None
    from scipy.sparse import csr_array

    first, second = p.sum(1), p.sum(0)
    x1, x2, y = np.nonzero(first[:, None] * second)

    def summing(rows: np.ndarray, columns: np.ndarray, width: int) -> tuple[Any, Any, Any]:
        keys, inverse = np.unique(rows * width + columns, return_inverse=True)
        return csr_array((np.ones(len(y)), (inverse, np.arange(len(y))))), keys, inverse

    q, scale = cvxpy.Variable(len(y), nonneg=True), len(y)
    pairs, _, pair_of = summing(x1, x2, p.shape[1])
    totals = cvxpy.Variable(pairs.shape[0])
    constraints = [totals == pairs @ q]
    for source, marginal in ((x1, first), (x2, second)):
        matrix, keys, _ = summing(source, y, p.shape[2])
        constraints.append(matrix @ q == scale * marginal.ravel()[keys])
    objective = cvxpy.Maximize(-cvxpy.sum(cvxpy.rel_entr(q, totals[pair_of])))
    problem = cvxpy.Problem(objective, constraints)
    problem.solve(solver=cvxpy.CLARABEL)
    return float(problem.value) / scale / np.log(2), float("nan")
