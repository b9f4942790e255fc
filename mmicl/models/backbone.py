"""What training, prediction and export need of a model family."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, islice
from pathlib import Path
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor, nn

from mmicl.io.config import suggest
from mmicl.io.errors import UserError
from mmicl.models.config import ModelConfig
from mmicl.models.hardware import send
from mmicl.models.hub import Base
from mmicl.models.running import int8_graph, language
from mmicl.models.running.decoder import Decoder, Past, Tokens
from mmicl.models.running.int8_pool import Int8Pool
from mmicl.models.running.loop import Batch, InStep
from mmicl.models.running.pool import Pool
from mmicl.models.tokens import ImageLayout, PromptTokenizer
from mmicl.models.weights import named_weights

_LANGUAGE_GROUPS = {
    "attention_query": r".*\.(q|q_proj)\.weight",
    "self_attention_query": r".*\.(SelfAttention\.q|q_proj)\.weight",
    "attention_key": r".*\.(k|k_proj)\.weight",
    "attention_value": r".*\.(v|v_proj)\.weight",
    "embeddings": r".*\.(shared|embed_tokens)\.weight",
    "lora": r".*\.lora_[AB]\..*",
}
VISION_WIDTHS = 16
"""How many times its hidden state a vision layer holds at once."""


@dataclass(frozen=True)
class FrozenStage:
    """A step of the image path that does not train and does not see the text."""

    run: Callable[[list[Any]], Iterable[Tensor]]
    """From the previous step's output for each image, to its own."""
    fingerprint: str
    """Covers this stage and all before it: weights, preprocessing and precision."""
    shape: tuple[int, ...]
    """Of its output for an image of the usual size."""
    batched: bool = True
    """False where images differ in shape, so that only some can go through together."""
    title: str = ""
    """For `mmicl cache`: the model, and the part of it."""


@dataclass(frozen=True)
class FrozenEncoder:
    """The frozen prefix of the image path. It stays outside the DeepSpeed engine."""

    preprocess: Callable[[Image.Image], Any]
    stages: Sequence[FrozenStage]
    device: torch.device
    dtype: torch.dtype
    preprocess_alone: Callable[[Image.Image], Any] | None = None
    """For a prompt's only image, where that takes another form."""


@dataclass(frozen=True)
class ImageCosts:
    """Of an image of the usual size, in numbers of values and of operations."""

    weights: int
    """Of the frozen encoder."""
    frozen_work: float
    working: int
    """What the frozen encoder holds while it runs."""
    features: int
    """What is cached."""
    kept: int
    """What the part that trains keeps for the backward pass."""
    trained_work: float = 0


@dataclass(frozen=True)
class Inputs:
    """A batch of tokenised prompts with the frozen features of their distinct images."""

    prompts: list[list[int]]
    texts: list[str]
    """Each prompt's words, for a family whose image path reads them."""
    features: Sequence[Tensor]
    """Of each distinct image."""
    order: list[int]
    """For each image of each prompt in turn, its place in `features`."""
    layouts: list[list[ImageLayout]]
    """Of each prompt's images."""
    rows: list[list[int]] | None = None
    """The prompts that share each row, if the batch is packed."""
    supervised: Sequence[Sequence[int]] = ()
    """For each prompt, those of its own tokens that carry loss."""
    past: Past | None = None
    """The prompts' common start, already read. `order` leaves out its images."""


