"""What training and prediction need of a model family."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor, nn
from transformers import PreTrainedModel

from mmicl.config import suggest
from mmicl.errors import UserError
from mmicl.models import language
from mmicl.models.config import ModelConfig
from mmicl.models.tokens import PromptTokenizer


@dataclass(frozen=True)
class FrozenStage:
    """A step of the image path that does not train and does not see the text."""

    run: Callable[[Tensor], Tensor]
    fingerprint: str
    """Covers this stage and all before it: weights, preprocessing and precision."""
    values_per_image: int


@dataclass(frozen=True)
class FrozenEncoder:
    """The frozen prefix of the image path. It stays outside the DeepSpeed engine."""

    preprocess: Callable[[Image.Image], Tensor]
    stages: Sequence[FrozenStage]
    feature_shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Inputs:
    """A batch of tokenised prompts with the frozen features of their distinct images."""

    prompts: list[list[int]]
    features: Tensor
    """[distinct images, tokens, width]"""
    order: list[int]
    """For each image of each prompt in turn, its row in `features`."""


class Backbone(nn.Module, ABC):
    """The part of a model that may train. `freeze` hands over the part that does not."""

    config: ModelConfig
    tokens: PromptTokenizer
    language_model: PreTrainedModel

    @abstractmethod
    def parameter_groups(self) -> dict[str, list[str]]:
        """The sets of weights that a stage may train, each as parameter names."""

    @abstractmethod
    def detach_encoder(self, device: torch.device, dtype: torch.dtype) -> FrozenEncoder:
        """Move the frozen prefix of the image path out of this module."""

    @abstractmethod
    def embed_images(self, features: Tensor) -> Tensor:
        """Frozen features to slot embeddings: [images, slots, hidden]."""

    def freeze(
        self, trainable: Sequence[str], device: torch.device, dtype: torch.dtype
    ) -> FrozenEncoder:
        """Let exactly these groups train, and return the frozen encoder. Call it once."""
        groups = self.parameter_groups()
        for name in trainable:
            if not groups.get(name):
                known = [group for group, members in groups.items() if members]
                raise UserError(f"This model has no weight group '{name}'. {suggest(name, known)}")
        chosen = {weight for name in trainable for weight in groups[name]}
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(name in chosen)
        return self.detach_encoder(device, dtype)

    def embed(self, ids: Tensor, inputs: Inputs) -> Tensor:
        """Embed the tokens and fill the slots. Images bind to slots by order."""
        is_slot = ids == self.tokens.slot_id  # [batch, length]
        if int(is_slot.sum()) != len(inputs.order) * self.tokens.slots:
            raise ValueError(f"{int(is_slot.sum())} slots do not match {len(inputs.order)} images")
        embeddings: Tensor = self.language_model.get_input_embeddings()(
            ids
        )  # [batch, length, hidden]
        features = inputs.features.to(embeddings)
        if not len(features):  # Every rank must run the same modules, with or without images.
            features = features.new_zeros(1, *features.shape[1:])
        order = torch.tensor(inputs.order, dtype=torch.long, device=ids.device)
        visual = self.embed_images(features)[order]  # [images, slots, hidden]
        return embeddings.masked_scatter(is_slot.unsqueeze(-1), visual)

    def forward(self, inputs: Inputs, targets: list[list[int]]) -> Tensor:
        """The cross-entropy of the targets, summed over their tokens."""
        return -self.log_probabilities(inputs, [[target] for target in targets]).sum()

    def log_probabilities(self, inputs: Inputs, answers: list[list[list[int]]]) -> Tensor:
        """[batch, most answers]: each prompt is read once, for all of its answers."""
        embeddings, mask = self._embed_prompts(inputs)
        return language.score_answers(self.language_model, embeddings, mask, answers)

    def generate(self, inputs: Inputs, max_new_tokens: int) -> list[str]:
        embeddings, mask = self._embed_prompts(inputs)
        rows = language.generate(self.language_model, embeddings, mask, self.tokens, max_new_tokens)
        return [self.tokens.decode(row) for row in rows]

    def _embed_prompts(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        device = self.language_model.device
        left = self.tokens.causal  # A decoder goes on from the last position.
        ids = language.pad(inputs.prompts, self.tokens.pad_id, device, left=left)
        mask = language.pad([[1] * len(row) for row in inputs.prompts], 0, device, left=left)
        return self.embed(ids, inputs), mask
