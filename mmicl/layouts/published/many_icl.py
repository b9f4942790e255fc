"""ManyICL's layout for classification: two tables with a column of 1 and 0 for each class."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import dropwhile, zip_longest
from pathlib import Path
from typing import ClassVar

from mmicl.io.errors import UserError, shorten
from mmicl.io.opener import Opener
from mmicl.layouts.base import Layout, Rows
from mmicl.layouts.rows import Row, convert

_FLAG = re.compile(r"[01]([.,]0*)?")
Lines = list[tuple[str, list[str]]]


def _table(opener: Opener, path: Path) -> tuple[list[str], Lines]:
    """The header, which is the first row that names two classes, and the rows under it."""
    if not path.is_file():
        raise UserError(
            f"{path.parent} has no {path.name}. Give a folder with demo.csv, test.csv and images/."
        )
    opener.text(path)  # Its bytes are refused here, where no wrong separator can be the cause.
    tables = []
    for separator in ",;\t":
        with suppress(UserError):  # With the wrong separator, quotes look misplaced.
            read = opener.cells(path, separator)
            lines = [(f"{path}, row {n}", [cell.strip() for cell in cells]) for n, cells in read]
            tables.append(list(dropwhile(lambda line: len(_classes(line[1])) < 2, lines)))
    lines = max(tables, key=len, default=[])
    header = lines[0][1] if lines else []
    if len(lines) < 2 or len({*_classes(header)}) < len(_classes(header)):
        raise UserError(
            f"{path} must have a header that names each class once, then rows of a file name and "
            "a 1 or 0 for each class."
        )
    return header, [(where, cells) for where, cells in lines if any(cells) and cells != header]


def _classes(header: Sequence[str]) -> list[str]:
    return [name for name in header[1:] if name]


class ManyIcl(Layout):
    """`demo.csv`, `test.csv` and `images/`. Every row's options are all the classes."""

    licence: ClassVar[str] = "that of the images' source"

    def read(self) -> Rows:
        tables = {
            "train": _table(self.opener, self.folder / "demo.csv"),
            "test": _table(self.opener, self.folder / "test.csv"),
        }
        classes, tested = (_classes(header) for header, _ in tables.values())
        if odd := sorted({*classes} ^ {*tested}):
            raise UserError(f"{self.folder}: '{odd[0]}' is in only one of demo.csv and test.csv.")
        for split, (header, lines) in tables.items():
            yield from convert(lines, partial(self._rows, classes, header, split))

    def _rows(
        self, classes: list[str], header: list[str], split: str, where: str, cells: list[str]
    ) -> list[Row]:
        (_, name), *flags = zip_longest(header, cells, fillvalue="")
        for label, flag in flags:
            if (label or flag) and not (label and _FLAG.fullmatch(flag)):
                raise UserError(
                    f"it has {shorten(flag)} under {shorten(label)}, not a class's 1 or 0"
                )
        labels = tuple(label for label, flag in flags if flag.startswith("1"))
        if len(labels) != 1:
            raise UserError(f"it marks {len(labels)} classes, not 1")
        row = Row(
            where,
            id=name if split == "test" else f"demo/{name}",
            task="multiple_choice",
            pictures=(self.picture(f"images/{name}", name),),
            answers=labels,
            question="Which class does the image show?",
            options=tuple(classes),
            category=labels[0] if split == "test" else "",
            split=split,
        )
        return [row]
