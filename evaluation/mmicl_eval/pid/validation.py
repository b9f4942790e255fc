"""The whole pipeline on rules whose answer is known."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from mmicl.io.progress import track
from mmicl_eval.pid.resampling import Groups
from mmicl_eval.pid.shares import Contributions, contributions
from mmicl_eval.pid.unique import Unique, unique_information

SAMPLES, PROBED = 8000, 300
"""For the published pipeline, and for the probes, which are meant for an audit's few hundred."""
TOLERANCE = 0.04
"""Bits. At `SAMPLES`, sampling moves a gate's parts by about 0.01."""
LEAST_SHARE = 0.95
_PARTS = ("redundancy", "unique1", "unique2", "synergy")
Rule = Callable[[np.ndarray, np.ndarray], np.ndarray]
GAUSSIAN: dict[str, tuple[Rule, str]] = {
    "X1 + X2": (np.add, "symmetric"),
    "X1 · X2": (np.multiply, "symmetric"),
    "X1 + 10·X2": (lambda a, b: a + 10 * b, "x2"),
    "X1 + 100·X2": (lambda a, b: a + 100 * b, "x2"),
    "X2": (lambda _, b: b, "x2"),
}
_AND = [1.5 - 0.75 * float(np.log2(3)), 0, 0, 0.5]
GATES: dict[str, tuple[Rule, list[float]]] = {
    "AND": (np.bitwise_and, _AND),
    "OR": (np.bitwise_or, _AND),
    "XOR": (np.bitwise_xor, [0, 0, 0, 1]),
}
"""With their redundancy, unique parts and synergy, in bits."""
_VERDICTS = {"x2": ["x2"], "symmetric": ["balanced", "undetermined"], "gate": ["undetermined"]}


def validate(seed: int = 0) -> dict[str, Any]:
    rng, by_rule = np.random.default_rng(seed), {}
    normal = rng.normal(size=(2, SAMPLES, 1))
    bits = rng.integers(2, size=(2, SAMPLES, 1))
    rules: dict[str, tuple[Rule, str | list[float]]] = {**GAUSSIAN, **GATES}
    few, groups = slice(PROBED), Groups(range(PROBED))
    for name, (rule, theory) in track(rules.items(), "Rules", len(rules)):
        x1, x2 = bits if name in GATES else normal
        y = rule(x1, x2)
        result = contributions(x1, x2, y, seed)
        probed = unique_information(x1[few], x2[few], y[few], groups, seed)
        faults = [*_faults(result, probed, theory)]
        checked = {"theory": theory, "agrees": not faults, "faults": faults}
        by_rule[name] = dict(result) | {"unique": dict(probed)} | checked
    return by_rule


def _faults(published: Contributions, probed: Unique, theory: str | list[float]) -> Iterator[str]:
    """Each way in which the two estimates depart from theory."""
    for name, estimate in (("the published pipeline", published), ("the probes", probed)):
        if estimate.verdict not in _VERDICTS[theory if isinstance(theory, str) else "gate"]:
            yield f"the verdict of {name} is {estimate.verdict}"
        if theory == "x2" and 1 - estimate.share1 < LEAST_SHARE:
            yield f"X2's share by {name} is {1 - estimate.share1:.2f}"
    if not isinstance(theory, str):
        for part, true in zip(_PARTS, theory, strict=True):
            if not abs(published.parts[part] - true) <= TOLERANCE:
                yield f"{part} is {published.parts[part]:.3f} bits, not {true:.3f}"
