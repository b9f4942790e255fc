"""Low-rank adapters, through peft."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from mmicl.errors import UserError
from mmicl.models import quantization
from mmicl.models.backbone import Backbone
from mmicl.models.config import Lora
from mmicl.models.installed_kernels import peft_without_bitsandbytes


def peft_config(lora: Lora, targets: list[str]) -> Any:
    import peft

    return peft.LoraConfig(
        r=lora.rank, lora_alpha=lora.alpha, lora_dropout=lora.dropout, target_modules=targets
    )


def add_lora(backbone: Backbone, lora: Lora, seed: int = 0) -> None:
    import peft

    linear = [
        name
        for name, module in backbone.named_modules()
        if isinstance(module, nn.Linear) and name.startswith(backbone.text_prefix)
    ]
    if not (targets := [name for name in linear if name.rsplit(".", 1)[1] in lora.targets]):
        known = ", ".join(sorted({name.rsplit(".", 1)[1] for name in linear}))
        raise UserError(f"model.lora.targets names no layer of this model. It has: {known}.")
    targets = _in_last_layers(targets, linear, lora.depth)
    in_4_bits = any(map(quantization.is_quantized, backbone.modules()))
    dispatch = nullcontext() if in_4_bits else peft_without_bitsandbytes()
    with torch.random.fork_rng(devices=[]), dispatch:
        torch.manual_seed(seed)
        peft.inject_adapter_in_model(peft_config(lora, targets), backbone)


def _in_last_layers(targets: list[str], linear: list[str], depth: float) -> list[str]:
    def layer(name: str) -> int:
        return next((int(part) for part in name.split(".") if part.isdigit()), -1)

    count = max(map(layer, linear)) + 1
    first = count - max(1, round(depth * count))
    if not (kept := [name for name in targets if not 0 <= layer(name) < first]):
        raise UserError(f"No layer within model.lora.depth={depth} has one of model.lora.targets.")
    return kept


def merge_lora(backbone: Backbone) -> None:
    """Fold the adapters into their layers, and take them out. 4-bit layers become plain ones."""
    quantization.restore(backbone.language_model)
    for name, module in list(backbone.named_modules()):
        if hasattr(module, "lora_A"):
            layer: Any = module
            base = layer.get_base_layer()
            base.weight.data += layer.get_delta_weight("default").to(base.weight)
            backbone.set_submodule(name, base)
