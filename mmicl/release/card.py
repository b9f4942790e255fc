"""The model card, written from the run and its results."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from mmicl.episodes.fewshot import TERSE
from mmicl.episodes.prompt import Prompt, render
from mmicl.episodes.records import Episode, ImageRef, Sample
from mmicl.episodes.templates import builtin_templates
from mmicl.errors import UserError
from mmicl.io.files import Folder
from mmicl.io.pages import markdown_text
from mmicl.io.results import RESULTS, read_results, subject
from mmicl.models import checkpoint as stored
from mmicl.models import quantization
from mmicl.models.backbone import Backbone
from mmicl.models.blip.instructblip import InstructBlip
from mmicl.models.chat.backbone import Chat
from mmicl.models.config import ModelConfig
from mmicl.models.hub import fetch_folder
from mmicl.training.job import RUN_FORMAT, RUN_INFO


def public_name(name: str) -> str:
    """A hub name as it is, and of a local folder only its own name."""
    return Path(name).resolve().name if Path(name).is_dir() else name


def model_card(
    backbone: Backbone, source: Path | ModelConfig, form: str, results: Sequence[Path]
) -> str:
    config, tokens = backbone.config, backbone.tokens
    checkpoint = stored.find_checkpoint(source) if isinstance(source, Path) else None
    weights = stored.read_info(checkpoint).fingerprint if checkpoint else ""
    made_up = bool(checkpoint and stored.read_info(checkpoint).made_up_labels)
    if isinstance(source, Path) and (source / stored.RECIPE_INFO).is_file():
        own = [source / name for name in stored.read_recipe(source)["results"]]
        results = [*(folder for folder in own if (folder / RESULTS).is_file()), *results]
    causal, around = (
        not backbone.language_model.config.is_encoder_decoder,
        tokens.prompt_ids(Prompt(())),
    )
    values = {
        "form": form,
        "bases": [(public_name(name), _licence(name)) for name in config.sources() if checkpoint],
        "hub_bases": [name for name in config.sources() if not Path(name).is_dir()],
        "stages": list(_stages(checkpoint))[::-1] if checkpoint else [],
        "results": [found for folder in results for found in _results(folder, weights)],
        "config": config,
        "slots": tokens.slots,
        "blip": isinstance(backbone, InstructBlip) and backbone.stock_class,
        "chat": isinstance(backbone, Chat) and _chat_example(backbone, made_up=made_up),
        "causal": causal,
        "start": around * causal,
        "end": around * (not causal),
        "space": tokens.tokenizer.convert_tokens_to_ids(["▁"] * config.space_before_proxy),
        "stop_ids": sorted(tokens.stop_ids),
    }
    environment = Environment(
        loader=PackageLoader("mmicl.release", "."), undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters["text"] = markdown_text
    return environment.get_template("card.md.jinja").render(values) + "\n"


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
    return {
        "turns": [ascii(turn).replace("`", "\\x60") for turn in template.messages(prompt)],
        "thinking": "".join(f", {key}={value}" for key, value in template.options.items()),
        "ending": f" + {template.ending!r}" * bool(template.ending),
        "quantization": bits,
        "options": "".join(
            [", dtype=torch.float32", *options, ", quantization_config=bits" * bool(bits)]
        ),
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


def _stages(checkpoint: Path) -> Iterator[dict[str, Any]]:
    """A run's record, and then those of the runs that it started from, where they still are."""
    seen = set()
    while (run := checkpoint.resolve().parent.parent) not in seen and (run / RUN_INFO).is_file():
        seen.add(run)
        record = Folder(run).read_record(RUN_INFO, RUN_FORMAT)
        yield record | {"step": stored.read_info(checkpoint).step}
        try:
            checkpoint = stored.find_checkpoint(Path(record["config"]["init"] or checkpoint))
        except UserError:
            return


def _results(folder: Path, weights: str) -> list[dict[str, Any]]:
    """Of an evaluation or an audit, or of each run of a suite."""
    found = read_results(folder)
    if found["kind"] == "suite":
        return [_results(folder / run, weights)[0] | {"subject": run} for run in found["runs"]]
    if "benchmark" not in found:
        raise UserError(f"{folder} holds no evaluation, suite or audit of one model.")
    if weights not in found.get("trained_weights", [weights]):
        raise UserError(f"{folder} holds the results of another model, so not of this card's.")
    trials = found.get("trials") or [found | {"name": found["trial"]}]
    return [{"verdict_text": ""} | found | {"trials": trials, "subject": subject(found)}]
