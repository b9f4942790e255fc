"""Instruction wordings for each task, kept as YAML and checked when loaded."""

from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

from mmicl.episodes.kinds import KIND_OF_TASK, OPEN_TASKS, Kind
from mmicl.episodes.prompt import fallback_for, parse_template
from mmicl.episodes.records import Sample, Template
from mmicl.io.config import PRESETS, read_yaml
from mmicl.io.errors import UserError

Templates = Mapping[str, tuple[Template, ...]]

ASK_PLAINLY = Template("{question} Answer:", kind="plain")
_USUAL = {
    "caption": Template("Describe it in one sentence. Caption:", kind="caption"),
    "classification": Template("What is in {image}? Answer:", kind="label"),
    "video_caption": Template("Describe the clip in one sentence. Caption:"),
    "multiple_choice": Template("{question} {options} Answer:", kind="choice"),
    "statement": Template("{question} Is this true? Answer yes or no. Answer:", kind="statement"),
    "plain": ASK_PLAINLY,
    "vqa": Template("{question} Answer in a word or phrase. Answer:", kind="short"),
}


def usual_template(sample: Sample) -> Template:
    """The one wording in which a sample of its task is asked, outside training."""
    task = "multiple_choice" if sample.options else sample.task
    return fallback_for(sample) if task in OPEN_TASKS else _USUAL.get(task, _USUAL["vqa"])


def _fields(text: str) -> set[str]:
    return {field for _, field in parse_template(text) if field} & {"question", "options"}


def _extend(
    templates: dict[str, tuple[Template, ...]], path: Path, kinds: Mapping[str, Kind]
) -> None:
    if not path.is_file():
        raise UserError(f"The template file {path} does not exist.")
    for task, texts in read_yaml(path).items():
        if not isinstance(texts, list) or not texts:
            raise UserError(f"{path}: the task '{task}' must be a list of templates.")
        for number, text in enumerate(texts, 1):
            where = f"{path}: template {number} of '{task}'"
            if not isinstance(text, str):
                raise UserError(f"{where} is not text. Put it in quotes.")
            known = templates.get(task, ())
            try:
                fields = _fields(text)
            except ValueError as error:
                raise UserError(f"{where}: {error}.") from None
            if known and fields != (expected := _fields(known[0].text)):
                wanted = " and ".join(f"{{{name}}}" for name in sorted(expected)) or "neither"
                raise UserError(f"{where}: of {{question}} and {{options}}, it must use {wanted}.")
            templates[task] = (*known, Template(text, kind=kinds.get(task)))


@cache
def builtin_templates() -> Templates:
    templates: dict[str, tuple[Template, ...]] = {}
    _extend(templates, PRESETS / "templates.yaml", KIND_OF_TASK)
    return templates


def load_templates(files: Iterable[Path]) -> Templates:
    """The built-in templates, and those of users' files, which may also add tasks."""
    templates = dict(builtin_templates())
    for path in files:
        _extend(templates, path, kinds={})
    return templates
