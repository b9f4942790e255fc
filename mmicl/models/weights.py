"""Loading, checking and fingerprinting weights."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers.activations import NewGELUActivation

from mmicl.errors import UserError
from mmicl.files import fingerprint

M = TypeVar("M", bound=nn.Module)


def load_pretrained(
    model_class: Any, folder: Path, dtype: torch.dtype, unused: tuple[str, ...] = (), **changes: Any
) -> Any:
    """Load a stock model. No weight is left random in silence, unless its prefix is `unused`."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # Its notes on tied weights mislead for Flan-T5.
    transformers.logging.disable_progress_bar()
    try:
        model, report = model_class.from_pretrained(
            folder, dtype=dtype, use_safetensors=True, output_loading_info=True, **changes
        )
    except (OSError, ValueError, RuntimeError, TypeError, SafetensorError) as error:
        raise UserError(f"Cannot load the model in {folder}: {error!s:.300}") from None
    finally:
        transformers.logging.set_verbosity(verbosity)
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(unused)):
        raise UserError(
            f"The model in {folder} lacks {len(missing)} weights, such as {missing[0]}."
        )
    return model


def assign(model: nn.Module, tensors: Mapping[str, Tensor], where: object) -> None:
    """Copy named tensors into a model, after checking every name and shape."""
    parameters = dict(model.named_parameters())
    for name, tensor in tensors.items():
        if name not in parameters:
            raise UserError(f"{where} holds {name}, which this model does not have.")
        if tensor.shape != parameters[name].shape:
            shapes = f"{list(tensor.shape)}; the model needs {list(parameters[name].shape)}"
            raise UserError(f"{where}: {name} has shape {shapes}.")
    with torch.no_grad():
        for name, tensor in tensors.items():
            parameters[name].copy_(tensor)


def cast(model: M, device: torch.device, dtype: torch.dtype) -> M:
    """Move a model and cast its weights. Buffers, such as rotary frequencies, keep their type."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(device, dtype)
    return model.to(device)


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
        added = old.float().mean(0).to(old).expand(rows - len(old), -1)
        module.weight.data = torch.cat([old, added])
    model.get_input_embeddings().num_embeddings = rows
    model.get_output_embeddings().out_features = rows
    model.config.vocab_size = rows


def fuse_activations(model: nn.Module) -> None:
    """Swap T5's GELU, written as eight tensor operations, for one kernel of the same formula."""
    for module in model.modules():
        for name, child in module.named_children():
            if isinstance(child, NewGELUActivation):
                setattr(module, name, nn.GELU("tanh"))


def tensor_fingerprint(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


def module_fingerprint(model: Any) -> str:
    """Covers a stock model's weights, and the settings that change its output without them."""
    keys = ("num_attention_heads", "hidden_act", "layer_norm_eps")
    settings = [getattr(model.config, key, None) for key in keys]
    return fingerprint([settings, tensor_fingerprint(model.state_dict())])
