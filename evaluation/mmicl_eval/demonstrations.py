"""Choosing a benchmark's demonstrations, with the selectors and the guard that building uses."""

import random
from collections.abc import Mapping, Sequence

import numpy as np

from mmicl.episode import Sample
from mmicl.errors import UserError
from mmicl.files import derive_seed
from mmicl.media import ImageLoader
from mmicl.models.embedding import Embedder
from mmicl.selection import (
    BalancedSelector,
    Guard,
    MeanVectors,
    RandomSelector,
    SelectionConfig,
    Selector,
    SimilarSelector,
)


class Chooser:
    """Gives each query the demonstrations that `fixed` has for its id, or else some of the pool."""

    def __init__(
        self,
        config: SelectionConfig | None,
        queries: Sequence[Sample],
        pool: Sequence[Sample],
        fixed: Mapping[str, list[Sample]],
        images: ImageLoader,
    ) -> None:
        self._queries, self._samples, self._fixed = queries, [*queries, *pool], fixed
        for query in queries:
            for shown in fixed.get(query.id, ()):
                if _keys(query) & _keys(shown):
                    raise UserError(
                        f"The demonstration '{shown.id}' of '{query.id}' is the question itself, "
                        "or shares its picture or group."
                    )
        numbers = np.arange(len(queries), len(self._samples))
        self._selector = config and _make_selector(config, self._samples, numbers, images)

    def __call__(self, shots: int, seed: int) -> list[list[Sample]]:
        rng, count = random.Random(derive_seed(seed, "shots")), len(self._queries)
        drawn: list[list[int]] = [[]] * count
        if self._selector and shots:
            drawn = self._selector.choose(range(count), [shots] * count, rng)
        for query, found in zip(self._queries, drawn, strict=True):
            if query.id not in self._fixed and len(found) < shots:
                raise UserError(
                    f"Only {len(found)} demonstrations share no picture with '{query.id}'. "
                    "Lower the shots, or raise pool."
                )
        return [
            self._fixed.get(query.id, [self._samples[number] for number in found])
            for query, found in zip(self._queries, drawn, strict=True)
        ]


def _keys(sample: Sample) -> set[str]:
    """What a demonstration may not share with its query."""
    return {f"id {sample.id}", *(i.hash for i in sample.images), *filter(None, [sample.group])}


def _make_selector(
    config: SelectionConfig, samples: Sequence[Sample], pool: np.ndarray, images: ImageLoader
) -> Selector:
    """`samples` holds queries and demonstrations alike; `pool` numbers the latter."""
    keys = [_keys(sample) for sample in samples]
    starts = np.cumsum([0, *map(len, keys)])
    guard = Guard(starts, np.array([derive_seed(key) for row in keys for key in row]))
    if config.method == "random":
        return RandomSelector(pool, guard)
    if config.method == "balanced":
        return BalancedSelector(
            pool, guard, np.array([derive_seed(s.answers[:1]) for s in samples])
        )
    places: dict[str, int] = {}
    shown = {
        row: [places.setdefault(image.hash, len(places)) for image in sample.images]
        for row, sample in enumerate(samples)
    }
    pictures = MeanVectors(Embedder(config.image_encoder).images(list(places), images), shown)
    texts = None
    if config.method == "mmices":
        vectors = Embedder(config.text_encoder).texts([sample.question for sample in samples])
        texts = MeanVectors(vectors, {row: [row] for row in shown})
    return SimilarSelector(pool, guard, pictures, texts, config.shortlist)
