"""A frozen vision encoder, rearranged for a CPU with bf16. Its features change only by rounding."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from mmicl.models.running import cpu_attention
from mmicl.models.running.cpu_linear import PackedLinear, pack
from mmicl.models.surgery import TanhGelu
from mmicl.models.transformers_compat import is_siglip_mlp

_ATTENTION = "mmicl_products"


def speed_up(vision: Any, device: torch.device, dtype: torch.dtype) -> None:
    if dtype == torch.float32 or not cpu_attention.suits(device):
        return
    config = getattr(vision.config, "vision_config", None)
    if config and config._attn_implementation == "sdpa":
        config._attn_implementation = _ATTENTION
    for module in vision.modules():
        if isinstance(module, nn.Conv2d):  # Or every layer would copy the tokens into this order.
            module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    if dtype == torch.bfloat16:
        _pack_layers(vision)


def _pack_layers(vision: nn.Module) -> None:
    pack(vision)
    for mlp in list(filter(is_siglip_mlp, vision.modules())):
        if isinstance(mlp.fc1, PackedLinear) and isinstance(mlp.activation_fn, TanhGelu):
            mlp.fc1.then_gelu, mlp.activation_fn = True, nn.Identity()


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **given: Any,
) -> tuple[Tensor, None]:
    causal = given.get("is_causal", getattr(module, "is_causal", True)) is not False
    special = causal or attention_mask is not None or given.get("position_bias") is not None
    if special:
        return _stock_attention(module, query, key, value, attention_mask, **given)
    read = cpu_attention.attend(query, key, value, given.get("scaling"), causal=False)
    return read.transpose(1, 2).contiguous(), None


_stock_attention: Callable[..., tuple[Tensor, None]] = transformers.AttentionInterface()["sdpa"]
transformers.AttentionInterface.register(_ATTENTION, _attention)
transformers.AttentionMaskInterface.register(
    _ATTENTION, transformers.AttentionMaskInterface()["sdpa"]
)
