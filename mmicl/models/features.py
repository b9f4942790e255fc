"""Frozen image features: computed once, and kept on disk for every rank and run."""

import math
import threading
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from mmicl.episodes.prompt import Prompt
from mmicl.io.errors import UserError
from mmicl.io.feature_cache import FeatureCache
from mmicl.io.images.decoding import ImageLoader
from mmicl.models.backbone import FrozenEncoder, Inputs
from mmicl.models.tokens import ALONE, Mapper, PromptTokenizer

GPU_BATCH = 16
_MOST_BATCH_NUMBERS = 1 << 25
_MOST_WAITING_WRITES = 16


class Partial(NamedTuple):
    """An image after some number of stages. After none, it is only preprocessed."""

    stages: int
    value: Any


class FeatureStore:
    """Gives the frozen encoder's output for images, running only the stages that it must.

    Each stage's output is one file for each image, under the stage's fingerprint. So a change
    of weights or preprocessing finds nothing, writers need no lock, and a second training stage
    starts from the first one's ViT features.
    """

    def __init__(
        self,
        encoder: FrozenEncoder,
        root: Path | None = None,
        max_bytes: float | None = None,
        images: int = 1,
    ) -> None:
        """`max_bytes` takes the place of the folder's budget.

        An earlier stage is kept beside the last only if all fit for this many `images`.
        """
        self.encoder = encoder
        self.encoded = 0
        """How many images went through the first stage."""
        self._cache = FeatureCache(root, max_bytes) if root else None
        size = sum(math.prod(stage.shape) for stage in encoder.stages) * encoder.dtype.itemsize
        self._keeps_all = bool(self._cache and size * images <= self._cache.budget)
        self._writer = ThreadPoolExecutor(1)
        self._writes: deque[Future[None]] = deque()
        self._unwritten: dict[tuple[int, str], Tensor] = {}

    def inputs(
        self, prompts: Sequence[Prompt], tokens: PromptTokenizer, images: ImageLoader
    ) -> Inputs:
        """A batch in which each distinct image is encoded once."""
        tokens.measure((digest for prompt in prompts for digest in prompt.images), images)
        keys, inputs = without_features(prompts, tokens)
        return replace(inputs, features=self.get(keys, images))

    def get(self, hashes: Sequence[str], images: ImageLoader) -> list[Tensor]:
        """Each image's features, on the CPU."""
        features: dict[str, Tensor] = {}
        locked = one_at_a_time(images)
        with ThreadPoolExecutor(torch.get_num_threads()) as readers:
            for start in range(0, len(hashes), GPU_BATCH):
                some = hashes[start : start + GPU_BATCH]
                features |= self.finish(self.fetch(some, locked, readers.map))
        self.flush()
        return [features[digest] for digest in hashes]

    def fetch(
        self, hashes: Iterable[str], images: ImageLoader, mapper: Mapper = map
    ) -> dict[str, Partial]:
        """Read what is stored of each image. It runs no model, so any thread may call it."""

        def furthest(digest: str) -> Partial:
            for level in reversed(range(len(self.encoder.stages))):
                if (stored := self._read(level, digest)) is not None:
                    return Partial(level + 1, stored)
            if ALONE in digest and (alone := self.encoder.preprocess_alone):
                return Partial(0, alone(images(digest.partition(ALONE)[0])))
            return Partial(0, self.encoder.preprocess(images(digest)))

        distinct = list(dict.fromkeys(hashes))
        return dict(zip(distinct, mapper(furthest, distinct), strict=True))

    @torch.no_grad()
    def finish(self, fetched: Mapping[str, Partial]) -> dict[str, Tensor]:
        """Run the stages that are left, unless another step or rank has done so meanwhile."""
        reached, last = dict(fetched), len(self.encoder.stages)
        for digest, (stages, _) in fetched.items():
            if stages < last and (stored := self._read(last - 1, digest)) is not None:
                reached[digest] = Partial(last, stored)
        for level, stage in enumerate(self.encoder.stages):
            waiting = {key: value for key, (stages, value) in reached.items() if stages == level}
            if level == 0:
                self.encoded += len(waiting)
            for batch, size in self._batches(waiting):
                values = [waiting[digest] for digest in batch]
                # An image's last bits depend on its batch's shape. One shape makes resuming exact.
                filling = values[:1] * (size - len(batch)) if stage.batched else []
                outputs = torch.stack(list(stage.run(values + filling))[: len(batch)]).cpu()
                new = dict(zip(batch, outputs, strict=True))
                reached |= {digest: Partial(level + 1, output) for digest, output in new.items()}
                self._write(level, new)
        return {digest: partial.value for digest, partial in reached.items()}

    def flush(self) -> None:
        """Wait until all that was encoded is on disk."""
        while self._writes:
            self._writes.popleft().result()

    def _batches(self, values: Mapping[str, Any]) -> Iterator[tuple[list[str], int]]:
        """Images of one form that go through together, and how many could."""
        if self.encoder.device.type == "cpu":  # It gains nothing by a batch.
            yield from (([digest], 1) for digest in values)
            return
        alike: dict[tuple[Any, ...], list[str]] = {}
        for digest, value in values.items():
            alike.setdefault(_form(value), []).append(digest)
        for digests in alike.values():
            numbers = sum(part.numel() for part in _tensors(values[digests[0]]))
            size = max(1, min(GPU_BATCH, _MOST_BATCH_NUMBERS // numbers))
            yield from ((digests[n : n + size], size) for n in range(0, len(digests), size))

    def _write(self, level: int, features: Mapping[str, Tensor]) -> None:
        """In the background. Until they are on disk, the features are read from memory."""
        stage, early = self.encoder.stages[level], level < len(self.encoder.stages) - 1
        if not (cache := self._cache) or (early and not self._keeps_all):
            return

        def write() -> None:
            files = {digest: _entry(tensor) for digest, tensor in features.items()}
            cache.write(stage.fingerprint, stage.title, files, spare=early)
            for digest in features:
                self._unwritten.pop((level, digest), None)

        while len(self._writes) >= _MOST_WAITING_WRITES:
            self._writes.popleft().result()
        self._unwritten |= {(level, digest): tensor for digest, tensor in features.items()}
        self._writes.append(self._writer.submit(write))

    def _read(self, level: int, digest: str) -> Tensor | None:
        if not digest.isalnum():
            raise UserError(f"{digest!r:.80} is not an image's hash.")
        if (unwritten := self._unwritten.get((level, digest))) is not None:
            return unwritten
        data = self._cache and self._cache.read(self.encoder.stages[level].fingerprint, digest)
        return _features_in(data) if data else None


def _checksum(features: Tensor) -> int:
    return zlib.crc32(features.flatten().view(torch.uint8).numpy().data)


def _entry(features: Tensor) -> bytes:
    checksum = torch.tensor([_checksum(features)])
    return safetensors.torch.save({"features": features, "crc32": checksum})


def _features_in(entry: bytes) -> Tensor | None:
    """A damaged entry gives none, and is computed again. The oldest entries have no checksum."""
    try:
        saved = safetensors.torch.load(entry)
        whole = "crc32" not in saved or int(saved["crc32"]) == _checksum(saved["features"])
        return saved["features"] if whole else None
    except (SafetensorError, KeyError):
        return None


def one_at_a_time(images: ImageLoader) -> ImageLoader:
    """A loader for several threads. Only preprocessing is known to be safe in them."""
    lock = threading.Lock()

    def load(digest: str) -> Any:
        with lock:
            return images(digest)

    return load


def _tensors(value: Any) -> list[Tensor]:
    """Of one image, before a stage."""
    if isinstance(value, Mapping):
        return [torch.as_tensor(part) for part in value.values()]
    return list(value) if isinstance(value, tuple) else [value]


def _form(value: Any) -> tuple[Any, ...]:
    """What images must share to go through together: their shapes, and their grids and masks."""
    return tuple(
        part.shape if part.is_floating_point() else (part.shape, part.numpy().tobytes())
        for part in _tensors(value)
    )


def without_features(
    prompts: Sequence[Prompt], tokens: PromptTokenizer, skipped: int = 0
) -> tuple[list[str], Inputs]:
    """The keys of a batch's features, and the rest of it. A prefix holds `skipped` images."""
    keys, order = distinct_images(tokens.feature_keys(prompt)[skipped:] for prompt in prompts)
    ids, texts = [tokens.prompt_ids(p) for p in prompts], [p.words for p in prompts]
    return keys, Inputs(ids, texts, [], order, [tokens.layouts(prompt) for prompt in prompts])


def distinct_images(keys: Iterable[Sequence[str]]) -> tuple[list[str], list[int]]:
    """Some prompts' feature keys, each once, and for each key of each prompt its place there."""
    places: dict[str, int] = {}
    order = [places.setdefault(key, len(places)) for row in keys for key in row]
    return list(places), order
