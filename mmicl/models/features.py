"""Frozen image features: computed once, and kept on disk for every rank and run."""

from collections.abc import Sequence
from pathlib import Path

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

ENCODING_BATCH = 16


class FeatureStore:
    """Gives the frozen encoder's output for pictures, running only the stages that it must.

    Each stage's output is one file for each picture, under the stage's fingerprint. So a change
    of weights or preprocessing finds nothing, writers need no lock, and a second training stage
    starts from the first one's ViT features.
    """

    def __init__(
        self, encoder: FrozenEncoder, root: Path | None = None, max_bytes_per_image: float = 0
    ) -> None:
        self.encoder = encoder
        self.encoded = 0
        """How many pictures went through the first stage."""
        self._root = root
        self._kept = [
            stage.values_per_image * encoder.dtype.itemsize <= max_bytes_per_image
            for stage in encoder.stages
        ]

    def inputs(
        self, prompts: Sequence[Prompt], tokens: PromptTokenizer, images: ImageLoader
    ) -> Inputs:
        """A batch in which each distinct picture is encoded once."""
        rows: dict[str, int] = {}
        order = [rows.setdefault(digest, len(rows)) for p in prompts for digest in p.images]
        ids = [tokens.prompt_ids(prompt) for prompt in prompts]
        return Inputs(ids, self.get(list(rows), images), order)

    @torch.no_grad()
    def get(self, hashes: Sequence[str], images: ImageLoader) -> Tensor:
        """[pictures, tokens, width], on the CPU."""
        if not hashes:
            return torch.zeros(0, *self.encoder.feature_shape, dtype=self.encoder.dtype)
        return torch.stack(self._get(len(self.encoder.stages) - 1, hashes, images))

    def _get(self, level: int, hashes: Sequence[str], images: ImageLoader) -> list[Tensor]:
        found = {h: tensor for h in hashes if (tensor := self._read(level, h)) is not None}
        missing = [digest for digest in dict.fromkeys(hashes) if digest not in found]
        for start in range(0, len(missing), ENCODING_BATCH):
            batch = missing[start : start + ENCODING_BATCH]
            if level:
                inputs = self._get(level - 1, batch, images)
            else:
                inputs = [self.encoder.preprocess(images(digest)) for digest in batch]
                self.encoded += len(batch)
            outputs = self.encoder.stages[level].run(torch.stack(inputs)).cpu()
            for digest, output in zip(batch, outputs, strict=True):
                found[digest] = output.clone(memory_format=torch.contiguous_format)
                if self._kept[level] and (path := self._path(level, digest)):
                    data = safetensors.torch.save({"features": found[digest]})
                    write_bytes(path, data, durable=False)
        return [found[digest] for digest in hashes]

    def _path(self, level: int, digest: str) -> Path | None:
        if not digest.isalnum():
            raise UserError(f"{digest!r:.80} is not a picture's hash.")
        folder = self._root and self._root / "v1" / self.encoder.stages[level].fingerprint
        return folder and folder / digest[:2] / f"{digest}.safetensors"

    def _read(self, level: int, digest: str) -> Tensor | None:
        path = self._path(level, digest)
        try:
            return safetensors.torch.load(path.read_bytes())["features"] if path else None
        except (FileNotFoundError, SafetensorError):  # A damaged entry is computed again.
            return None
