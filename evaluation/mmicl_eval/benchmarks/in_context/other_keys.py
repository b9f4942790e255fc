"""A table of fields, asked by other keys or in another choice than its own."""

from dataclasses import replace
from typing import Annotated, ClassVar, Self

from pydantic import BeforeValidator, model_validator

from mmicl.episodes.schemas import canonical, structured
from mmicl.io.config import as_list, suggest
from mmicl.io.errors import UserError
from mmicl.layouts.base import Rows
from mmicl.layouts.rows import Row
from mmicl.layouts.splits import Split
from mmicl_eval.benchmarks.table import Table

_Names = Annotated[list[str], BeforeValidator(as_list)]


class OtherKeys(Table):
    """Your own fields, by other keys or in another choice."""

    needs: ClassVar[str] = "a table whose answers are JSON objects"
    fields: _Names = []
    """The fields to ask for, in this order. The demonstrations show only these too."""
    keys: _Names = []
    """A new name for each of `fields`. Default: its own."""

    @model_validator(mode="after")
    def _names_match(self) -> Self:
        if self.keys and len(self.keys) != len(self.fields):
            raise ValueError("give one of keys for each of fields")
        if any(len(set(names)) < len(names) for names in (self.fields, self.keys)):
            raise ValueError("fields and keys may each have a name only once")
        return self

    def rows(self, path: str, split: Split) -> Rows:
        if not self.fields:
            raise UserError("Name the fields to ask for, such as fields=total,date keys=sum,day.")
        for row in super().rows(path, split):
            if isinstance(row, Row):
                row = replace(row, answers=tuple(self._rekeyed(a, row) for a in row.answers))
            yield row

    def _rekeyed(self, answer: str, row: Row) -> str:
        values = structured(answer)
        if not isinstance(values, dict):
            raise UserError(f"{row.where}: its answer is no JSON object, so it has no fields.")
        for field in (field for field in self.fields if field not in values):
            raise UserError(
                f"{row.where}: fields names '{field}', which its answer lacks. "
                f"{suggest(field, values)}"
            )
        pairs = zip(self.keys or self.fields, self.fields, strict=True)
        return canonical({key: values[field] for key, field in pairs})
