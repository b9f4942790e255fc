"""A user's own table of pictures, questions and answers."""

import ast
import base64
import json
import re
import string
import warnings
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import Field, field_validator

from mmicl.config import suggest
from mmicl.episode import escape_mentions, mention, split_mentions
from mmicl.errors import UserError, note, shorten
from mmicl.layouts.base import Layout, Rows, split_name
from mmicl.layouts.rows import (
    DEFAULT_FRAMES,
    MAX_IMAGES,
    MAX_TEXT_CHARACTERS,
    Picture,
    Row,
    convert,
    text_of,
)
from mmicl.tables import TableRow, column_key, read_table

# Each column, and the other names by which it is found.
COLUMNS = {
    "image": ("images",),
    "video": (),
    "question": ("questions",),
    "answer": ("answers", "caption", "label"),
    "id": (),
    "options": ("choices",),
    "category": (),
    "group": (),
    "split": (),
    "demonstrations": (),
}
_NUMBERED = re.compile(r"image_?([0-9]{1,4})")


class Columns(Layout):
    """Rows with named columns, wherever they are stored."""

    columns: dict[str, str] = {}
    """Our column names, to the table's where they differ: `columns.answer=label`."""
    frames: int = Field(DEFAULT_FRAMES, ge=1, le=MAX_IMAGES)
    """Frames taken from the clip in a `video` column."""

    @field_validator("columns")
    @classmethod
    def _known_columns(cls, mapping: dict[str, str]) -> dict[str, str]:
        for name in mapping:
            if name not in COLUMNS and not re.fullmatch(r"image_(0|[1-9][0-9]?)", name):
                raise ValueError(f"unknown column '{name}'. {suggest(name, [*COLUMNS, 'image_0'])}")
        return mapping

    @property
    def expected(self) -> str:
        names = ", ".join(self.columns.get(name, name) for name in ("image", "question", "answer"))
        return f"the columns {names} (columns.answer=NAME and the like map other names)"

    def is_header(self, keys: set[str]) -> bool:
        return len(keys) > 1 and self._find("answer", keys) is not None

    def read_rows(self, table: Iterable[TableRow], split: str = "train", prefix: str = "") -> Rows:
        """A row without an id is named by its position, counted from 0."""
        columns: dict[str, str] = {}
        known: set[str] = set()

        def records() -> Iterator[tuple[str, tuple[str, TableRow]]]:
            for position, row in enumerate(table):
                if not known.issuperset(row.cells):
                    known.update(row.cells)
                    columns.update(self._columns(known))
                    _note_unread(self.path, tuple(sorted(known - {*columns.values(), ""})))
                yield row.where, (f"{prefix}{position}", row)

        return convert(records(), lambda _, record: [self._row(*record, columns, split)])

    def _find(self, name: str, keys: Iterable[str]) -> str | None:
        names = [column_key(self.columns[name])] if name in self.columns else [name, *COLUMNS[name]]
        return next((key for key in names if key in keys), None)

    def _columns(self, keys: set[str]) -> dict[str, str]:
        found = {name: key for name in COLUMNS if (key := self._find(name, keys))}
        mapped = {name: column_key(key) for name, key in self.columns.items()}
        own = {} if any(name.startswith("image") for name in mapped) else {k: k for k in keys}
        for name, key in (own | mapped).items():
            if match := _NUMBERED.fullmatch(name):
                found[f"image_{int(match[1])}"] = key
        return found

    def _row(self, default_id: str, row: TableRow, columns: dict[str, str], split: str) -> Row:
        if row.problem:
            raise UserError(row.problem)
        for name, key in self.columns.items():
            if columns.get(name) is None:
                raise UserError(f"there is no column '{key}'. {suggest(key, row.cells)}")
        pictured = any(name.startswith(("image", "video")) for name in columns)
        unused = not set(columns.values()).issuperset(row.cells)  # Perhaps the pictures' column.
        if "answer" not in columns or (unused and not pictured):
            raise UserError(f"expected {self.expected}, found {', '.join(row.cells)}")
        cells = {name: row.cells.get(key) for name, key in columns.items()}
        pictures, numbers = self._pictures(cells)
        answers = tuple(text for text in _texts(cells["answer"], "") if text)
        question = text_of(cells.get("question"))
        options = tuple(_texts(cells.get("options"), "|\n;,"))
        answers = _among(answers, options)
        linked = len(pictures) > 1 or any(name.startswith("image_") for name in columns)
        if linked:
            question = _renumber(question, numbers)
            answers, options = (
                tuple(_renumber(t, numbers) for t in ts) for ts in (answers, options)
            )
        task = "multiple_choice" if options else "vqa" if question else "caption"
        if _filled(cells.get("video")):
            pictures += picture_from(cells["video"], self.image_folder).frames(self.frames)
            task = {"vqa": "video_qa", "caption": "video_caption"}.get(task, task)
        return Row(
            row.where,
            id=text_of(cells.get("id")) or default_id,
            task=task,
            pictures=pictures,
            answers=answers,
            question=question,
            options=options,
            category=text_of(cells.get("category")),
            group=text_of(cells.get("group")),
            split=split_name(cells["split"]) if "split" in cells else split,
            links="names" if linked else "none",
            demonstrations=_fixed_demonstrations(cells.get("demonstrations")),
        )

    def _pictures(self, cells: dict[str, Any]) -> tuple[tuple[Picture, ...], list[int]]:
        """The pictures, and the number by which the text calls each."""
        numbered = {
            int(n[6:]): v for n, v in cells.items() if n.startswith("image_") and _filled(v)
        }
        listed = _as_list(cells.get("image"), "")
        if listed and numbered and min(numbered) < len(listed):
            raise UserError(f"both image and image_{min(numbered)} are filled")
        values = dict(sorted((dict(enumerate(listed)) | numbered).items()))
        if len(values) > MAX_IMAGES:
            raise UserError(f"it has more than {MAX_IMAGES} pictures")
        return tuple(picture_from(value, self.image_folder) for value in values.values()), list(
            values
        )


