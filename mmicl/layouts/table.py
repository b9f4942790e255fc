"""A user's own table of images with questions and answers, or with labels."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import ClassVar

from pydantic import Field, field_validator

from mmicl.config import suggest
from mmicl.io.sources import DEFAULT_FRAMES
from mmicl.io.tables import NoHeader, TableRow, column_key, read_table
from mmicl.layouts.base import Rows
from mmicl.layouts.class_folders import placed
from mmicl.layouts.columns import (
    COLUMNS,
    IMAGE_NAMES,
    find_column,
)
from mmicl.layouts.own_files import OwnFiles
from mmicl.layouts.own_files import image_from as image_from
from mmicl.layouts.rows import MAX_IMAGES, Row, convert
from mmicl.layouts.splits import ClassSplit, folder_split, mentioned_split
from mmicl.layouts.table_rows import ROBOFLOW_TABLE, Reading

_SHARD = re.compile(r"(.+)-[0-9]{5}-of-[0-9]{5}(-[0-9a-f]+)?\.parquet")
_INPUT_NAMES = {"id", "video", "question", "questions", *IMAGE_NAMES}


class Columns(OwnFiles):
    """Rows with named columns, wherever they are stored."""

    holds_labels: ClassVar[bool] = False
    """Whether the layout itself says that its tables give images their labels or captions."""

    columns: dict[str, str] = {}
    """Our column names, to the table's where they differ: `columns.answer=label`."""
    frames: int = Field(DEFAULT_FRAMES, ge=1, le=MAX_IMAGES)
    """Frames taken from the clip in a `video` column."""
    classes: bool = False
    """The answers are classes, and the rows make N-way episodes. Setting `ways`, `labels` or
    `class_split` says so too."""
    class_split: ClassSplit = ClassSplit()

    @field_validator("columns")
    @classmethod
    def _known_columns(cls, mapping: dict[str, str]) -> dict[str, str]:
        for name in mapping:
            if name not in COLUMNS and not re.fullmatch(r"image_(0|[1-9][0-9]?)", name):
                raise ValueError(f"unknown column '{name}'. {suggest(name, [*COLUMNS, 'image_0'])}")
        return mapping

    @property
    def by_class(self) -> bool:
        return self.classes

    @property
    def expected(self) -> str:
        names = ", ".join(self.columns.get(name, name) for name in ("image", "question", "answer"))
        return f"the columns {names} (columns.answer=NAME and the like map other names)"

    def is_header(self, keys: set[str]) -> bool:
        return len(keys) > 1 and find_column("answer", keys, self.columns) is not None

    def _names_inputs(self, keys: set[str]) -> bool:
        """Whether a row of several cells names a column of images or questions."""
        mapped = (column_key(key) for name, key in self.columns.items() if name != "answer")
        names = {*_INPUT_NAMES, *mapped}
        return len(keys - {""}) > 1 and any(k in names or k.startswith("image") for k in keys)

    def open_table(self, path: Path, **options: str | None) -> Iterator[TableRow]:
        """A file's rows. Its header names inputs and answers, or failing that, one of the two."""
        expected = self.expected
        for test in (lambda k: self.is_header(k) and self._names_inputs(k), self._names_inputs):
            with suppress(NoHeader):
                rows = read_table(path, test, expected, **options)
                return chain(list(islice(rows, 1)), rows)
        return read_table(path, self.is_header, expected, **options)

    def read_rows(
        self,
        table: Iterable[TableRow],
        split: str = "train",
        prefix: str = "",
        *,
        file: Path | None = None,
        first: int = 0,
    ) -> Rows:
        """A row without an id is named by its position, counted from `first`."""
        reading = Reading(self, file or Path(self.path), split)
        records = ((row.where, (f"{prefix}{n}", row)) for n, row in enumerate(table, first))
        return convert(records, lambda _, record: [reading.row(*record)])

    def _all_rows(self) -> Rows:
        """Classes are divided once all are known, so such a source is read twice."""
        if not self.classes:
            yield from self.read()
            return
        whole = self.model_copy(update={"splits": None})
        found = {(r.answers[0], r.split) for r in whole.read() if isinstance(r, Row) and r.answers}
        places = self.class_split.place(found)
        for row in whole.read():
            if isinstance(row, Row) and row.answers:
                yield placed(row, places[row.answers[0], row.split])
            else:
                yield row


class Table(Columns):
    """A CSV, TSV, JSON, JSON Lines, Parquet or xlsx file."""

    sheet: str | None = None
    """Of an xlsx file with several tables."""

    def read(self) -> Rows:
        path = Path(self.path)
        table = self.open_table(path, encoding=self.encoding, sheet=self.sheet)
        # Other tools say a file's split in these two ways.
        if path.name == ROBOFLOW_TABLE:
            return self.read_rows(table, folder_split(path.absolute().parent.name) or "train")
        shard = _SHARD.fullmatch(path.name)
        return self.read_rows(table, (shard and mentioned_split(shard[1])) or "train")
