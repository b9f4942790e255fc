"""How each record that an earlier release stored is read today. No stored file is rewritten.

These take and give plain data, so that every layer can call them. A field that was merely added
needs no migration: its default says what its absence meant. `identity` keeps stored work findable.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

Record = Mapping[str, Any]

_FIRST_FORMAT = "mic"
"""Every model's prompts were in this format, so none named it."""


def template(record: Record, builtin_kinds: Mapping[str, str]) -> dict[str, Any]:
    """An episode's template had no `kind`. Its text tells that of a built-in one."""
    text = record["text"]
    kind = "plain" if text == "{question} Answer:" else builtin_kinds.get(text)
    return {"kind": kind, **record}


def checkpoint_format(stored: str | None) -> str:
    """The prompt format of a checkpoint, which may name none."""
    return stored or _FIRST_FORMAT


def export_settings(stored: Record) -> dict[str, Any]:
    """An export left out the settings that were at their default, and two defaults have changed."""
    return {"format": _FIRST_FORMAT, "qformer_text": "none", **stored}


def lora_targets(stored: list[str]) -> list[str]:
    """The default was spelt as the names of layers, and is now their kind."""
    return ["query_value"] if stored == ["q", "v", "q_proj", "v_proj"] else stored


def recipe_kind(values: Record) -> str:
    """A recipe, and its folder's record, named no `kind`. Only a study had arms."""
    return str(values.get("kind") or ("study" if "arms" in values else "quickstart"))


def prediction_options(
    record: Record, options_in: Callable[[str, Sequence[str]], list[str]]
) -> list[str]:
    """Version 1 kept a prediction's options only in its text, where `options_in` finds them."""
    if record["version"] > 1:
        return list(record.get("options", ()))
    text = record.get("prompt") or record.get("question", "")
    return options_in(text, record.get("candidates", ()))


def suite_metric(line: Record, figures: Iterable[tuple[str, Any]]) -> str | None:
    """A suite's line did not name its metric. It is that of the run's `figures` which it shows."""
    return line.get("metric") or next((name for name, x in figures if x == line["ours"]), None)


def labels_journal(head: Record) -> tuple[dict[str, Any], list[str]]:
    """A journal's first line, and the table's digests, which version 1 kept there.

    They are now in a receipt, which a table with one of these digests is given.
    """
    rest = {key: value for key, value in head.items() if key != "written"}
    return rest, list(head.get("written", ()))
