"""Choosing a benchmark's demonstrations, with the selectors and the guard that building uses."""

from collections.abc import Sequence

import numpy as np

from mmicl.episode import Sample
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


def make_selector(
    config: SelectionConfig, samples: Sequence[Sample], pool: np.ndarray, images: ImageLoader
) -> Selector:
    """`samples` holds queries and demonstrations alike; `pool` numbers the latter."""
    keys = [[f"id {s.id}", *(i.hash for i in s.images), *filter(None, [s.group])] for s in samples]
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
