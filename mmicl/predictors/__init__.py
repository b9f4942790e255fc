"""Each kind of model as a `Predictor`, and finding the kind that a name stands for."""

from pathlib import Path
from typing import Any

from mmicl.config import Section, merge, validate
from mmicl.errors import UserError
from mmicl.models.checkpoint import INFO, find_checkpoint, is_ours, read_info
from mmicl.models.config import ModelConfig
from mmicl.models.hub import fetch_base, fetch_folder
from mmicl.predict import Predictor


class Trust(Section):
    """Apart from a model's settings, so that nothing stored with a model can grant it."""

    trust_remote_code: bool = False
    """Let it run its own code."""


def check_local(name: str) -> Path | None:
    """The checkpoint that a local path stands for. Refuses a path that can be no hub name."""
    if is_endpoint(name):
        return None
    if is_ours(path := Path(name)):
        return find_checkpoint(path)
    local = path.is_absolute() or name.startswith(".") or len(path.parts) > 2 or path.exists()
    if local and not path.is_dir():
        raise UserError(f"{name} is not a folder. Give a run, an export or a hub model.")
    return None


def locate(name: str) -> Path | None:
    """The checkpoint that a name stands for, or nothing for a stock model. It needs no torch."""
    if checkpoint := check_local(name):
        return checkpoint
    folder = fetch_folder(name)
    return folder if (folder / INFO).is_file() else None


def is_endpoint(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def load_predictor(name: str, device: str, precision: str, settings: dict[str, Any]) -> Predictor:
    if is_endpoint(name):
        from mmicl.predictors.endpoint import EndpointConfig, EndpointPredictor

        return EndpointPredictor(name, validate(EndpointConfig, settings, "model"))
    checkpoint = locate(name)

    from mmicl.models.chat_tokens import Unsupported
    from mmicl.models.hardware import inference_hardware
    from mmicl.predictors import backbone, blip_vqa, stock

    hardware = inference_hardware(device, precision)
    own = {key: value for key, value in settings.items() if key in Trust.model_fields}
    remote_code = validate(Trust, own, "model").trust_remote_code
    settings = {key: value for key, value in settings.items() if key not in own}
    saved = read_info(checkpoint).model.model_dump() if checkpoint else {"pretrained": name}
    config = validate(ModelConfig, merge(saved, settings), "model")
    if not checkpoint and (base := fetch_base(name)).read().get("model_type") == "blip":
        return blip_vqa.BlipVqaPredictor(base, *hardware)
    if not checkpoint and (remote_code or config.family == "stock"):
        return stock.StockPredictor(config, *hardware, remote_code=remote_code)
    try:
        return backbone.BackbonePredictor.load(config, checkpoint, *hardware)
    except Unsupported:
        if checkpoint:
            raise
        return stock.StockPredictor(config, *hardware)
