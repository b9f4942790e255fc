"""The images to label: files, folders and tables, with their true labels where those are given."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmicl.config import validate
from mmicl.errors import UserError
from mmicl.io.images import ImageInput
from mmicl.io.ledger import Ledger
from mmicl.io.tables import TABLE_SUFFIXES, TableRow, column_key, read_table, table_suffix
from mmicl.io.text import assuming, one_form, text_of
from mmicl.layouts.class_folders import find_images
from mmicl.layouts.classes import as_written
from mmicl.layouts.columns import IMAGE_NAMES, LABEL_NAMES
from mmicl.layouts.own_files import is_base64_image, is_name
from mmicl.layouts.rows import BadRow
from mmicl.layouts.table import Table

_IMAGE_FOLDERS = ("images", "image", "img", "imgs")


@dataclass(frozen=True)
class Query:
    name: str
    """As the user wrote it."""
    image: ImageInput | None
    truth: str = ""
    error: str = ""
    """Why it has no image."""


def read_queries(path: Path, labels: Collection[str], reader: Mapping[str, Any]) -> list[Query]:
    """`labels` are the examples', by which class folders are known. `reader` is for tables."""
    if not path.exists():
        raise UserError(f"{path} does not exist. Give image files, folders or a table.")
    if re.search("[\ud800-\udfff]", str(path)):
        raise UserError(f"The name of {bytes(path)!r} is not UTF-8. Rename it.")
    if path.is_dir():
        found = _in_folder(path, labels) or [*_in_data_set(path)]
    elif table_suffix(path) in TABLE_SUFFIXES:
        found = _in_table(validate(Table, {"path": str(path), **reader}))
    else:
        found = [Query(str(path), path, _label_of(path.absolute().parent, labels))]
    if not found:
        raise UserError(f"{path} has no images.")
    return found


def _label_of(folder: Path, labels: Collection[str]) -> str:
    """The label that a folder's path ends in. Labels of nested classes hold slashes."""
    endings = (one_form("/".join(folder.parts[n:])) for n in range(len(folder.parts)))
    return next((ending for ending in endings if ending in labels), "")


def _in_folder(root: Path, labels: Collection[str]) -> list[Query]:
    """Beside folders that are named after labels, any other is a class that the examples lack."""
    paths, ledger = find_images(root), Ledger()
    truths = {folder: _label_of(folder.absolute(), labels) for folder in {p.parent for p in paths}}
    parents = {folder.parent for folder, truth in truths.items() if truth and folder != root}
    for folder in truths:
        truths[folder] = truths[folder] or one_form(folder.name) * (folder.parent in parents)
    for path in paths:
        ledger.use(path)
    if paths:
        ledger.check_folder(root)
        ledger.tell(root)
    return [Query(str(path), path, truths[path.parent]) for path in paths]


def _in_data_set(root: Path) -> Iterator[Query]:
    """A folder whose images are inside Arrow or Parquet files."""
    if any(root.rglob("*.arrow")) or any(root.rglob("*.parquet")):
        for row in as_written(root).rows():
            if isinstance(row, BadRow):
                yield Query(row.where, None, error=row.reason)
            else:
                yield Query(row.where, row.pictures[0].content, "".join(row.answers[:1]))


def _in_table(table: Table) -> list[Query]:
    """A table needs a column of images. One of labels may be there, and may have gaps."""
    mapped = {name: [column_key(key)] for name, key in table.columns.items()}
    images = [*mapped.get("image", ()), "image", "images", *IMAGE_NAMES]
    answers = [*mapped.get("answer", ()), "answer", "label", *LABEL_NAMES]
    others = [table.folder / name for name in _IMAGE_FOLDERS if not table.images]

    def query(row: TableRow) -> Query:
        cell, truth = (
            next((row.cells[key] for key in keys if key in row.cells), None)
            for keys in (images, answers)
        )
        name = cell if is_name(cell) and cell and not _is_inline(cell) else row.where
        try:
            if row.problem or not cell:
                raise UserError(row.problem or "it names no image")
            image = table.image(cell, table.image_folder, others)
            return Query(name, image.content, one_form(text_of(truth)))
        except UserError as error:
            return Query(name, None, error=f"{row.where}: {error}")

    expected = "a column image (columns.image=NAME maps another name)"
    with assuming(table.encoding):
        rows = [*read_table(Path(table.path), lambda keys: not keys.isdisjoint(images), expected)]
    if rows and all(row.cells.keys().isdisjoint(images) and not row.problem for row in rows):
        raise UserError(f"{table.path} needs {expected}.")
    return [*map(query, rows)]


def _is_inline(cell: str) -> bool:
    return cell.startswith("data:") or is_base64_image(cell)
