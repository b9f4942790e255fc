"""Reading and writing predictions in other people's formats."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mmicl.errors import UserError, note, shorten
from mmicl.io.jsonfiles import read_json
from mmicl.io.tables import TableRow, column_key, read_table, table_suffix
from mmicl.io.text import text_of
from mmicl_eval.questions import Prediction

_IDS = ("question_id", "id", "image_id", "index", "identifier", "image")
_ANSWERS = ("prediction", "answer", "text", "caption", "response", "reply")
_MAYBE_TRUTHS = ("answer", "text", "caption")
_SAY_WHICH = "Say which column holds them with --column NAME."
_LIKE_A_REPLY = re.compile(
    r"(?:\w+_)?(?:pred|predict|prediction|response|reply|output|generation|completion|guess)s?"
    r"|(?:pred|predicted|model|generated|output|response|final|extracted|parsed)_"
    r"(?:ans|answer|text|caption|label|option|choice)s?"
)
_NO_REPLY = re.compile(
    r"(?:\w+_)?id|(?:question|prompt|image|option|choice|gt|gold|true)s?(?:_\w+)?|[a-h]|index"
    r"|identifier|hint|category|group|split|model|metadata|label|target|truth|ground_truth|reference"
    r"|confidence|score|correct"
)


def read_rows(path: Path, columns: Sequence[str]) -> list[TableRow]:
    expected = f"one of the columns {', '.join(columns)}"
    rows = list(read_table(path, lambda keys: not keys.isdisjoint(columns), expected))
    for row in rows:
        if row.problem:
            raise UserError(f"{row.where}: {row.problem}")
    return rows


def cell(row: TableRow, names: Sequence[str]) -> Any:
    if (name := next((name for name in names if name in row.cells), None)) is None:
        raise UserError(f"{row.where} has none of the fields {', '.join(names)}.")
    return row.cells[name]


def number(row: TableRow, name: str) -> float:
    value = cell(row, [name])
    try:
        if (found := float(value)) - found == 0:
            return found
    except (TypeError, ValueError):
        pass
    raise UserError(f"{row.where}: {name} is {shorten(value)}, not a finite number.")


def by_id(rows: Iterable[TableRow]) -> dict[str, TableRow]:
    found: dict[str, TableRow] = {}
    for row in rows:
        if (first := found.setdefault(name := text_of(cell(row, _IDS)), row)) is not row:
            raise UserError(f"{row.where}: the id '{name}' is also that of {first.where}.")
    return found


def read_by_id(path: Path) -> dict[str, TableRow]:
    return by_id(read_rows(path, _IDS))


@dataclass
class ReplyColumn:
    """Which column of a table holds the replies."""

    wanted: str = ""
    chosen: str = ""
    others: Sequence[str] = ()
    """Those that are left unread, and whose names do not say what they hold."""

    def choose(self, rows: Sequence[TableRow], path: Path) -> str:
        """The one that is wanted, or `prediction`, or else the only one named like a reply."""
        names = list(dict.fromkeys(name for row in rows for name in row.cells))
        named = column_key(self.wanted or "prediction")
        found = [name for name in names if name in _ANSWERS or _LIKE_A_REPLY.fullmatch(name)]
        if named in names or not rows:
            found = [named]
        elif self.wanted or not found:
            raise UserError(
                f"{path}: no replies were found among {shorten(names, 200)}. {_SAY_WHICH}"
            )
        if any(len({text_of(row.cells.get(name)) for name in found}) > 1 for row in rows):
            raise UserError(f"{path}: {_could_be(found)}")
        self.chosen = found[0]
        self.others = [name for name in names if not (name in found or _NO_REPLY.fullmatch(name))]
        return self.chosen

    def check(self, found: Sequence[Prediction], path: Path) -> None:
        """Refuse a column that only repeats the truths, if another could hold the replies."""
        if self.wanted and not self.chosen:
            raise UserError(f"{path} is in a format with fixed fields. Leave out --column.")
        doubtful = not self.wanted and self.chosen in _MAYBE_TRUTHS
        if doubtful and all(prediction.answer in prediction.truths for prediction in found):
            said = f"{path}: every cell of '{self.chosen}' is the true answer"
            if self.others:
                raise UserError(f"{said}, so {_could_be([self.chosen, *self.others])}")
            note(f"{said}. Check that it holds the model's replies.")


_column: ContextVar[ReplyColumn] = ContextVar("column")


def _could_be(names: Sequence[str]) -> str:
    return f"the replies could be in {' or '.join(map(repr, names))}. {_SAY_WHICH}"


def read_with_column(
    read: Callable[[Path], list[Prediction]], path: Path, wanted: str = ""
) -> list[Prediction]:
    """Run a benchmark's `read_submission`, with the column that its `read_answers` should take."""
    token = _column.set(column := ReplyColumn(wanted))
    try:
        column.check(found := read(path), path)
    finally:
        _column.reset(token)
    return found


