"""A user's own table of images with questions and answers, or with labels."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field, field_validator

from mmicl.io.config import suggest
from mmicl.io.errors import UserError
from mmicl.io.images.sources import DEFAULT_FRAMES
from mmicl.io.ledger import NO_LEDGER
from mmicl.io.tables import NoHeader, TableRow, column_key, table_suffix
from mmicl.layouts.base import Rows
from mmicl.layouts.labelling import MayBeClasses
from mmicl.layouts.own_files import OwnFiles
from mmicl.layouts.own_files import image_from as image_from
from mmicl.layouts.rows import MAX_IMAGES
from mmicl.layouts.tables.answer_places import AnswerIs
from mmicl.layouts.tables.columns import (
    COLUMNS,
    IMAGE_NAMES,
    find_column,
)
from mmicl.layouts.tables.table_rows import Reading

_PEEKED_ROWS = 100
_INPUT_NAMES = {"id", "video", "question", "questions", *IMAGE_NAMES}


class Columns(OwnFiles, MayBeClasses):
    """Rows with named columns, wherever they are stored."""

    holds_labels: ClassVar[bool] = False
    """Whether the layout itself says that its tables give images their labels or captions."""

    columns: dict[str, str] = {}
    """Our column names, to the table's where they differ: `columns.answer=label`."""
    frames: int = Field(DEFAULT_FRAMES, ge=1, le=MAX_IMAGES)
    """Frames taken from the clip in a `video` column."""
    answer_is: AnswerIs | None = None
    """Where a row has options and its answer is a number: the `option` itself, or its
    `place_from_0` or `place_from_1`. Default: the only one that fits the answers."""
    unlabelled: bool = False
    """Read rows without answers too, as `mmicl classify` reads its queries."""

    @field_validator("columns")
    @classmethod
    def _known_columns(cls, mapping: dict[str, str]) -> dict[str, str]:
        for name in mapping:
            if name not in COLUMNS and not re.fullmatch(r"image_(0|[1-9][0-9]?)", name):
                raise ValueError(f"unknown column '{name}'. {suggest(name, [*COLUMNS, 'image_0'])}")
        return mapping

    @property
    def expected(self) -> str:
        if self.unlabelled:
            return "a column image (columns.image=NAME maps another name)"
        names = ", ".join(self.columns.get(name, name) for name in ("image", "question", "answer"))
        return f"the columns {names} (columns.answer=NAME and the like map other names)"

    def is_header(self, keys: set[str]) -> bool:
        if self.unlabelled:
            names = (*IMAGE_NAMES, "images", "video", "id", "image_0", "image_1")
            return find_column("image", keys, self.columns) is not None or bool(keys & {*names})
        return len(keys) > 1 and find_column("answer", keys, self.columns) is not None

    def _names_inputs(self, keys: set[str]) -> bool:
        """Whether a row of several cells names a column of images or questions."""
        mapped = (column_key(key) for name, key in self.columns.items() if name != "answer")
        names = {*_INPUT_NAMES, *mapped}
        return len(keys - {""}) > 1 and any(k in names or k.startswith("image") for k in keys)

    def open_table(self, path: Path, sheet: str | None = None) -> Iterator[TableRow]:
        """A file's rows. Its header names inputs and answers, or failing that, one of the two."""
        read = partial(self.opener.table, path, expected=self.expected, sheet=sheet)
        for test in (lambda k: self.is_header(k) and self._names_inputs(k), self._names_inputs):
            with suppress(NoHeader):
                rows = read(test)
                return chain(list(islice(rows, 1)), rows)
        return read(self.is_header)

    def first_cells(self, path: Path, sheet: str | None = None) -> list[dict[str, Any]]:
        """A file's first rows, to see what it holds."""
        peeking = self.model_copy()
        peeking._ledger = NO_LEDGER
        return [row.cells for row in islice(peeking.open_table(path, sheet), _PEEKED_ROWS)]

    def read_rows(
        self,
        table: Iterable[TableRow],
        split: str | None = None,
        prefix: str = "",
        *,
        file: Path | None = None,
        first: int = 0,
    ) -> Rows:
        """A row without an id is named by its position, counted from `first`."""
        reading = Reading(self, file or Path(self.path), split or self.named_split, table)
        return reading.rows(prefix, first)


class Table(Columns):
    """A CSV, TSV, JSON, JSON Lines, Parquet or xlsx file."""

    sheet: str | None = None
    """Of an xlsx file with several tables."""

    def read(self) -> Rows:
        path = Path(self.path)
        if self.sheet and table_suffix(path) != ".xlsx":
            raise UserError(f"sheet= has no effect on {path}, which is no xlsx file.")
        return self.read_rows(self.open_table(path, self.sheet))
