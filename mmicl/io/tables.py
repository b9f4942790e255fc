"""Tables as people save them: CSV, TSV, JSON, JSON Lines, Parquet and xlsx. Cells stay text."""

import csv
import datetime
import io
import re
import unicodedata
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

from mmicl.io.errors import UserError, shorten
from mmicl.io.jsonfiles import json_lines, open_bytes, parse_json, read_json
from mmicl.io.ledger import NO_LEDGER, Ledger
from mmicl.io.text import encoding_of, unreadable

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx")
MAX_CELL_CHARACTERS = 16 << 20
MAX_TITLE_ROWS = 20
MAX_XLSX_BYTES = 1 << 30
_SEPARATORS = ",;\t|"
# `mmicl classify` writes these columns, and a quote before what a spreadsheet would run.
CLASSIFIED = {"label", "confidence", "familiarity"}
_FORMULA_GUARD = re.compile(r"^'(?=[=+@-])")
_MERGED_CELLS = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]+[0-9]+:[A-Z]+[0-9]+)""")

HeaderTest = Callable[[set[str]], bool]
Lines = Iterator[tuple[int, list[str]]]


class NoHeader(UserError):
    """A table has no row with the columns that were looked for."""


@dataclass(frozen=True, slots=True)
class TableRow:
    """`cells` are keyed by `column_key`. A row that cannot be read has a `problem` instead."""

    where: str
    cells: dict[str, Any]
    problem: str = ""
    headers: Mapping[str, str] = field(default_factory=dict)
    """Each column's name as it is written, by its key."""
    number: int = 0
    """Its row in a text table or a sheet."""
    part: str = ""
    """The title of its sheet, or the key of its list in a JSON object."""


def column_key(name: object) -> str:
    """A header without its case or spacing: `Image 0` is `image_0`."""
    return re.sub(r"[\s_-]+", "_", _header_text(name).lower())


def _header_text(name: object) -> str:
    return unicodedata.normalize("NFC", str(name).strip("\ufeff\u200b \t\r\n\xa0"))


def table_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_table(
    path: Path,
    is_header: HeaderTest,
    expected: str,
    *,
    encoding: str | None = None,
    sheet: str | None = None,
    ledger: Ledger = NO_LEDGER,
) -> Iterator[TableRow]:
    """The rows that are not empty. `is_header` finds the header, under any title rows."""
    if not path.is_file():
        raise UserError(f"The file {path} does not exist.")
    ledger.use(path)
    suffix = table_suffix(path)
    if suffix in (".json", ".jsonl", ".ndjson"):
        return _read_json(path, encoding, ledger)
    if suffix == ".parquet":
        return keyed_rows(parquet_records(path), ledger)
    if suffix == ".xlsx":
        return _read_xlsx(path, is_header, expected, sheet, ledger)
    if suffix not in TABLE_SUFFIXES:
        raise UserError(f"{path} is not a table. Save it as one of {', '.join(TABLE_SUFFIXES)}.")
    return _read_delimited(path, is_header, expected, text_encoding(path, encoding), ledger)


def text_encoding(path: Path, given: str | None = None) -> str:
    """The encoding of a CSV, TSV or other text table."""
    with open_bytes(path) as stream:
        return encoding_of(stream, given)


def delimited_lines(path: Path, separator: str, encoding: str, *, quoted: bool = True) -> Lines:
    """The number and cells of each row, as a spreadsheet numbers them."""
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    number = 0
    with open_bytes(path) as stream:
        text = io.TextIOWrapper(stream, encoding, newline="")
        try:
            reader = csv.reader(
                text,
                delimiter=separator,
                skipinitialspace=True,
                strict=True,
                quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            )
            for number, cells in enumerate(reader, 1):
                yield number, cells
        except UnicodeError:
            raise unreadable(stream, path, encoding) from None
        except csv.Error as error:
            raise UserError(
                f"{path}, row {number + 1}: {error}. A cell that starts with a quote must end with "
                'one, and a quote inside it is written "".'
            ) from None


def _read_delimited(
    path: Path, is_header: HeaderTest, expected: str, encoding: str, ledger: Ledger
) -> Iterator[TableRow]:
    failures = []
    for separator in _SEPARATORS:
        lines = delimited_lines(path, separator, encoding)
        try:
            header = _find_header(lines, is_header)
        except UserError as error:  # With the wrong separator, quotes look misplaced.
            failures.append(error)
            continue
        if header:
            return _rows_under(header, lines, str(path), ledger)
    if len(failures) == len(_SEPARATORS):
        raise failures[0]
    raise _no_header(path, expected, delimited_lines(path, ",", encoding, quoted=False))


