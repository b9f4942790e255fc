"""The model card, written from the run and its results."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from mmicl.episodes.fewshot import TERSE
from mmicl.episodes.prompt import Prompt, render
from mmicl.episodes.records import Episode, ImageRef, Sample
from mmicl.episodes.templates import builtin_templates
from mmicl.io.errors import UserError, note
from mmicl.models import quantization
from mmicl.models.backbone import Backbone
from mmicl.models.blip.instructblip import InstructBlip
from mmicl.models.chat.backbone import Chat
from mmicl.models.config import ModelConfig
from mmicl.models.hub import fetch_folder
from mmicl.outputs.pages import markdown_text
from mmicl.release import gguf, vllm
from mmicl.release.portable import older_obstacle
from mmicl.release.provenance import Provenance, public_name, served_name

_ASKING = ("answer_by", "max_new_tokens", "letters", "calibrate", "abstain", "limit", "seed")
_ORIGIN = {"pretrained", "assemble", "family", "max_target_tokens"}


def model_card(backbone: Backbone, provenance: Provenance, form: str, folder: Path) -> str:
    """`folder` holds the rest of the export already."""
    config, tokens, trainings = backbone.config, backbone.tokens, provenance.trainings
    made_up = bool(trainings) and trainings[-1].info.made_up_labels
    causal = not backbone.language_model.config.is_encoder_decoder
    around = tokens.prompt_ids(Prompt(()))
    values = {
        "form": form,
        "bases": [(public_name(name), _licence(name)) for name in config.sources() if trainings],
        "hub_bases": [name for name in config.sources() if not Path(name).is_dir()],
        "trainings": trainings,
        "results": [
            each | {"asked_with": _asked_with(each, config)} for each in provenance.results
        ],
        "config": config,
        "slots": tokens.slots,
        "blip": isinstance(backbone, InstructBlip) and backbone.stock_class,
        "chat": isinstance(backbone, Chat) and _chat_example(backbone, made_up=made_up),
        "causal": causal,
        "start": around if causal else [],
        "end": [] if causal else around,
        "space": tokens.tokenizer.convert_tokens_to_ids(["▁"] if config.space_before_proxy else []),
        "stop_ids": sorted(tokens.stop_ids),
        "files": ["a.jpg", "b.jpg", "query.jpg"],
        "older_obstacle": _older_obstacle(backbone, folder),
        "engines": _engines(backbone, folder, form),
        "vllm_version": vllm.VERSION,
        "served_name": served_name(folder),
        "has_gguf": gguf.is_gguf(folder),
        "llama_cpp": _llama_cpp_layout(backbone),
    }
    environment = Environment(
        loader=PackageLoader("mmicl.release", "."), undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters["text"] = markdown_text
    return environment.get_template("card.md.jinja").render(values) + "\n"


def _llama_cpp_layout(backbone: Backbone) -> gguf.Layout | None:
    with suppress(UserError):
        return gguf.layout_of(backbone)
    return None


def _older_obstacle(backbone: Backbone, folder: Path) -> str:
    if (folder / "config.json").is_file():
        return older_obstacle(json.loads((folder / "config.json").read_bytes()))
    if isinstance(backbone, Chat):
        return older_obstacle(backbone.tokens.processor.stock_config.to_dict(), is_whole=False)
    return ""


def _engines(backbone: Backbone, folder: Path, form: str) -> dict[str, dict[str, str]]:
    """For each engine, its `command` or the `reason` why it gets none."""
    if form == "small" or not isinstance(backbone, Chat):
        return {}
    commands: dict[str, Callable[[], str]] = {
        "vLLM": lambda: vllm.command(backbone, folder, form),
        "llama.cpp": lambda: gguf.command(backbone, folder, form),
    }
    engines = {}
    for engine, command in commands.items():
        try:
            engines[engine] = {"command": command()}
        except UserError as error:
            engines[engine] = {"reason": str(error)}
            note(f"The card gives no command for {engine}. {error}")
    return engines


def _chat_example(backbone: Chat, *, made_up: bool) -> dict[str, Any]:
    """The parts of a stock program that asks a chat model as `classify` does."""
    processor, template = backbone.tokens.processor, backbone.tokens.template
    cat, dog, query = (
        Sample(name, "classification", (ImageRef(name),), answers=(name,))
        for name in (*(("lamp", "river") if made_up else ("cat", "dog")), "")
    )
    wording = TERSE if made_up else builtin_templates()["classification"][0]
    prompt = render(Episode(query, (cat, dog), wording), backbone.config.prompt_format)
    bits = backbone.config.quantization and quantization.settings(processor.stock_config)
    options = [f", {key}={value!r}" for key, value in processor.model_changes.items()]
    if bits:
        options.append(", quantization_config=bits")
    return {
        "extra_body": vllm.request_fields(template),
        "turns": [ascii(turn).replace("`", "\\x60") for turn in template.messages(prompt)],
        "thinking": "".join(f", {key}={value}" for key, value in template.options.items()),
        "ending": f" + {template.ending!r}" if template.ending else "",
        "quantization": bits,
        "options": "".join([", dtype=torch.float32", *options]),
        "varies": backbone.tokens.varies,
    }


def _licence(name: str) -> str:
    """What the base's own card declares."""
    with suppress(UserError, OSError):
        text = (fetch_folder(name, patterns=["README.md"]) / "README.md").read_text(
            errors="replace"
        )
        if match := re.search(r"^license: *(\S+)", text, re.MULTILINE):
            return match[1]
    return "see its own card"


def _asked_with(results: Mapping[str, Any], config: ModelConfig) -> str:
    """As `key=value`: how some figures were asked for, and how the model differed from this one."""
    shown = {key: value for key in _ASKING if (value := results["settings"].get(key))}
    ran = results.get("model_settings", {})
    if "precision" in ran:
        shown["precision"] = ran["precision"]
    own = config.model_dump(mode="json", exclude=_ORIGIN)
    own["format"] = "chat" if config.prompt_format.turns else "mic"
    for key, value in own.items():
        if key in ran and ran[key] != value and ran[key] is not None:
            shown[f"model.{key}"] = ran[key]
    words = {key: v if isinstance(v, str) else json.dumps(v) for key, v in shown.items()}
    return " ".join(f"{key}={word}" for key, word in words.items())
