"""Reading and writing predictions in other people's formats."""

import csv
import io
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mmicl.episodes.schemas import canonical
from mmicl.io.errors import UserError, shorten
from mmicl.io.jsonfiles import read_json
from mmicl.io.tables import TableRow, column_key, read_table, table_suffix
from mmicl.io.text import text_of
from mmicl_eval.metrics.questions import Prediction

_IDS = ("question_id", "id", "image_id", "index", "identifier", "image")
_ANSWERS = ("prediction", "answer", "text", "caption", "response", "reply")
_MAYBE_TRUTHS = ("answer", "text", "caption")
_ENDINGS = ("finish_reason", "stop_reason")
_CUT_SHORT = ("length", "max_tokens")
_MANY_PLACES = 20
"""So many places counted from 0 would hardly be without a 0."""
_SAY_WHICH = "Say which column holds them with --column NAME."
_LIKE_A_REPLY = re.compile(
    r"(?:\w+_)?(?:pred|predict|prediction|response|reply|output|generation|completion|guess)s?"
    r"|(?:pred|predicted|model|generated|output|response|final|extracted|parsed)_"
    r"(?:ans|answer|text|caption|label|option|choice)s?"
)
_NO_REPLY = re.compile(
    r"(?:\w+_)?id|(?:question|prompt|image|option|choice|gt|gold|true)s?(?:_\w+)?|[a-h]|index"
    r"|identifier|hint|category|group|split|model|metadata|label|target|truth|ground_truth|reference"
    r"|confidence|score|correct|(?:finish|stop)_reason"
)


def cell(row: TableRow, names: Sequence[str]) -> Any:
    if (name := next((name for name in names if name in row.cells), None)) is None:
        raise UserError(f"{row.where} has none of the fields {', '.join(names)}.")
    return row.cells[name]


def number(row: TableRow, name: str) -> float:
    value = cell(row, [name])
    try:
        score = float(value)
        if math.isfinite(score):
            return score
    except (TypeError, ValueError):
        pass
    raise UserError(f"{row.where}: {name} is {shorten(value)}, not a finite number.")


def by_id(rows: Iterable[TableRow]) -> dict[str, TableRow]:
    named: dict[str, TableRow] = {}
    for row in rows:
        name = text_of(cell(row, _IDS))
        if (first := named.setdefault(name, row)) is not row:
            raise UserError(f"{row.where}: the id '{name}' is also that of {first.where}.")
    return named


