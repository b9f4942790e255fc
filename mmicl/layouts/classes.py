"""Any source of classes as labelled images: class folders, a table, or another tool's export."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from mmicl.config import validate
from mmicl.errors import UserError
from mmicl.io.text import assuming
from mmicl.layouts import Layout, find_layout
from mmicl.layouts.class_folders import ClassFolders
from mmicl.layouts.recognition import recognise
from mmicl.layouts.rows import BadRow, Row


class _AsWritten(ClassFolders):
    def labels(self, classes: Iterable[str]) -> dict[str, str]:
        return {name: name for name in classes}


def class_source(path: str | Path, settings: Mapping[str, Any]) -> Layout:
    """A reader whose rows are one image and its class. `settings` are its own, and `kind`."""
    given = {"path": str(path)} | dict(settings)
    if not (kind := given.pop("kind", None)):
        if not Path(path).exists():
            raise UserError(f"{path} does not exist. Give class folders, or a table of labels.")
        columns = given.get("columns")
        with assuming(given.get("encoding")):
            kind = recognise(Path(path), columns if isinstance(columns, dict) else ()).kind
    layout = find_layout(str(kind))
    if "classes" in layout.model_fields:
        given["classes"] = True
    elif not layout.has_classes:
        raise UserError(f"{path} is read as {kind}, which has no classes.")
    if "class_split" not in layout.model_fields:  # Its publisher has divided the classes.
        given.pop("class_split", None)
    return validate(layout, given, "layout")


def as_written(path: str | Path, **settings: Any) -> Layout:
    """A reader of all of a source's classes, with their labels as the source spells them."""
    layout = class_source(path, {"class_split": {"validation": 0, "test": 0}} | settings)
    return _AsWritten(**dict(layout)) if type(layout) is ClassFolders else layout


def labelled_images(path: str | Path, **settings: Any) -> Iterator[tuple[Path | bytes, str]]:
    """Each example of any source of classes, with its label as the source spells it.

    Of a source with splits of its own, only the training split gives examples, if it has one.
    """
    rows: list[Row] = []
    for row in as_written(path, **settings).rows():
        try:
            if isinstance(row, Row):
                row.check()
                rows.append(row)
        except UserError as error:
            row = BadRow(row.where, str(error))
        if isinstance(row, BadRow) and row.fault:
            raise UserError(f"{row.where}: {row.reason.rstrip('.')}.")
    if not rows:
        raise UserError(f"{path} has no labelled images.")
    for row in [row for row in rows if row.split == "train"] or rows:
        yield row.pictures[0].content, row.answers[0]
