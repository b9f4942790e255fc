"""SMMILE and SMMILE++: medical problems, each with the demonstrations that a clinician chose."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

from mmicl.io.errors import UserError
from mmicl.io.tables import TableRow
from mmicl.io.text import text_of
from mmicl.layouts.base import Layout, Rows
from mmicl.layouts.own_files import image_from
from mmicl.layouts.rows import Row, convert

_COLUMNS = ("problem_id", "order", "image", "question", "answer")
_TABLES = ("data/*.parquet", "*.parquet", "*.jsonl", "*.csv")


class Smmile(Layout):
    """A table with a row for each image. In a problem's `order`, the last row is the query."""

    licence: ClassVar[str] = "CC BY 4.0; the images keep their sources' terms"
    takes_demonstrations: ClassVar[bool] = False  # Its queries name their own.

    def read(self) -> Rows:
        problems: dict[str, list[TableRow]] = {}
        for path in self.files(*_TABLES):
            for row in self.opener.table(
                path, self._is_header, f"the columns {', '.join(_COLUMNS)}"
            ):
                if row.problem or not (name := text_of(row.cells.get("problem_id"))):
                    raise UserError(f"{row.where}: {row.problem or 'it has no problem_id'}.")
                problems.setdefault(name, []).append(row)
        return convert(((rows[0].where, (n, rows)) for n, rows in problems.items()), self._problem)

    @staticmethod
    def _is_header(keys: set[str]) -> bool:
        return keys.issuperset(_COLUMNS)

    def _problem(self, _where: str, problem: tuple[str, list[TableRow]]) -> Iterator[Row]:
        name, table = problem
        ordered = {float(row.cells["order"]): row for row in table}
        if len(ordered) < len(table):
            raise UserError(f"two rows of the problem '{name}' have the same order")
        *shown, query = (
            self._row(ordered[order].where, f"{name}/{place}", ordered[order].cells)
            for place, order in enumerate(sorted(ordered))
        )
        yield from shown
        yield replace(query, id=name, split="test", demonstrations=tuple(row.id for row in shown))

    def _row(self, where: str, name: str, cells: dict[str, Any]) -> Row:
        if not cells["image"]:
            raise UserError(f"its problem lacks the image of {where}")
        return Row(
            where,
            id=name,
            task="vqa",
            pictures=(image_from(cells["image"], self.image_folder),),
            answers=(text_of(cells["answer"]),),
            question=text_of(cells["question"]),
            category=text_of(cells.get("speciality")),
        )
