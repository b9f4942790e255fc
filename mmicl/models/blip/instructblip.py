"""InstructBLIP from stock transformers modules, with any number of images anywhere in the text."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor

from mmicl.io.errors import UserError
from mmicl.io.files import fingerprint
from mmicl.models import int8, surgery, weights
from mmicl.models.backbone import (
    VISION_WIDTHS,
    Backbone,
    FrozenEncoder,
    FrozenStage,
    ImageCosts,
    Inputs,
)
from mmicl.models.blip import assemble, processor
from mmicl.models.config import ModelConfig
from mmicl.models.hardware import send
from mmicl.models.hub import Base
from mmicl.models.running.decoder import Decoder
from mmicl.models.tokens import PlainTokenizer

_SLOT_TOKENS = ("图", "<visual_embedding>", "<image>")
_CLIP_MEAN, _CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_TEXT_BRANCH = r"embeddings\.\w+_embeddings|.*\d\.(intermediate|output)\."
_SALESFORCE_WORDS = 30523


def published_qformer_text(stock_config: Mapping[str, Any]) -> str:
    """What a stock InstructBLIP's Q-Former read. Only MMICL's training grew its word table."""
    words = stock_config.get("qformer_config", {}).get("vocab_size", 0)
    return "empty" if words > _SALESFORCE_WORDS else "instruction"


class InstructBlip(Backbone):
    """Image → ViT → Q-Former → projection → the image's slots → language model.

    Parameters have the names that `InstructBlipForConditionalGeneration` gives them.
    """

    stock_class: ClassVar[str] = "InstructBlipForConditionalGeneration"
    tokens: PlainTokenizer

    def __init__(self, config: ModelConfig, parts: assemble.Parts, base: Base | None) -> None:
        super().__init__()
        self.vision_model = parts.vision_model
        self.query_tokens = parts.query_tokens
        self.qformer = parts.qformer
        self.language_projection = parts.language_projection
        self.language_model = parts.language_model
        self.fresh, self._base = parts.fresh, base
        size = self.vision_model.config.image_size
        if config.image_size not in (None, size):
            raise UserError(f"model.image_size is {config.image_size}; this model takes {size}.")
        pixels = base.read("preprocessor_config.json") if base else {}
        stored_slot = base.read().get("image_token_index") if base else None
        if None not in (stored_slot, config.slot_id) and stored_slot != config.slot_id:
            raise UserError(f"model.slot_id is {config.slot_id}; this model's is {stored_slot}.")
        marked = [
            i for text, i in parts.tokenizer.get_added_vocab().items() if text in _SLOT_TOKENS
        ]
        self.config = config.model_copy(update={"format": None}).with_defaults(
            image_size=size,
            image_mean=tuple(pixels.get("image_mean", _CLIP_MEAN)),
            image_std=tuple(pixels.get("image_std", _CLIP_STD)),
            slot_id=stored_slot or min(marked, default=len(parts.tokenizer)),
            max_tokens=512,
        )
        causal = not self.language_model.config.is_encoder_decoder
        slots = self.query_tokens.shape[1]
        self.tokens = PlainTokenizer(parts.tokenizer, self.config, slots, causal=causal)
        if causal:
            limit = getattr(self.language_model.config, "max_position_embeddings", None)
            self.tokens.context = limit
        self._reader = self._instruction_tokenizer()
        # Without an instruction the Q-Former's text branch has nothing to learn.
        unused = "" if self._reader else f"(?!{_TEXT_BRANCH})"
        self.image_groups = {
            "qformer": rf"query_tokens|qformer\.{unused}.*",
            "projection": r"language_projection\..*",
        }
        surgery.grow_vocabulary(self.language_model, self.tokens.ids_needed)
        surgery.fuse_activations(self.language_model)

    @classmethod
    def build(
        cls, config: ModelConfig, bases: Mapping[str, Base], dtype: torch.dtype | None
    ) -> Self:
        config.refuse_chat_settings()
        if config.assemble:
            size = config.image_size or 224
            return cls(config, assemble.assemble(config.assemble, size, bases, dtype), None)
        base = bases[str(config.pretrained)]
        if base.read().get("model_type") == "instructblip":
            config = config.unless_given(qformer_text=published_qformer_text(base.read()))
        stock = weights.load_pretrained(getattr(transformers, cls.stock_class), base.folder, dtype)
        return cls(config, assemble.Parts.of(stock, weights.load_tokenizer(base.folder)), base)

    def _instruction_tokenizer(self) -> Any:
        if self.config.qformer_text != "instruction":
            return None
        tokenizer = self._own_reader() or self.tokens.tokenizer
        if len(tokenizer) > self.qformer.config.vocab_size:
            raise UserError(
                f"To read instructions the Q-Former needs a vocab_size of {len(tokenizer)}, or "
                f"its own tokenizer in {processor.QFORMER_TOKENIZER}/. "
                "model.qformer_text=none gives it no text."
            )
        return tokenizer

    def _own_reader(self) -> Any:
        return self._base and processor.load_reader(self._base.folder)

    def query(self, qformer: Any, queries: Tensor, features: Tensor, texts: list[str]) -> Tensor:
        """[images, patches, width] → [images, queries, width]"""
        count, device = len(features), queries.device
        text = processor.CLS_SEP if self.config.qformer_text == "empty" else []
        ids = torch.tensor([text] * count, dtype=torch.long)
        mask = None
        if self._reader:  # The query comes last, so a long text loses its start.
            limit = qformer.config.max_position_embeddings
            rows = [self._reader.encode(t, split_special_tokens=True)[-limit:] for t in texts]
            padded = self._reader.pad({"input_ids": rows}, return_tensors="pt", verbose=False)
            ids, visible = padded.input_ids, padded.attention_mask
            mask = send(torch.cat([visible.new_ones(count, queries.shape[1]), visible], 1), device)
        hidden: Tensor = qformer(
            input_ids=send(ids, device),
            attention_mask=mask,
            query_embeds=queries.expand(count, -1, -1),
            encoder_hidden_states=features.to(queries),
        )[0]
        return hidden[:, : queries.shape[1]]

    def start_from(self, sample: Callable[[], Tensor]) -> None:
        if "qformer" in self.fresh and hasattr(self, "qformer") and self.query_tokens.requires_grad:
            assemble.centre(self.qformer, sample())

    @property
    def decoder(self) -> Decoder:
        return replace(super().decoder, shares=not self._reader)

    def image_costs(self) -> ImageCosts:
        vision, qformer = self.vision_model, self.qformer.config
        patches, slots = vision.embeddings.num_positions, self.tokens.slots
        seen, queried = patches * vision.config.hidden_size, slots * qformer.hidden_size
        frozen, own = weights.count(vision), weights.count(self.qformer)
        work = 2 * frozen * patches, VISION_WIDTHS * seen
        if not self.query_tokens.requires_grad and not self._reader:
            return ImageCosts(frozen + own, *work, features=seen + queried, kept=queried)
        crossing = qformer.num_hidden_layers / qformer.cross_attention_frequency
        keys = round(2 * patches * qformer.hidden_size * crossing)
        kept = seen + 2 * keys + VISION_WIDTHS * queried * qformer.num_hidden_layers
        trained_work = 6 * (own * slots + keys * vision.config.hidden_size)
        return ImageCosts(frozen, *work, seen, kept, trained_work)

    def embed_images(self, inputs: Inputs) -> Sequence[Tensor]:
        like = self.language_model.get_input_embeddings().weight
        features = torch.stack(list(inputs.features) or [torch.zeros(self._frozen_shape)])
        features = send(features, like.device).to(like)
        order, texts = inputs.order or [0], [""]
        if self._reader and inputs.order:  # An image's slots then depend on the prompt showing it.
            texts = [t for t, row in zip(inputs.texts, inputs.layouts, strict=True) for _ in row]
            features = features[send(torch.tensor(order), like.device)]
            order = list(range(len(order)))
        if hasattr(self, "qformer"):
            features = self.query(self.qformer, self.query_tokens, features, texts)
        projected: Tensor = self.language_projection(features)
        return projected[send(torch.tensor(order), like.device)].unbind()

    def detach_encoder(self, device: torch.device, dtype: torch.dtype) -> FrozenEncoder:
        config, dtype = self.config, int8.float_type(dtype)
        vision = weights.cast(self.vision_model, device, dtype).eval()
        del self.vision_model
        pixels = [config.image_size, config.image_mean, config.image_std, "bicubic"]
        mark = fingerprint([pixels, str(dtype), weights.module_fingerprint(vision)])
        shape = (vision.embeddings.num_positions, vision.config.hidden_size)
        name = next(iter(config.sources()), "a random model")
        stages = [
            FrozenStage(
                lambda x: vision(send(torch.stack(x), device).to(dtype))[0],
                mark,
                shape,
                title=f"{name}, ViT at {config.image_size} px",
            )
        ]
        if not self.query_tokens.requires_grad and not self._reader:
            qformer = weights.cast(self.qformer, device, dtype).eval()
            queries = self.query_tokens.detach().to(device, dtype)
            del self.qformer, self.query_tokens
            state = weights.module_fingerprint(qformer), weights.tensor_fingerprint({"q": queries})
            stages.append(
                FrozenStage(
                    lambda x: self.query(qformer, queries, torch.stack(x), []),
                    fingerprint([mark, config.qformer_text, state]),
                    tuple(queries.shape[1:]),
                    title=f"{name}, Q-Former",
                )
            )
        self._frozen_shape = stages[-1].shape
        return FrozenEncoder(self.preprocess, stages, device, dtype)

    def preprocess(self, image: Image.Image) -> Tensor:
        """[3, size, size], squashed and normalised."""
        size = int(self.config.image_size or 0)
        squashed = image.resize((size, size), Image.Resampling.BICUBIC)
        mean, std = np.array([self.config.image_mean, self.config.image_std], dtype=np.float32)
        pixels = (np.asarray(squashed, dtype=np.float32) / 255 - mean) / std
        return torch.from_numpy(pixels).permute(2, 0, 1)

    def stock_model(self) -> Any:
        """The stock class around this model's own modules."""
        model_class = getattr(transformers, self.stock_class)
        config = model_class.config_class(
            vision_config=self.vision_model.config,
            qformer_config=self.qformer.config,
            text_config=self.language_model.config,
            num_query_tokens=self.tokens.slots,
            image_token_index=self.tokens.slot_id,
        )
        with torch.device("meta"):
            stock = model_class(config)
        for name in ("vision_model", "query_tokens", "qformer", "language_projection"):
            setattr(stock, name, getattr(self, name))
        stock.language_model = self.language_model
        return stock.eval()

    def save_stock(self, folder: Path) -> None:
        # Stock generation stops at the config's end token, and training taught the tokenizer's.
        self.language_model.config.eos_token_id = self.tokens.eos_id
        weights.save_pretrained(self.stock_model(), folder)
        family = self.stock_class.removesuffix("ForConditionalGeneration")
        processor.save(folder, family, self.tokens, self._own_reader())
