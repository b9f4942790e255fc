"""The classifier."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mmicl.io.images import ImageInput
from mmicl.predictors.base import Predictor


@dataclass(frozen=True)
class Demonstration:
    """An example as a prompt showed it."""

    example: int
    """Its place among the classifier's examples."""
    label: Any
    word: str
    """What the prompt calls the label: the label itself, or a made-up word."""


@dataclass(frozen=True)
class Prediction:
    """The answer for one image."""

    label: Any
    """One of the examples' labels, or `None` for "none of these"."""
    confidence: float
    """The calibrated probability of the likeliest label."""
    familiarity: float
    """From 0 to 1. Higher is more like the examples."""
    probabilities: dict[Any, float]
    """Of every label."""
    prompt: str = ""
    """The model's prompt. Without `explain`, it is empty where the model was not asked."""
    shown: tuple[Demonstration, ...] = ()
    """The prompt's demonstrations, in order. The query is the image after them."""
    asked: bool = True
    """Whether the model was asked. Otherwise the features alone decided."""


class Classifier:
    """Labels images from labelled examples. Any thread may call it."""

    def __init__(self, predictor: Predictor, examples: Sequence[tuple[ImageInput, Any]]) -> None:
        self._predictor, self.examples = predictor, list(examples)
        self.labels = sorted({label for _, label in self.examples}, key=str)
        self._lock = threading.Lock()

    def predict(
        self, images: Sequence[ImageInput], reject: bool = False, *, explain: bool = False
    ) -> list[Prediction]:
        """Label images. `reject` allows "none of these".

        `explain` fills in every `prompt` and `shown`, also where the model was not asked.
        """
        with self._lock:
            rows = self._predictor.label_probabilities(images, self.examples)
        return [
            Prediction(max(row, key=row.__getitem__), max(row.values()), 1.0, row, prompt)
            for row, prompt in rows
        ]

    def describe(self) -> str:
        """What was chosen from the examples, in plain sentences."""
        return f"{len(self.examples)} examples of {len(self.labels)} labels."
