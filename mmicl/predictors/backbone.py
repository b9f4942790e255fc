"""The `Predictor` for every family that can train: cached features, and batches by length."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np
import torch

from mmicl.files import cache_root, fingerprint
from mmicl.media import ImageLoader
from mmicl.models import language, weights
from mmicl.models.backbone import Backbone, FrozenEncoder, Inputs
from mmicl.models.checkpoint import read_export, read_info
from mmicl.models.config import ModelConfig
from mmicl.models.features import FeatureStore
from mmicl.models.hub import fetch_folder
from mmicl.models.loading import build_model, load_model
from mmicl.models.lora import merge_lora
from mmicl.models.packing import rows_for
from mmicl.predict import Predictor, Representations
from mmicl.prompt import Prompt

BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}
MAX_CACHED_BYTES = 20e9


def cached(encoder: FrozenEncoder) -> FeatureStore:
    return FeatureStore(encoder, cache_root() / "features", MAX_CACHED_BYTES)


class BackbonePredictor(Predictor):
    def __init__(self, backbone: Backbone, device: torch.device, dtype: torch.dtype) -> None:
        self.parameters = sum(parameter.numel() for parameter in backbone.parameters())
        merge_lora(backbone)
        self.features = cached(backbone.freeze([], device, dtype))
        self.backbone = weights.cast(backbone, device, dtype).eval()
        self._budget = BATCH_TOKENS.get(device.type, BATCH_TOKENS["cuda"])

    @classmethod
    def load(
        cls, config: ModelConfig, checkpoint: Path | None, device: torch.device, dtype: torch.dtype
    ) -> Self:
        model = load_model(checkpoint, dtype, config) if checkpoint else build_model(config, dtype)
        predictor = cls(model.backbone, device, dtype)
        trained = read_info(checkpoint) if checkpoint else None
        settings = model.backbone.config.model_dump(exclude={"pretrained"}, exclude_defaults=True)
        predictor.fingerprint = fingerprint(
            [trained and trained.fingerprint, [*model.revisions.values()], settings, str(dtype)]
        )
        exported = read_export(fetch_folder(config.pretrained)) if config.pretrained else None
        if info := trained or exported:
            predictor.trained_weights = info.fingerprint
            predictor.made_up_labels = info.made_up_labels
            predictor.trained_classes = frozenset(info.trained_classes)
        return predictor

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
        scores, extra = {}, [sum(map(len, row)) for row in answers]
        for rows, inputs in self._batches(prompts, images, extra):
            lengths = [len(ids) + extra[row] for ids, row in zip(inputs.prompts, rows, strict=True)]
            packed = replace(inputs, rows=rows_for(self.backbone.language_model.config, lengths))
            values = self.backbone(packed, [answers[row] for row in rows])
            for row, found in zip(rows, values.tolist(), strict=True):
                scores[row] = found[: len(answers[row])]
        return [scores[row] for row in range(len(prompts))]

    @torch.no_grad()
    def represent(self, prompts: Sequence[Prompt], images: ImageLoader) -> Representations:
        backbone, found = self.backbone, {}
        model, slot = backbone.language_model, backbone.tokens.slot_id
        targets = [backbone.tokens.answer_ids(prompt.target) for prompt in prompts]
        for rows, inputs in self._batches(prompts, images, [len(ids) for ids in targets]):
            answers = [[targets[row]] for row in rows]
            reading = language.read(model, backbone.embed(inputs), answers, states=True)
            outputs = torch.split(reading.answer_states, [len(targets[row]) for row in rows])
            for place, (row, ids) in enumerate(zip(rows, inputs.prompts, strict=True)):
                layers = [layer[place, : len(ids)] for layer in reading.prompt_states or ()]
                states, is_slot = torch.stack(layers).float().cpu(), torch.tensor(ids) == slot
                is_text = ~is_slot
                is_text[-1] = False  # In a decoder, this position belongs to the output.
                output = outputs[place].float().mean(0).cpu()
                found[row] = states[:, is_text].mean(1), states[:, is_slot].mean(1), output
        parts = zip(*(found[row] for row in range(len(prompts))), strict=True)
        return Representations(*(torch.stack(part).numpy() for part in parts))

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
            size = max(1, self._budget // lengths[waiting[0]])
            rows, waiting = waiting[:size], waiting[size:]
            yield rows, self.features.inputs([prompts[row] for row in rows], tokens, images)
