"""The kinds of answer that a template asks for. A chat model has its own phrase for each."""

from collections.abc import Mapping
from functools import cache
from typing import Literal

from mmicl.io.config import PRESETS, read_yaml

Kind = Literal[
    "choice", "yes_no", "statement", "short", "caption", "label", "plain", "long", "list", "fields"
]

OPEN_TASKS: Mapping[str, Kind] = {"long_text": "long", "list": "list", "fields": "fields"}
"""Tasks whose demonstrations or question say what is wanted, so that no phrase is added."""

KIND_OF_TASK: Mapping[str, Kind] = {
    "vqa": "short",
    "knowledge_vqa": "short",
    "text_vqa": "short",
    "video_qa": "short",
    "multiple_choice": "choice",
    "statement": "statement",
    "caption": "caption",
    "classification": "label",
    "dialogue": "plain",
    **OPEN_TASKS,
}
"""Of the built-in templates. Those of other tasks keep their wording for every model."""


@cache
def builtin_kinds() -> Mapping[str, Kind]:
    """The kind of each built-in template that has one, by its text."""
    templates = read_yaml(PRESETS / "templates.yaml")
    return {text: kind for task, kind in KIND_OF_TASK.items() for text in templates[task]}
