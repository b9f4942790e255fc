"""One task of VL-ICL Bench or of TrueMICL, which lays its tasks out in the same way."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from mmicl.io.errors import UserError, shorten
from mmicl.io.opener import Records
from mmicl.io.text import text_of
from mmicl.layouts.base import Layout, Rows
from mmicl.layouts.rows import Row, convert

OPERATORS = ("+", "-", "x")
"""In the order of a support record's three answers."""
OPEN_MI = "open_mi"


def answer_forms(value: Any) -> tuple[str, ...]:
    """An answer, and for a lettered one such as `B)Walter`, the other ways to give it."""
    text = text_of(value)
    if match := re.fullmatch(r"([A-Z])\)(\w+)", text):
        return text, f"{match[1]}) {match[2]}", match[2], match[1]
    return (text,)


class VlIcl(Layout):
    """`query.json` and `support.json`. A row's category is its hidden rule, if it has one."""

    licence: ClassVar[str] = "that of each task's source"
    takes_demonstrations: ClassVar[bool] = False  # Random ones would follow different rules.

    def read(self) -> Rows:
        queries = list(convert(self._records("query.json"), self._query))
        yield from queries
        if any(isinstance(r, Row) and r.split == "test" and not r.demonstrations for r in queries):
            yield from convert(self._records("support.json"), self._support)

    def _records(self, name: str) -> Records:
        if not self.folder.is_dir():
            raise UserError(f"{self.path} does not exist.")
        if not (path := self.folder / name).is_file():
            tasks = sorted(str(query.parent) for query in self.folder.glob("*/query.json"))
            remedy = f"Give one task's folder: {', '.join(tasks)}" if tasks else ""
            raise UserError(f"{self.folder} has no {name}. {remedy or 'Download the task again'}.")
        return (
            (where, (str(n), item))
            for n, (where, item) in enumerate(self.opener.list_records(path))
        )

    def _row(self, where: str, name: str, record: Any, answer: Any, category: str) -> Row:
        paths = record["image"] if isinstance(record["image"], list) else [record["image"]]
        # Paths start with the task's folder, which may since have been renamed.
        places = ((p, p.partition("/")[2] or p, f"../{p}") for p in map(text_of, paths))
        images, question = tuple(self.picture(*each) for each in places), record["question"]
        return Row(
            where, name, "vqa", images, answer_forms(answer), text_of(question), (), category
        )

    def _query(self, where: str, numbered: tuple[str, Any]) -> Iterator[Row]:
        name, record = numbered
        rule = text_of(record.get("operator") or record.get("feature"))
        if "operator" in record and rule not in OPERATORS:
            raise UserError(f"its operator {shorten(rule)} is not one of {' '.join(OPERATORS)}")
        query = replace(self._row(where, name, record, record["answer"], rule), split="test")
        if "support" in record:
            own = list(self._own_support(query, record))
            if query.answers not in (row.answers for row in own):
                raise UserError(f"its answer {shorten(query.answers[0])} has no support images")
            query = replace(query, category=OPEN_MI, demonstrations=tuple(row.id for row in own))
            yield from own
        yield query

    def _own_support(self, query: Row, record: Any) -> Iterator[Row]:
        for label in record["classes"]:
            for number, path in enumerate(record["support"][label]["images"]):
                shown = {"image": path, "question": query.question}
                yield self._row(query.where, f"{query.id}/{label}/{number}", shown, label, OPEN_MI)

    def _support(self, where: str, numbered: tuple[str, Any]) -> Iterator[Row]:
        number, record = numbered
        row = partial(self._row, where)
        if "same" in record:
            for side in ("same", "diff"):
                yield row(f"support{number}/{side}", record[side], record[side]["answer"], "")
        elif isinstance(record["answer"], list):
            for operator, answer in zip(OPERATORS, record["answer"], strict=True):
                yield row(f"support{number}/{operator}", record, answer, operator)
        else:
            rule = text_of(record.get("operator") or record.get("feature"))
            yield row(f"support{number}", record, record["answer"], rule)
