"""Any source of classes as labelled images: class folders, a table, or another tool's export."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mmicl.errors import UserError
from mmicl.layouts import Layout
from mmicl.layouts.rows import BadRow, Row
from mmicl.layouts.source import Source


def class_source(path: str | Path, settings: Mapping[str, Any]) -> Layout:
    given = dict(settings)
    defaults = {"class_split": given.pop("class_split")} if "class_split" in given else {}
    return Source.resolve(path, given).classes(**defaults)


def as_written(path: str | Path, **settings: Any) -> Layout:
    return Source.resolve(path, settings).labelled()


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
