"""From what follows `mmicl build` to its settings: a config, a preset, or data to be recognised."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mmicl.io.config import (
    YAML_SUFFIXES,
    merge,
    parse_overrides,
    preset_names,
    resolve,
    suggest,
    validate,
)
from mmicl.io.errors import UserError, note
from mmicl.layouts import find_layout
from mmicl.layouts.folders.yolo import yolo_settings
from mmicl.layouts.source import Source
from mmicl_data.build.config import DataConfig, SourceConfig, absolute


def load_data_config(given: str, overrides: Iterable[str] = ()) -> DataConfig:
    changes, path = parse_overrides(overrides), Path(given)
    is_preset = given in preset_names("data") and not path.exists()
    if not is_preset and (path.suffix.lower() not in YAML_SUFFIXES or yolo_settings(path)):
        return validate(DataConfig, _single_source(given, changes), "settings")
    values = resolve(given, "data")
    if not is_preset:
        values["root"] = str(path.parent / Path(str(values.get("root") or "")).expanduser())
    for key in changes.keys() & {"exclude", "templates"}:  # Typed in the shell, so relative to it.
        items = changes[key] if isinstance(changes[key], list) else [changes[key]]
        changes[key] = [absolute(Path(), item) for item in items if item]
    return validate(DataConfig, merge(values, changes), given)


def _single_source(given: str, changes: dict[str, Any]) -> dict[str, Any]:
    """With one source, its keys need no `sources.NAME.` before them."""
    if not changes.get("kind") and not Path(given).exists() and not given.endswith(".tar"):
        raise UserError(
            f"{given} does not exist. Give a folder, a table, a config or a preset "
            f"({', '.join(preset_names('data'))}); for a data set on the hub, add kind=datasets."
        )
    kind = (resolved := Source.resolve(given, changes)).kind
    if resolved.refusal:
        raise UserError(resolved.refusal)
    if not changes.get("kind"):
        note(f"Reading {given} as {resolved}.")
    own = SourceConfig.model_fields.keys() - {"layout"} | find_layout(kind).model_fields.keys()
    shared = DataConfig.model_fields.keys() - {"sources", "root"}
    for key in sorted(changes.keys() - own - shared):
        raise UserError(f"settings: unknown key '{key}'. {suggest(key, own | shared)}")
    source = {"kind": kind, "path": given} | {k: v for k, v in changes.items() if k in own}
    return {"sources": {kind: source}} | {k: v for k, v in changes.items() if k not in own}
