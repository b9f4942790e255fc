"""Which episodes make up each step: a function of the seed and the step, and of nothing else."""

from collections.abc import Set
from functools import cached_property, lru_cache

import numpy as np

from mmicl.io.files import derive_seed
from mmicl.shards.reader import Dataset

WINDOW_SHARDS = 8
GROUP_BATCHES = 32
CHARACTERS_PER_TOKEN = 4

Location = tuple[str, int]
"""An episode's shard and position."""
_ENTRY = np.dtype([("shard", "<u4"), ("position", "<u4"), ("length", "<u4")])


class BatchPlan:
    """An endless stream of episodes, cut into batches of like length.

    Each epoch shuffles the shards, then the episodes within a window of shards, so memory is
    flat and reads stay within a few files.
    """

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int,
        steps: int,
        seed: int,
        slots: int,
        *,
        grouped: bool = True,
    ) -> None:
        self._dataset, self._shards = dataset, dataset.shards("train")
        self._batch_size, self._steps, self._seed, self._slots = batch_size, steps, seed, slots
        self._total = dataset.count("train")
        most_steps = GROUP_BATCHES if grouped else 1
        self._group_steps = max(1, min(most_steps, self._total // batch_size // 2))
        self._windows = lru_cache(2)(self._epoch_windows)
        self._window = lru_cache(2)(self._shuffled_window)
        self._group = lru_cache(2)(self._grouped_batches)
        self._skipped: Set[Location] = frozenset()

    def batch(self, step: int) -> list[Location]:
        """The shard and position of each episode of a step, counted from 0."""
        group, index = divmod(step, self._group_steps)
        batch = [self._locate(entry) for entry in self._group(group)[index]]
        # Where one epoch ends and the next begins, a batch could hold an episode twice.
        distinct = min(self._total, self._steps * self._batch_size) - len(self._skipped)
        enough = distinct >= self._batch_size
        taken, seen = set(batch) if enough else set(), set()
        for row, episode in enumerate(batch):
            if episode in self._skipped or (enough and episode in seen):
                rng = self._rng("spare", step, row)
                while batch[row] in self._skipped or batch[row] in taken:
                    batch[row] = self._locate(rng.choice(self._shown))
            seen.add(batch[row])
            if enough:
                taken.add(batch[row])
        return batch

    def episodes(self) -> dict[str, np.ndarray]:
        """The positions, in each shard, of the episodes that the steps show."""
        shown = np.sort(self._shown, order=["shard", "position"])
        shards, starts = np.unique(shown["shard"], return_index=True)
        parts = np.split(shown["position"], starts[1:])
        return {self._shards[n].name: part for n, part in zip(shards, parts, strict=True)}

    def sample(self, count: int) -> list[Location]:
        """Some of the episodes that the steps show, at random."""
        chosen = self._rng("sample").choice(
            self._shown, min(count, len(self._shown)), replace=False
        )
        return [self._locate(entry) for entry in chosen]

    def longest(self, count: int) -> list[Location]:
        """Those that the shards' indexes make out to be the longest."""
        order = np.argsort(self._shown["length"])
        return [self._locate(entry) for entry in self._shown[order[-count:]]]

    def skip(self, episodes: Set[Location]) -> None:
        """Put others of the plan's episodes in the place of these. The rest stay where they are."""
        self._skipped = episodes

    @cached_property
    def _shown(self) -> np.ndarray:
        return self._stream(0, min(self._total, self._steps * self._batch_size))

    def _locate(self, entry: np.void) -> Location:
        return self._shards[entry["shard"]].name, int(entry["position"])

    def _rng(self, *purpose: object) -> np.random.Generator:
        return np.random.default_rng(derive_seed(self._seed, *purpose))

    def _epoch_windows(self, epoch: int) -> tuple[list[list[int]], np.ndarray]:
        """The shards of each window, and where in the epoch each window starts."""
        order = self._rng("shards", epoch).permutation(len(self._shards)).tolist()
        windows = [order[i : i + WINDOW_SHARDS] for i in range(0, len(order), WINDOW_SHARDS)]
        sizes = [sum(self._shards[shard].count for shard in window) for window in windows]
        return windows, np.cumsum([0, *sizes])

    def _shuffled_window(self, epoch: int, number: int) -> np.ndarray:
        parts = []
        for shard in self._windows(epoch)[0][number]:
            index = self._dataset.episode_index(self._shards[shard].name)
            part = np.zeros(len(index), _ENTRY)
            part["shard"], part["position"] = shard, np.arange(len(index))
            tokens = index["characters"] // CHARACTERS_PER_TOKEN
            part["length"] = tokens + index["images"] * self._slots
            parts.append(part)
        return self._rng("window", epoch, number).permutation(np.concatenate(parts))

    def _stream(self, start: int, stop: int) -> np.ndarray:
        parts = []
        while start < stop:
            epoch, offset = divmod(start, self._total)
            starts = self._windows(epoch)[1]
            number = int(np.searchsorted(starts, offset, side="right")) - 1
            parts.append(self._window(epoch, number)[offset - starts[number] :][: stop - start])
            start += len(parts[-1])
        return np.concatenate(parts)

    def _grouped_batches(self, group: int) -> np.ndarray:
        first = group * self._group_steps
        last = min(first + self._group_steps, self._steps)
        entries = self._stream(first * self._batch_size, last * self._batch_size)
        batches = entries[np.argsort(entries["length"], kind="stable")].reshape(last - first, -1)
        return batches[self._rng("batches", group).permutation(len(batches))]
