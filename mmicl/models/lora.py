"""Low-rank adapters, through peft."""

import re
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from mmicl.io.errors import UserError
from mmicl.models import quantization
from mmicl.models.backbone import Backbone
from mmicl.models.config import Lora
from mmicl.models.installed_kernels import peft_without_bitsandbytes

_MIXER = re.compile(r"Attention|DeltaNet|Mamba|Mixer|ShortConv")
"""In the class of a module that mixes tokens."""
_QUERY, _VALUE = re.compile(r"q|q_proj|query"), re.compile(r"v|v_proj|value")


def peft_config(lora: Lora, targets: list[str]) -> Any:
    import peft

    return peft.LoraConfig(
        r=lora.rank, lora_alpha=lora.alpha, lora_dropout=lora.dropout, target_modules=targets
    )


def add_lora(
    backbone: Backbone, lora: Lora, seed: int = 0, layers: list[str] | None = None
) -> None:
    """`layers` are those of a stored adapter, which take the place of `lora.targets`."""
    import peft

    settings = peft_config(lora, layers or chosen_layers(backbone, lora))
    in_4_bits = any(map(quantization.is_quantized, backbone.modules()))
    dispatch = nullcontext() if in_4_bits else peft_without_bitsandbytes()
    with torch.random.fork_rng(devices=[]), dispatch:
        torch.manual_seed(seed)
        peft.inject_adapter_in_model(settings, backbone)


def adapted_layers(weight_names: Iterable[str]) -> list[str]:
    return sorted({name.split(".lora_")[0] for name in weight_names if ".lora_" in name})


def chosen_layers(backbone: Backbone, lora: Lora) -> list[str]:
    """The linear layers of the language model that `lora.targets` and `lora.depth` stand for."""
    answers_to = _targets_of_layers(backbone)
    count = max(map(_block_number, answers_to)) + 1
    first = count - max(1, round(lora.depth * count))
    within = {n: own for n, own in answers_to.items() if not 0 <= _block_number(n) < first}
    known = sorted(set().union(*answers_to.values()))
    for target in lora.targets:
        if target not in known:
            raise UserError(
                f"model.lora.targets names '{target}', which is no layer of this model. "
                f"It has: {', '.join(known)}."
            )
        if not any(target in own for own in within.values()):
            raise UserError(f"No layer within model.lora.depth={lora.depth} has a '{target}'.")
    return [name for name, own in within.items() if own.intersection(lora.targets)]


def _targets_of_layers(backbone: Backbone) -> dict[str, set[str]]:
    """Each linear layer's own name, and its kinds.

    Where attention has no layer for queries alone, since it is fused or recurrent, all its layers
    count as `query_value`.
    """
    answers_to: dict[str, set[str]] = {}
    mixers: list[str] = []
    for path, module in backbone.named_modules():
        if not f"{path}.".startswith(backbone.text_prefix):
            continue
        linear = [name for name, child in module.named_children() if isinstance(child, nn.Linear)]
        is_mixer = bool(_MIXER.search(type(module).__name__))
        has_query = any(_QUERY.fullmatch(name) for name in linear)
        for name in linear:
            own = answers_to[f"{path}.{name}"] = {name}
            if is_mixer:
                own.add("attention")
                if not has_query or _QUERY.fullmatch(name) or _VALUE.fullmatch(name):
                    own.add("query_value")
            elif _block_number(path) >= 0 and not path.startswith(tuple(mixers)):
                own.add("mlp")
        if is_mixer:
            mixers.append(f"{path}.")
    return answers_to


def _block_number(name: str) -> int:
    return next((int(part) for part in name.split(".") if part.isdigit()), -1)


def merge_lora(backbone: Backbone) -> None:
    """Fold the adapters into their layers, and take them out. 4-bit layers become plain ones."""
    quantization.restore(backbone.language_model)
    for name, module in list(backbone.named_modules()):
        if hasattr(module, "lora_A"):
            layer: Any = module
            base = layer.get_base_layer()
            base.weight.data += layer.get_delta_weight("default").to(base.weight)
            backbone.set_submodule(name, base)
