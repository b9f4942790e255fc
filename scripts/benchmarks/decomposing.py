"""The PID solver against CVXPY, and how often a verdict is false or missed.

python scripts/benchmarks/decomposing.py
"""

import time

import numpy as np

from mmicl_eval.pid import contributions, decompose
from mmicl_eval.pid.resampling import Groups
from mmicl_eval.pid.unique import unique_information


def solvers() -> None:
    rng = np.random.default_rng(0)
    decompose(np.ones((2, 2, 2)), solver="cvxpy")  # Its import is not timed.
    shape = (20, 20, 20)
    for name, table in (("uniform", rng.random(shape)), ("8,000 counts", rng.poisson(1, shape))):
        by_solver = {}
        for solver in ("fast", "cvxpy"):
            began = time.perf_counter()
            by_solver[solver] = decompose(table, solver=solver).synergy, time.perf_counter() - began
        (ours, quick), (theirs, slow) = by_solver.values()
        print(
            f"{name}: {quick:.3f} s against {slow:.2f} s, {slow / quick:.0f}×; "
            f"{abs(ours - theirs):.0e} bits apart"
        )


def verdicts() -> None:
    sided = {"weighted": 0, "symmetric": 0}
    for dimensions in range(1, 9):
        x1, x2, other = np.random.default_rng(dimensions).normal(size=(3, 8000, dimensions))
        weighted = [contributions(x1, x2, y) for y in (x1 + 10 * x2, x1 + 100 * x2, x2)]
        rest = [contributions(x1, x2, y).verdict for y in (x1 + x2, x1 * x2, other)]
        sided["weighted"] += sum(shares.verdict == "x2" for shares in weighted)
        sided["symmetric"] += sum(verdict in ("x1", "x2") for verdict in rest)
        print(dimensions, [round(shares.share2, 3) for shares in weighted], rest, flush=True)
    print(
        f"X2 for {sided['weighted']} of 24 weighted rules; "
        f"a side for {sided['symmetric']} of 24 others."
    )


def power(runs: int = 20, count: int = 280) -> None:
    """X2 tells 0.2 bits about a binary answer, at the size that the audit asks for such a lead."""
    named = covered = 0
    for seed in range(runs):
        rng = np.random.default_rng(seed)
        x1, bit = rng.normal(size=(count, 8)), rng.integers(2, size=count)
        y = bit ^ (rng.random(count) < 0.243)
        result = unique_information(x1, bit, y, Groups(range(count)), seed)
        low, high = result.intervals["unique2"]
        named += int(result.verdict == "x2")
        covered += int(low <= 0.2 <= high)
    print(f"Of {runs} runs, the probes name X2 in {named}, and cover its bits in {covered}.")


if __name__ == "__main__":
    solvers()
    verdicts()
    power()
