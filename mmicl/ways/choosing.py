"""Choosing a way's examples for queries that come later, one batch after another."""

import random
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
from PIL import Image

from mmicl.episodes.records import Sample
from mmicl.episodes.selection import Guard, SelectionConfig, guard_of
from mmicl.io.files import derive_seed
from mmicl.io.images.bank import ImageBank
from mmicl.models.embedding import Encoding
from mmicl.models.retrieval import NumberedSamples, make_selector
from mmicl.ways.examples import ExampleSet


def content_keys(sample: Sample, images: ImageBank) -> list[str]:
    """A sample is known by its images' bytes and pixels, or without any by its text."""
    hashes = [image.hash for image in sample.images]
    return [*hashes, *map(images.pixel_hash, hashes)] or [repr((sample.question, sample.options))]


def guarded_keys(sample: Sample, images: ImageBank) -> set[str]:
    """What a demonstration may not share with its query."""
    return {*content_keys(sample, images), *filter(None, [sample.group])}


@dataclass(frozen=True)
class _OpenGuard(Guard):
    """Numbers past the examples' are the queries of the present batch."""

    query_keys: list[list[int]]

    def keys_of(self, sample: int) -> list[int]:
        examples = len(self.starts) - 1
        return super().keys_of(sample) if sample < examples else self.query_keys[sample - examples]


class ExampleChooser:
    """It indexes the examples once. Any thread may call it.

    A query is never shown an example with its own image or group: the next best takes its place.
    """

    def __init__(
        self, examples: ExampleSet, selection: SelectionConfig | None, encoding: Encoding
    ) -> None:
        """Without a `selection`, the examples are taken in their order."""
        self._examples, self._selection = examples, selection
        self._samples = list(examples.samples)
        self._query_images = ImageBank()
        self._own_hashes = {i.hash for sample in examples.samples for i in sample.images}
        self._lock = threading.Lock()
        own = guard_of([guarded_keys(sample, examples.images) for sample in examples.samples])
        self._guard = _OpenGuard(own.starts, own.keys, [])
        pool = np.arange(len(examples))
        labels = np.array([derive_seed(sample.answers[:1]) for sample in examples.samples])
        numbered = NumberedSamples(
            pool, labels, self._samples.__getitem__, self._image, self._pixel_hash
        )
        self._selector = selection and make_selector(
            selection, numbered, pool, self._guard, encoding
        )

    def choose(
        self, queries: Sequence[Sample], images: ImageBank, shots: int, seed: int
    ) -> list[list[Sample]]:
        """Each query's examples, in prompt order. Their images go into `images`."""
        first = len(self._examples)
        with self._lock:
            self._samples[first:] = queries
            self._query_images = images
            self._guard.query_keys[:] = [_numbered_keys(query, images) for query in queries]
            chosen = self._numbers(range(first, first + len(queries)), shots, seed)
            shown = [[self._samples[number] for number in numbers] for numbers in chosen]
            for digest in {i.hash for row in shown for sample in row for i in sample.images}:
                images.take(self._examples.images, digest)
        return shown

    def _numbers(self, queries: range, shots: int, seed: int) -> list[list[int]]:
        if not self._selector or not self._selection:
            in_order = range(len(self._examples))
            return [list(islice(self._guard.filter(q, iter(in_order)), shots)) for q in queries]
        seed = derive_seed(seed, "shots")
        if self._selection.encoders:
            return self._selector.choose(queries, [shots] * len(queries), random.Random(seed))
        # Every query makes the same draw, so a model reads its examples once for them all.
        return [self._selector.choose([q], [shots], random.Random(seed))[0] for q in queries]

    def _bank_of(self, digest: str) -> ImageBank:
        return self._examples.images if digest in self._own_hashes else self._query_images

    def _image(self, digest: str) -> Image.Image:
        return self._bank_of(digest)(digest)

    def _pixel_hash(self, digest: str) -> str:
        return self._bank_of(digest).pixel_hash(digest)


def _numbered_keys(sample: Sample, images: ImageBank) -> list[int]:
    return [derive_seed(key) for key in guarded_keys(sample, images)]
