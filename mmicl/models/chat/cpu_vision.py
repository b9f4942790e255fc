"""A frozen vision encoder, rearranged for a CPU with bf16. Its features change only by rounding."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from mmicl.models.running import cpu_attention
from mmicl.models.surgery import TanhGelu

_ATTENTION = "mmicl_products"
_USUAL_TOKENS = 1024
"""A weight's layout is chosen for so many, and serves any number."""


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
