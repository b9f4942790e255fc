"""Making the selector that some settings ask for. Those that compare samples need encoders."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from mmicl.episodes.selection import (
    BalancedSelector,
    Guard,
    MeanVectors,
    RandomSelector,
    SelectionConfig,
    Selector,
    SimilarSelector,
)
from mmicl.io.images import ImageLoader
from mmicl.models.embedding import Embedder


@dataclass(frozen=True)
class Numbered:
    """Samples by their numbers. A selector reads only what its method needs."""

    members: np.ndarray
    """All that may be queries or demonstrations."""
    labels: np.ndarray
    """For each number, a code of its answer."""
    hashes: Callable[[int], Iterable[str]]
    question: Callable[[int], str]
    images: ImageLoader


def make_selector(
    config: SelectionConfig, samples: Numbered, pool: np.ndarray, guard: Guard
) -> Selector:
    """`pool` numbers the samples that may be demonstrations."""
    if config.method == "random":
        return RandomSelector(pool, guard)
    if config.method == "balanced":
        return BalancedSelector(pool, guard, samples.labels)
    hashes, shown = _distinct(samples.members, samples.hashes)
    images = MeanVectors(Embedder(config.image_encoder).images(hashes, samples.images), shown)
    texts = None
    if config.method == "mmices":
        questions, asked = _distinct(samples.members, lambda row: [samples.question(row)])
        texts = MeanVectors(Embedder(config.text_encoder).texts(questions), asked)
    return SimilarSelector(pool, guard, images, texts, config.shortlist)


def _distinct(
    rows: np.ndarray, keys: Callable[[int], Iterable[str]]
) -> tuple[list[str], dict[int, list[int]]]:
    """The rows' keys, each once, and the places of each row's among them."""
    places: dict[str, int] = {}
    own = {row: [places.setdefault(k, len(places)) for k in keys(row)] for row in rows.tolist()}
    return list(places), own
