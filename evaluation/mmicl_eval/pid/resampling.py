"""Resampling and permuting samples that come in groups, such as the questions on one image."""

import numpy as np
from numpy.typing import ArrayLike


class Groups:
    def __init__(self, names: ArrayLike) -> None:
        _, self.numbers, sizes = np.unique(names, return_inverse=True, return_counts=True)
        self.count = len(sizes)
        self._rows = np.split(np.argsort(self.numbers, kind="stable"), np.cumsum(sizes)[:-1])
        self._alike = [
            np.array([self._rows[group] for group in np.flatnonzero(sizes == size)])
            for size in np.unique(sizes)
        ]

    def resampled(self, rng: np.random.Generator) -> np.ndarray:
        """The rows of as many groups as there are, drawn with replacement."""
        return np.concatenate([self._rows[n] for n in rng.integers(self.count, size=self.count)])

    def permuted(self, rng: np.random.Generator) -> np.ndarray:
        """For each row, another. A group changes places, whole, with one of its own size."""
        rows = np.empty(len(self.numbers), dtype=int)
        for table in self._alike:
            rows[table] = rng.permuted(table[rng.permutation(len(table))], axis=1)
        return rows
