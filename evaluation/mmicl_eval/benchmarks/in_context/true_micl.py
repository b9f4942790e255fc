"""TrueMICL, whose tasks cannot be solved without the demonstrations' images."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from mmicl.episodes.fewshot import Shots
from mmicl.io.errors import note
from mmicl.io.images.bank import ImageBank
from mmicl_eval.benchmarks.in_context.vl_icl import VlIcl
from mmicl_eval.metrics.in_context import right_number_or_text
from mmicl_eval.metrics.questions import Item, Trial
from mmicl_eval.metrics.scores import Scores


class TrueMicl(VlIcl):
    """One task of TrueMICL. Demonstrations share the query's operator or feature."""

    origin: ClassVar[str] = "huggingface.co/datasets/ShuoChen99/TrueMICL"
    rule: ClassVar[str] = "accuracy"
    shots: Shots = [4]
    instruction: str = "Learn the task from the examples. Give only the answer."
    """Text before the first demonstration."""

    def trials(self, images: ImageBank) -> list[Trial]:
        trials = super().trials(images)
        if Path(self.data).absolute().name == "clevr":
            note(
                "This task's files do not say which colour a query counts, so random "
                "demonstrations cannot reveal it. Read its accuracy beside the majority baseline."
            )
        return trials

    def score(self, items: Sequence[Item]) -> Scores:
        return right_number_or_text(items)
