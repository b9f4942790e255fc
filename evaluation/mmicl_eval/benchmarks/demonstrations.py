"""Choosing a benchmark's demonstrations, with the selectors and the guard that building uses."""

import random
from collections.abc import Mapping, Sequence

import numpy as np

from mmicl.episodes.records import Sample
from mmicl.episodes.selection import (
    SelectionConfig,
    Selector,
    guard_of,
)
from mmicl.io.errors import UserError
from mmicl.io.files import derive_seed
from mmicl.io.images.bank import ImageBank
from mmicl.models.embedding import Encoding
from mmicl.models.retrieval import NumberedSamples, make_selector
from mmicl.ways.choosing import content_keys, guarded_keys


class Chooser:
    """Gives each query the demonstrations that `fixed` has for its id, or else some of the pool.

    With a `block`, that many queries share each draw.
    """

    def __init__(
        self,
        config: SelectionConfig | None,
        queries: Sequence[Sample],
        pool: Sequence[Sample],
        fixed: Mapping[str, list[Sample]],
        images: ImageBank,
        block: int | None = None,
        encoding: Encoding | None = None,
    ) -> None:
        if block and config and config.method not in ("random", "balanced"):
            raise UserError(
                f"selection.method={config.method} chooses for each query. Remove block."
            )
        self._config, self._block, self._images = config, block, images
        self._encoding = encoding
        self._queries, self._samples, self._fixed = queries, [*queries, *pool], fixed
        for query in queries:
            for shown in fixed.get(query.id, ()):
                if self._keys(query) & self._keys(shown):
                    raise UserError(
                        f"The demonstration '{shown.id}' of '{query.id}' is the question itself, "
                        "or shares its image or group."
                    )
        self._selector = config and self._make_selector(config, [*map(self._keys, self._samples)])

    def _keys(self, sample: Sample) -> set[str]:
        """What a demonstration may not share with its query."""
        return guarded_keys(sample, self._images)

    def _make_selector(self, config: SelectionConfig, keys: Sequence[set[str]]) -> Selector:
        samples, guard = self._samples, guard_of(keys)
        numbered = NumberedSamples(
            np.arange(len(samples)),
            np.array([derive_seed(sample.answers[:1]) for sample in samples]),
            samples.__getitem__,
            self._images,
            self._images.pixel_hash,
        )
        pool = np.arange(len(self._queries), len(samples))
        return make_selector(config, numbered, pool, guard, self._encoding)

    def _draws(self, shots: int, seed: int) -> list[str]:
        """For each query, the name of the draw that it shares, or nothing."""
        names = [""] * len(self._queries)
        for number, rows in enumerate(self._blocks(seed) if shots else ()):
            for row in rows:
                names[row] = f"{seed}:{number}"
        return names

    def _blocks(self, seed: int) -> list[list[int]]:
        """The queries of each draw, dealt out at random: files often list like ones together."""
        if not (size := self._block):
            return []
        rows = [n for n, query in enumerate(self._queries) if query.id not in self._fixed]
        random.Random(derive_seed(seed, "blocks")).shuffle(rows)
        return [rows[n : n + size] for n in range(0, len(rows), size)]

    def _draw_blocks(
        self, config: SelectionConfig, shots: int, seed: int, rng: random.Random
    ) -> list[list[int]]:
        """A block's first query draws for it, and keeps apart from all that any of them must."""
        blocks, keys = self._blocks(seed), [*map(self._keys, self._samples)]
        for rows in blocks:
            keys[rows[0]] = set().union(*(keys[row] for row in rows))
        selector = self._make_selector(config, keys)
        drawn = selector.choose([rows[0] for rows in blocks], [shots] * len(blocks), rng)
        of_query = {row: shown for rows, shown in zip(blocks, drawn, strict=True) for row in rows}
        return [of_query.get(row, []) for row in range(len(self._queries))]

    def __call__(self, shots: int, seed: int) -> list[tuple[Sample, list[Sample], str]]:
        """Each query, its demonstrations, and the name of their draw if others share it."""
        rng, count = random.Random(derive_seed(seed, "shots")), len(self._queries)
        drawn: list[list[int]] = [[]] * count
        if self._config and self._block and shots:
            drawn = self._draw_blocks(self._config, shots, seed, rng)
        elif self._selector and shots:
            drawn = self._selector.choose(range(count), [shots] * count, rng)
        for query, rows in zip(self._queries, drawn, strict=True):
            if query.id not in self._fixed and len(rows) < shots:
                raise UserError(
                    f"Only {len(rows)} demonstrations share no image with '{query.id}'"
                    f"{' and its block. Lower block or' if self._block else '. Lower'} the shots, "
                    "or raise pool."
                )
        return [
            (query, self._fixed.get(query.id, [self._samples[number] for number in rows]), draw)
            for query, rows, draw in zip(
                self._queries, drawn, self._draws(shots, seed), strict=True
            )
        ]


def apart_from_queries(
    pool: Sequence[Sample], queries: Sequence[Sample], images: ImageBank
) -> list[Sample]:
    """The samples that are no query under another name, and have no query's image."""
    asked = {key for query in queries for key in content_keys(query, images)}
    return [sample for sample in pool if asked.isdisjoint(content_keys(sample, images))]
