"""The generated sets of `mmicl tasks`, scored by real benchmarks' rules under their own names."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from mmicl_eval.benchmarks.matching import Raven, Winoground
from mmicl_eval.benchmarks.yes_no import Mme
from mmicl_eval.metrics.questions import Item
from mmicl_eval.metrics.scores import Scores, ratio

_ORIGIN = "mmicl tasks"


class Pairs(Winoground):
    """Generated pairs of captions that differ in word order. Not Winoground."""

    origin: ClassVar[str] = _ORIGIN
    hub: ClassVar[str] = ""


class Matrices(Raven):
    """Generated 2 by 2 matrices. Not Raven's."""

    needs: ClassVar[str] = "exp-N/ folders"
    origin: ClassVar[str] = _ORIGIN


class Checks(Mme):
    """Generated questions on colour and shape. Not MME."""

    origin: ClassVar[str] = _ORIGIN
    hub: ClassVar[str] = ""

    def score(self, items: Sequence[Item]) -> Scores:
        """Also plain accuracy: among percentages, MME's 100 for always saying no looks perfect."""
        scores = super().score(items)

        def measure(weights: np.ndarray) -> dict[str, float]:
            accuracy = ratio(weights @ scores.values, weights.sum())
            return {"accuracy": accuracy, **scores.measure(weights)}

        chance = {"accuracy": 50.0, **scores.chance}
        return replace(scores, measure=measure, chance=chance)
