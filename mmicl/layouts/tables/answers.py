"""What a table's answers are: short or long text, JSON objects, or lists."""

import ast
import re
import warnings
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Literal

from mmicl.episodes.schemas import MAX_NESTING, MAX_SCHEMA_KEYS, canonical, merge_keys
from mmicl.io.errors import UserError
from mmicl.io.jsonfiles import parse_json
from mmicl.io.text import text_of
from mmicl.layouts.rows import MAX_TEXT_CHARACTERS
from mmicl.layouts.tables.cells import is_filled, items_of, texts_of

AnswerForm = Literal["text", "object", "list"]

ROWS_SEEN = 200
"""The first rows, which settle what a table's answers are."""
LONG_ANSWER, LONG_CAPTION = 60, 200
"""More characters than a phrase has, and than a sentence has."""
_LONG_SHARE = 0.2
_STARTS_AS_JSON = re.compile(r"""\s*(?:\{\s*(?:\}\s*\Z|["'])|\[\s*(?:\{\s*["']|\[\s*["'{]))""")
_KEYS_OF_VQA = {"answer", "answer_confidence", "answer_id", "raw_answer"}
_NAMES = {"text": "text", "object": "a JSON object", "list": "a list"}


class Answers:
    """Reads the answers of one table. All are of one form: the setting's, or else the commonest."""

    def __init__(
        self, given: AnswerForm | None, first_cells: Iterable[Any], *, order_keys: bool
    ) -> None:
        self._given, self._order_keys = given, order_keys
        self._orders: dict[tuple[str, ...], list[str]] = {}
        forms, self._first_texts = Counter[AnswerForm](), list[str]()
        for cell in first_cells:
            with suppress(UserError):  # A bad row is named in its turn.
                for value in self._values(cell)[:1]:
                    forms[_form_of(value)] += 1
                    self._first_texts += [value] if isinstance(value, str) else []
        self._form = given or max(forms, key=forms.__getitem__, default=None)
        self._tasks = {asked: self._long_task(asked) for asked in (False, True)}

    def __call__(self, cell: Any) -> tuple[str, ...]:
        """The answers of which any is right. An object or a list is canonical JSON."""
        values = self._values(cell)
        for form in map(_form_of, values):
            self._form = self._form or form
            if form == self._form:
                continue
            if self._given:
                raise UserError(f"its answer is {_NAMES[form]}, and answer_form is {self._given}")
            raise UserError(
                f"its answer is {_NAMES[form]}, where the table's usual answer is "
                f"{_NAMES[self._form]}. To read every answer as text, set answer_form=text"
            )
        return tuple(value if isinstance(value, str) else self._spelt(value) for value in values)

    def task(self, *, asked: bool) -> str | None:
        """That of a row with a question or without, unless the answers are short text."""
        return {"object": "fields", "list": "list"}.get(self._form or "", self._tasks[asked])

    def _long_task(self, asked: bool) -> str | None:
        texts, limit = self._first_texts, LONG_ANSWER if asked else LONG_CAPTION
        count = sum(len(text) > limit or "\n" in text for text in texts)
        return "long_text" if count and count >= _LONG_SHARE * len(texts) else None

    def _values(self, cell: Any) -> list[Any]:
        if isinstance(cell, str):
            if not self._is_written_json(cell):
                return [*filter(None, texts_of(cell))]
            cell = _parsed(cell)
        if not isinstance(cell, dict | list):
            return [text_of(cell)] if is_filled(cell) else []
        if isinstance(cell, list) and cell and all(isinstance(pair, tuple) for pair in cell):
            cell = dict(cell)  # Parquet's map.
        if self._given == "list" and isinstance(cell, list):
            return [cell]
        items = [cell] if isinstance(cell, dict) else items_of(cell)
        values = [*map(self._value, items)]
        has_objects = any(isinstance(item, dict) and not _is_vqa(item) for item in items)
        if isinstance(cell, list) and has_objects and not self._given:
            raise UserError(
                "its answer is a list of objects. If the list is the answer, set answer_form=list; "
                "if any one of them is right, answer_form=object"
            )
        return [value for value in values if value != ""]

    def _is_written_json(self, text: str) -> bool:
        if self._given == "list":
            return text.lstrip().startswith("[")
        if self._given == "object":
            return text.lstrip().startswith(("{", "["))
        return not self._given and _STARTS_AS_JSON.match(text) is not None

    def _value(self, item: Any) -> Any:
        """One of the right answers. VQA's objects stand for their `answer`."""
        if isinstance(item, str) and self._is_written_json(item):
            item = _parsed(item)
        if isinstance(item, dict) and _is_vqa(item) and self._given != "object":
            return text_of(item["answer"])
        if not isinstance(item, dict | list):
            return text_of(item)
        return canonical(item) if self._given == "text" else item

    def _spelt(self, value: Any) -> str:
        return canonical(self._ordered(value, ()) if self._order_keys else value)

    def _ordered(self, value: Any, path: tuple[str, ...]) -> Any:
        """With its keys in the order that the table first gave them."""
        if len(path) > MAX_NESTING:
            return value
        if isinstance(value, list):
            return [self._ordered(item, (*path, "")) for item in value]
        if not isinstance(value, dict):
            return value
        order = self._orders.setdefault(path, [])
        if len(order) + len(value) > 2 * MAX_SCHEMA_KEYS:
            return value
        merge_keys(order, value)
        return {key: self._ordered(value[key], (*path, key)) for key in order if key in value}


def _is_vqa(item: dict[str, Any]) -> bool:
    return "answer" in item and item.keys() <= _KEYS_OF_VQA


def _form_of(value: Any) -> AnswerForm:
    if isinstance(value, str):
        return "text"
    return "object" if isinstance(value, dict) else "list"


def _parsed(text: str) -> Any:
    """JSON, or the same as Python prints it, which is how pandas saves an object in a cell."""
    if len(text) > MAX_TEXT_CHARACTERS:
        raise UserError(f"its text is longer than {MAX_TEXT_CHARACTERS:,} characters")
    try:
        return parse_json(text, "its answer", numbers_as_text=True)
    except UserError as error:
        unparsable = (SyntaxError, ValueError, TypeError, MemoryError, RecursionError)
        with warnings.catch_warnings(action="ignore"), suppress(*unparsable):
            value = ast.literal_eval(text.strip())
            if isinstance(value, dict | list) and "is given twice" not in str(error):
                return value
        raise UserError(f"{error} To read every answer as text, set answer_form=text") from None
