"""Folding an adapter into its base's weights, through peft's own loader."""

import dataclasses
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn

from mmicl.io.errors import UserError
from mmicl.models.adapters import files
from mmicl.models.installed_kernels import peft_without_bitsandbytes

_FAILURES = (ValueError, RuntimeError, TypeError, KeyError, AttributeError, ImportError, OSError)


def merge_adapter(model: Any, folder: Path, dtype: torch.dtype | None) -> Any:
    """`model`, with the adapter of the `joined_folder` that it was loaded from, if that is one."""
    if not (folder / files.SUBFOLDER).is_dir():
        return model
    import peft

    adapter = (folder / files.SUBFOLDER).resolve()
    if getattr(model, "is_quantized", False):
        raise UserError(
            f"The peft adapter {adapter} cannot be merged into quantised weights exactly. "
            "Give it a base in floating point, and leave out model.quantization."
        )
    settings = files.read_settings(adapter, str(adapter))
    config_class = peft.PEFT_TYPE_TO_CONFIG_MAPPING[settings["peft_type"]]
    known = {field.name for field in dataclasses.fields(config_class)}
    for key in filter(settings.get, sorted(settings.keys() - known)):
        raise UserError(f"The adapter {adapter} sets {key!s:.40}, which this peft does not know.")
    if not dtype:  # The weights' own type may be too coarse for the change.
        model.float()
    try:
        with peft_without_bitsandbytes(), torch.random.fork_rng([]), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are of tied weights, which `_untie` settles.
            adapted = peft.PeftModel.from_pretrained(
                model, adapter, torch_device="cpu", strict_adapter_check="error"
            )
            _untie(adapted)
            return adapted.merge_and_unload(safe_merge=True).requires_grad_().eval()
    except (*_FAILURES, SafetensorError) as error:
        cause = " ".join(str(error).split())
        raise UserError(f"The peft adapter {adapter} does not fit its base: {cause:.300}") from None


def _untie(adapted: nn.Module) -> None:
    """An adapter on the output head must not change the embeddings that share its weights."""
    uses = Counter(weight for _, weight in adapted.named_parameters(remove_duplicate=False))
    for module in adapted.modules():
        layer: Any = getattr(module, "base_layer", None)
        if uses[getattr(layer, "weight", None)] > 1:  # type: ignore[index]
            layer.weight = nn.Parameter(layer.weight.detach().clone())
