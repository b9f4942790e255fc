"""The PID solver against CVXPY, and how often a verdict is false.

python scripts/benchmarks/decomposing.py
"""

import time

import numpy as np

from mmicl_eval.pid import contributions, decompose


def solvers() -> None:
    rng = np.random.default_rng(0)
    decompose(np.ones((2, 2, 2)), solver="cvxpy")  # Its import is not timed.
    shape = (20, 20, 20)
    for name, table in (("uniform", rng.random(shape)), ("8,000 counts", rng.poisson(1, shape))):
        found = {}
        for solver in ("fast", "cvxpy"):
            began = time.perf_counter()
            found[solver] = decompose(table, solver=solver).synergy, time.perf_counter() - began
        (ours, quick), (theirs, slow) = found.values()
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
        sided["weighted"] += sum(found.verdict == "x2" for found in weighted)
        sided["symmetric"] += sum(verdict in ("x1", "x2") for verdict in rest)
        print(dimensions, [round(found.share2, 3) for found in weighted], rest, flush=True)
    print(
        f"X2 for {sided['weighted']} of 24 weighted rules; "
        f"a side for {sided['symmetric']} of 24 others."
    )


if __name__ == "__main__":
    solvers()
    verdicts()
