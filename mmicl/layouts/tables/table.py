"""A user's own table of images with questions and answers, or with labels."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from mmicl.io.errors import UserError
from mmicl.io.ledger import NO_LEDGER
from mmicl.io.tables import NoHeader, TableRow, column_key, table_suffix
from mmicl.layouts.base import Rows
from mmicl.layouts.tables.columns import IMAGE_NAMES, find_column
from mmicl.layouts.tables.settings import TableSettings
from mmicl.layouts.tables.table_rows import Reading

_PEEKED_ROWS = 100
_INPUT_NAMES = {"id", "video", "question", "questions", *IMAGE_NAMES}


class Columns(TableSettings):
    """Rows with named columns, wherever they are stored."""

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