class Backbone(nn.Module, ABC):
    """The part of a model that may train. `freeze` hands over the part that does not."""

    config: ModelConfig
    """With every default that depends on the model filled in."""
    tokens: PromptTokenizer
    language_model: Any
    """A stock model that turns `arguments` into logits."""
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
    def embed_images(self, inputs: Inputs) -> Sequence[Tensor]:
        """[slots, …] for each of `inputs.order`.

        If that is empty and the image path trains, it must still run, on one blank image: every
        rank must run the same modules.
        """

    @abstractmethod
    def save_stock(self, folder: Path) -> None:
        """Write the model, its tokenizer and its image settings, as transformers loads them."""

    def start_from(self, sample: Callable[[], Tensor]) -> None:
        """Fit random weights to the data, before the first step. `sample` gives frozen features."""

    def save_processor(self, folder: Path) -> None:
        """Write what turns text and images into inputs, if that differs from the base's."""

    @property
    def decoder(self) -> Decoder:
        """How a decoder-only model is run."""
        return Decoder(self.language_model, self.arguments, self.tokens.eos_id)

    @property
    def is_causal(self) -> bool:
        return not self.language_model.config.is_encoder_decoder

    @property
    def packs(self) -> bool:
        """Whether prompts may lie end to end in one row."""
        return not self.is_causal or self.decoder.packs

    def pads(self, *, packing: bool) -> bool:
        """Whether short prompts take the room of a batch's longest. T5's do, in attention."""
        return not (packing and self.is_causal and self.packs)

    def image_costs(self) -> ImageCosts:
        """Call it before `detach_encoder`. This is right for a vision tower with a projector."""
        stock, slots = self.language_model, self.tokens.slots
        text = stock.get_decoder(), stock.get_output_embeddings()
        own = {id(weight) for module in text for weight in module.parameters()}
        outside = [weight for weight in self.parameters() if id(weight) not in own]
        frozen = sum(weight.numel() for weight in outside if not weight.requires_grad)
        trained = sum(weight.numel() for weight in outside) - frozen
        vision = getattr(stock.config, "vision_config", None)
        patches = slots * getattr(vision, "spatial_merge_size", 1) ** 2
        if factor := getattr(stock.config, "scale_factor", 0):
            patches = slots * factor**2
        elif patches == slots and isinstance(getattr(vision, "image_size", None), int):
            patches = max(slots, (vision.image_size // vision.patch_size) ** 2)  # type: ignore[union-attr]
        seen = patches * getattr(vision, "hidden_size", 0)
        depth = 1 + len(getattr(vision, "deepstack_visual_indexes", ()))
        projected = slots * stock.get_input_embeddings().embedding_dim * depth
        features = seen if trained else projected
        kept = 2 * projected + (4 * seen if trained else 0)
        work = 2 * frozen * patches, VISION_WIDTHS * seen
        return ImageCosts(frozen, *work, features, kept, 6 * trained * slots)

    def slow_paths(self) -> list[str]:
        """For the user: the fast paths that are off because they are not exact for this model."""
        return []

    def positions(self, ids: Tensor, layouts: Sequence[ImageLayout]) -> Tensor:
        """The position of each token of one prompt."""
        return torch.arange(len(ids))

    def arguments(self, ids: Tensor, images: Sequence[Tensor]) -> dict[str, Any]:
        """The language model's arguments for these ids, with the images in their slots."""
        vectors = self.language_model.get_input_embeddings()(ids)
        if images:
            is_slot = (ids == self.tokens.slot_id).unsqueeze(-1)
            vectors = vectors.masked_scatter(is_slot, torch.cat(list(images)))
        return {"inputs_embeds": vectors}

    def pool(self, features: Tensor) -> Tensor:
        """One image's frozen features as one vector."""
        return features.flatten()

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

    def embed(self, inputs: Inputs) -> list[Tokens]:
        """Each prompt after `inputs.past`, with its images. Images bind to slots by order."""
        if not inputs.past and sum(map(len, inputs.layouts)) != len(inputs.order):
            raise ValueError(f"the prompts' slots do not match {len(inputs.order)} images")
        embedded, cut = list(self.embed_images(inputs)), inputs.past.length if inputs.past else 0
        images, prompts = iter(embedded[: len(inputs.order)]), []
        for number, (tokens, layouts) in enumerate(
            zip(inputs.prompts, inputs.layouts, strict=True)
        ):
            ids = torch.tensor(tokens, dtype=torch.long)
            slots = (ids == self.tokens.slot_id).nonzero().flatten().tolist()
            counts = [layout.slots for layout in layouts]
            firsts = [slots[first] for first in accumulate([0, *counts][:-1])]
            starts = [first - cut for first in firsts if first >= cut]
            own = list(islice(images, len(starts)))
            if [len(image) for image in own] != counts[len(counts) - len(starts) :]:
                raise ValueError(f"the slots of prompt {number} do not match its images' features")
            if (
                number == 0 and embedded and not inputs.order
            ):  # It fills no slot, but has a gradient.
                own, starts = [embedded[0][:0]], [0]
            positions = self.positions(ids, layouts)[cut:]
            supervised = inputs.supervised[number] if inputs.supervised else ()
            prompts.append(Tokens(ids[cut:], positions, own, starts, supervised, cut))
        return prompts

    def read(
        self, inputs: Inputs, answers: language.Answers, *, states: bool = False
    ) -> language.Reading:
        if not all(row and all(row) for row in answers):
            raise ValueError("a prompt has no target tokens")
        prompts = self.embed(inputs)
        if self.is_causal:
            return self.decoder.read(prompts, answers, inputs.rows, inputs.past, states=states)
        vectors, packed = self._vectors(prompts), bool(inputs.rows)
        return language.read(self.language_model, vectors, answers, packed=packed, states=states)

    def forward(
        self,
        inputs: Inputs,
        answers: language.Answers,
        loss: language.TokenLoss = language.cross_entropy,
    ) -> Tensor:
        """Log-probabilities, [prompts, most answers], or else minus another loss."""
        return self.read(inputs, answers).scores(loss)

    def batch(self) -> Batch:
        """An empty batch for the decoding loop."""
        if not self.is_causal:
            return InStep(lambda rows, _: language.steps(self.language_model, self._vectors(rows)))
        decoder = self.decoder
        if not decoder.packs:
            return InStep(decoder.steps)
        if int8_graph.serves(self.language_model):
            return Int8Pool(decoder, lambda: self._int8_session)
        return Pool(decoder)

    @cached_property
    def _int8_session(self) -> Any:
        return int8_graph.open_session(self.language_model)

    def _vectors(self, prompts: Sequence[Tokens]) -> Sequence[Tensor]:
        device = self.language_model.get_input_embeddings().weight.device
        ids = send(torch.cat([prompt.ids for prompt in prompts]), device)
        arguments = self.arguments(ids, [image for prompt in prompts for image in prompt.images])
        return torch.split(arguments["inputs_embeds"], [len(prompt.ids) for prompt in prompts])
