"""The images to label: files, folders and tables, with their true labels where those are given."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from mmicl.classifier.examples import AnyImage, group_of, image_of, resolve_shared
from mmicl.io.config import suggest
from mmicl.io.errors import UserError
from mmicl.io.ledger import Ledger
from mmicl.io.tables import TABLE_SUFFIXES, NoHeader, column_key, table_suffix
from mmicl.io.text import one_form, text_of
from mmicl.layouts.folders.class_folders import classes_of, find_images
from mmicl.layouts.labelling import label_matcher
from mmicl.layouts.rows import BadRow, Row, at_place
from mmicl.layouts.source import Source
from mmicl.layouts.splits import folder_split
from mmicl.layouts.tables.table import Table


@dataclass(frozen=True)
class Query:
    name: str
    """As the user wrote it."""
    image: AnyImage | None
    truth: str = ""
    error: str = ""
    """Why it has no image."""
    group: str = ""


def read_queries(path: Path, labels: Collection[str], reader: Mapping[str, Any]) -> list[Query]:
    """`labels` are the examples'. `reader` has the settings that all of the inputs share."""
    if not (source := source_of(path, reader)):
        return [Query(str(path), path, _label_of(path.absolute().parent, labels))]
    if source.kind == "table":
        queries = _in_rows(_with_label_column(source, labels))
    elif path.is_dir() and source.kind not in ("voc", "yolo", "datasets"):
        queries = _in_folder(source, labels)
    else:
        queries = _in_rows(source)
    if not queries:
        raise UserError(f"{path} has no images.")
    match = label_matcher(labels)
    return [replace(query, truth=match(query.truth)) for query in queries]


def source_of(path: Path, reader: Mapping[str, Any]) -> Source | None:
    """What a path of queries is, unless it is one image's."""
    if not path.exists():
        raise UserError(f"{path} does not exist. Give image files, folders or a table.")
    if re.search("[\ud800-\udfff]", str(path)):
        raise UserError(f"The name of {bytes(path)!r} is not UTF-8. Rename it.")
    if not _is_source(path):
        return None
    return resolve_shared(path, {k: v for k, v in reader.items() if k != "kind"})


def known_label(label: str, labels: Collection[str]) -> str:
    """A true label as the examples spell it, if they have it."""
    return label if label in labels or not label else label_matcher(labels)(label)


def check_reader(reader: Mapping[str, Any], paths: Iterable[str | Path]) -> None:
    """Refuse a setting of the reader that none of the examples and inputs uses."""
    if not reader:
        return
    sources = [resolve_shared(path, reader) for path in map(Path, paths) if _is_source(path)]
    for name in ("images", "sheet", "columns"):
        if reader.get(name) and not any(name in source.settings for source in sources):
            raise UserError(f"{name}= has no effect: no table among the inputs takes it.")
    for name, key in reader.get("columns", {}).items():
        tables = [_first_cells(source) for source in sources if "columns" in source.settings]
        keys = set(chain.from_iterable(chain.from_iterable(tables)))
        if all(tables) and column_key(key) not in keys:
            raise UserError(f"columns.{name}: no input has a column '{key}'. {suggest(key, keys)}")


def _is_source(path: Path) -> bool:
    return path.is_dir() or table_suffix(path) in (*TABLE_SUFFIXES, ".yaml", ".yml")


def _first_cells(source: Source) -> list[dict[str, Any]]:
    """Of a source that is one table. Any other's reader checks its columns itself."""
    table = source.reader(unlabelled=True) if source.kind == "table" else None
    return table.first_cells(Path(source.path), table.sheet) if isinstance(table, Table) else []


def _with_label_column(source: Source, labels: Collection[str]) -> Source:
    """A table of queries need not have the examples' columns, nor call its labels as they do."""
    rows = _first_cells(source)
    keys = dict.fromkeys(chain.from_iterable(rows))
    given = source.settings.get("columns", {})
    columns = {name: key for name, key in given.items() if column_key(key) in keys}
    if "answer" not in columns and keys.keys().isdisjoint(("answer", "answers", "label")):
        match = label_matcher(labels)
        for key in keys.keys() - {"id", "image", "index", *columns.values()}:
            cells = [row.get(key) for row in rows]
            texts = {text_of(c) for c in cells if not isinstance(c, dict | list | bytes)} - {""}
            if len(keys) == 2 and texts and all(match(text) in labels for text in texts):
                columns["answer"] = key
    return replace(source, settings={**source.settings, "columns": columns})


def _in_rows(source: Source) -> list[Query]:
    optional = {"unlabelled": True} if source.takes("unlabelled") else {}
    return [*_as_queries(source.labelled(unanswered=True, **optional).rows())]


def _as_queries(rows: Iterable[Row | BadRow]) -> Iterator[Query]:
    for row in rows:
        if isinstance(row, Row):
            truth = row.answers[0] if row.answers else ""
            yield Query(row.id, image_of(row.pictures[0]), truth, group=group_of(row))
        elif row.fault:
            yield Query(row.where, None, error=at_place(row.where, row.reason))


def _in_folder(source: Source, labels: Collection[str]) -> list[Query]:
    """Every image file, with the label that a table beside it gives, or else its folder."""
    root = Path(source.path)
    paths, ledger = find_images(root), Ledger()
    if not paths:
        return _in_rows(source) if source.kind != "class_folders" or source.refusal else []
    by_folder, by_file = _folder_labels(root, {path.parent for path in paths}, labels), {}
    if source.kind == "imagefolder":
        try:
            rows = source.labelled(unanswered=True).rows(ledger)
            by_file = {query.image: query for query in _as_queries(rows)}
        except NoHeader:  # Its tables hold something else.
            pass
    else:
        for path in paths:
            ledger.use(path)
        ledger.check_folder(root)
        ledger.tell(root)
    listed = ((path, by_file.get(path) or Query("", path)) for path in paths)
    return [
        replace(query, name=str(path), truth=query.truth or by_folder[path.parent])
        for path, query in listed
    ]


def _folder_labels(root: Path, folders: set[Path], labels: Collection[str]) -> dict[Path, str]:
    """Beside folders that are named after labels, any other is a class that the examples lack."""
    match = label_matcher(labels)
    named = {folder: match(name) for folder, (name, _) in classes_of(root, folders).items()}
    truths = {
        folder: named[folder]
        if named.get(folder) in labels
        else _label_of(folder.absolute(), labels)
        for folder in folders
    }
    # The class's own folder: in cat/test, that is cat.
    own = {f: f.parent if folder_split(f.name) and truths[f] != f.name else f for f in folders}
    parents = {own[f].parent for f in folders if truths[f] and own[f] != root}
    return {
        f: truths[f] or (one_form(own[f].name) if own[f].parent in parents else "") for f in folders
    }


def _label_of(folder: Path, labels: Collection[str]) -> str:
    """The label that a folder's path ends in, before any split. Nested classes' hold slashes."""
    for parts in (folder.parts, folder.parts[:-1] if folder_split(folder.name) else ()):
        for start in range(len(parts)):
            if (ending := one_form("/".join(parts[start:]))) in labels:
                return ending
    name = known_label(one_form(folder.name), labels)
    return name if name in labels else ""
