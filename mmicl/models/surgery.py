"""Changes to a stock language model that leave its answers as they were."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from mmicl.models.transformers_compat import is_tanh_gelu

# These all compute `weight * x / rms(x)`. Gemma's and Qwen3.5's add one to the weight.
_PLAIN_NORMS = {"T5LayerNorm", "MT5LayerNorm"} | {
    f"{name}RMSNorm" for name in ("Llama", "Qwen2", "Qwen2VL", "Qwen2_5_VL", "Qwen3", "Qwen3VLText")
}


def grow_vocabulary(model: Any, rows: int) -> None:
    """Make room for the slot and proxy ids, with new rows at the mean of the old.

    `resize_token_embeddings` is avoided: it would overwrite Flan-T5's separate output head.
    """
    tables = {
        id(m.weight): m for m in (model.get_input_embeddings(), model.get_output_embeddings())
    }
    if len(model.get_input_embeddings().weight) >= rows:
        return
    for module in tables.values():
        old = module.weight.data
        mean = old.float().mean(0).bfloat16().half()  # The same in whichever type it was loaded.
        added = mean.to(old).expand(rows - len(old), -1)
        module.weight.data = torch.cat([old, added])
    model.get_input_embeddings().num_embeddings = rows
    model.get_output_embeddings().out_features = rows
    model.config.vocab_size = rows


class TanhGelu(nn.Module):
    """One kernel. On a CPU its tanh is slow, and the same formula with a sigmoid takes a third."""

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad or not x.is_cpu or x.dtype != torch.float32:
            return nn.functional.gelu(x, approximate="tanh")
        scale = 2 * math.sqrt(2 / math.pi)
        inner = torch.addcmul(x.new_tensor(scale), x, x, value=0.044715 * scale)
        return inner.mul_(x).sigmoid_().mul_(x)


def fuse_activations(model: nn.Module) -> None:
    """Swap each tanh GELU, which T5 writes as eight tensor operations, for a faster one."""
    for module in model.modules():
        for name, child in module.named_children():
            if is_tanh_gelu(child):
                setattr(module, name, TanhGelu())


def fuse_norms(model: nn.Module) -> None:
    """On a GPU, one kernel takes the place of seven, and keeps no fp32 copy for the gradient."""
    for name, module in list(model.named_modules()):
        if type(module).__name__ in _PLAIN_NORMS:
            norm: Any = module
            fused = nn.RMSNorm(norm.weight.shape, norm.variance_epsilon, device="meta")
            fused.weight = norm.weight
            model.set_submodule(name, fused)
