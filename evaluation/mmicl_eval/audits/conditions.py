"""Running one benchmark's questions under several conditions."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mmicl.errors import UserError
from mmicl.io.bank import ImageBank
from mmicl.io.files import Folder, derive_seed, write_bytes
from mmicl_eval.asking import Asker
from mmicl_eval.audits.changes import Change
from mmicl_eval.benchmarks.base import Benchmark
from mmicl_eval.metrics.scores import Scores
from mmicl_eval.questions import Item, Prediction, Question, Trial, as_items, prediction_lines
from mmicl_eval.runner import Checked
from mmicl_eval.scoring import groups_of
from mmicl_eval.statistics import gain, mean_percent

MIN_GROUPS = 10
ALPHA = 0.05


@dataclass(frozen=True)
class Outcome:
    items: Sequence[Item]
    scores: Scores


@dataclass(frozen=True)
class Audit(Checked):
    """It has one setting, whose questions it changes in several ways."""

    kind: str
    groups: np.ndarray
    """What the questions share: images, and draws of demonstrations."""

    @property
    def trial(self) -> Trial:
        return self.trials[0]

    @classmethod
    def prepare(cls, kind: str, name: str, benchmark: Benchmark, out: Path) -> "Audit":
        Folder(out).check_owner(f"{kind} audit")
        if benchmark.ranks > 1:
            raise UserError("An audit runs in one process. Remove ranks=…")
        trials = benchmark.trials(images := ImageBank())
        if len(trials) > 1:
            raise UserError(f"An audit takes one setting, not {', '.join(t.name for t in trials)}.")
        blanks = [Prediction.blank(question) for question in trials[0].questions]
        if not all(blank.truths for blank in blanks):
            raise UserError("This audit cannot answer: the split has no published answers.")
        least = 2 if benchmark.text_is_labels else MIN_GROUPS  # Its episodes differ even so.
        if (count := len({blank.group for blank in blanks})) < least:
            raise UserError(
                f"This audit cannot answer: it needs questions on {least} distinct images, "
                f"and there are {count}."
            )
        return cls(name, benchmark, trials, images, out, kind, groups_of([[b] for b in blanks]))

    def claim(self) -> Any:
        """Answers are kept by model, so another model may use the same folder."""
        return Folder(self.out).claim(f"{self.kind} audit", self.identity)

    def changed(self, *changes: Change, purpose: str) -> list[Question]:
        """The same `purpose` gives the same questions in every audit, which then share answers."""
        questions, rng = (
            self.trial.questions,
            random.Random(derive_seed(self.benchmark.seed, purpose)),
        )
        for change in changes:
            questions = change(questions, rng)
        return questions

    def ask(
        self, asker: Asker, conditions: Mapping[str, Sequence[Question]], prefix: str = ""
    ) -> dict[str, Outcome]:
        found = {}
        for name, questions in conditions.items():
            predictions = asker.predict(questions, name) or []
            path = self.out / "predictions" / f"{prefix}{name}.jsonl"
            write_bytes(path, prediction_lines(self.name, predictions))
            items = as_items(predictions)
            found[name] = Outcome(items, self.benchmark.score(items))
        return found


def figures(values: Mapping[str, np.ndarray], groups: np.ndarray) -> dict[str, Any]:
    """Each condition's mean credit, in percent, with its interval."""
    found = {name: mean_percent(column, groups) for name, column in values.items()}
    return {
        "n": len(groups),
        "metrics": {name: pair[0] for name, pair in found.items()},
        "intervals": {name: pair[1] for name, pair in found.items()},
    }


def paired(
    values: Mapping[str, np.ndarray], groups: np.ndarray, pairs: Sequence[tuple[str, str]]
) -> dict[str, dict[str, Any]]:
    return {f"{a} - {b}": asdict(gain(values[a], values[b], groups)) for a, b in pairs}