class Table(Columns):
    """A CSV, TSV, JSON, JSON Lines, Parquet or xlsx file."""

    encoding: str | None = None
    """Of a CSV or TSV file that is neither Unicode nor Windows-1252."""
    sheet: str | None = None
    """Of an xlsx file with several tables."""

    def read(self) -> Rows:
        table = read_table(
            Path(self.path), self.is_header, self.expected, encoding=self.encoding, sheet=self.sheet
        )
        return self.read_rows(table)


def picture_from(value: Any, folder: Path) -> Picture:
    """A picture from a path, bytes, a `data:` URI, or the `{bytes, path}` of `datasets`."""
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path")
    if isinstance(value, str) and value.startswith("data:"):
        value = base64.b64decode(value.partition(",")[2])
    return Picture(data=value) if isinstance(value, bytes) else Picture.at(folder, value)


@cache
def _note_unread(path: str, keys: tuple[str, ...]) -> None:
    if keys:
        listed = shorten(", ".join(keys), 200)
        note(
            f"{path}: the columns {listed} are not read. columns.image_1=NAME and the like map one."
        )


def _among(answers: tuple[str, ...], options: tuple[str, ...]) -> tuple[str, ...]:
    """Answers as the options spell them. A letter names an option, unless options are letters."""
    if not answers or not options:
        return answers
    named = {option.casefold(): option for option in options}
    if not any(len(option) == 1 and option.isalpha() for option in options):
        named |= dict(zip(string.ascii_lowercase, options, strict=False))
    found = tuple(a if a in options else named.get(a.casefold(), a) for a in answers)
    if found[0] not in options:
        raise UserError(
            f"its answer {shorten(found[0])} is neither an option nor an option's letter"
        )
    return found


def _filled(value: Any) -> bool:
    return bool(value) if isinstance(value, dict | list | bytes) else bool(text_of(value))


def _renumber(text: str, numbers: list[int]) -> str:
    """Columns may start at `image_1`, or leave gaps. A sample's images count from 0 without."""
    pieces = []
    for piece in split_mentions(text):
        if isinstance(piece, str):
            pieces.append(escape_mentions(piece))
        elif piece in numbers:
            pieces.append(mention(numbers.index(piece)))
        else:
            known = ", ".join(map(mention, numbers)) or "none"
            raise UserError(
                f"it refers to {mention(piece)}, and has no such picture. It has {known}"
            )
    return "".join(pieces)


def _as_list(value: Any, separators: str) -> list[Any]:
    """A real list, a list of strings written in a cell, or text cut at a separator."""
    if isinstance(value, list):
        return [item for item in value if item is not None]
    if not _filled(value):
        return []
    if not isinstance(value, str):
        return [value]
    text = value.strip()
    if text.startswith("[") and text.endswith("]") and len(text) <= MAX_TEXT_CHARACTERS:
        items = _written_list(text)
        if items is not None:
            return items
        text = text[1:-1] if separators else text
    separator = next((mark for mark in separators if mark in text), None)
    return [part for part in text.split(separator) if part.strip()] if separator else [text]


def _written_list(text: str) -> list[str] | None:
    """A list of strings as JSON or Python writes it. `[1, 2]` is not one, and so stays text."""
    quoted = r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')"""
    if not re.fullmatch(rf"\[\s*(?:{quoted}(?:\s*,\s*|\s+|(?=\])))*+\]", text, re.DOTALL):
        return None
    try:
        return list(json.loads(text))
    except ValueError:
        with warnings.catch_warnings(action="ignore"):
            try:
                return [ast.literal_eval(item) for item in re.findall(quoted, text, re.DOTALL)]
            except (SyntaxError, ValueError):
                return None


def _texts(value: Any, separators: str) -> list[str]:
    """Items may be VQA's `{answer: …}` objects."""
    items = _as_list(value, separators)
    return [text_of(v["answer"] if isinstance(v, dict) and "answer" in v else v) for v in items]


def _fixed_demonstrations(value: Any) -> tuple[str, ...] | None:
    """An empty cell leaves the choice to the build; an empty list asks for none."""
    if isinstance(value, list) or _filled(value):
        return tuple(_texts(value, "|\n;,"))
    return None