@dataclass
class ReplyFile:
    """Another system's predictions, and how the user says that they are to be read."""

    path: Path
    encoding: str | None = None
    column: str = ""
    numbered_from: int | None = None
    """Where the replies are the options' places, the number of the first."""
    is_data: bool = False
    """Whether the same file was given for the questions and their true answers."""
    _chosen: str = ""
    _others: Sequence[str] = ()
    """The columns that are left unread, and whose names do not say what they hold."""

    def rows(self, columns: Sequence[str] = _IDS) -> list[TableRow]:
        """Those of a table that has one of these columns."""
        expected, wanted = f"one of the columns {', '.join(columns)}", set(columns)
        table = read_table(
            self.path, lambda keys: bool(keys & wanted), expected, encoding=self.encoding
        )
        for row in (rows := list(table)):
            if row.problem:
                raise UserError(f"{row.where}: {row.problem}")
        return rows

    def text(self, row: TableRow, column: str) -> str:
        """A cell, without the quote that keeps a spreadsheet from running it."""
        text = _reply_text(cell(row, [column]))
        is_guarded = table_suffix(self.path) in (".csv", ".tsv") and not text.endswith("'")
        return text[1:] if is_guarded and re.match(r"'[-=+@]", text) else text

    def answers(self) -> dict[str, dict[str, Any]]:
        """Replies by id, from any table with a column for each, or from one JSON object of them."""
        rows, is_json = self.rows(), table_suffix(self.path) == ".json"
        if len(rows) == 1 and is_json and rows[0].cells.keys().isdisjoint(_IDS):
            mapping = read_json(self.path, numbers_as_text=True, encoding=self.encoding)
            if isinstance(mapping, dict):
                return {name: {"reply": _reply_text(reply)} for name, reply in mapping.items()}
        named, column = by_id(rows), self._choose_column(rows)
        return {
            name: {"reply": self.text(row, column), "cut": _was_cut(row)}
            for name, row in named.items()
        }

    def _choose_column(self, rows: Sequence[TableRow]) -> str:
        """The one that is wanted, or `prediction`, or else the only one named like a reply."""
        names = list(dict.fromkeys(name for row in rows for name in row.cells))
        named = column_key(self.column or "prediction")
        likely = [name for name in names if name in _ANSWERS or _LIKE_A_REPLY.fullmatch(name)]
        if named in names or not rows:
            likely = [named]
        elif self.column or not likely:
            raise UserError(
                f"{self.path}: no replies were found among {shorten(names, 200)}. {_SAY_WHICH}"
            )
        if any(len({_reply_text(row.cells.get(name)) for name in likely}) > 1 for row in rows):
            raise UserError(f"{self.path}: {_could_be(likely)}")
        self._chosen = likely[0]
        self._others = [name for name in names if not (name in likely or _NO_REPLY.fullmatch(name))]
        return self._chosen

    def checked(self, predictions: list[Prediction]) -> list[Prediction]:
        """What a benchmark read from it, once no doubt is left about its column and its numbers."""
        if self.column and not self._chosen:
            raise UserError(f"{self.path} is in a format with fixed fields. Leave out --column.")
        doubtful = not self.column and self._chosen in _MAYBE_TRUTHS
        if doubtful and all(prediction.answer in prediction.truths for prediction in predictions):
            problem = f"{self.path}: every cell of '{self._chosen}' is the true answer"
            if self._others:
                raise UserError(f"{problem}, so {_could_be([self._chosen, *self._others])}")
            if self.is_data:
                raise UserError(f"{problem}, as it is --data too. Give the file of the replies.")
        numbered = [prediction for prediction in predictions if _number(prediction) is not None]
        if self.numbered_from is None:
            _refuse_doubtful_places(numbered, len(predictions), self.path)
        elif not numbered:
            raise UserError(f"No reply in {self.path} is a place. Leave out --numbered-from.")
        return [self._with_place(prediction) for prediction in predictions]

    def _with_place(self, prediction: Prediction) -> Prediction:
        """A bare number is an option's place, if the user says so or no option is a number."""
        number = _number(prediction)
        if number is None or (self.numbered_from is None and _has_numbers(prediction)):
            return prediction
        place = number - (self.numbered_from or 0)
        is_option = 0 <= place < len(prediction.candidates)
        return replace(prediction, reply=prediction.candidates[place] if is_option else "")


def _reply_text(value: Any) -> str:
    """A reply may be saved as the object or list that it spells."""
    return canonical(value) if isinstance(value, dict | list) else text_of(value)


def _was_cut(row: TableRow) -> bool:
    """Whether a row says, as servers do, that its reply ended at the limit of tokens."""
    return any(row.cells.get(name) in _CUT_SHORT for name in _ENDINGS)


def _number(prediction: Prediction) -> int | None:
    """The reply to a choice, if it is a bare number. To yes or no, 1 and 0 say just that."""
    said = prediction.said.removesuffix(".0")  # pandas writes so a column that has a gap.
    candidates = [text.lower() for text in prediction.candidates]
    is_choice = candidates and candidates != ["yes", "no"]
    return int(said) if is_choice and said.isdecimal() and len(said) < 5 else None


def _has_numbers(prediction: Prediction) -> bool:
    """Whether a bare number could be the text of an option, or the start of one."""
    return any(re.match(r"\W?\d", text) for text in prediction.options or prediction.candidates)


def _refuse_doubtful_places(numbered: Sequence[Prediction], total: int, path: Path) -> None:
    """Refuse a file that is evidently of places, if reading each reply alone may misread it."""
    places = [
        (number, len(p.candidates))
        for p in numbered
        if (number := _number(p) or 0) <= len(p.candidates)
        and not any(re.match(rf"\W?{number}\b", text) for text in p.options or p.candidates)
    ]
    if len(places) < max(2, total / 5):
        return
    has_last = any(number == count for number, count in places)
    from_one = all(number for number, _ in places) and (has_last or len(places) >= _MANY_PLACES)
    if from_one or any(map(_has_numbers, numbered)):
        raise UserError(
            f"{path}: the replies are numbers, and seem to be the options' places. Say what the "
            "first place is with --numbered-from 0 or --numbered-from 1."
        )


def _could_be(names: Sequence[str]) -> str:
    return f"the replies could be in {' or '.join(map(repr, names))}. {_SAY_WHICH}"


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
            "A partial file is not scored. For a subset, give the limit, shots and seed that "
            "chose it, and unseen_by=RUN if a run's training images were left out."
        )
    return [replace(blank, **answers[key]) for blank, key in zip(blanks, keys, strict=True)]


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
