"""Building a backbone from its config or from a checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from mmicl.io.config import suggest
from mmicl.io.errors import UserError
from mmicl.models import weights
from mmicl.models.backbone import Backbone
from mmicl.models.checkpoint import WEIGHTS, exported_config, read_export, read_info, trained_config
from mmicl.models.config import ModelConfig
from mmicl.models.hub import Base, fetch_bases, fetch_settings
from mmicl.models.lora import adapted_layers, add_lora

FAMILIES = {
    "instructblip": "mmicl.models.blip.instructblip:InstructBlip",
    "blip2": "mmicl.models.blip.blip2:Blip2",
    "chat": "mmicl.models.chat.backbone:Chat",
}
"""Another package adds one through the entry-point group `mmicl.families`."""
_BY_MODEL_TYPE = {"instructblip": "instructblip", "blip-2": "blip2"}


@dataclass(frozen=True)
class LoadedModel:
    backbone: Backbone
    revisions: dict[str, str]
    own_weights: dict[str, Tensor]
    """The weights that differ from the bases. Every checkpoint made from this model has them."""


def _build(
    config: ModelConfig,
    bases: Mapping[str, Base],
    dtype: torch.dtype | None,
    stored: ModelConfig | None = None,
) -> Backbone:
    """Without adapters. `stored` has the settings of the checkpoint that is being loaded."""
    family, saved = "instructblip", stored.model_dump(mode="json") if stored else {}
    if config.pretrained:
        base = bases[config.pretrained]
        family = _BY_MODEL_TYPE.get(str(base.read().get("model_type")), "chat")
        if export := read_export(base.folder):
            config, saved = exported_config(export, config), export.settings | saved
    known = {entry.name: entry.value for entry in entry_points(group="mmicl.families")} | FAMILIES
    if (family := config.family or family) not in known:
        raise UserError(f"Unknown model family '{family}'. {suggest(family, known)}")
    config.refuse_without_effect(family, saved)
    backbone: Backbone = EntryPoint(family, known[family], "").load().build(config, bases, dtype)
    return backbone


def build_skeleton(config: ModelConfig) -> Backbone:
    """The model on the meta device. Only configs and tokenizers are downloaded."""
    bases = {name: fetch_settings(name) for name in config.sources()}
    with torch.device("meta"):
        backbone = _build(config, bases, None)
        if config.lora:
            add_lora(backbone, config.lora)
    return backbone


def build_model(
    config: ModelConfig,
    dtype: torch.dtype | None,
    revisions: dict[str, str] | None = None,
    seed: int = 0,
) -> LoadedModel:
    """`seed` decides how LoRA's adapters start."""
    bases = fetch_bases(config, revisions)
    backbone = _build(config, bases, dtype)
    if config.lora:
        add_lora(backbone, config.lora, seed)
    return _as_loaded(backbone, bases)


def _as_loaded(backbone: Backbone, bases: Mapping[str, Base]) -> LoadedModel:
    own = {
        name: parameter.detach().clone()
        for name, parameter in weights.named_weights(backbone).items()
        if name.startswith(backbone.fresh) or ".lora_" in name
    }
    return LoadedModel(backbone, {name: base.revision for name, base in bases.items()}, own)


def read_weights(checkpoint: Path) -> dict[str, Tensor]:
    """A checkpoint's tensors, checked against its record."""
    info, path = read_info(checkpoint), checkpoint / WEIGHTS
    try:
        tensors = load_file(path)
    except (OSError, SafetensorError) as error:
        raise UserError(f"{path} cannot be read: {error}") from None
    if missing := sorted(set(info.tensors) - set(tensors)):
        raise UserError(f"{path} lacks {len(missing)} weights, such as {missing[0]}.")
    if weights.tensor_fingerprint(tensors) != info.fingerprint:
        raise UserError(f"{path} was altered after it was saved.")
    return tensors


def load_model(
    checkpoint: Path, dtype: torch.dtype | None, config: ModelConfig | None = None, seed: int = 0
) -> LoadedModel:
    """The model of a checkpoint. `config` may give it other limits, or its first adapters."""
    info, tensors = read_info(checkpoint), read_weights(checkpoint)
    config = trained_config(info, config)
    bases = fetch_bases(config, info.revisions)
    backbone = _build(config, bases, dtype, info.model)
    if lora := config.lora:
        saved = info.model.lora
        same_layers = saved and (saved.targets, saved.depth) == (lora.targets, lora.depth)
        add_lora(backbone, lora, seed, adapted_layers(tensors) if same_layers else None)
    model = _as_loaded(backbone, bases)
    for name in sorted(set(model.own_weights) - set(tensors)):
        if ".lora_" not in name or info.model.lora:
            raise UserError(f"{checkpoint} lacks {name}, which would be left random.")
    weights.assign(model.backbone, tensors, checkpoint)
    return LoadedModel(model.backbone, model.revisions, model.own_weights | tensors)