def _find_header(lines: Lines, is_header: HeaderTest) -> list[str] | None:
    filled = (cells for _, cells in lines if any(cell.strip() for cell in cells))
    for cells in islice(filled, MAX_TITLE_ROWS + 1):
        if is_header(set(map(column_key, cells))):
            return cells
    return None


def _no_header(path: Path, expected: str, lines: Lines) -> UserError:
    first = next((cells for _, cells in lines if any(cells)), None)
    start = "It is empty." if first is None else f"Its first row is {shorten(first, 200)}."
    return NoHeader(f"{path} has no header row with {expected}. {start}")


def _rows_under(written: list[str], lines: Lines, place: str, ledger: Ledger) -> Iterator[TableRow]:
    header = [column_key(name) for name in written]
    headers = {column_key(name): _header_text(name) for name in written}
    _check_distinct([key for key in header if key], place)
    is_ours = headers.keys() >= CLASSIFIED
    unnamed = [number for number, key in enumerate(header) if not key]
    for number, cells in lines:
        cells = [cell.strip() for cell in cells]
        if is_ours:
            cells = [_FORMULA_GUARD.sub("", cell) for cell in cells]
        where = f"{place}, row {number}"
        if any(cells[len(header) :]):
            problem = f"it has {len(cells)} cells under {len(header)} headers"
            yield TableRow(
                where,
                {},
                f"{problem}; put quotes round a cell that holds the separator",
                number=number,
            )
        elif any(cells) and (
            column_key(cells[0]) != header[0] or [*map(column_key, cells)] != header
        ):
            for column in (column for column in unnamed if any(cells[column : column + 1])):
                ledger.leave_unread(f"column {column + 1}, which has no header")
            named = {key: cell for key, cell in zip(header, cells, strict=False) if key}
            yield TableRow(where, ledger.watch(named, "columns"), headers=headers, number=number)


def _check_distinct(keys: Sequence[str], place: object) -> None:
    if len(set(keys)) < len(keys):
        repeated = next(key for key in keys if keys.count(key) > 1)
        raise UserError(f"{place} has two columns named '{repeated}'.")


def keyed_rows(records: Iterable[tuple[str, Any]], ledger: Ledger) -> Iterator[TableRow]:
    """Rows from records that carry their own column names, each with its place."""
    names: tuple[str, ...] = ()
    headers: dict[str, str] = {}
    for where, record in records:
        if isinstance(record, UserError):
            yield TableRow(where, {}, str(record))
        elif not isinstance(record, dict):
            yield TableRow(
                where, {}, f"expected an object with named fields, got {shorten(record)}"
            )
        elif any(value is not None and value != "" for value in record.values()):
            if names != (names := tuple(record)):
                _check_distinct([column_key(name) for name in names], where)
                headers = {column_key(name): _header_text(name) for name in names}
            cells = dict(zip(headers, record.values(), strict=True))
            yield TableRow(where, ledger.watch(cells, "columns"), headers=headers)


def _read_json(path: Path, encoding: str | None, ledger: Ledger) -> Iterator[TableRow]:
    """One list, an object around one list, or one object on each line, whatever the suffix."""
    head = [line for _, line in islice(json_lines(path, encoding), 2)]
    one_each = bool(head) and head[0].strip().startswith("{") and head[0].strip().endswith("}")
    if not head or (one_each and (len(head) > 1 or table_suffix(path) != ".json")):
        lines = json_lines(path, encoding)
        return keyed_rows(((f"{path}, line {n}", _parse_line(line)) for n, line in lines), ledger)
    records = read_json(path, numbers_as_text=True, encoding=encoding)
    part = ""
    if isinstance(records, dict):
        lists = [
            k for k, v in records.items() if isinstance(v, list) and v and isinstance(v[0], dict)
        ]
        part = lists[0] if len(lists) == 1 else ""
        records = ledger.watch(records, "file")[part] if part else [records]
    if not isinstance(records, list):
        raise UserError(f"{path} must hold a list of objects, or one object on each line.")
    rows = keyed_rows(((f"{path}, item {n}", item) for n, item in enumerate(records, 1)), ledger)
    return (replace(row, part=part) for row in rows) if part else rows


def _parse_line(line: str) -> Any:
    try:
        return parse_json(line.lstrip("\ufeff"), "it", numbers_as_text=True)
    except UserError as error:
        return error


