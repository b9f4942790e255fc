"""A frozen vision encoder, rearranged for a CPU with bf16. Its features change only by rounding."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from mmicl.models.hardware import has_native_bf16
from mmicl.models.surgery import TanhGelu

MOST_SCORES = 1 << 23
"""Attention holds so many at a time."""
_ATTENTION = "mmicl_products"
_USUAL_TOKENS = 1024
"""A weight's layout is chosen for so many, and serves any number."""


def speed_up(vision: Any, device: torch.device, dtype: torch.dtype) -> None:
    """For bf16 and int8. With AMX, torch has kernels of its own for this."""
    suits = device.type == "cpu" and has_native_bf16(device)
    if dtype == torch.float32 or not suits or torch.cpu._is_amx_tile_supported():
        return
    config = getattr(vision.config, "vision_config", None)
    if config and config._attn_implementation == "sdpa":
        config._attn_implementation = _ATTENTION
    for module in vision.modules():
        if isinstance(module, nn.Conv2d):  # Or every layer would copy the tokens into this order.
            module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    if dtype == torch.bfloat16:
        _pack_layers(vision)


class PackedLinear(nn.Module):
    """Its weight is in oneDNN's own layout, and a GELU that follows takes no pass of its own."""

    def __init__(self, plain: nn.Linear) -> None:
        super().__init__()
        self.bias, self.then_gelu = plain.bias, False
        self.weight = plain.weight.new_empty(0)
        """Stock models ask it for the type and device of the layer's inputs."""
        self._packed = torch.ops.mkldnn._reorder_linear_weight(plain.weight.data, _USUAL_TOKENS)

    def forward(self, inputs: Tensor) -> Tensor:
        kind, form = ("gelu", "tanh") if self.then_gelu else ("none", "")
        kernel = torch.ops.mkldnn._linear_pointwise
        outputs: Tensor = kernel(inputs, self._packed, self.bias, kind, [], form)
        return outputs


def _pack_layers(vision: nn.Module) -> None:
    for name in [name for name, module in vision.named_modules() if type(module) is nn.Linear]:
        if isinstance(layer := vision.get_submodule(name), nn.Linear):
            vision.set_submodule(name, PackedLinear(layer))
    for module in list(vision.modules()):
        parts = dict(module.named_children())
        if parts.keys() == {"fc1", "activation_fn", "fc2"}:  # SigLIP's MLP, and those like it.
            first, activation = parts["fc1"], parts["activation_fn"]
            if isinstance(first, PackedLinear) and isinstance(activation, TanhGelu):
                first.then_gelu, module.activation_fn = True, nn.Identity()


def attend(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """All to all, from [images, heads, tokens, size] each to [images, tokens, heads, size].

    SDPA multiplies through MKL, which on AMD's CPUs gains nothing by bf16. Plain products go
    through oneDNN, and take less than half as long.
    """
    images, heads, tokens, _ = query.shape
    read = value.new_empty(images, tokens, heads, value.shape[-1])
    query, key, value = (part.bfloat16() for part in (query * scale, key, value))
    rows = max(1, MOST_SCORES // (heads * key.shape[2]))
    for image in range(images):
        for first in range(0, tokens, rows):
            scores = query[image, :, first : first + rows] @ key[image].mT
            shares = torch.softmax(scores, -1, out=scores)
            read[image, first : first + rows] = (shares @ value[image]).transpose(0, 1)
    return read


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **given: Any
) -> tuple[Tensor, None]:
    causal = given.get("is_causal", getattr(module, "is_causal", True)) is not False
    special = causal or mask is not None or given.get("position_bias") is not None
    if special or query.shape[1] != key.shape[1]:
        return _stock_attention(module, query, key, value, mask, **given)
    return attend(query, key, value, given.get("scaling") or query.shape[-1] ** -0.5), None


_stock_attention: Callable[..., tuple[Tensor, None]] = transformers.AttentionInterface()["sdpa"]
transformers.AttentionInterface.register(_ATTENTION, _attention)
transformers.AttentionMaskInterface.register(
    _ATTENTION, transformers.AttentionMaskInterface()["sdpa"]
)
