"""A user's own questions: anything that a build reads, or the rows that a build held out."""

from collections.abc import Sequence
from typing import ClassVar

from mmicl.io.errors import UserError
from mmicl.layouts import Layout
from mmicl.layouts.base import Rows
from mmicl.layouts.rows import MAX_LIST_ITEMS, Row
from mmicl.layouts.source import Source, is_built
from mmicl.layouts.splits import Split
from mmicl_eval.benchmarks.built import built_rows
from mmicl_eval.benchmarks.published import Published


class Table(Published):
    """Your own questions."""

    kind: ClassVar[str] = "table"
    needs: ClassVar[str] = "a table or a folder as mmicl build reads it, or a build's output"
    rule: ClassVar[str] = "accuracy; of an open reply, the final answer counts, with its signs"
    splits: ClassVar[tuple[Split, ...]] = ("test", "validation", "train")

    def reader(self, path: str, split: Split) -> Layout:
        settings = {"images": self.images, "encoding": self.encoding} | self.layout
        return Source.resolve(path, settings).questions(splits=[split])

    def rows(self, path: str, split: Split) -> Rows:
        if not is_built(path):
            return self.reader(path, split).rows()
        if path == self.data and (names := [*self.layout, *(["images"] if self.images else [])]):
            raise UserError(f"{names[0]} has no effect: {path} is built already. Leave it out.")
        return built_rows(path, split, self.pool)

    def labels(self, rows: Sequence[Row]) -> tuple[str, ...]:
        """All that the data has, unless most occur once: those are open answers, such as codes."""
        labelled = [row for row in rows if row.task == "classification" and row.answers]
        if labelled and not self.demonstrations and rows[-1].split != "train":
            training = self.rows(self.data, "train")
            labelled += [r for r in training if isinstance(r, Row) and r.task == "classification"]
        names = sorted({answer for row in labelled for answer in row.answers})
        return tuple(names) if 1 < len(names) <= min(len(labelled) / 2, MAX_LIST_ITEMS) else ()
