"""Finding the kind of model that a name stands for, and loading it."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmicl.io.config import Section, merge, preset_names, validate
from mmicl.io.errors import UserError, note
from mmicl.io.images.sets import ImageSet
from mmicl.io.startup import collector_paused
from mmicl.models.checkpoint import (
    INFO,
    TRAINING_IMAGES,
    WAY_INFO,
    WAY_MODEL,
    find_checkpoint,
    is_ours,
    lineage,
    places_of,
    read_info,
    read_training_images,
    trained_config,
)
from mmicl.models.config import ModelConfig
from mmicl.models.embedding import Encoding, Vision, is_chat_model, own_encoder
from mmicl.models.hub import SETTINGS, adapter_base, fetch_base, fetch_folder
from mmicl.predictors.base import Predictor
from mmicl.shards.streaming import open_dataset
from mmicl.ways.folder import EXAMPLES, find_way, read_way
from mmicl.ways.way import Way

if TYPE_CHECKING:
    import torch

_PRECISIONS = {"torch.float32": "fp32", "torch.bfloat16": "bf16", "torch.int8": "int8"}


class Trust(Section):
    """Apart from a model's settings, so that nothing stored with a model can grant it."""

    trust_remote_code: bool = False
    """Let it run its own code."""


def check_local(name: str) -> Path | None:
    """The checkpoint that a local path stands for. Refuses a path that can be no hub name."""
    if is_endpoint(name):
        return None
    path = Path(name)
    if is_ours(path):
        return find_checkpoint(path)
    local = path.is_absolute() or name.startswith(".") or len(path.parts) > 2 or path.exists()
    if local and not path.is_dir():
        raise UserError(f"{name} is not a folder. Give a run, an export or a hub model.")
    return None


def locate(name: str) -> Path | None:
    """The checkpoint that a name stands for, or nothing for a stock model. It needs no torch."""
    if checkpoint := check_local(name):
        return checkpoint
    if _is_preset(name):
        return None
    has_record = (fetch_folder(name, patterns=SETTINGS) / INFO).is_file()
    return fetch_folder(name) if has_record else None


def locate_way(name: str) -> Way | None:
    """The way of answering that a folder or a hub repository holds, if any. It needs no torch."""
    if is_endpoint(name) or _is_preset(name):
        return None
    if way := find_way(name):
        return way
    if check_local(name) or not (fetch_folder(name, patterns=SETTINGS) / WAY_INFO).is_file():
        return None
    folder = fetch_folder(name, patterns=[*SETTINGS, f"{EXAMPLES}/*", f"{WAY_MODEL}/*"])
    way = read_way(folder)
    return replace(way, model=name) if Path(way.model) == folder else way


def _is_preset(name: str) -> bool:
    return name in preset_names("model") and not Path(name).exists()


def model_config(name: str, checkpoint: Path | None, changes: dict[str, Any]) -> ModelConfig:
    """The settings of a checkpoint, a preset or a stock model, with a user's changes."""
    if not checkpoint:
        if "pretrained" in changes and not _is_preset(name) and adapter_base(name):
            raise UserError(
                f"model.pretrained would take the place of the peft adapter {name}. To move its "
                "base, change base_model_name_or_path in its adapter_config.json."
            )
        own = {"extends" if _is_preset(name) else "pretrained": name}
        return validate(ModelConfig, merge(own, changes), "model")
    info = read_info(checkpoint)
    return trained_config(
        info, validate(ModelConfig, merge(info.model.model_dump(), changes), "model")
    )


def chat_encoder(name: str, changes: dict[str, Any]) -> dict[str, Any]:
    """The settings that retrieve by a local chat model's features, if it is one. No torch."""
    if is_endpoint(name) or changes.keys() & Trust.model_fields:
        return {}
    config = model_config(name, locate(name), changes)
    is_chat = config.pretrained and config.family != "stock" and is_chat_model(config.pretrained)
    return own_encoder(config) if is_chat else {}


