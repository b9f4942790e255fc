"""A benchmark: its data, its questions and its scoring rule."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import Field, field_validator

from mmicl.episodes.fewshot import Shots
from mmicl.errors import UserError, note
from mmicl.io.bank import ImageBank
from mmicl.io.files import to_json_lines
from mmicl.layouts.rows import refusal
from mmicl_eval.manner import Manner
from mmicl_eval.metrics import scores
from mmicl_eval.questions import Item, Prediction, Trial

RUNNING = {"data", "images", "device", "precision", "answers", "rank", "ranks", "model"}
"""Settings that say where or how a benchmark runs, not what it asks."""


class Benchmark(Manner, ABC):
    needs: ClassVar[str]
    """The files, for `mmicl eval --list`."""
    origin: ClassVar[str] = ""
    """Where to get them."""
    rule: ClassVar[str] = "accuracy"
    """Names the scoring rule in the results."""
    text_is_labels: ClassVar[bool] = False
    """Whether the demonstrations' labels are all the text that a prompt has."""

    data: str
    """The benchmark's folder or file, or its name on the hub. `--data` sets it."""
    shots: Shots = [0]
    """Demonstrations before each query. Each value of a list is evaluated."""
    limit: int | None = Field(None, ge=1)
    """Ask a random subset of this size. Questions that are scored together count as one."""
    seed: int = 0
    """Decides the subset under `limit`, the demonstrations, and an audit's changes."""
    seeds: int = Field(1, ge=1, le=100)
    """Draws of the demonstrations. The metrics are over all of them."""
    on_error: Literal["stop", "skip"] = "stop"
    """`skip` leaves out bad rows and images, and says so."""
    model: dict[str, Any] = {}
    """Changes to the model's settings, such as `model.max_tokens=1024`."""
    device: str = "auto"
    """Such as `cpu` or `cuda:1`. `auto` takes a GPU if there is one."""
    precision: str = "auto"
    """`fp32`, `bf16`, or `auto`: bf16 on a GPU that has it."""

    @field_validator("shots")
    @classmethod
    def _each_once(cls, shots: list[int]) -> list[int]:
        return sorted(set(shots))

    @abstractmethod
    def trials(self, images: ImageBank) -> list[Trial]:
        """Read and check the data, before any model is loaded. Images go into `images`."""

    def classifier_trials(self, images: ImageBank) -> list[Trial]:
        """One trial with `examples`, if the questions are images to label from them."""
        return []

    def score(self, items: Sequence[Item]) -> scores.Scores:
        return scores.accuracy(items)

    def submission(self, items: Sequence[Item]) -> dict[str, bytes]:
        """Files in the benchmark's official format, by name."""
        answers = zip(items, self.answers_of(items), strict=True)
        lines = ({"id": item[0].id, "answer": text} for item, text in answers)
        return {"answers.jsonl": to_json_lines(lines)}

    def read_submission(self, path: Path) -> list[Prediction]:
        """Predictions from a file in the official format."""
        raise UserError(f"{path} is not a predictions file of mmicl eval.")

    @staticmethod
    def answers_of(items: Sequence[Item]) -> list[str]:
        return [item[0].answer or "" for item in items]

    def settings(self, *, defaults: bool = True) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude=RUNNING, exclude_defaults=not defaults)

    def problem(self, message: str) -> None:
        if self.on_error == "stop":
            raise refusal(message)
        note(f"Left out: {message}.")
