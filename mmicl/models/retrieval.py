"""Making the selector that some settings ask for. Those that compare samples need encoders."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from mmicl.episodes.own_selector import OwnSelector
from mmicl.episodes.records import Sample
from mmicl.episodes.selection import (
    BalancedSelector,
    Guard,
    MeanVectors,
    RandomSelector,
    SelectionConfig,
    Selector,
    SimilarSelector,
)
from mmicl.io.errors import UserError
from mmicl.io.images.decoding import ImageLoader
from mmicl.models.embedding import Embedder


@dataclass(frozen=True)
class NumberedSamples:
    """Samples by their numbers. A selector reads only what its method needs."""

    members: np.ndarray
    """All that may be queries or demonstrations."""
    labels: np.ndarray
    """For each number, a code of its answer."""
    sample: Callable[[int], Sample]
    images: ImageLoader
    pixel_hash: Callable[[str], str]
    """An image's pixel hash, from its content hash."""


def make_selector(
    config: SelectionConfig, samples: NumberedSamples, pool: np.ndarray, guard: Guard
) -> Selector:
    """`pool` numbers the samples that may be demonstrations."""
    if config.is_own:
        return OwnSelector(config.method, pool, guard, samples.sample, samples.images)
    if config.method == "random":
        return RandomSelector(pool, guard)
    if config.method == "balanced":
        return BalancedSelector(pool, guard, samples.labels)
    first_copies: dict[str, str] = {}

    def hashes_of(row: int) -> Iterator[str]:
        """One copy stands for all that have the same pixels."""
        for image in samples.sample(row).images:
            yield first_copies.setdefault(samples.pixel_hash(image.hash), image.hash)

    hashes, shown = _distinct(samples.members, hashes_of)
    if not hashes:
        raise UserError(
            f"selection={config.method} compares images, and these rows have none. "
            "Set selection=random for them."
        )
    images = MeanVectors(Embedder(config.image_encoder).images(hashes, samples.images), shown)
    texts = None
    if config.method == "mmices":
        questions, asked = _distinct(samples.members, lambda row: [samples.sample(row).question])
        texts = MeanVectors(Embedder(config.text_encoder).texts(questions), asked)
    return SimilarSelector(pool, guard, images, texts, config.shortlist, shown)


def _distinct(
    rows: np.ndarray, keys: Callable[[int], Iterable[str]]
) -> tuple[list[str], dict[int, list[int]]]:
    """The rows' keys, each once, and the places of each row's among them."""
    places: dict[str, int] = {}
    own = {row: [places.setdefault(k, len(places)) for k in keys(row)] for row in rows.tolist()}
    return list(places), own
