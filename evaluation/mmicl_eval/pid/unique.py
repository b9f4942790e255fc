"""Each input's unique information, with the power to reach a verdict on a few hundred samples.

Clustering an input by itself cuts it where it varies most, which need not be where the output
depends on it. The unique parts depend only on the pairs (X1, Y) and (X2, Y), so here each input is
replaced by the cluster of Y that a probe guesses from it. Synergy does not survive that.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import entr, stdtrit

from mmicl_eval.pid import shares
from mmicl_eval.pid.probes import FOLDS, Probe, standardised
from mmicl_eval.pid.resampling import Groups
from mmicl_eval.pid.solver import Record

PARTS = ("unique1", "unique2", "redundancy")
CLUSTERINGS = 16
REDRAWS = 30
_T = float(stdtrit(REDRAWS - 1, 0.975))


@dataclass(frozen=True)
class Unique(Record):
    bits: dict[str, float]
    """Each of `PARTS`, less what a permuted output gives, and at least 0."""
    intervals: dict[str, tuple[float, float]]
    """95%, over resampling the groups."""
    entropy: float
    """Of the clustered output: the most that the parts can add up to."""
    share1: float
    interval1: tuple[float, float]
    lead_error: float
    """The standard error of the difference between the unique parts."""
    verdict: str
    reason: str


def unique_information(
    x1: np.ndarray, x2: np.ndarray, y: np.ndarray, groups: Groups, seed: int = 0
) -> Unique:
    """The mean over several clusterings of Y. No probe is asked about a group that it has seen."""
    *inputs, output = shares.checked(x1, x2, y)
    size, rng = shares.usual_clusters(len(output)), np.random.default_rng(seed)
    output = standardised(output)
    states = rng.integers(2**31, size=CLUSTERINGS).tolist()
    labels = np.array([shares.cluster(output, size, state) for state in states])
    folds = rng.permutation(groups.count)[groups.numbers] % FOLDS
    probes = [Probe(values, folds, states[0]) for values in inputs]

    def guessed(outputs: np.ndarray) -> np.ndarray:
        """[clusterings, the three variables, samples]."""
        return np.stack([*(probe.guess(outputs, size) for probe in probes), outputs], axis=1)

    def parts(clusterings: np.ndarray) -> np.ndarray:
        estimates = [shares.roughly(list(variables), size) for variables in clusterings]
        return np.asarray(
            np.mean([[getattr(each, n) for n in PARTS] for each in estimates], axis=0)
        )

    own = guessed(labels)
    seen = parts(own)
    orders = (groups.permuted(rng) for _ in range(shares.PERMUTATIONS))
    permuted = np.array([parts(guessed(labels[:, rows])) for rows in orders])
    redrawn = np.array([parts(own[..., groups.resampled(rng)]) for _ in range(REDRAWS)])
    bits = np.maximum(seen - permuted.mean(0), 0)
    margins = _T * redrawn.std(0, ddof=1)
    share, interval = _share(bits[:2], redrawn[:, :2])
    error = float(np.std(redrawn[:, 0] - redrawn[:, 1], ddof=1))
    verdict = shares.judge(
        seen[:2].sum(), permuted[:, :2].sum(1), bits[0] - bits[1], error, interval
    )
    ends = zip(np.maximum(bits - margins, 0).tolist(), (bits + margins).tolist(), strict=True)
    entropy = np.mean([entr(np.bincount(row) / len(row)).sum() for row in labels]) / np.log(2)
    return Unique(
        dict(zip(PARTS, bits.tolist(), strict=True)),
        dict(zip(PARTS, ends, strict=True)),
        float(entropy),
        share,
        interval,
        error,
        *verdict,
    )


def _share(unique: np.ndarray, redrawn: np.ndarray) -> tuple[float, tuple[float, float]]:
    """The first's share, with Fieller's interval, which is 0 to 1 for a ratio of noise."""
    if not unique.any():
        return 0.5, (0.0, 1.0)
    share = float(unique[0] / unique.sum())
    tried = np.append(np.linspace(0, 1, 201), share)
    weights = np.array([1 - tried, -tried])
    fitting = tried[np.abs(unique @ weights) <= _T * (redrawn @ weights).std(0, ddof=1) + 1e-9]
    return share, (float(fitting.min()), float(fitting.max()))
