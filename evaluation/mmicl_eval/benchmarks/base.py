"""A benchmark: its data, its questions and its scoring rule."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PrivateAttr, field_validator

from mmicl.episodes.fewshot import Shots
from mmicl.io.config import as_list
from mmicl.io.errors import UserError, note
from mmicl.io.files import to_json_lines
from mmicl.io.hooks import HookName
from mmicl.io.images.bank import ImageBank
from mmicl.io.images.sets import ImageSet
from mmicl.layouts.rows import refusal
from mmicl_eval.benchmarks.asking_settings import AskingSettings
from mmicl_eval.benchmarks.submissions import ReplyFile
from mmicl_eval.metrics import open_answers, scores
from mmicl_eval.metrics.questions import Item, Prediction, Trial

OwnEncoder = Callable[[], dict[str, Any]]
"""Gives the settings of a selection that retrieves by a model's own features, if it can."""
RUNNING = {
    "data",
    "images",
    "device",
    "precision",
    "answers",
    "rank",
    "ranks",
    "model",
    "unseen_by",
}
"""Settings that say where or how a benchmark runs, not what it asks."""
REPORTING = {"metric", "conditions"}
"""Settings that add to the results or take from them. A folder's next run may change them."""
Condition = Literal[
    "no_demonstrations",
    "other_demonstrations",
    "shuffled_labels",
    "shuffled_images",
    "text_only",
    "reordered",
    "made_up_labels",
]


class Benchmark(AskingSettings, ABC):
    needs: ClassVar[str]
    """The files, for `mmicl eval --list`."""
    origin: ClassVar[str] = ""
    """Where to get them. A benchmark that has none is of the user's own data."""
    rule: ClassVar[str] = "accuracy"
    """Names the scoring rule in the results."""
    text_is_labels: ClassVar[bool] = False
    """Whether the demonstrations' labels are all the text that a prompt has."""

    data: str
    """The benchmark's folder or file, or its name on the hub. `--data` sets it."""
    encoding: str | None = None
    """Of text files that are not Unicode, such as `cp1250`: the data, and predictions to score."""
    shots: Shots | None = None
    """Demonstrations before each query. Each value of a list is evaluated. Default: none."""
    limit: int | None = Field(None, ge=1)
    """Ask a random subset of this size. Questions that are scored together count as one."""
    seed: int = 0
    """Decides the subset under `limit`, the demonstrations, and an audit's changes."""
    seeds: int = Field(1, ge=1, le=100)
    """Draws of the demonstrations. The metrics are over all of them."""
    on_error: Literal["stop", "skip"] = "stop"
    """`skip` leaves out bad rows and images, and says so."""
    training_images: Literal["leave_out", "keep"] = "leave_out"
    """What becomes of your questions on images that the model was trained on. With `keep`, and
    on a published benchmark, the figure without them is given beside the whole."""
    unseen_by: str | None = None
    """A run whose training images are left out too, so that another model is asked the same
    questions as that run."""
    metric: HookName | None = None
    """Your own, as `module:function`. It takes the reply and the list of true answers, as text,
    and gives a credit where 1 is right. Its mean is reported in percent, under its name."""
    conditions: Annotated[list[Condition], BeforeValidator(as_list)] = []
    """In the demonstration audit, ask only these, beside `standard` and `no_demonstrations`."""
    model: dict[str, Any] = {}
    """Changes to the model's settings, such as `model.max_tokens=1024`."""
    device: str = "auto"
    """Such as `cpu` or `cuda:1`. `auto` takes a GPU if there is one."""
    precision: str = "auto"
    """`fp32`, `bf16`, `int8` on a CPU, or `auto`: bf16 where the hardware has it."""

    _left_out: ImageSet = PrivateAttr(ImageSet())

    @field_validator("shots")
    @classmethod
    def _each_once(cls, shots: list[int] | None) -> list[int] | None:
        return shots and sorted(set(shots))

    @property
    def shot_counts(self) -> list[int]:
        return self.shots or [0]

    def leaving_out(self, images: ImageSet) -> Self:
        """The same benchmark, whose `trials` fill their `limit` with questions on other images."""
        copy = self.model_copy()
        copy._left_out = images
        return copy

    def retrieving_by(self, encoder: OwnEncoder) -> Self:
        """The same benchmark, with the model's own encoder where that suits its answers."""
        return self

    @abstractmethod
    def trials(self, images: ImageBank) -> list[Trial]:
        """Read and check the data, before any model is loaded. Images go into `images`."""

    def without_effect(self, trials: Sequence[Trial]) -> dict[str, str]:
        """The settings that change nothing about these questions, whatever the model, and why."""
        episodes = (part.episode for part in self.all_parts(trials[0].questions))
        reasons = {}
        if self.seeds > 1 and not any(q.repeat for q in trials[-1].questions):
            reasons["seeds"] = "no demonstrations are drawn. Set --shots, or leave it out"
        if self.letters and not any(episode.query.options for episode in episodes):
            reasons["letters"] = "no prompt lists options. Leave it out"
        if not self.constrain and not any(q.episode.schema for q in trials[0].questions):
            reasons["constrain"] = "no answer is a JSON object or list. Leave it out"
        if self.answer_by == "generation" and self.scored_only:
            reasons["answer_by"] = "this benchmark's rule needs probabilities. Leave it out"
        return reasons

    def changed_settings(self) -> set[str]:
        """The names of those that are not at their default."""
        return set(self.model_dump(exclude_defaults=True))

    def score(self, items: Sequence[Item]) -> scores.Scores:
        """Published accuracies use VQA's normal form, which loses signs. The user's own do not."""
        return scores.accuracy(items) if self.origin else open_answers.score(items)

    def submission(self, items: Sequence[Item]) -> dict[str, bytes]:
        """Files in the benchmark's official format, by name."""
        answers = zip(items, self.answers_of(items), strict=True)
        lines = ({"id": item[0].id, "answer": text} for item, text in answers)
        return {"answers.jsonl": to_json_lines(lines)}

    def read_submission(self, file: ReplyFile) -> list[Prediction]:
        """Predictions from a file in the official format."""
        raise UserError(f"{file.path} is not a predictions file of mmicl eval.")

    @staticmethod
    def answers_of(items: Sequence[Item]) -> list[str]:
        return [item[0].answer or "" for item in items]

    def settings(self, *, defaults: bool = True) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude=RUNNING, exclude_defaults=not defaults)

    def problem(self, message: str) -> None:
        if self.on_error == "stop":
            raise refusal(message)
        note(f"Left out: {message}.")
