"""Hugging Face image-text-to-text models whose pictures become embeddings among the text's."""

import copy
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from PIL import Image as Pillow
from torch import Tensor, nn

from mmicl.files import cache_root, fingerprint, to_json, write_bytes
from mmicl.models import language, surgery, weights
from mmicl.models.backbone import Backbone, FrozenEncoder, FrozenStage
from mmicl.models.chat_tokens import ChatTokenizer, Unsupported, load_processor, probe_picture
from mmicl.models.config import ModelConfig
from mmicl.models.hub import Base
from mmicl.prompt import Image, Prompt

_PROJECTORS = ("connector", "multi_modal_projector", "visual.merger")


class _Reached(Exception):
    """Carries the projector's input out of the model's own image path."""


class _Stop(nn.Module):
    def forward(self, features: Tensor, *_: Any) -> Tensor:
        raise _Reached(features)


class Chat(Backbone):
    """The stock model, fed with embeddings. A probe checks that this changes nothing."""

    tokens: ChatTokenizer
    stock_prefix = "language_model."

    def __init__(self, config: ModelConfig, stock: Any, base: Base) -> None:
        super().__init__()
        self.language_model, self._base = stock, base
        self._processor = load_processor(base.folder, config.processor)
        limit = getattr(stock.config.get_text_config(), "max_position_embeddings", None)
        config = config.with_defaults(max_tokens=limit and limit - config.max_target_tokens)
        self.tokens = ChatTokenizer(self._processor, config, stock.config)
        self.config = self.tokens.config
        names = {module: name for name, module in self.named_modules()}
        self.text_prefix = f"{names[stock.get_decoder()]}."
        inner = dict(stock.base_model.named_modules())
        self._projector = next((name for name in _PROJECTORS if name in inner), "")
        settings = [self._processor.image_processor.to_json_string(), self.config.image_size]
        self._mark = fingerprint([base.revision, settings, transformers.__version__])
        self._grid = self.preprocess(probe_picture(90, 130)).get("image_grid_thw")
        self._shapes = {} if weights.on_meta() else self._remembered_probe()
        trains = self._projector and (weights.on_meta() or "before_projector" in self._shapes)
        pattern = rf"{re.escape(names[inner[self._projector]])}\..*"
        self.image_groups = {"projection": pattern} if trains else {}

    @classmethod
    def build(
        cls, config: ModelConfig, bases: Mapping[str, Base], dtype: torch.dtype | None
    ) -> Self:
        base = bases[str(config.pretrained)]
        model_class = transformers.AutoModelForImageTextToText
        stock = weights.load_pretrained(model_class, base.folder, dtype)
        surgery.fuse_activations(stock)
        try:
            return cls(config, stock, base)
        except Unsupported as error:
            raise Unsupported(
                f"{config.pretrained} can be evaluated, but not trained: {error}."
            ) from None

    def preprocess(self, image: Pillow.Image) -> dict[str, Tensor]:
        found = self._processor.image_processor([[self.tokens.squash(image)]], return_tensors="pt")
        return {key: found[key] for key in self._processor.image_processor.model_input_names}

    def positions(self, ids: Tensor) -> Tensor:
        if self._grid is None or not hasattr(self.language_model.base_model, "get_rope_index"):
            return super().positions(ids)
        is_slot = ids == self.tokens.slot_id
        grids = self._grid.expand(int(is_slot.sum()) // self.tokens.slots, -1).to(ids.device)
        found = self.language_model.base_model.get_rope_index(ids[None], is_slot[None].int(), grids)
        return torch.as_tensor(found[0][:, 0].T)

    def embed_images(self, features: Tensor, order: Tensor, texts: list[str]) -> Tensor:
        if list(features.shape[1:]) != self._shapes["slots"]:
            projector = self.language_model.base_model.get_submodule(self._projector)
            features = projector(features.flatten(0, 1)).reshape(-1, *self._shapes["slots"])
        return features[order]

    def detach_encoder(self, device: torch.device, dtype: torch.dtype) -> FrozenEncoder:
        inner, decoder = self.language_model.base_model, self.language_model.get_decoder()
        projector = inner.get_submodule(self._projector) if self._projector else nn.Module()
        trains = any(parameter.requires_grad for parameter in projector.parameters())
        vision = copy.copy(inner)  # It keeps the class's `get_image_features`.
        vision._modules = {name: m for name, m in inner._modules.items() if m is not decoder}
        inner._modules = {name: m for name, m in inner._modules.items() if m is decoder}
        inner._parameters = {}
        if trains:
            vision.set_submodule(self._projector, _Stop())
            first, _, rest = self._projector.partition(".")
            inner.add_module(first, nn.ModuleDict({rest: projector}) if rest else projector)
        vision = weights.cast(vision, device, dtype).eval()
        key = "before_projector" if trains else "slots"
        mark = fingerprint([key, self._mark, str(dtype), weights.module_fingerprint(vision)])
        stage = FrozenStage(lambda x: _encode(vision, x), mark, tuple(self._shapes[key]))
        return FrozenEncoder(self.preprocess, [stage], device, dtype)

    def save_stock(self, folder: Path) -> None:
        weights.save_pretrained(self.language_model, folder)
        self._processor.save_pretrained(folder)
        video = self._base.read("video_preprocessor_config.json")
        video = video or self._base.read("processor_config.json").get("video_processor", {})
        if video:
            (folder / "video_preprocessor_config.json").write_bytes(to_json(video))

    def _remembered_probe(self) -> dict[str, list[int]]:
        path = cache_root() / "probes" / f"{self._mark}.json"
        if not path.is_file():
            try:
                write_bytes(path, to_json(self._probe()))
            except (TypeError, ValueError, AttributeError, KeyError, RuntimeError) as error:
                raise Unsupported(f"it cannot be run from embeddings ({error!s:.200})") from None
        return dict(json.loads(path.read_bytes()))

    @torch.no_grad()
    def _probe(self) -> dict[str, list[int]]:
        """Compare a packed batch with the model's own `forward`. Returns the features' shapes."""
        stock, tokens, picture = self.language_model.eval(), self.tokens, probe_picture(90, 130)
        prompt, seen = Prompt(("See ", Image(""), " What is it?")), []
        projector = stock.base_model.get_submodule(self._projector)
        with projector.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            slots = _encode(stock.base_model, [self.preprocess(picture)])
        shapes = {"slots": list(slots.shape[1:])}
        if len(seen) == 1 and torch.equal(projector(seen[0]).reshape(slots.shape), slots):
            shapes["before_projector"] = list(seen[0].shape)
        ids, answer = torch.tensor(tokens.prompt_ids(prompt)), tokens.answer_ids("a b")[:-1]
        vectors = stock.get_input_embeddings()(ids)
        vectors = vectors.masked_scatter((ids == tokens.slot_id).unsqueeze(-1), slots)
        both = [language.Embedded(vectors[:n], self.positions(ids)[:n]) for n in (4, len(ids))]
        packed = language.read(stock, both, [[answer], [answer[::-1], answer]], [[0, 1]])
        ending = tokens.format.opening + "a b"
        theirs = tokens.format.stock_inputs(prompt, [tokens.squash(picture)], ending)
        logits = stock(**theirs.to(stock.dtype)).logits[0, -len(answer) - 1 : -1].float()
        expected = logits.log_softmax(-1)[range(len(answer)), answer].sum()
        tolerance = 1e-3 if stock.dtype == torch.float32 else 0.3
        if not abs(packed.log_probabilities[1, 1] - expected) < tolerance:
            raise Unsupported("its pictures reach it by another way than their embeddings")
        return shapes


def _encode(vision: Any, pictures: list[dict[str, Tensor]]) -> Tensor:
    batch = {key: torch.cat([picture[key] for picture in pictures]) for key in pictures[0]}
    batch["pixel_values"] = batch["pixel_values"].to(vision.dtype)
    try:
        output = vision.get_image_features(**{k: v.to(vision.device) for k, v in batch.items()})
    except _Reached as reached:
        return torch.as_tensor(reached.args[0].unflatten(0, (len(pictures), -1)))
    if output.keys() - {"pooler_output", "last_hidden_state", "hidden_states", "attentions"}:
        raise Unsupported("its pictures also enter deeper layers")
    features = torch.cat([part.flatten(0, -2) for part in output.pooler_output])
    return features.reshape(len(pictures), -1, features.shape[-1])
