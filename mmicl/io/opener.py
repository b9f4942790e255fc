"""Opening one source's files: in its encoding, and keeping account of what is read."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmicl.io import jsonfiles, tables
from mmicl.io.errors import UserError
from mmicl.io.ledger import NO_LEDGER, Ledger

_PARSED_WHOLE = 16 << 20
"""A longer file is only streamed, by a parser that does not notice a key that is given twice."""

Records = Iterator[tuple[str, Any]]
"""Records, each after its place, such as `a.json, item 3`."""
Numbered = Iterator[tuple[str, int, Any]]
"""Records with their place, and their line or position in the file, from 1."""


@dataclass(frozen=True, slots=True)
class Opener:
    encoding: str | None = None
    """Of the files that are not Unicode."""
    ledger: Ledger = NO_LEDGER

    def text(self, path: Path, encoding: str | None = None) -> str:
        """A whole file. `encoding` is one that the file itself states."""
        self.ledger.use(path)
        return jsonfiles.read_text(path, encoding or self.encoding)

    def json(self, path: Path) -> Any:
        return jsonfiles.parse_json(self.text(path), path)

    def items(self, path: Path, key: str = "", *, pairs: bool = False) -> Iterator[Any]:
        """The list at a dotted key of a large JSON file; with `pairs`, the object's entries."""
        self.ledger.use(path)
        if _is_small(path):
            self.json(path)  # It refuses a key that is given twice.
        return jsonfiles.json_items(path, key, pairs=pairs, encoding=self.encoding)

    def cells(self, path: Path, separator: str, *, quoted: bool = True) -> tables.Lines:
        """The number and cells of each row of a text table."""
        self.ledger.use(path)
        encoding = tables.text_encoding(path, self.encoding)
        return tables.delimited_lines(path, separator, encoding, quoted=quoted)

    def table(
        self, path: Path, is_header: tables.HeaderTest, expected: str, sheet: str | None = None
    ) -> Iterator[tables.TableRow]:
        return tables.read_table(
            path, is_header, expected, encoding=self.encoding, sheet=sheet, ledger=self.ledger
        )

    def parquet_records(self, path: Path) -> Records:
        self.ledger.use(path)
        return tables.parquet_records(path)

    def list_records(self, path: Path, key: str = "") -> Records:
        """The items of a list in a JSON file."""
        return _unnumbered(self._numbered(path, key, self.items(path, key)))

    def keyed_records(self, path: Path) -> Records:
        """The `(key, value)` entries of a JSON file that is one object."""
        for name, value in self.items(path, pairs=True):
            yield f"{path}, id {name}", (name, self.ledger.watch(value))

    def line_records(self, path: Path) -> Records:
        """The objects of a JSON Lines file. A line that is not JSON gives its error."""
        return _unnumbered(self.numbered_lines(path))

    def any_records(self, path: Path) -> Records:
        """A list or JSON Lines, since files of both kinds are named `.json`."""
        return _unnumbered(self.numbered_records(path))

    def numbered_records(self, path: Path) -> Numbered:
        """As `any_records`, with each one's number."""
        is_list = jsonfiles.json_start(path).startswith("[")
        if not is_list:
            return self.numbered_lines(path)
        if _is_small(path):
            return self._numbered(path, "", self.json(path))
        return self._numbered(path, "", self.items(path))

    def numbered_lines(self, path: Path) -> Numbered:
        """As `line_records`, with each one's line."""
        self.ledger.use(path)
        for number, line in jsonfiles.json_lines(path, self.encoding):
            try:
                record = jsonfiles.parse_json(line.lstrip("\ufeff"), "it")
            except UserError as error:
                record = error
            yield f"{path}, line {number}", number, self.ledger.watch(record)

    def _numbered(self, path: Path, key: str, items: Iterable[Any]) -> Numbered:
        count = 0
        for count, item in enumerate(items, 1):
            yield f"{path}, {key or 'item'} {count}", count, self.ledger.watch(item, key)
        if not count:
            raise UserError(
                f"{path} does not have the expected layout: no list {key!r} with items."
            )


def _is_small(path: Path) -> bool:
    return path.suffix != ".gz" and path.is_file() and path.stat().st_size <= _PARSED_WHOLE


def _unnumbered(records: Numbered) -> Records:
    return ((where, record) for where, _, record in records)
