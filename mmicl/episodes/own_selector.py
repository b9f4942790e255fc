"""The user's own demonstration selector. It ranks the pool; the guard still has the last word."""

import hashlib
import operator
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from mmicl.episodes.records import Sample
from mmicl.episodes.selection import Guard
from mmicl.io.hooks import load_hook, running_hook
from mmicl.io.images.decoding import ImageLoader

SETTING = "selection"


def code_digest(spec: str) -> str:
    """A digest of the selector's file, so that work made before an edit is not taken for its."""
    load_hook(SETTING, spec)
    file = sys.modules[spec.partition(":")[0]].__dict__.get("__file__")
    code = Path(file).read_bytes() if file and Path(file).is_file() else b""
    return hashlib.sha256(code).hexdigest()[:16]


class OwnSelector:
    """`spec` names a callable of `(pool, images)`, which returns one of `(query, shots, rng)`.

    That gives positions in the pool, the best first. The best is shown last, next to the query.
    """

    def __init__(
        self,
        spec: str,
        pool: np.ndarray,
        guard: Guard,
        sample: Callable[[int], Sample],
        images: ImageLoader,
    ) -> None:
        self._spec, self._guard, self._sample = spec, guard, sample
        self._pool: list[int] = pool.tolist()
        self._in_pool = set(self._pool)
        make, samples = load_hook(SETTING, spec), tuple(map(sample, self._pool))
        with running_hook(SETTING, spec):
            self._rank = make(samples, images)

    def choose(
        self, queries: Sequence[int], shots: Sequence[int], rng: random.Random
    ) -> list[list[int]]:
        chosen = []
        for query, count in zip(queries, shots, strict=True):
            allowed = self._guard.filter(query, self._ranked(query, count, rng))
            chosen.append(list(islice(allowed, count))[::-1])
        return chosen

    def _ranked(self, query: int, count: int, rng: random.Random) -> Iterator[int]:
        asked = self._sample(query)
        if query not in self._in_pool:  # A choice that knew a test's answer would give it away.
            asked = replace(asked, answers=())
        with running_hook(SETTING, self._spec):
            for position in self._rank(asked, count, rng):
                if not 0 <= operator.index(position) < len(self._pool):
                    raise IndexError(f"it gave position {position}, of {len(self._pool)} samples")
                yield self._pool[position]
