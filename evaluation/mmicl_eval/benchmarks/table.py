"""A user's own questions: a table, a datasets folder, or the rows that a build held out."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from mmicl.errors import UserError
from mmicl.io.tables import TABLE_SUFFIXES
from mmicl.layouts.base import Rows, Split
from mmicl.layouts.hugging_face import Datasets
from mmicl.shards.format import MANIFEST
from mmicl_eval.benchmarks.built import built_rows
from mmicl_eval.benchmarks.published import Published
from mmicl_eval.metrics import scores
from mmicl_eval.questions import Item


class Table(Published):
    """Your own questions."""

    kind: ClassVar[str] = "table"
    needs: ClassVar[str] = "a table or a datasets folder as mmicl build reads it, or its output"
    rule: ClassVar[str] = "accuracy; of an open reply, the final answer counts, with its signs"
    splits: ClassVar[tuple[Split, ...]] = ("test", "validation", "train")

    def rows(self, path: str, split: Split) -> Rows:
        if not (folder := Path(path)).is_dir():
            return self.reader(path, split).rows()
        if (folder / MANIFEST).exists() and any(folder.glob("episodes-*.tar")):
            return built_rows(path, split, self.pool)
        if not any(file.suffix.lower() in (*TABLE_SUFFIXES, ".gz") for file in folder.rglob("*")):
            raise UserError(f"{path} holds no table. For class folders, the benchmark is fewshot.")
        return self.read_as(Datasets, path, split).rows()

    def score(self, items: Sequence[Item]) -> scores.Scores:
        return scores.accuracy(items, scores.states_truth)
