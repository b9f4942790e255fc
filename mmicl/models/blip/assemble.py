"""Putting an InstructBLIP together from a DINOv2, a fresh Q-Former and a language model."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    ByT5Tokenizer,
    Dinov2Model,
    InstructBlipQFormerConfig,
    InstructBlipQFormerModel,
    InstructBlipVisionConfig,
    InstructBlipVisionModel,
)

from mmicl.io.errors import UserError
from mmicl.models.config import Assembly
from mmicl.models.hub import Base
from mmicl.models.weights import load_pretrained, load_tokenizer

# How much louder than its query a cross-attention's output starts.
_PASS_THROUGH_GAIN = 4.0
# The share of the features' energy that is common to all images. Varied photographs have 0.2.
_ALIKE = 0.5
_FEWEST_TO_CENTRE = 8


@dataclass(frozen=True)
class Parts:
    vision_model: Any
    query_tokens: nn.Parameter
    qformer: Any
    language_projection: nn.Linear
    language_model: Any
    tokenizer: Any
    fresh: tuple[str, ...] = ()
    """The names of the parts that start random."""

    @classmethod
    def of(cls, stock: Any, tokenizer: Any) -> "Parts":
        modules = stock.qformer, stock.language_projection, stock.language_model
        return cls(stock.vision_model, stock.query_tokens, *modules, tokenizer)


def assemble(
    plan: Assembly, image_size: int, bases: Mapping[str, Base], dtype: torch.dtype | None
) -> Parts:
    fresh = ["query_tokens", "qformer", "language_projection"]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(plan.seed)
        if plan.vision:
            vision = vision_from_dinov2(bases[plan.vision].folder, image_size)
        else:
            settings = plan.vision_config | {"image_size": image_size}
            vision = InstructBlipVisionModel(InstructBlipVisionConfig(**settings))
            fresh.append("vision_model")
        if plan.language:
            language, tokenizer = _pretrained_language(bases[plan.language].folder, plan, dtype)
        else:
            language, tokenizer = _random_language(plan), ByT5Tokenizer(extra_ids=0)
            fresh.append("language_model")
        qformer = _fresh_qformer(plan, vision.config.hidden_size)
        queries = nn.Parameter(torch.randn(1, plan.queries, qformer.config.hidden_size) * 0.02)
        projection = _fresh_projection(qformer.config.hidden_size, language)
    return Parts(vision, queries, qformer, projection, language, tokenizer, tuple(fresh))


def _language_class(config: Any) -> Any:
    if config.is_encoder_decoder and config.model_type not in ("t5", "mt5"):
        raise UserError(f"Of encoder-decoder models only T5 is supported, not {config.model_type}.")
    return AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM


def _pretrained_language(
    folder: Path, plan: Assembly, dtype: torch.dtype | None
) -> tuple[Any, Any]:
    model_class = _language_class(AutoConfig.from_pretrained(folder))
    model = load_pretrained(model_class, folder, dtype, **plan.language_config)
    return model, load_tokenizer(folder)


def _random_language(plan: Assembly) -> Any:
    if "model_type" not in plan.language_config:
        raise UserError("Set model.assemble.language, or a language_config with a model_type.")
    config = AutoConfig.for_model(**plan.language_config)
    model = _language_class(config).from_config(config)
    head = model.get_output_embeddings()  # Separate from the input table, as in Flan-T5.
    head.weight = nn.Parameter(torch.randn_like(head.weight) * head.in_features**-0.5)
    return model


@torch.no_grad()
def _fresh_qformer(plan: Assembly, vision_width: int) -> Any:
    """A Q-Former that starts by handing on the vision model's features.

    From a random start it learns only what tells the training classes apart, and forgets the
    rest of what the vision model knows.
    """
    settings = plan.qformer_config | {"encoder_hidden_size": vision_width}
    qformer: Any = InstructBlipQFormerModel(InstructBlipQFormerConfig(**settings))
    for layer in qformer.encoder.layer:
        if layer.has_cross_attention:
            nn.init.eye_(layer.crossattention.attention.value.weight)
            nn.init.eye_(layer.crossattention.output.dense.weight).mul_(_PASS_THROUGH_GAIN)
        layer.output_query.dense.weight.zero_()
    return qformer


@torch.no_grad()
def centre(qformer: Any, features: torch.Tensor) -> None:
    """Where images are much alike, make a fresh Q-Former hand on only how they differ.

    Otherwise the part that they share drowns the rest, and both stages take far longer to start.
    """
    pooled = features.float().mean(1)  # What an untrained attention reads.
    shared = float(pooled.mean(0).square().sum() / pooled.square().sum(1).mean())
    if len(pooled) < _FEWEST_TO_CENTRE or not _ALIKE < shared < 1:
        return
    for layer in qformer.encoder.layer:
        if layer.has_cross_attention:
            value, output = layer.crossattention.attention.value, layer.crossattention.output.dense
            output.weight.mul_(max(1 - shared, 0.01) ** -0.5)
            output.bias.sub_(output(value(pooled.mean(0).to(value.weight))))


@torch.no_grad()
def _fresh_projection(width: int, language: Any) -> nn.Linear:
    """A projection that keeps angles, with outputs as large as the word embeddings."""
    words = language.get_input_embeddings().weight.float()
    projection = nn.Linear(width, words.shape[1])
    gain = words.square().mean().sqrt() * max(1.0, words.shape[1] / width) ** 0.5
    nn.init.orthogonal_(projection.weight).mul_(gain)
    projection.bias.zero_()
    return projection


@torch.no_grad()
def vision_from_dinov2(folder: Path, image_size: int) -> Any:
    """DINOv2's weights in a stock `InstructBlipVisionModel`, which computes the same function."""
    source = AutoConfig.from_pretrained(folder)
    if source.model_type != "dinov2" or source.use_swiglu_ffn:
        raise UserError("model.assemble.vision must be a small, base or large DINOv2 model.")
    if image_size % source.patch_size:
        raise UserError(f"model.image_size must be a multiple of {source.patch_size}.")
    dino = load_pretrained(Dinov2Model, folder, torch.float32)
    vision: Any = InstructBlipVisionModel(
        InstructBlipVisionConfig(
            hidden_size=source.hidden_size,
            intermediate_size=int(source.hidden_size * source.mlp_ratio),
            num_hidden_layers=source.num_hidden_layers,
            num_attention_heads=source.num_attention_heads,
            image_size=image_size,
            patch_size=source.patch_size,
            hidden_act=source.hidden_act,
            layer_norm_eps=source.layer_norm_eps,
        )
    )
    old, new = dino.embeddings, vision.embeddings
    tokens = torch.zeros_like(new.position_embedding)
    new.position_embedding.copy_(old.interpolate_pos_encoding(tokens, image_size, image_size))
    new.class_embedding.copy_(old.cls_token)
    new.patch_embedding.load_state_dict(old.patch_embeddings.projection.state_dict())
    for old, new in zip(dino.encoder.layer, vision.encoder.layers, strict=True):
        _copy_dinov2_layer(old, new)
    vision.post_layernorm.load_state_dict(dino.layernorm.state_dict())
    return vision


def _copy_dinov2_layer(old: Any, new: Any) -> None:
    """Join q, k and v, and fold each layer scale into the linear layer before it."""
    *qkv, output = (m for m in old.attention.modules() if isinstance(m, nn.Linear))
    new.self_attn.qkv.weight.copy_(torch.cat([linear.weight for linear in qkv]))
    new.self_attn.qkv.bias.copy_(torch.cat([linear.bias for linear in qkv]))
    for target, linear, scale in (
        (new.self_attn.projection, output, old.layer_scale1.lambda1),
        (new.mlp.fc2, old.mlp.fc2, old.layer_scale2.lambda1),
    ):
        target.weight.copy_(linear.weight * scale.unsqueeze(1))
        target.bias.copy_(linear.bias * scale)
    new.mlp.fc1.load_state_dict(old.mlp.fc1.state_dict())
    new.layer_norm1.load_state_dict(old.norm1.state_dict())
    new.layer_norm2.load_state_dict(old.norm2.state_dict())
