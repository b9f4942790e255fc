"""4-bit weights for QLoRA, through bitsandbytes."""

from importlib.util import find_spec
from typing import Any, TypeVar

import torch
import transformers
from torch import nn

from mmicl.io.errors import UserError
from mmicl.models.installed_kernels import import_bitsandbytes

M = TypeVar("M", bound=nn.Module)


def settings(config: Any) -> dict[str, Any]:
    """The arguments of `BitsAndBytesConfig` that put only a model's language layers in 4 bits."""
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(config)
    names = {module: name for name, module in model.named_modules()}
    others = (m for m in model.base_model.children() if m is not model.get_decoder())
    return {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "llm_int8_skip_modules": [names[m] for m in (*others, model.get_output_embeddings())],
    }


def loading_options(config: Any, dtype: torch.dtype) -> dict[str, Any]:
    """Arguments of `from_pretrained`."""
    if not find_spec("bitsandbytes"):
        raise UserError("model.quantization needs mmicl's extra [qlora].")
    import_bitsandbytes()
    bits = transformers.BitsAndBytesConfig(**settings(config), bnb_4bit_compute_dtype=dtype)
    device = torch.cuda.current_device() if torch.cuda.is_available() else "cpu"
    return {"quantization_config": bits, "device_map": {"": device}}


def is_quantized(module: nn.Module) -> bool:
    return hasattr(getattr(module, "weight", None), "quant_state")


def keep_exact(model: M) -> M:
    """Turn off a CPU kernel that repacks the weights, computes in bf16 and has no gradient."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False
    return model


def restore(model: Any) -> None:
    """Make every 4-bit layer a plain one, with the values that it computed with."""
    if not getattr(model, "is_quantized", False):
        return
    from bitsandbytes.functional import dequantize_4bit

    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear) and is_quantized(module):
            weight: Any = module.weight
            plain = nn.Linear(module.in_features, module.out_features, False, device="meta")
            plain.weight = nn.Parameter(dequantize_4bit(weight.data, weight.quant_state).cpu())
            plain.bias = module.bias
            model.set_submodule(name, plain)
    model.hf_quantizer.remove_quantization_config(model)
