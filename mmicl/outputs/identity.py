"""What identifies stored work: the fields of each record that count, and how they are spelt.

Builds, saved answers and output folders are found again by a digest of these spellings, so they
never change. A field that is not listed here counts only where it differs from its default: a new
field therefore leaves all stored work as it is.
"""

from collections.abc import Iterable, Mapping
from dataclasses import MISSING, Field, fields, is_dataclass
from functools import cache
from typing import Any

from pydantic import BaseModel

from mmicl.io.files import fingerprint

_ALWAYS: Mapping[str, str] = {
    "ImageRef": "hash parent box frame",
    "Sample": "id task images question answers options category group links",
    "Template": "text after_image after_answer",
    "Episode": "query demonstrations template labels declarations source",
    "Question": "episode candidates part repeat",
    "Image": "hash",
    "Proxy": "number",
    "Role": "name",
    "Turn": "role text",
    "Prompt": "segments target",
    "Lora": "rank alpha dropout targets",
    "Assembly": "vision language vision_config language_config qformer_config queries seed",
    "ModelConfig": "pretrained assemble family lora image_size image_mean image_std processor "
    "slot_id proxies space_before_proxy qformer_text max_tokens max_images max_target_tokens",
    "CheckpointInfo": "format version model revisions tensors fingerprint step total_steps "
    "trained_classes made_up_labels validation_loss",
}


def spell(value: Any) -> str:
    """A record, or a list or tuple of records, as the text that its digest is taken of."""
    if isinstance(value, list):
        return f"[{', '.join(map(spell, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(spell, value))}{',' if len(value) == 1 else ''})"
    if not is_dataclass(value):
        return repr(value)
    kind: Any = type(value)
    always, later = _fields(kind)
    names = [*always, *(name for name, default in later if getattr(value, name) != default)]
    return f"{kind.__name__}({', '.join(f'{n}={spell(getattr(value, n))}' for n in names)})"


def of_templates(templates: Iterable[Iterable[Any]]) -> str:
    """The digest of each task's templates."""
    return fingerprint([[spell(template) for template in task] for task in templates])


def of_settings(settings: BaseModel) -> str:
    """The digest of a model's settings, or of a checkpoint's record."""
    return fingerprint(counted(settings))


def of_model(config: BaseModel) -> dict[str, Any]:
    """The settings that decide a model's answers, wherever its weights lie."""
    settings = config.model_dump(exclude={"pretrained", "max_target_tokens"}, exclude_defaults=True)
    return {key: value for key, value in settings.items() if (key, value) != ("format", "mic")}


def counted(settings: BaseModel) -> dict[str, Any]:
    """The settings that always count, and the others that are not at their default."""
    later, values = later_settings(settings), settings.model_dump(mode="json")
    always = _ALWAYS.get(type(settings).__name__, "").split()
    return {
        name: counted(item) if type(item).__name__ in _ALWAYS else values[name]
        for name, item in settings
        if name in always or name in later
    }


def later_settings(settings: BaseModel) -> list[str]:
    """The settings that count only because they are not at their default."""
    always = _ALWAYS.get(type(settings).__name__, "").split()
    known = type(settings).model_fields
    return [
        name
        for name, item in settings
        if name not in always and item != known[name].get_default(call_default_factory=True)
    ]


@cache
def _fields(kind: type) -> tuple[list[str], list[tuple[str, Any]]]:
    """The fields that always count, and the others that are compared, with their defaults."""
    listed = (_ALWAYS[base.__name__] for base in kind.__mro__ if base.__name__ in _ALWAYS)
    always = next(listed, "").split()
    later = (f for f in fields(kind) if f.name not in always and f.compare)
    return always, [(f.name, _default(f)) for f in later]


def _default(field: Field[Any]) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()
