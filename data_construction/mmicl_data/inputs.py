"""From what follows `mmicl build` to its settings: a config, a preset, or data to be recognised."""

import re
from collections.abc import Iterable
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
from mmicl.errors import UserError
from mmicl.jsonfiles import open_bytes
from mmicl.layouts import find_layout
from mmicl.layouts.hugging_face import FOLDER_SIGNS
from mmicl.tables import table_suffix
from mmicl_data.config import DataConfig, SourceConfig, absolute

_FOLDER_SIGNS = {
    "coco": ("annotations/captions_*.json",),
    "datasets": FOLDER_SIGNS,
    "webdataset": ("*.tar",),
}
_JSON_SIGNS = {
    "mic": r'"input_(text|image)"\s*:',
    "conversations": r'"(conversations|messages)"\s*:\s*\[',
    "coco": r'^\W*(info|licenses)"\s*:|"images"\s*:\s*\[\s*\{[^}]*"file_name"'
    r'|"annotations"\s*:\s*\[',
}


def recognise(given: str) -> str:
    """The layout of a file or folder, for those that need no `kind=`."""
    path = Path(given)
    if path.is_dir():
        if (path / "manifest.json").exists() and any(path.glob("episodes-*.tar")):
            raise UserError(f"{path} is already a built data set.")
        signs = (kind for kind, globs in _FOLDER_SIGNS.items() for g in globs if any(path.glob(g)))
        return next(signs, "class_folders")
    if given.endswith(".tar"):
        return "webdataset"
    if not path.is_file():
        raise UserError(
            f"{given} does not exist. Give a folder, a table, a config or a preset "
            f"({', '.join(preset_names('data'))}); for a data set on the hub, add kind=datasets."
        )
    if table_suffix(path) in (".json", ".jsonl"):
        with open_bytes(path) as stream:
            start = stream.read(1 << 16).decode(errors="replace")
        if not re.search(r'"answers?"\s*:', start, re.IGNORECASE):
            return next((k for k, sign in _JSON_SIGNS.items() if re.search(sign, start)), "table")
    return "table"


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
    kind = str(changes.get("kind") or recognise(given))
    own = SourceConfig.model_fields.keys() - {"layout"} | find_layout(kind).model_fields.keys()
    shared = DataConfig.model_fields.keys() - {"sources", "root"}
    for key in sorted(changes.keys() - own - shared):
        raise UserError(f"settings: unknown key '{key}'. {suggest(key, own | shared)}")
    source = {"kind": kind, "path": given} | {k: v for k, v in changes.items() if k in own}
    return {"sources": {kind: source}} | {k: v for k, v in changes.items() if k not in own}