def parquet_records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each record with its place. Class numbers become the names that the file gives them."""
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path)
        described = (file.schema_arrow.metadata or {}).get(b"huggingface", b"{}")
        classes = _class_labels(parse_json(described.decode(errors="replace"), path))
        batches = file.iter_batches(batch_size=256)
        for n, record in enumerate((r for batch in batches for r in batch.to_pylist()), 1):
            yield f"{path}, row {n}", name_classes(record, classes)
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a readable Parquet file: {error}") from None


def _class_labels(described: Any) -> dict[str, list[str]]:
    """The names of each `ClassLabel` column's classes, from what `datasets` writes in a file."""
    classes = {}
    match described:
        case {"info": {"features": dict(features)}}:
            for key, kind in features.items():
                match kind:
                    case {"names": names} | {"feature": {"names": names}} | [{"names": names}]:
                        if isinstance(names, list):
                            classes[key] = names
    return classes


def name_classes(record: dict[str, Any], classes: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """Replace class numbers with their names. -1, which stands for no label, becomes `None`."""

    def named(value: Any, names: Sequence[str]) -> Any:
        if isinstance(value, list):
            return [named(item, names) for item in value]
        if not isinstance(value, int) or isinstance(value, bool):
            return value
        return names[value] if 0 <= value < len(names) else None

    for key in classes.keys() & record.keys():
        record[key] = named(record[key], classes[key])
    return record


def _read_xlsx(
    path: Path, is_header: HeaderTest, expected: str, sheet: str | None, ledger: Ledger
) -> Iterator[TableRow]:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_XLSX_BYTES:
                raise UserError(
                    f"{path} unpacks to over {MAX_XLSX_BYTES >> 30} GB. Save it as CSV."
                )
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
        sheets = [s for s in book.worksheets if sheet in (None, s.title)]
        if not sheets:
            raise UserError(f"{path} has no sheet '{sheet}'. Its sheets: {book.sheetnames}.")
        titled = [(s.title, _sheet_lines(s)) for s in sheets]
        tables = [(t, h, lines) for t, lines in titled if (h := _find_header(lines, is_header))]
        if not tables:
            raise _no_header(path, expected, _sheet_lines(sheets[0]))
        if len(tables) > 1:
            titles = [title for title, _, _ in tables]
            raise UserError(f"{path} has a table on each of the sheets {titles}. Set sheet=…")
        title, header, lines = tables[0]
        for other in sheets:
            if other.title != title and any(any(cells) for _, cells in _sheet_lines(other)):
                ledger.leave_unread(f"the sheet {shorten(other.title)}")
        rows = _rows_under(header, lines, f"{path}, sheet {title}", ledger)
        yield from (replace(row, part=title) for row in rows)
    except (zipfile.BadZipFile, KeyError, SyntaxError, ValueError) as error:
        raise UserError(f"{path} is not a readable xlsx file: {error}") from None


def _sheet_lines(sheet: Any) -> Lines:
    sheet.reset_dimensions()  # The stored size of a sheet is often wrong.
    merged, spanning = _merged_cells(sheet), dict[int, tuple[str, int]]()
    for number, row in enumerate(sheet.iter_rows(), 1):
        cells = [_shown(cell.value, cell.number_format or "") for cell in row]
        for column, last in merged.get(number, ()):
            spanning[column] = "".join(cells[column : column + 1]), last
        if any(cells):  # A cell that is merged down several rows holds for each of them.
            for column, (text, last) in spanning.items():
                if number <= last:
                    cells += [""] * (column + 1 - len(cells))
                    cells[column] = text
        yield number, cells


def _merged_cells(sheet: Any) -> dict[int, list[tuple[int, int]]]:
    """By its first row, each merged cell's column from 0, and its last row."""
    from openpyxl.utils import range_boundaries

    with sheet._get_source() as source:  # A sheet that is streamed does not list them.
        ranges = _MERGED_CELLS.findall(source.read())
    merged: dict[int, list[tuple[int, int]]] = {}
    for column, first, _, last in (range_boundaries(each.decode()) for each in ranges):
        merged.setdefault(first, []).append((column - 1, last))
    return merged


def _shown(value: Any, number_format: str) -> str:
    """A cell as the spreadsheet shows it: 7 in the format `000` is `007`."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if not isinstance(value, int | float):
        return "" if value is None else str(value)
    if not (match := re.fullmatch(r"(#,##)?(0+)(?:\.(0+))?(%?)", number_format)):
        return f"{value:.15g}"
    grouped, digits, decimals, percent = match.groups("")
    width = len(digits) + (len(decimals) + 1 if decimals else 0)
    style = f"0{width}{',' if grouped else ''}.{len(decimals)}f"
    return format(value * (100 if percent else 1), style) + percent
