"""The tables of `mmicl rules`, whose rule only the demonstrations reveal."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import numpy as np

from mmicl.episodes.records import Sample
from mmicl.io.errors import UserError
from mmicl.layouts import Layout
from mmicl.layouts.rows import Row
from mmicl.layouts.splits import Split
from mmicl_eval.benchmarks.published import Published
from mmicl_eval.metrics.in_context import right_number_or_text
from mmicl_eval.metrics.questions import Item, Question
from mmicl_eval.metrics.scores import Scores


def _set_of(name: str) -> str:
    """Rows `7-sum` and `7-product` ask one image under two rules."""
    return name.split("-")[0]


class Rules(Published):
    """Generated tasks with a hidden rule."""

    kind: ClassVar[str] = "table"
    needs: ClassVar[str] = "one of the tables, such as test/counting.jsonl"
    origin: ClassVar[str] = "mmicl rules"
    rule: ClassVar[str] = "accuracy; chance is the most possible without the demonstrations' images"
    splits: ClassVar[tuple[Split, ...]] = ("test", "validation", "train")
    template: str | None = "{question}"
    show_options: bool = False
    demonstration_images: bool = True
    """Off, the demonstrations keep only their text: the control."""

    def reader(self, path: str, split: Split) -> Layout:
        if Path(path).is_dir():
            raise UserError(
                f"{path} is a folder. Give {self.needs}, or run the suite: mmicl eval rules."
            )
        return super().reader(path, split)

    def unit(self, row: Row) -> str:
        return _set_of(row.id)

    def question(self, sample: Sample, shown: Sequence[Sample], repeat: int = 0) -> Question:
        if not self.demonstration_images:
            shown = [replace(each, images=()) for each in shown]
        return super().question(sample, shown, repeat)

    def score(self, items: Sequence[Item]) -> Scores:
        firsts = [item[0] for item in items]
        sizes = Counter((p.repeat, _set_of(p.id)) for p in firsts)
        chances = np.array([1 / sizes[p.repeat, _set_of(p.id)] for p in firsts])
        chance = {"accuracy": 100 * float(chances.mean())}
        return replace(right_number_or_text(items), chances=chances, chance=chance)
