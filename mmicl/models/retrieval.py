"""Making the selector that some settings ask for. Those that compare samples need encoders."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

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
    Vectors,
    WhitenedVectors,
)
from mmicl.io.errors import UserError
from mmicl.io.images.decoding import ImageLoader
from mmicl.models.embedding import ChatEmbedder, Embedder, Encoding, image_embedder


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


@dataclass(frozen=True)
class _Embedded:
    """The members' vectors, made beforehand. A later query's is made when it is asked for."""

    members: MeanVectors
    embed: Callable[[list[str]], np.ndarray]
    keys: Callable[[int], Iterable[str]]

    def __getitem__(self, samples: np.ndarray, /) -> np.ndarray:
        if all(row in self.members.items for row in samples.tolist()):
            return self.members[samples]
        keys, places = _distinct(samples, self.keys)
        return MeanVectors(self.embed(keys) if keys else self.members.vectors, places)[samples]


def make_selector(
    config: SelectionConfig,
    samples: NumberedSamples,
    pool: np.ndarray,
    guard: Guard,
    encoding: Encoding | None = None,
) -> Selector:
    """`pool` numbers the samples that may be demonstrations.

    The selector also takes queries that are no members, and keeps nothing of them.
    """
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
    embedder = image_embedder(config.image_encoder, config.image_settings, encoding or Encoding())
    embed = partial(embedder.images, images=samples.images)
    images: Vectors = _Embedded(
        MeanVectors(embed(hashes), shown),
        embed,
        lambda row: [image.hash for image in samples.sample(row).images],
    )
    if isinstance(embedder, ChatEmbedder) and len(pool):  # Its features are mostly alike.
        images = WhitenedVectors(images, pool)
    texts = None
    if config.method == "mmices":

        def question_of(row: int) -> list[str]:
            return [samples.sample(row).question]

        questions, asked = _distinct(samples.members, question_of)
        embed_texts = Embedder(config.text_encoder).texts
        texts = _Embedded(MeanVectors(embed_texts(questions), asked), embed_texts, question_of)
    return SimilarSelector(pool, guard, images, texts, config.shortlist, shown)


def _distinct(
    rows: np.ndarray, keys: Callable[[int], Iterable[str]]
) -> tuple[list[str], dict[int, list[int]]]:
    """The rows' keys, each once, and the places of each row's among them."""
    places: dict[str, int] = {}
    own = {row: [places.setdefault(k, len(places)) for k in keys(row)] for row in rows.tolist()}
    return list(places), own
