"""Loading, checking and fingerprinting weights."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor, nn

from mmicl.io.errors import UserError
from mmicl.io.files import fingerprint, to_json, write_bytes
from mmicl.io.processes import name_accelerator
from mmicl.models import int8
from mmicl.models.adapters.merging import merge_adapter
from mmicl.models.installed_kernels import forbid_hub_kernels, import_bitsandbytes

M = TypeVar("M", bound=nn.Module)


def on_meta() -> bool:
    """Under `torch.device("meta")`, models are built from their configs, with no weights."""
    return torch.get_default_device().type == "meta"


@contextmanager
def quietly() -> Iterator[None]:
    """Hide transformers' notes on tied weights, which mislead for Flan-T5."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def load_tokenizer(folder: Path) -> Any:
    if not any(folder.glob("*token*.json")):  # transformers would make an empty one in silence.
        raise UserError(f"{folder} has no tokenizer. mmicl import --tokenizer adds one.")
    try:
        with quietly():
            return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"Cannot load the tokenizer in {folder}: {error!s:.300}") from None


def load_pretrained(
    model_class: Any,
    folder: Path,
    dtype: torch.dtype | None,
    unused: tuple[str, ...] = (),
    *,
    whole: bool = True,
    **changes: Any,
) -> Any:
    """Load a stock model. No weight is left random in silence, unless its prefix is `unused`.

    One that is not `whole` was cut down, and the weights that no longer fit it stay random. For
    int8, the weights keep the type of their files until they are `cast`.
    """
    dtype = None if dtype == torch.int8 else dtype
    # A model's own config may name an attention kernel on the hub.
    changes = {"trust_remote_code": False, "attn_implementation": None} | changes
    forbid_hub_kernels()
    try:
        with quietly():
            if on_meta():
                return _skeleton(model_class, folder, changes)
            changes = _for_stored_quantization(folder) | changes
            model, report = model_class.from_pretrained(
                folder,
                dtype=dtype or "auto",
                use_safetensors=True,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                **changes,
            )
    except (OSError, ValueError, RuntimeError, TypeError, ImportError, SafetensorError) as error:
        raise UserError(f"Cannot load the model in {folder}: {error!s:.300}") from None
    if not whole:
        return model
    for name, stored, needed in sorted(report["mismatched_keys"]):
        raise UserError(f"{folder}: {name} has shape {[*stored]}; the model needs {[*needed]}.")
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(unused)):
        raise UserError(
            f"The model in {folder} lacks {len(missing)} weights, such as {missing[0]}."
        )
    return merge_adapter(model, folder, dtype)


def _for_stored_quantization(folder: Path) -> dict[str, Any]:
    """Arguments of `from_pretrained`. FP8 layers need hub kernels, so they become plain ones."""
    stored = json.loads((folder / "config.json").read_bytes()).get("quantization_config") or {}
    if stored.get("quant_method") == "bitsandbytes":
        import_bitsandbytes()
    if stored.get("quant_method") == "fp8":
        return {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True)}
    return {}


def _skeleton(model_class: Any, folder: Path, changes: dict[str, Any]) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder, **changes)
    model = getattr(model_class, "from_config", model_class)(config)
    if getattr(config.get_text_config(), "scale_decoder_outputs", None) is False:
        head = model.get_output_embeddings()  # Flan-T5's config ties what its files keep apart.
        head.weight = nn.Parameter(torch.empty_like(head.weight))
    return model


def save_pretrained(model: Any, folder: Path) -> None:
    """Write a stock model in shards, with a config that tells the truth about its output head."""
    name_accelerator()  # Saving imports DeepSpeed.
    with quietly():
        model.save_pretrained(folder, max_shard_size="2GB")
    config = json.loads((folder / "config.json").read_bytes())
    tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    for section in (config, config.get("text_config", {})):
        section.pop("_name_or_path", None)
        section["tie_word_embeddings"] = tied
    write_bytes(folder / "config.json", to_json(config))


def named_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """Parameters by the names that they have without LoRA's wrappers."""
    return {name.replace(".base_layer.", "."): p for name, p in model.named_parameters()}


def count(model: nn.Module) -> int:
    """The number of weights. In 4 bits, a byte holds two."""
    return sum(p.numel() * (1 if p.is_floating_point() else 2) for p in model.parameters())


def assign(model: nn.Module, tensors: Mapping[str, Tensor], where: object) -> None:
    """Put named tensors into a model, as they are, after checking every name and shape."""
    parameters = named_weights(model)
    for name, tensor in tensors.items():
        if name not in parameters:
            raise UserError(f"{where} holds {name}, which this model does not have.")
        if tensor.shape != parameters[name].shape:
            shapes = f"{list(tensor.shape)}; the model needs {list(parameters[name].shape)}"
            raise UserError(f"{where}: {name} has shape {shapes}.")
    for name, tensor in tensors.items():
        parameters[name].data = tensor.clone()


def cast(model: M, device: torch.device, dtype: torch.dtype) -> M:
    """Move a model and cast its weights. Buffers, such as rotary frequencies, keep their type."""
    if dtype == torch.int8:
        int8.quantize(model)
    for parameter in model.parameters():
        if parameter.is_floating_point():  # 4-bit weights are bytes, and move themselves.
            parameter.data = parameter.data.to(device, int8.float_type(dtype))
    return model.to(device)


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
