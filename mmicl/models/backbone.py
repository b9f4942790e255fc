"""What training, prediction and export need of a model family."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor, nn

from mmicl.config import suggest
from mmicl.errors import UserError
from mmicl.models import language
from mmicl.models.config import ModelConfig
from mmicl.models.hub import Base
from mmicl.models.tokens import PromptTokenizer
from mmicl.models.weights import named_weights

_LANGUAGE_GROUPS = {
    "attention_query": r".*\.(q|q_proj)\.weight",
    "self_attention_query": r".*\.(SelfAttention\.q|q_proj)\.weight",
    "attention_key": r".*\.(k|k_proj)\.weight",
    "attention_value": r".*\.(v|v_proj)\.weight",
    "embeddings": r".*\.(shared|embed_tokens)\.weight",
    "lora": r".*\.lora_[AB]\..*",
}


@dataclass(frozen=True)
class FrozenStage:
    """A step of the image path that does not train and does not see the text."""

    run: Callable[[list[Any]], Tensor]
    """From the previous step's output for each picture, to [pictures, …]."""
    fingerprint: str
    """Covers this stage and all before it: weights, preprocessing and precision."""
    shape: tuple[int, ...]
    """Of its output for one picture."""


@dataclass(frozen=True)
class FrozenEncoder:
    """The frozen prefix of the image path. It stays outside the DeepSpeed engine."""

    preprocess: Callable[[Image.Image], Any]
    stages: Sequence[FrozenStage]
    device: torch.device
    dtype: torch.dtype


@dataclass(frozen=True)
class Inputs:
    """A batch of tokenised prompts with the frozen features of their distinct images."""

    prompts: list[list[int]]
    texts: list[str]
    """Each prompt's words, for a family whose image path reads them."""
    features: Tensor
    """[distinct images, …]"""
    order: list[int]
    """For each image of each prompt in turn, its row in `features`."""
    rows: list[list[int]] | None = None
    """The prompts that share each row, if the batch is packed."""


class Backbone(nn.Module, ABC):
    """The part of a model that may train. `freeze` hands over the part that does not."""

    config: ModelConfig
    """With every default that depends on the model filled in."""
    tokens: PromptTokenizer
    language_model: Any
    """A stock model that turns `inputs_embeds` into logits."""
    text_prefix = "language_model."
    """Of the names of the language model's own weights."""
    stock_prefix = ""
    """What weight names have here, and not in the stock model."""
    image_groups: Mapping[str, str]
    """The weight groups of the image path, each as a pattern for names."""
    fresh: tuple[str, ...] = ()
    """Prefixes of the names of the weights that start random."""

    @classmethod
    @abstractmethod
    def build(
        cls, config: ModelConfig, bases: Mapping[str, Base], dtype: torch.dtype | None
    ) -> Self:
        """With no `dtype`, the weights stay mapped from their files, in the type they have."""

    @abstractmethod
    def detach_encoder(self, device: torch.device, dtype: torch.dtype) -> FrozenEncoder:
        """Move the frozen prefix of the image path out of this module."""

    @abstractmethod
    def embed_images(self, features: Tensor, order: Tensor, texts: list[str]) -> Tensor:
        """[len(order), slots, hidden]. `texts` has the prompt's words for each of `order`."""

    @abstractmethod
    def save_stock(self, folder: Path) -> None:
        """Write the model, its tokenizer and its image settings, as transformers loads them."""

    def start_from(self, sample: Callable[[], Tensor]) -> None:
        """Fit random weights to the data, before the first step. `sample` gives frozen features."""

    def positions(self, ids: Tensor) -> Tensor:
        """The position of each token of one prompt."""
        return torch.arange(len(ids), device=ids.device)

    def parameter_groups(self) -> dict[str, list[str]]:
        """The sets of weights that a stage may train, each as weight names."""
        prefix = f"(?={re.escape(self.text_prefix)})"
        patterns = {**self.image_groups, **{g: prefix + p for g, p in _LANGUAGE_GROUPS.items()}}
        names = list(named_weights(self))
        return {g: [n for n in names if re.fullmatch(p, n)] for g, p in patterns.items()}

    def choose_trainable(self, trainable: Sequence[str]) -> dict[str, int]:
        """Let exactly these groups train. Returns the number of weights in each."""
        groups, weights = self.parameter_groups(), named_weights(self)
        for name in trainable:
            if not groups.get(name):
                known = suggest(name, [group for group, members in groups.items() if members])
                advice = "Set model.lora.rank=16." if name == "lora" else known
                raise UserError(f"This model has no weight group '{name}'. {advice}")
        chosen = {weight for name in trainable for weight in groups[name]}
        for name, parameter in weights.items():
            parameter.requires_grad_(name in chosen)
        return {group: sum(weights[name].numel() for name in groups[group]) for group in trainable}

    def freeze(
        self, trainable: Sequence[str], device: torch.device, dtype: torch.dtype
    ) -> FrozenEncoder:
        """Let exactly these groups train, and return the frozen encoder. Call it once."""
        self.choose_trainable(trainable)
        return self.detach_encoder(device, dtype)

    def embed(self, inputs: Inputs) -> list[language.Embedded]:
        """Embed the tokens and fill the slots. Images bind to slots by order."""
        slot, table = self.tokens.slot_id, self.language_model.get_input_embeddings()
        counts = [prompt.count(slot) / self.tokens.slots for prompt in inputs.prompts]
        if sum(counts) != len(inputs.order):
            raise ValueError(f"slots for {sum(counts)} images do not match {len(inputs.order)}")
        ids = torch.tensor(list(chain(*inputs.prompts)), device=table.weight.device)
        vectors: Tensor = table(ids)  # [tokens of all prompts, hidden]
        features, order = inputs.features.to(vectors), inputs.order
        texts = [
            t for t, count in zip(inputs.texts, counts, strict=True) for _ in range(int(count))
        ]
        if not order:  # Every rank must run the same modules, with or without images.
            features, order, texts = features.new_zeros(1, *features.shape[1:]), [0], [""]
        visual = self.embed_images(features, ids.new_tensor(order), texts)
        vectors = vectors.masked_scatter((ids == slot).unsqueeze(-1), visual)
        lengths = [len(prompt) for prompt in inputs.prompts]
        pieces = zip(torch.split(vectors, lengths), torch.split(ids, lengths), strict=True)
        return [language.Embedded(piece, self.positions(tokens)) for piece, tokens in pieces]

    def forward(self, inputs: Inputs, answers: language.Answers) -> Tensor:
        """Log-probabilities, [prompts, most answers]. A prompt is read once for all its answers."""
        reading = language.read(self.language_model, self.embed(inputs), answers, inputs.rows)
        return reading.log_probabilities

    def generate(self, inputs: Inputs, max_new_tokens: int) -> list[str]:
        stop_ids = self.tokens.stop_ids
        rows = language.generate(self.language_model, self.embed(inputs), stop_ids, max_new_tokens)
        return [self.tokens.decode(row) for row in rows]