def read_answers(path: Path) -> dict[str, dict[str, Any]]:
    """Replies by id, from any table with a column for each, or from one JSON object of them."""
    rows = read_rows(path, _IDS)
    if len(rows) == 1 and table_suffix(path) == ".json" and rows[0].cells.keys().isdisjoint(_IDS):
        mapping = read_json(path, numbers_as_text=True)
        if isinstance(mapping, dict):
            return {name: {"reply": text_of(reply)} for name, reply in mapping.items()}
    found, column = by_id(rows), _column.get(ReplyColumn()).choose(rows, path)
    return {name: {"reply": text_of(cell(row, [column]))} for name, row in found.items()}


def join(
    blanks: Sequence[Prediction], answers: Mapping[str, dict[str, Any]], path: Path
) -> list[Prediction]:
    """Fill in every record, by `id` or `id/part`. Missing and unknown ids are errors."""
    keys = [f"{blank.id}/{blank.part}" if blank.part else blank.id for blank in blanks]
    missing, unknown = [key for key in keys if key not in answers], answers.keys() - set(keys)
    if unknown:
        raise UserError(f"{path} has {len(unknown)} unknown ids, such as '{min(unknown)}'.")
    if missing:
        raise UserError(
            f"{path} lacks {len(missing)} of {len(keys)} predictions, such as '{missing[0]}'. "
            "A partial file is not scored."
        )
    return [replace(blank, **answers[key]) for blank, key in zip(blanks, keys, strict=True)]


def with_numbered_options(found: list[Prediction]) -> list[Prediction]:
    """Where every choice is a number, and not all are options, they count the options from 0."""
    chosen = [p for p in found if p.candidates and p.candidates != ["yes", "no"]]
    replies = [(p.reply or "", p.candidates) for p in chosen]
    if not all(r.isdecimal() for r, _ in replies) or all(r in texts for r, texts in replies):
        return found
    note("The replies are all numbers, and not all options: reading them as places, from 0.")
    return [replace(p, reply=f"option {p.reply}") if p.candidates else p for p in found]


def yes_scores(margin: float) -> dict[str, Any]:
    """Another system's score for yes, as ours for the candidates yes and no."""
    return {"candidates": ["yes", "no"], "scores": [margin, 0.0]}


def plain_id(name: str) -> int | str:
    """Evaluation servers want numbers as numbers."""
    return int(name) if name.isascii() and name.isdecimal() and name == str(int(name)) else name


def csv_bytes(rows: Iterable[Sequence[object]]) -> bytes:
    """Text that a spreadsheet would run as a formula gets a quote before it."""
    stream = io.StringIO()
    csv.writer(stream, lineterminator="\n").writerows(
        [f"'{v}" if isinstance(v, str) and v.startswith(tuple("=+-@\t\r")) else v for v in row]
        for row in rows
    )
    return stream.getvalue().encode()


def xlsx_bytes(rows: Iterable[Sequence[object]]) -> bytes:
    import openpyxl
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    book, buffer = openpyxl.Workbook(), io.BytesIO()
    sheet: Any = book.active
    for row in rows:
        sheet.append([ILLEGAL_CHARACTERS_RE.sub("", v) if isinstance(v, str) else v for v in row])
    for entry in (entry for row in sheet.iter_rows() for entry in row):
        entry.data_type = "s" if isinstance(entry.value, str) else entry.data_type
    book.save(buffer)
    return buffer.getvalue()
