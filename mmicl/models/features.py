"""Frozen image features: computed once, and kept on disk for every rank and run."""

import math
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from mmicl.errors import UserError
from mmicl.files import write_bytes
from mmicl.media import ImageLoader
from mmicl.models.backbone import FrozenEncoder, Inputs
from mmicl.models.tokens import PromptTokenizer
from mmicl.prompt import Prompt

GPU_BATCH = 16
Mapper = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]


class Partial(NamedTuple):
    """A picture after some number of stages. After none, it is only preprocessed."""

    stages: int
    value: Any


class FeatureStore:
    """Gives the frozen encoder's output for pictures, running only the stages that it must.

    Each stage's output is one file for each picture, under the stage's fingerprint. So a change
    of weights or preprocessing finds nothing, writers need no lock, and a second training stage
    starts from the first one's ViT features.
    """

    def __init__(
        self,
        encoder: FrozenEncoder,
        root: Path | None = None,
        max_bytes: float = math.inf,
        pictures: int = 1,
    ) -> None:
        """A stage is kept if its output for this many `pictures` fits in `max_bytes`."""
        self.encoder = encoder
        self.encoded = 0
        """How many pictures went through the first stage."""
        self._root, self._room = root, max_bytes
        sizes = [math.prod(stage.shape) * encoder.dtype.itemsize for stage in encoder.stages]
        self._kept = [sum(sizes[level:]) * pictures <= max_bytes for level in range(len(sizes))]
        # A picture's last bits depend on its batch's shape. One shape makes resuming exact.
        self._batch = 1 if encoder.device.type == "cpu" else GPU_BATCH

    def inputs(
        self, prompts: Sequence[Prompt], tokens: PromptTokenizer, images: ImageLoader
    ) -> Inputs:
        """A batch in which each distinct picture is encoded once."""
        hashes, order = distinct_images(prompts)
        ids = [tokens.prompt_ids(prompt) for prompt in prompts]
        return Inputs(ids, [prompt.words for prompt in prompts], self.get(hashes, images), order)

    def get(self, hashes: Sequence[str], images: ImageLoader) -> Tensor:
        """[pictures, …], on the CPU."""
        found: dict[str, Tensor] = {}
        lock = threading.Lock()

        def one_at_a_time(digest: str) -> Any:  # Only preprocessing is known to be safe in threads.
            with lock:
                return images(digest)

        with ThreadPoolExecutor(torch.get_num_threads()) as readers:
            for start in range(0, len(hashes), GPU_BATCH):
                some = hashes[start : start + GPU_BATCH]
                found |= self.finish(self.fetch(some, one_at_a_time, readers.map))
        return self.stack([found[digest] for digest in hashes])

    def stack(self, features: list[Tensor]) -> Tensor:
        if not features:
            return torch.zeros(0, *self.encoder.stages[-1].shape, dtype=self.encoder.dtype)
        return torch.stack(features)

    def fetch(
        self, hashes: Iterable[str], images: ImageLoader, mapper: Mapper = map
    ) -> dict[str, Partial]:
        """Read what is stored of each picture. It runs no model, so any thread may call it."""

        def furthest(digest: str) -> Partial:
            for level in reversed(range(len(self.encoder.stages))):
                if (stored := self._read(level, digest)) is not None:
                    return Partial(level + 1, stored)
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
            for start in range(0, len(waiting), self._batch):
                batch = waiting[start : start + self._batch]
                values = [found[digest].value for digest in batch]
                outputs = stage.run(values + values[:1] * (self._batch - len(batch))).cpu()
                for digest, output in zip(batch, outputs, strict=False):
                    output = output.clone(memory_format=torch.contiguous_format)
                    found[digest] = Partial(level + 1, output)
                    self._write(level, digest, output)
        return {digest: partial.value for digest, partial in found.items()}

    def _path(self, level: int, digest: str) -> Path | None:
        if not digest.isalnum():
            raise UserError(f"{digest!r:.80} is not a picture's hash.")
        folder = self._root and self._root / "v1" / self.encoder.stages[level].fingerprint
        return folder and folder / digest[:2] / f"{digest}.safetensors"

    def _write(self, level: int, digest: str, features: Tensor) -> None:
        if self._kept[level] and self._room > 0 and (path := self._path(level, digest)):
            write_bytes(path, safetensors.torch.save({"features": features}), durable=False)
            self._room -= features.nbytes

    def _read(self, level: int, digest: str) -> Tensor | None:
        path = self._path(level, digest)
        try:
            return safetensors.torch.load(path.read_bytes())["features"] if path else None
        except (FileNotFoundError, SafetensorError):  # A damaged entry is computed again.
            return None


def distinct_images(prompts: Sequence[Prompt]) -> tuple[list[str], list[int]]:
    """The hashes, each once, and for each image of each prompt its place among them."""
    rows: dict[str, int] = {}
    order = [rows.setdefault(digest, len(rows)) for prompt in prompts for digest in prompt.images]
    return list(rows), order
