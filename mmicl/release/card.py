"""The model card, written from the run and its results."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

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
from mmicl.release import gguf, vllm
from mmicl.release.portable import older_obstacle
from mmicl.release.provenance import Provenance, public_name, served_name
from mmicl.release.templates import render_card
from mmicl.release.ways import ExportedWay

_ASKING = ("answer_by", "max_new_tokens", "letters", "calibrate", "abstain", "limit", "seed")
_ORIGIN = {"pretrained", "assemble", "family", "max_target_tokens"}


def model_card(
    backbone: Backbone, provenance: Provenance, form: str, folder: Path, way: ExportedWay | None
) -> str:
    """`folder` holds the rest of the export already."""
    config, tokens, trainings = backbone.config, backbone.tokens, provenance.trainings
    made_up = bool(trainings) and trainings[-1].info.made_up_labels
    episode = way.sample_episode() if way and isinstance(backbone, Chat) else _labelling(made_up)
    samples = (*episode.demonstrations, episode.query)
    causal = not backbone.language_model.config.is_encoder_decoder
    around = tokens.prompt_ids(Prompt(()))
    values = {
        "form": form,
        "bases": [
            (public_name(name), _licence(name)) for name in config.sources() if trainings or way
        ],
        "hub_bases": [name for name in config.sources() if not Path(name).is_dir()],
        "trainings": trainings,
        "results": [
            each | {"asked_with": _asked_with(each, config)} for each in provenance.results
        ],
        "config": config,
        "slots": tokens.slots,
        "blip": isinstance(backbone, InstructBlip) and backbone.stock_class,
        "chat": isinstance(backbone, Chat) and _chat_example(backbone, episode),
        "causal": causal,
        "start": around if causal else [],
        "end": [] if causal else around,
        "space": tokens.tokenizer.convert_tokens_to_ids(["▁"] if config.space_before_proxy else []),
        "stop_ids": sorted(tokens.stop_ids),
        "files": [sample.images[0].hash for sample in samples],
        "way": way and way.facts(),
        "reply_tokens": way.way.reply_tokens if way else 8,
        "older_obstacle": _older_obstacle(backbone, folder),
        "engines": _engines(backbone, folder, form),
        "vllm_version": vllm.VERSION,
        "served_name": served_name(folder),
        "has_gguf": gguf.is_gguf(folder),
        "llama_cpp": _llama_cpp_layout(backbone),
    }
    return render_card("card.md.jinja", values)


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


def _labelling(made_up: bool) -> Episode:
    """As `classify` asks. Its images are file names."""
    labels = ("lamp", "river", "") if made_up else ("cat", "dog", "")
    first, second, query = (
        Sample(label, "classification", (ImageRef(file),), answers=(label,))
        for label, file in zip(labels, ("a.jpg", "b.jpg", "query.jpg"), strict=True)
    )
    wording = TERSE if made_up else builtin_templates()["classification"][0]
    return Episode(query, (first, second), wording)


def _chat_example(backbone: Chat, episode: Episode) -> dict[str, Any]:
    """The parts of a stock program that asks a chat model."""
    processor, template = backbone.tokens.processor, backbone.tokens.template
    prompt = render(episode, backbone.config.prompt_format)
    bits = backbone.config.quantization and quantization.settings(processor.stock_config)
    options = [f", {key}={value!r}" for key, value in processor.model_changes.items()]
    if bits:
        options.append(", quantization_config=bits")
    return {
        "extra_body": vllm.request_fields(template),
        "turns": template.messages(prompt),
        "thinking": "".join(f", {key}={value}" for key, value in template.options.items()),
        "ending": f" + {template.ending!r}" if template.ending else "",
        "has_video": processor.has_video,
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