def is_endpoint(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def training_images_of(name: str) -> ImageSet:
    """The images that a checkpoint or an export was trained on. It needs no torch."""
    if is_endpoint(name) or _is_preset(name):
        return ImageSet()
    if not check_local(name) and (base := adapter_base(name)):
        return training_images_of(base)
    folder = check_local(name) or fetch_folder(name, patterns=[*SETTINGS, TRAINING_IMAGES])
    return known_training_images(folder)


def known_training_images(folder: Path) -> ImageSet:
    """A model's list. For runs that kept none, the images of their data sets that still exist."""
    if images := read_training_images(folder):
        return images
    for checkpoint, record in lineage(folder):
        if record:
            images |= _images_of_data(checkpoint.parent.parent, record)
    return images


def _images_of_data(run: Path, record: dict[str, Any]) -> ImageSet:
    for place in places_of(record["config"]["data"], run):
        with suppress(UserError, OSError):
            if (dataset := open_dataset(place)).manifest.fingerprint == record["data_fingerprint"]:
                return dataset.training_images()
    note(f"{run} lists no training images, and its data set is gone, so they are not known.")
    return ImageSet()


def load_predictor(name: str, device: str, precision: str, settings: dict[str, Any]) -> Predictor:
    predictor = (
        _endpoint(name, precision, settings)
        if is_endpoint(name)
        else _load(name, device, precision, settings)
    )
    predictor.device_name = device
    return predictor


def _endpoint(url: str, precision: str, settings: dict[str, Any]) -> Predictor:
    from mmicl.predictors.endpoint import EndpointConfig, EndpointPredictor

    if precision != "auto":
        raise UserError("precision has no effect on an endpoint: its server decides. Leave it out.")
    return EndpointPredictor(url, validate(EndpointConfig, settings, "model"))


@collector_paused()
def _load(name: str, device: str, precision: str, settings: dict[str, Any]) -> Predictor:
    checkpoint = locate(name)

    from mmicl.models.hardware import inference_hardware

    chosen_device, dtype = inference_hardware(device, precision)
    own = {key: value for key, value in settings.items() if key in Trust.model_fields}
    remote_code = validate(Trust, own, "model").trust_remote_code
    settings = {key: value for key, value in settings.items() if key not in own}
    config = model_config(name, checkpoint, settings)
    predictor, used = _of_its_kind(config, checkpoint, (chosen_device, dtype), remote_code)
    if checkpoint:
        predictor.checkpoint = checkpoint.absolute()
        predictor.training_images = read_training_images(checkpoint)
    elif config.pretrained:
        predictor.training_images = training_images_of(config.pretrained)
    predictor.encoding = Encoding(device, precision, _base_vision(predictor, checkpoint))
    hardware = {"device": chosen_device.type, "precision": _PRECISIONS[str(dtype)]}
    predictor.settings = used | hardware | {"format": "chat" if predictor.format.turns else "mic"}
    return predictor


def _base_vision(predictor: Predictor, checkpoint: Path | None) -> Vision | None:
    """A chat model's image path, unless it was trained."""
    from mmicl.models.chat.backbone import Chat
    from mmicl.predictors.backbone import BackbonePredictor

    if not isinstance(predictor, BackbonePredictor):
        return None
    if not isinstance(model := predictor.backbone, Chat):
        return None
    trained = read_info(checkpoint).tensors if checkpoint else []
    if any(re.fullmatch(group, name) for group in model.image_groups.values() for name in trained):
        return None
    return Vision(predictor.features.encoder, model.tokens)


def _of_its_kind(
    config: ModelConfig,
    checkpoint: Path | None,
    hardware: "tuple[torch.device, torch.dtype]",
    remote_code: bool,
) -> tuple[Predictor, dict[str, Any]]:
    """The model, and its settings once it has filled in its own defaults."""
    from mmicl.models.chat.layout import answering_layout
    from mmicl.models.chat.processor import Unsupported
    from mmicl.predictors import backbone, blip_vqa, stock

    base = None if checkpoint or config.assemble else fetch_base(str(config.pretrained))
    if base and base.read().get("model_type") == "blip":
        if str(hardware[1]) == "torch.int8":
            raise UserError("A BLIP VQA model cannot run in int8. Leave out precision.")
        config.refuse_changes(
            "BLIP VQA", " ".join(ModelConfig.model_fields.keys() - {"pretrained"})
        )
        return blip_vqa.BlipVqaPredictor(base, *hardware), {"pretrained": config.pretrained}
    if not (base and (remote_code or config.family == "stock")):
        try:
            laid_out = answering_layout(config) if base else config
            fast = backbone.BackbonePredictor.load(laid_out, checkpoint, *hardware)
            return fast, fast.backbone.config.model_dump(mode="json")
        except Unsupported as error:
            if checkpoint:
                raise
            note(f"{error} It runs from pixels, one prompt at a time.")
    plain = stock.StockPredictor(config, *hardware, remote_code=remote_code)
    return plain, plain.config.model_dump(mode="json") | {"family": "stock"}
