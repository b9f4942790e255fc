"""Building a backbone from its config or from a checkpoint."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from mmicl.errors import UserError
from mmicl.models import weights
from mmicl.models.backbone import Backbone
from mmicl.models.checkpoint import WEIGHTS, read_info
from mmicl.models.config import ModelConfig
from mmicl.models.hub import fetch_bases
from mmicl.models.instructblip import InstructBlip

FAMILIES = {"instructblip": InstructBlip}


@dataclass(frozen=True)
class LoadedModel:
    backbone: Backbone
    revisions: dict[str, str]
    own_weights: dict[str, Tensor]
    """The weights that differ from the bases. Every checkpoint made from this model has them."""


def build_model(
    config: ModelConfig, dtype: torch.dtype, revisions: dict[str, str] | None = None
) -> LoadedModel:
    bases = fetch_bases(config, revisions)
    backbone, own = FAMILIES[config.family].build(config, bases, dtype)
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
    checkpoint: Path, dtype: torch.dtype, config: ModelConfig | None = None
) -> LoadedModel:
    """The model of a checkpoint. `config` may give it other limits."""
    info, tensors = read_info(checkpoint), read_weights(checkpoint)
    model = build_model(config or info.model, dtype, info.revisions)
    if unset := sorted(set(model.own_weights) - set(tensors)):
        raise UserError(f"{checkpoint} lacks {unset[0]}, which would be left random.")
    weights.assign(model.backbone, tensors, checkpoint)
    return LoadedModel(model.backbone, model.revisions, tensors)
