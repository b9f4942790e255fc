"""InstructBLIP from stock transformers modules, with any number of images anywhere in the text."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import AutoTokenizer, InstructBlipForConditionalGeneration

from mmicl.errors import UserError
from mmicl.files import fingerprint
from mmicl.models import assemble, weights
from mmicl.models.backbone import Backbone, FrozenEncoder, FrozenStage
from mmicl.models.config import ModelConfig
from mmicl.models.hub import Base
from mmicl.models.tokens import PromptTokenizer

_CLS_SEP = [101, 102]
# The Q-Former's text branch is left out: no instruction reaches it, so it has nothing to learn.
_GROUPS = {
    "qformer": r"query_tokens|"
    r"qformer\.(?!embeddings\.\w+_embeddings|.*\d\.(intermediate|output)\.).*",
    "projection": r"language_projection\..*",
    "attention_query": r"language_model\..*\.(q|q_proj)\.weight",
    "attention_key": r"language_model\..*\.(k|k_proj)\.weight",
    "attention_value": r"language_model\..*\.(v|v_proj)\.weight",
    "embeddings": r"language_model\.(shared|.*embed_tokens)\.weight",
}


class InstructBlip(Backbone):
    """Image → ViT → Q-Former → projection → the image's slots → language model.

    Parameters have the names that `InstructBlipForConditionalGeneration` gives them.
    """

    def __init__(self, config: ModelConfig, parts: assemble.Parts) -> None:
        super().__init__()
        self.vision_model = parts.vision_model
        self.query_tokens = parts.query_tokens
        self.qformer = parts.qformer
        self.language_projection = parts.language_projection
        self.language_model = parts.language_model
        self.tokens = PromptTokenizer(
            parts.tokenizer,
            config,
            slots=parts.query_tokens.shape[1],
            causal=not parts.language_model.config.is_encoder_decoder,
        )
        self.config = config.model_copy(update={"slot_id": self.tokens.slot_id})
        if (size := self.vision_model.config.image_size) != config.image_size:
            raise UserError(f"model.image_size is {config.image_size}; this model takes {size}.")
        weights.grow_vocabulary(self.language_model, self.tokens.ids_needed)
        weights.fuse_activations(self.language_model)

    @classmethod
    def build(
        cls, config: ModelConfig, bases: Mapping[str, Base], dtype: torch.dtype
    ) -> tuple["InstructBlip", dict[str, Tensor]]:
        """The model, and those of its weights that no base holds."""
        if config.assemble:
            parts, fresh = assemble.assemble(config.assemble, config, bases, dtype)
        else:
            folder = bases[str(config.pretrained)].folder
            stock = weights.load_pretrained(InstructBlipForConditionalGeneration, folder, dtype)
            tokenizer = AutoTokenizer.from_pretrained(folder)
            parts, fresh = assemble.Parts.of(stock, tokenizer), []
        model = cls(config, parts)
        own = {
            n: p.detach().clone() for n, p in model.named_parameters() if n.startswith((*fresh,))
        }
        return model, own

    def parameter_groups(self) -> dict[str, list[str]]:
        names = [name for name, _ in self.named_parameters()]
        return {
            group: [name for name in names if re.fullmatch(pattern, name)]
            for group, pattern in _GROUPS.items()
        }

    def embed_images(self, features: Tensor) -> Tensor:
        if hasattr(self, "qformer"):  # [images, patches, width] → [images, queries, width]
            features = _query(self.qformer, self.query_tokens, self.config, features)
        projected: Tensor = self.language_projection(features)
        return projected

    def detach_encoder(self, device: torch.device, dtype: torch.dtype) -> FrozenEncoder:
        config = self.config
        vision = weights.cast(self.vision_model, device, dtype).eval()
        del self.vision_model
        shape = (vision.embeddings.num_positions, vision.config.hidden_size)
        pixels = [config.image_size, config.image_mean, config.image_std, "bicubic"]
        mark = fingerprint([pixels, str(dtype), weights.module_fingerprint(vision)])
        stages = [FrozenStage(lambda x: vision(x.to(device, dtype))[0], mark, shape[0] * shape[1])]
        if not self.query_tokens.requires_grad:
            qformer = weights.cast(self.qformer, device, dtype).eval()
            queries = self.query_tokens.detach().to(device, dtype)
            del self.qformer, self.query_tokens
            shape = (queries.shape[1], queries.shape[2])
            state = [
                weights.module_fingerprint(qformer),
                weights.tensor_fingerprint({"q": queries}),
            ]
            mark = fingerprint([mark, config.qformer_text, state])
            run = partial(_query, qformer, queries, config)
            stages.append(FrozenStage(run, mark, shape[0] * shape[1]))
        return FrozenEncoder(partial(preprocess, config), stages, shape, dtype)


def preprocess(config: ModelConfig, image: Image.Image) -> Tensor:
    """[3, size, size], squashed and normalised."""
    squashed = image.resize((config.image_size,) * 2, Image.Resampling.BICUBIC)
    pixels = torch.from_numpy(np.asarray(squashed, dtype=np.float32)) / 255
    pixels = (pixels - torch.tensor(config.image_mean)) / torch.tensor(config.image_std)
    return pixels.permute(2, 0, 1)


def _query(qformer: Any, query_tokens: Tensor, config: ModelConfig, features: Tensor) -> Tensor:
    """The Q-Former never reads the instruction, so its output depends on the image alone."""
    text = _CLS_SEP if config.qformer_text == "empty" else []
    ids = torch.tensor([text], dtype=torch.long, device=query_tokens.device)
    hidden: Tensor = qformer(
        input_ids=ids.expand(len(features), -1),
        query_embeds=query_tokens.expand(len(features), -1, -1),
        encoder_hidden_states=features.to(query_tokens),
    )[0]
    return hidden[:, : query_tokens.shape[1]]
