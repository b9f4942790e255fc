"""The `Predictor` for our own checkpoints."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from mmicl.files import cache_root, fingerprint
from mmicl.media import ImageLoader
from mmicl.models import weights
from mmicl.models.backbone import Backbone, Inputs
from mmicl.models.checkpoint import find_checkpoint, read_info
from mmicl.models.features import FeatureStore
from mmicl.models.hardware import choose_device, choose_dtype
from mmicl.models.loading import load_model
from mmicl.predict import Predictor
from mmicl.prompt import Prompt

BATCH_TOKENS = 2048
MAX_CACHED_BYTES_PER_IMAGE = 256 << 10


class BackbonePredictor(Predictor):
    def __init__(self, backbone: Backbone, features: FeatureStore) -> None:
        self.backbone, self.features = backbone.eval(), features

    def fits(self, prompt: Prompt) -> bool:
        return self.backbone.tokens.fits(prompt)

    @torch.no_grad()
    def generate_prompts(
        self, prompts: Sequence[Prompt], images: ImageLoader, max_new_tokens: int = 32
    ) -> list[str]:
        answers: dict[int, str] = {}
        for rows, inputs in self._batches(prompts, images, [max_new_tokens] * len(prompts)):
            answers.update(zip(rows, self.backbone.generate(inputs, max_new_tokens), strict=True))
        return [answers[row] for row in range(len(prompts))]

    @torch.no_grad()
    def score_prompts(
        self, prompts: Sequence[Prompt], candidates: Sequence[Sequence[str]], images: ImageLoader
    ) -> list[list[float]]:
        answers = [[self.backbone.tokens.answer_ids(text) for text in row] for row in candidates]
        scores = {}
        for rows, inputs in self._batches(prompts, images, [sum(map(len, a)) for a in answers]):
            values = self.backbone.log_probabilities(inputs, [answers[row] for row in rows])
            for row, found in zip(rows, values.tolist(), strict=True):
                scores[row] = found[: len(answers[row])]
        return [scores[row] for row in range(len(prompts))]

    def image_features(self, hashes: Sequence[str], images: ImageLoader) -> np.ndarray:
        return self.features.get(hashes, images).flatten(1).float().numpy()

    def _batches(
        self, prompts: Sequence[Prompt], images: ImageLoader, answer_tokens: Sequence[int]
    ) -> Iterator[tuple[list[int], Inputs]]:
        """Prompts of like length together, up to a budget of tokens."""
        tokens = self.backbone.tokens
        lengths = [
            len(tokens.prompt_ids(p)) + n for p, n in zip(prompts, answer_tokens, strict=True)
        ]
        waiting = sorted(range(len(prompts)), key=lambda row: -lengths[row])
        while waiting:
            size = max(1, BATCH_TOKENS // lengths[waiting[0]])
            rows, waiting = waiting[:size], waiting[size:]
            yield rows, self.features.inputs([prompts[row] for row in rows], tokens, images)


def load_predictor(path: Path, device_name: str, precision: str) -> BackbonePredictor:
    checkpoint = find_checkpoint(path)
    info, device = read_info(checkpoint), choose_device(device_name)
    # On a CPU, fp32 keeps an answer from depending on what else is in its batch.
    dtype = choose_dtype(
        "fp32" if precision == "auto" and device.type == "cpu" else precision, device
    )
    backbone = load_model(checkpoint, dtype).backbone
    encoder = backbone.freeze([], device, dtype)
    features = FeatureStore(encoder, cache_root() / "features", MAX_CACHED_BYTES_PER_IMAGE)
    predictor = BackbonePredictor(weights.cast(backbone, device, dtype), features)
    predictor.fingerprint = fingerprint(
        [info.fingerprint, info.revisions, info.model.model_dump(), str(dtype)]
    )
    predictor.made_up_labels = info.made_up_labels
    predictor.trained_classes = frozenset(info.trained_classes)
    return predictor
