"""What a chat model can take: its resolutions, context and precision. No weights are read."""

from collections.abc import Sequence
from functools import lru_cache

import torch

from mmicl.episodes.fewshot import TERSE, label_words
from mmicl.episodes.prompt import render
from mmicl.episodes.records import Episode, ImageRef, Sample
from mmicl.io.errors import UserError
from mmicl.models.chat.backbone import Chat
from mmicl.models.chat.tokens import ChatTokenizer
from mmicl.models.config import ModelConfig
from mmicl.models.hardware import choose_device, choose_dtype
from mmicl.models.loading import build_skeleton
from mmicl.training.config import TrainConfig

_PAGE = (724, 1024)


@lru_cache(maxsize=8)
def _tokenizer(settings: str) -> ChatTokenizer:
    config = ModelConfig.model_validate_json(settings)
    backbone = build_skeleton(config.model_copy(update={"lora": None}))
    if not isinstance(backbone, Chat):
        raise UserError(
            f"This recipe teaches chat models, and {config.pretrained or 'an assembled model'} is "
            "none. Give one, such as model=smolvlm, or run the quickstart."
        )
    return backbone.tokens


def pixels(model: ModelConfig, resolution: int) -> int | None:
    """The `max_pixels` of a resolution, or `None` where the model sees no fewer at it."""
    return _pixels(model.model_dump_json(exclude_unset=True), resolution)


@lru_cache(maxsize=8)
def _pixels(settings: str, resolution: int) -> int | None:
    own = _tokenizer(settings)
    lowered = ModelConfig.model_validate_json(settings).model_copy(
        update={"max_pixels": resolution**2}
    )
    try:
        tokens = _tokenizer(lowered.model_dump_json(exclude_unset=True))
    except UserError:  # Its images have one size.
        return None
    fewer_tiles = tokens.processor.tiles_along(_PAGE) < own.processor.tiles_along(_PAGE)
    return lowered.max_pixels if tokens.slots < own.slots or fewer_tiles else None


def precision(training: TrainConfig) -> str:
    """The precision that it trains in here. On a CPU with bf16, that also evaluates faster."""
    dtype = choose_dtype(training.precision, choose_device())
    return "bf16" if dtype == torch.bfloat16 else training.precision


def check(training: TrainConfig, shapes: Sequence[tuple[int, int]], where: str) -> None:
    """Refuse a model whose context cannot hold the longest of these episodes."""
    tokens = _tokenizer(training.model.model_dump_json(exclude_unset=True))
    training.check_model(config := tokens.config)
    ways, shots = max(shapes, key=lambda shape: shape[0] * shape[1])
    word = max(label_words("train"), key=lambda word: len(tokens.answer_ids(word)))
    query, *shown = (
        Sample(str(n), "classification", (ImageRef(str(n)),), answers=(word,))
        for n in range(ways * shots + 1)
    )
    prompt = render(Episode(query, tuple(shown), TERSE), config.prompt_format)
    if not tokens.fits(prompt):
        raise UserError(
            f"{where}: a {ways}-way {shots}-shot episode takes {len(tokens.prompt_ids(prompt)):,} "
            f"tokens and {len(prompt.images)} images, and the model holds {config.max_tokens:,} "
            f"tokens and {config.max_images:,} images. Lower the ways, the shots or "
            "model.max_pixels, or raise model.max_tokens or model.max_images."
        )
