"""The command that serves an export in vLLM. It was written from the source of `VERSION`."""

import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmicl.episodes.prompt import Prompt
from mmicl.io.errors import UserError
from mmicl.models.chat.backbone import Chat
from mmicl.models.chat.template import ChatTemplate
from mmicl.release.provenance import public_name, served_name

VERSION = "0.36"
_TILES = ("do_image_splitting", "size", "max_image_size")
_IMAGE_SETTINGS = {
    "idefics3": _TILES,
    "smolvlm": _TILES,
    "gemma3": ("do_pan_and_scan",),
    "gemma4": ("max_soft_tokens",),
    "gemma4_unified": ("max_soft_tokens",),
    "internvl": ("max_patches",),
    "llava": (),
    "llava_next": (),
    "mistral3": ("size",),
    "qwen2_vl": ("size",),
    "qwen2_5_vl": ("size",),
    "qwen3_vl": ("size",),
    "qwen3_vl_moe": ("size",),
    "qwen3_5": ("size",),
    "qwen3_5_moe": ("size",),
}
"""The types whose code in vLLM was read, and the image settings that mmicl changes for each."""
_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
"""What `--max-lora-rank` takes."""


def command(backbone: Chat, folder: Path, form: str) -> str:
    """To be run in the export's `folder`. Refuses, with the reason, what vLLM would run wrongly."""
    processor = backbone.tokens.processor
    kind, saved = processor.stock_config.model_type, processor.stock.image_processor.to_dict()
    _check(backbone, saved)
    names = (*_IMAGE_SETTINGS[kind], *backbone.config.processor)
    images = {name: saved[name] for name in names if saved.get(name) is not None}
    lines = (
        _adapter_lines(backbone, folder)
        if form == "adapter"
        else [[".", "--served-model-name", served_name(folder)]]
    )
    lines.append(["--host", "127.0.0.1", "--chat-template-content-format", "openai"])
    if images:
        lines.append(["--mm-processor-kwargs", json.dumps(images)])
    return "vllm serve " + " \\\n  ".join(map(shlex.join, lines))


def request_fields(template: ChatTemplate) -> dict[str, Any]:
    """What a chat request must hold beside OpenAI's fields, to be given our prompt."""
    more: dict[str, Any] = {"chat_template_kwargs": template.options} if template.options else {}
    has_start = bool(template.encode("", start=True))
    if has_start and template.needs_start(template.text(Prompt(("Question",)))):
        more["add_special_tokens"] = True
    return more


def _check(backbone: Chat, images: Mapping[str, Any]) -> None:
    stock = backbone.tokens.processor.stock_config
    if stock.model_type == "llava_onevision":
        raise UserError("It tiles every image, and this model has one tile for each of several.")
    if stock.model_type not in _IMAGE_SETTINGS:
        raise UserError(f"How it lays out the images of {stock.model_type} was not checked.")
    if _IMAGE_SETTINGS[stock.model_type] == _TILES:
        ours, theirs = images["max_image_size"]["longest_edge"], stock.vision_config.image_size
        if ours != theirs:
            raise UserError(f"It takes only tiles of {theirs} pixels, and these have {ours}.")
    if images.get("do_pan_and_scan"):
        raise UserError("It warns that its attention over Gemma's crops is a simplified one.")
    if backbone.tokens.template.ending:
        raise UserError("A chat request cannot close the reasoning that this template opens.")


def _adapter_lines(backbone: Chat, folder: Path) -> list[list[str]]:
    """vLLM reads only the LoRA weights of an adapter's folder."""
    adapter = json.loads((folder / "adapter_config.json").read_bytes())
    if adapter["modules_to_save"]:
        raise UserError("Its adapters cannot hold a trained projection. Export the full form.")
    if backbone.config.quantization:
        raise UserError("This adapter was trained over a 4-bit base. Export the full form.")
    if not (ranks := [rank for rank in _LORA_RANKS if rank >= adapter["r"]]):
        raise UserError(f"It takes no rank over {_LORA_RANKS[-1]}. Export the full form.")
    name = str(backbone.config.pretrained)
    pinned = [] if Path(name).is_dir() else ["--revision", backbone.tokens.processor.base.revision]
    return [
        [public_name(name), *pinned],
        ["--enable-lora", "--lora-modules", f"{served_name(folder)}=."],
        ["--max-lora-rank", str(ranks[0])],
        ["--chat-template", "chat_template.jinja", "--generation-config", "vllm"],
    ]
