"""From what follows `mmicl build` to its settings: a config, a preset, or data to be recognised."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from mmicl.config import (
    YAML_SUFFIXES,
    merge,
    parse_overrides,
    preset_names,
    resolve,
    suggest,
    validate,
)
from mmicl.errors import UserError, note
from mmicl.io.text import assuming
from mmicl.layouts import find_layout, recognition
from mmicl.layouts.episode_shards import tar_kind
from mmicl.layouts.recognition import Found
from mmicl_data.config import DataConfig, SourceConfig, absolute


def recognise(given: str, columns: Collection[str] = ()) -> Found:
    """The layout of a file or folder, for those that need no `kind=`."""
    if Path(given).exists():
        return recognition.recognise(Path(given), columns)
    if given.endswith(".tar"):  # A URL, or a pattern.
        return Found(tar_kind(given))
    raise UserError(
        f"{given} does not exist. Give a folder, a table, a config or a preset "
        f"({', '.join(preset_names('data'))}); for a data set on the hub, add kind=datasets."
    )


def load_data_config(given: str, overrides: Iterable[str] = ()) -> DataConfig:
    changes, path = parse_overrides(overrides), Path(given)
    is_preset = given in preset_names("data") and not path.exists()
    if not is_preset and path.suffix.lower() not in YAML_SUFFIXES:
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
    if not (kind := str(changes.get("kind") or "")):
        columns = changes.get("columns")
        with assuming(changes.get("encoding")):
            found = recognise(given, columns if isinstance(columns, dict) else ())
        note(f"Reading {given} as {found}.")
        kind = found.kind
    own = SourceConfig.model_fields.keys() - {"layout"} | find_layout(kind).model_fields.keys()
    shared = DataConfig.model_fields.keys() - {"sources", "root"}
    for key in sorted(changes.keys() - own - shared):
        raise UserError(f"settings: unknown key '{key}'. {suggest(key, own | shared)}")
    source = {"kind": kind, "path": given} | {k: v for k, v in changes.items() if k in own}
    return {"sources": {kind: source}} | {k: v for k, v in changes.items() if k not in own}
