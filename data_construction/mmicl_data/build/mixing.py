"""Holding out groups of rows, and sharing the training episodes among the sources."""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
from pydantic import Field, model_validator

from mmicl.episodes.selection import Guard
from mmicl.io.config import Section
from mmicl.io.errors import UserError

MixMethod = Literal["all", "sqrt", "weight", "quota"]
Ties = Mapping[int, Sequence[int]]
"""Rows, and the rows that they name as their demonstrations."""


class Holdout(Section):
    """Shares of the training rows' groups to hold out. Sources of classes divide by class."""

    validation: float = Field(0, ge=0, lt=1)
    """The share of the training rows to keep for `validation.every`. Rows that share an image or
    group go together. Sources of classes use `class_split`."""
    test: float = Field(0, ge=0, lt=1)
    """The same, for `mmicl eval table --data DATA_SET`."""
    seed: int = 0
    """Apart from the build's seed, so that builds from the same sources hold out the same rows."""

    @model_validator(mode="after")
    def _leave_some(self) -> "Holdout":
        if self.validation + self.test >= 1:
            raise ValueError("validation and test must leave some rows for training")
        return self

    def assign(
        self, guard: Guard, ties: Ties, splits: np.ndarray, by_class: np.ndarray
    ) -> np.ndarray:
        """New split numbers. Rows linked by images or groups, however far, stay together.

        A row that is not used has the split -1. Those `by_class` stay where their class is.
        """
        if not self.validation and not self.test:
            return splits
        groups = linked_groups(guard, ties)
        settled = (splits > 0) | ((splits == 0) & by_class)
        movable = (splits == 0) & ~np.isin(groups, groups[settled])
        names = np.unique(groups[movable])
        names = np.random.default_rng(abs(self.seed)).permutation(names)
        test, validation = (
            max(round(share * len(names)), 1) if share else 0
            for share in (self.test, self.validation)
        )
        if test + validation >= len(names):
            raise UserError(
                f"The training rows form {len(names)} groups that share no image: too few to "
                "hold some out. Sources of classes use class_split instead."
            )
        splits = splits.copy()
        splits[movable & np.isin(groups, names[:test])] = 2
        splits[movable & np.isin(groups, names[test : test + validation])] = 1
        return splits


def linked_groups(guard: Guard, ties: Ties) -> np.ndarray:
    """For each row, the number of the set of rows that shared keys or ties link it to."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    count = len(guard.starts) - 1
    keys, columns = np.unique(guard.keys, return_inverse=True)
    rows = np.repeat(np.arange(count), np.diff(guard.starts))
    size = count + len(keys)
    tied = np.array(
        [(row, other) for row, others in ties.items() for other in others], int
    ).reshape(-1, 2)
    ends = np.concatenate([rows, tied[:, 0]]), np.concatenate([count + columns, tied[:, 1]])
    edges = coo_array((np.ones(len(ends[0]), bool), ends), shape=(size, size))
    groups: np.ndarray = connected_components(edges, directed=False)[1][:count]
    return groups


def share_episodes(
    method: MixMethod,
    sizes: Sequence[int],
    weights: Sequence[float],
    quotas: Sequence[int | None],
    total: int | None,
) -> list[int]:
    """Episodes for each source. Quotas are met first; the rest goes by largest remainder."""
    free = np.array([quota is None for quota in quotas])
    counts = np.array([quota or 0 for quota in quotas])
    rows = np.array(sizes)
    left = int(rows[free].sum()) if total is None else total - int(counts.sum())
    by_method = {"sqrt": np.sqrt(rows), "weight": np.where(rows > 0, weights, 0)}
    shares = np.where(free, by_method.get(method, rows), 0)
    if left < 0 or (total and left and not shares.sum()):
        raise UserError(
            f"episodes={total} cannot be met: check the quotas, weights and training rows."
        )
    if shares.sum():
        exact = shares * left / shares.sum()
        whole = np.floor(exact).astype(int)
        whole[np.argsort(whole - exact, kind="stable")[: left - whole.sum()]] += 1
        counts += whole
    return [int(count) for count in counts]


def draw_queries(rows: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """`count` of the rows. None comes twice before all have come once."""
    rounds, rest = divmod(count, max(len(rows), 1))
    return np.concatenate([np.tile(rows, rounds), rng.permutation(rows)[:rest]])
