"""The whole pipeline on rules whose answer is known."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mmicl.io.progress import track
from mmicl_eval.pid.shares import contributions

SAMPLES = 8000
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


def validate(seed: int = 0) -> dict[str, Any]:
    rng, found = np.random.default_rng(seed), {}
    normal, bits = rng.normal(size=(2, SAMPLES, 1)), rng.integers(2, size=(2, SAMPLES, 1))
    for name, (rule, theory) in track([*GAUSSIAN.items(), *GATES.items()], "Rules", 8):
        first, second = bits if name in GATES else normal
        result = dict(contributions(first, second, rule(first, second), seed))
        agrees = (result["verdict"] == "x2") == (theory == "x2") and result["verdict"] != "x1"
        found[name] = result | {"theory": theory, "agrees": agrees}
    return found
