"""A chat model behind `Backbone`: cached image features go back in through its own `forward`."""

import copy
import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from torch import Tensor, nn

from mmicl.io.errors import UserError
from mmicl.io.files import fingerprint
from mmicl.models import int8, quantization, surgery, weights
from mmicl.models.backbone import Backbone, FrozenEncoder, FrozenStage, Inputs
from mmicl.models.chat import cpu_vision, probe
from mmicl.models.chat.families import Family, Pixels
from mmicl.models.chat.processor import Processor, Unsupported, probe_image
from mmicl.models.chat.tokens import USUAL_SIZE, ChatTokenizer
from mmicl.models.config import ModelConfig
from mmicl.models.hardware import send
from mmicl.models.hub import Base
from mmicl.models.running.decoder import Decoder
from mmicl.models.tokens import ImageLayout


class Chat(Backbone):
    tokens: ChatTokenizer
    stock_prefix = "language_model."

    def __init__(self, stock: Any, tokens: ChatTokenizer, abilities: probe.Abilities) -> None:
        super().__init__()
        self.language_model, self.tokens, self.config = stock, tokens, tokens.config
        self.abilities, self._family = abilities, tokens.processor.family
        self._two_way = self._family.two_way(stock.config)
        self._width = stock.get_input_embeddings().embedding_dim
        names = {module: name for name, module in self.named_modules()}
        self.text_prefix = f"{names[stock.get_decoder()]}."
        inner = dict(stock.base_model.named_modules())
        self._projector = next((name for name in self._family.projectors if name in inner), "")
        pattern = rf"{re.escape(names[inner[self._projector]])}\..*"
        self.image_groups = (
            {"projection": pattern} if self._projector and abilities.projects else {}
        )
        self._blank: Tensor | None = None
        """While the projector trains: what is cached of an image."""

    @classmethod
    def build(
        cls, config: ModelConfig, bases: Mapping[str, Base], dtype: torch.dtype | None
    ) -> Self:
        try:
            with torch.device("cpu"):  # A dry run has no weights, but it has its processor.
                tokens = ChatTokenizer(Processor(bases[str(config.pretrained)], config))
            abilities = (
                probe.assumed(tokens) if weights.on_meta() else probe.remembered(cls, tokens)
            )
        except Unsupported as error:
            raise Unsupported(
                f"{config.pretrained} can be evaluated, but not trained: {error}."
            ) from None
        return cls(load_stock(tokens.processor, dtype), tokens, abilities)

    @property
    def decoder(self) -> Decoder:
        two_way = self.tokens.slot_id if self._two_way else None
        packs, shares = self.abilities.packs, self.abilities.shares
        return replace(
            super().decoder,
            packs=packs,
            shares=shares,
            two_way=two_way,
            causal_in_full=self._family.causal_in_full,
        )

    def slow_paths(self) -> list[str]:
        paths = {"Packing": self.packs, "Sharing demonstrations": self.abilities.shares}
        return [
            f"{name} is off: it is not exact for this model."
            for name, on in paths.items()
            if not on
        ]

    def positions(self, ids: Tensor, layouts: Sequence[ImageLayout]) -> Tensor:
        inner = self.language_model.base_model
        if not hasattr(inner, "get_rope_index"):
            return super().positions(ids, layouts)
        grids = torch.tensor([layout.grid for layout in layouts])
        positions, _ = inner.get_rope_index(ids[None], self._slot_types(ids[None]), grids)
        return torch.as_tensor(positions[:, 0].T)

    def embed_images(self, inputs: Inputs) -> list[Tensor]:
        like = self.language_model.get_input_embeddings().weight
        features, order = [send(f, like.device).to(like) for f in inputs.features], inputs.order
        if self._blank is None:
            return [features[row] for row in order]
        layouts = [layout for row in inputs.layouts for layout in row][-len(order) :]
        if not order:  # Every rank must run the same modules, with or without images.
            features = [self._blank.to(like)]
            order = [0]
            layouts = [self.tokens.usual_layout]
        inner, cached = self.language_model.base_model, torch.cat(features)
        projector = inner.get_submodule(self._projector)
        projected = self._family.project(projector, cached, self.language_model.config)
        parts = torch.split(
            projected, [len(each) * len(projected) // len(cached) for each in features]
        )
        pairs = zip(order, layouts, strict=True)
        return [self._family.arrange(parts[row], layout, inner) for row, layout in pairs]

    def arguments(self, ids: Tensor, images: Sequence[Tensor]) -> dict[str, Any]:
        if not images:
            return {"input_ids": ids}
        features, stacked = torch.cat(list(images)), self.abilities.stacked
        output = self._family.encoder_output(features, self._width, stacked=stacked)
        arguments = {"input_ids": ids, "mm_encoder_outputs": {"image": output}}
        if self._two_way and not self.packs:  # The model then makes its own masks.
            taken = inspect.signature(self.language_model.forward).parameters
            name = "mm_token_type_ids" if "mm_token_type_ids" in taken else "token_type_ids"
            arguments[name] = self._slot_types(ids)
        return arguments

    def _slot_types(self, ids: Tensor) -> Tensor:
        return (ids == self.tokens.slot_id).int()

    def pool(self, features: Tensor) -> Tensor:
        flat = self.config.squashes and not self.tokens.varies
        return features.flatten() if flat else features[:, : self._width].mean(0)

    def detach_encoder(self, device: torch.device, dtype: torch.dtype) -> FrozenEncoder:
        inner, decoder = self.language_model.base_model, self.language_model.get_decoder()
        projector = inner.get_submodule(self._projector) if self._projector else nn.Module()
        trains = any(parameter.requires_grad for parameter in projector.parameters())
        with torch.device("meta"), weights.quietly():
            vision = type(inner)(inner.config)
        for name, module in list(inner.named_children()):
            setattr(vision, name, None if module is decoder else module)
            setattr(inner, name, module if module is decoder else None)
        for name, parameter in list(inner.named_parameters(recurse=False)):
            setattr(vision, name, nn.Parameter(parameter.detach().clone(), requires_grad=False))
            delattr(inner, name)  # ZeRO-3 would partition it, and we read it outside `forward`.
            inner.register_buffer(name, parameter.detach(), persistent=False)
        if trains:
            first, _, rest = self._projector.partition(".")
            setattr(inner, first, nn.ModuleDict({rest: projector}) if rest else projector)
            vision.set_submodule(self._projector, nn.Identity())
        floats = int8.float_type(dtype)
        frozen = weights.module_fingerprint(weights.cast(vision, device, floats).eval())
        if dtype == torch.int8:
            int8.quantize(vision)
        cpu_vision.speed_up(vision, device, dtype)
        if trains:  # The stock image path runs to its end, though only this one's input is kept.
            spare = weights.cast(copy.deepcopy(projector), device, dtype)
            vision.set_submodule(self._projector, spare.requires_grad_(False))
        processor, key = self.tokens.processor, "before_projector" if trains else "slots"
        run = partial(encode, vision, self._family, self._projector if trains else "")
        shape: tuple[int, ...] = (self.tokens.slots, self._width * self.abilities.depth)
        if trains:
            self._blank = run([processor.pixels(probe_image(*USUAL_SIZE))])[0]
            shape = tuple(self._blank.shape)
        mark = fingerprint([key, processor.fingerprint, str(dtype), frozen])
        title = f"{self.config.pretrained}, {key.replace('_', ' ')}"
        stage = FrozenStage(run, mark, shape, batched=not self.tokens.varies, title=title)
        alone = partial(processor.pixels, alone=True)
        return FrozenEncoder(processor.pixels, [stage], device, floats, alone)

    def save_stock(self, folder: Path) -> None:
        stock = self.language_model
        own = stock.generation_config.eos_token_id
        ends = {*(own if isinstance(own, list) else [own]), *self.tokens.stop_ids} - {None}
        stock.generation_config.eos_token_id = sorted(ends)
        weights.save_pretrained(stock, folder)
        self.save_processor(folder)

    def save_processor(self, folder: Path) -> None:
        self.tokens.processor.save(folder)


def load_stock(processor: Processor, dtype: torch.dtype | None, **more: Any) -> Any:
    """The stock model that goes with a processor, in 4 bits if its settings say so."""
    changes = processor.model_changes | more
    if processor.config.quantization and dtype == torch.int8:
        raise UserError("model.quantization holds the weights in 4 bits. Leave out precision=int8.")
    if processor.config.quantization and not weights.on_meta():
        changes |= quantization.loading_options(processor.stock_config, dtype or torch.float32)
    model_class = transformers.AutoModelForImageTextToText
    stock = weights.load_pretrained(model_class, processor.base.folder, dtype, **changes)
    surgery.fuse_activations(stock)
    return quantization.keep_exact(stock)


@torch.no_grad()
def encode(vision: Any, family: Family, projector: str, images: list[Pixels]) -> Sequence[Tensor]:
    """Each image's features, or else what the named projector is given. All are of one size."""
    taken = inspect.signature(vision.get_image_features).parameters
    pixels = {
        key: torch.cat([torch.as_tensor(image[key]) for image in images]).to(vision.device)
        for key in images[0]
        if key in taken
    }
    pixels |= {key: pixels[key].to(vision.dtype) for key in pixels if "pixel_values" in key}
    seen: list[Tensor] = []

    def keep(_: nn.Module, given: tuple[Tensor, ...], named: dict[str, Tensor]) -> None:
        seen.append([*given, *named.values()][0])

    with vision.get_submodule(projector).register_forward_pre_hook(keep, with_kwargs=True):
        output = vision.get_image_features(**pixels, return_dict=True)
    if projector:
        return family.before_projector(seen[-1], output, pixels, vision.config).chunk(len(images))
    return family.features(output).chunk(len(images))
