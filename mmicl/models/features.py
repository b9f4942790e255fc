"""Frozen image features: computed once, and kept on disk for every rank and run."""

import math
import threading
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from mmicl.episodes.prompt import Prompt
from mmicl.errors import UserError
from mmicl.io.feature_cache import FeatureCache
from mmicl.io.images import ImageLoader
from mmicl.models.backbone import FrozenEncoder, Inputs
from mmicl.models.decoder import Past
from mmicl.models.tokens import ALONE, Mapper, PromptTokenizer

GPU_BATCH = 16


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
        # An image's last bits depend on its batch's shape. One shape makes resuming exact.
        self._batch = 1 if encoder.device.type == "cpu" else GPU_BATCH

    def inputs(
        self,
        prompts: Sequence[Prompt],
        tokens: PromptTokenizer,
        images: ImageLoader,
        past: Past | None = None,
        skipped: int = 0,
    ) -> Inputs:
        """A batch in which each distinct image is encoded once. `past` holds `skipped` of them."""
        tokens.measure((digest for prompt in prompts for digest in prompt.images), images)
        keys, order = distinct_images(tokens.feature_keys(prompt)[skipped:] for prompt in prompts)
        ids, texts = [tokens.prompt_ids(p) for p in prompts], [p.words for p in prompts]
        layouts = [tokens.layouts(prompt) for prompt in prompts]
        return Inputs(ids, texts, self.get(keys, images), order, layouts, past=past)

    def get(self, hashes: Sequence[str], images: ImageLoader) -> list[Tensor]:
        """Each image's features, on the CPU."""
        found: dict[str, Tensor] = {}
        lock = threading.Lock()

        def one_at_a_time(digest: str) -> Any:  # Only preprocessing is known to be safe in threads.
            with lock:
                return images(digest)

        with ThreadPoolExecutor(torch.get_num_threads()) as readers:
            for start in range(0, len(hashes), GPU_BATCH):
                some = hashes[start : start + GPU_BATCH]
                found |= self.finish(self.fetch(some, one_at_a_time, readers.map))
        return [found[digest] for digest in hashes]

    def fetch(
        self, hashes: Iterable[str], images: ImageLoader, mapper: Mapper = map
    ) -> dict[str, Partial]:
        """Read what is stored of each image. It runs no model, so any thread may call it."""

        def furthest(digest: str) -> Partial:
            for level in reversed(range(len(self.encoder.stages))):
                if (stored := self._read(level, digest)) is not None:
                    return Partial(level + 1, stored)
            if digest.endswith(ALONE) and (alone := self.encoder.preprocess_alone):
                return Partial(0, alone(images(digest.removesuffix(ALONE))))
            return Partial(0, self.encoder.preprocess(images(digest)))

        distinct = list(dict.fromkeys(hashes))
        return dict(zip(distinct, mapper(furthest, distinct), strict=True))

    @torch.no_grad()
    def finish(self, fetched: Mapping[str, Partial]) -> dict[str, Tensor]:
        """Run the stages that are left, unless another step or rank has done so meanwhile."""
        found, last = dict(fetched), len(self.encoder.stages)
        for digest, (stages, _) in fetched.items():
            if stages < last and (stored := self._read(last - 1, digest)) is not None:
                found[digest] = Partial(last, stored)
        for level, stage in enumerate(self.encoder.stages):
            waiting = [digest for digest, (stages, _) in found.items() if stages == level]
            self.encoded += len(waiting) * (level == 0)
            size = self._batch if stage.batched else 1
            for start in range(0, len(waiting), size):
                batch = waiting[start : start + size]
                values = [found[digest].value for digest in batch]
                outputs = stage.run(values + values[:1] * (size - len(batch)))
                new = {
                    digest: output.cpu().clone(memory_format=torch.contiguous_format)
                    for digest, output in zip(batch, outputs, strict=False)
                }
                found |= {digest: Partial(level + 1, output) for digest, output in new.items()}
                self._write(level, new)
        return {digest: partial.value for digest, partial in found.items()}

    def _write(self, level: int, features: Mapping[str, Tensor]) -> None:
        stage, early = self.encoder.stages[level], level < len(self.encoder.stages) - 1
        if self._cache and (self._keeps_all or not early):
            files = {key: safetensors.torch.save({"features": t}) for key, t in features.items()}
            self._cache.write(stage.fingerprint, stage.title, files, spare=early)

    def _read(self, level: int, digest: str) -> Tensor | None:
        if not digest.isalnum():
            raise UserError(f"{digest!r:.80} is not an image's hash.")
        data = self._cache and self._cache.read(self.encoder.stages[level].fingerprint, digest)
        try:
            return safetensors.torch.load(data)["features"] if data else None
        except SafetensorError:  # A damaged entry is computed again.
            return None


def distinct_images(keys: Iterable[Sequence[str]]) -> tuple[list[str], list[int]]:
    """Some prompts' feature keys, each once, and for each key of each prompt its place there."""
    places: dict[str, int] = {}
    order = [places.setdefault(key, len(places)) for row in keys for key in row]
    return list(places), order
