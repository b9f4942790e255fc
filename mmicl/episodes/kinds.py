"""The kinds of answer that a template asks for. A chat model has its own phrase for each."""

from collections.abc import Mapping
from functools import cache
from typing import Literal

from mmicl.io.config import PRESETS, read_yaml

Kind = Literal["choice", "yes_no", "statement", "short", "caption", "label", "plain"]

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
}
"""Of the built-in templates. Those of other tasks keep their wording for every model."""


@cache
def _kinds_by_text() -> Mapping[str, Kind]:
    templates = read_yaml(PRESETS / "templates.yaml")
    kinds = {text: kind for task, kind in KIND_OF_TASK.items() for text in templates[task]}
    return kinds | {"{question} Answer:": "plain"}


def kind_of_stored(text: str) -> Kind | None:
    """The kind of a template that was stored without one, which only its text tells."""
    return _kinds_by_text().get(text)
