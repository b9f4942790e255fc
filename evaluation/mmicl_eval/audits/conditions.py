"""Running one benchmark's questions under several conditions."""

import random
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from mmicl.episodes.kinds import OPEN_TASKS
from mmicl.io.errors import UserError
from mmicl.io.files import derive_seed
from mmicl.io.images.bank import ImageBank
from mmicl.io.images.sets import ImageSet
from mmicl.outputs.owning import OutputFolder
from mmicl_eval.audits.changes import Change
from mmicl_eval.benchmarks.base import Benchmark
from mmicl_eval.benchmarks.leaks import LEFT_OUT, WITHOUT_TRAINING_IMAGES, leaked_questions
from mmicl_eval.benchmarks.scoring import groups_of
from mmicl_eval.metrics.questions import (
    Item,
    Prediction,
    Question,
    Trial,
    as_items,
    prediction_lines,
)
from mmicl_eval.metrics.scores import Scores
from mmicl_eval.metrics.statistics import gain, mean_percent
from mmicl_eval.running.asking import Asker
from mmicl_eval.running.runner import (
    NO_IMAGES,
    REUSABLE,
    Checked,
    Loader,
    draw_trials,
    prepare,
    refuse_emptied_prompts,
    refuse_without_effect,
)

Counts = np.ndarray | float
MIN_GROUPS = 10
ALPHA = 0.05
USUAL_SHOTS = 4
"""Of the demonstration audit."""


@dataclass(frozen=True)
class Outcome:
    items: Sequence[Item]
    scores: Scores

    @property
    def counts(self) -> np.ndarray:
        """How much each item counts in the main metric."""
        return np.ones(len(self.items)) if self.scores.counts is None else self.scores.counts


@dataclass(frozen=True)
class Audit(Checked):
    """It has one setting, whose questions it changes in several ways."""

    kind: str
    groups: np.ndarray
    """What the questions share: images, and draws of demonstrations."""
    headers: list[dict[str, Any]] = field(default_factory=list)
    """The start of the results, for each model that has been asked."""
    cut_replies: Counter[str] = field(default_factory=Counter)
    """How many replies had not ended at their limit, by condition."""
    shortened: set[str] = field(default_factory=set)
    """The ids of the questions that lost demonstrations to fit a model."""

    @property
    def trial(self) -> Trial:
        return self.trials[0]

    @property
    def has_open_answers(self) -> bool:
        """Whether they are objects, lists or long text, whose credit is a matter of degree."""
        return all(
            q.episode.schema or q.episode.query.task in OPEN_TASKS for q in self.trial.questions
        )

    def not_its_settings(self) -> dict[str, str]:
        own = {} if self.kind == "demos" else super().not_its_settings()
        return own | {"metric": "an audit uses the main metric. Leave it out"}

    @classmethod
    def prepare(
        cls, kind: str, name: str, benchmark: Benchmark, out: Path, trained: ImageSet = NO_IMAGES
    ) -> "Audit":
        OutputFolder(out).check_owner(f"{kind} audit")
        if benchmark.share[1] > 1:
            raise UserError("An audit starts its own processes. Give ranks without rank.")
        excused = []
        if kind == "demos" and benchmark.shots is None:
            benchmark, excused = benchmark.model_copy(update={"shots": [USUAL_SHOTS]}), ["shots"]
        images = ImageBank()
        trials = draw_trials(benchmark, images, trained)
        if len(trials) > 1:
            raise UserError(f"An audit takes one setting, not {', '.join(t.name for t in trials)}.")
        blanks = [Prediction.blank(question) for question in trials[0].questions]
        if not all(blank.truths for blank in blanks):
            raise UserError("This audit cannot answer: the split has no published answers.")
        least = 2 if benchmark.text_is_labels else MIN_GROUPS  # Its episodes differ even so.
        if (count := len({blank.group for blank in blanks})) < least:
            unseen = " that the model was not trained on" if LEFT_OUT in trials[0].setting else ""
            raise UserError(
                f"This audit cannot answer: it needs questions on {least} distinct images{unseen}, "
                f"and there are {count}."
            )
        groups = groups_of([[blank] for blank in blanks])
        audit = cls(name, benchmark, trials, images, out, trained, kind, groups)
        refuse_without_effect(audit.without_effect(), excused)
        return audit

    def asker(self, load: Loader) -> Asker:
        """Load a model, and refuse it if the questions cannot be put to it."""
        asker, plans = prepare(self, load(), excused=self.without_effect())
        if self.kind == "demos":
            refuse_emptied_prompts(plans[0], needed=2)
        self.shortened.update(b.id for b in plans[0].blanks if b.dropped_demonstrations)
        self.headers.append(self.header(self.kind, asker, plans))
        return asker

    def claim(self) -> Any:
        """Answers are kept by model, so another model may use the same folder."""
        return OutputFolder(self.out).claim(f"{self.kind} audit", self.identity, reusable=REUSABLE)

    def changed(self, *changes: Change, purpose: str) -> list[Question]:
        """The same `purpose` gives the same questions in every audit, which then share answers."""
        questions = self.trial.questions
        rng = random.Random(derive_seed(self.benchmark.seed, purpose))
        for change in changes:
            questions = change(questions, rng)
        return questions

    def ask(
        self, asker: Asker, conditions: Mapping[str, Sequence[Question]], prefix: str = ""
    ) -> dict[str, Outcome]:
        outcomes = {}
        for name, questions in conditions.items():
            predictions = asker.predict(questions, name) or []
            lines = prediction_lines(self.name, predictions)
            OutputFolder(self.out).publish(f"predictions/{prefix}{name}.jsonl", lines)
            self.cut_replies.update(name for prediction in predictions if prediction.cut)
            items = as_items(predictions)
            outcomes[name] = Outcome(items, self.benchmark.score(items))
        return outcomes

    def without_training_images(
        self, values: Mapping[str, np.ndarray], standard: Outcome, among: np.ndarray
    ) -> dict[str, Any]:
        """Where some questions are on training images, the figures of the others `among` them."""
        leaked = leaked_questions(self.trial, self.images, self.trained)
        if not (omitted := leaked.get(WITHOUT_TRAINING_IMAGES)):
            return {}
        items = standard.items
        kept = among & np.array([(item[0].repeat, item[0].id) not in omitted for item in items])
        columns = {name: column[kept] for name, column in values.items() if kept.any()}
        return {
            WITHOUT_TRAINING_IMAGES: figures(columns, groups_of(items)[kept], standard.counts[kept])
        }


def figures(
    values: Mapping[str, np.ndarray], groups: np.ndarray, counts: Counts = 1.0
) -> dict[str, Any]:
    """Each condition's mean credit, in percent, with its interval."""
    means = {name: mean_percent(column, groups, counts) for name, column in values.items()}
    return {
        "n": len(groups),
        "metrics": {name: pair[0] for name, pair in means.items()},
        "intervals": {name: pair[1] for name, pair in means.items()},
    }


def paired(
    values: Mapping[str, np.ndarray],
    groups: np.ndarray,
    pairs: Sequence[tuple[str, str]],
    counts: Counts = 1.0,
) -> dict[str, dict[str, Any]]:
    return {f"{a} - {b}": asdict(gain(values[a], values[b], groups, counts)) for a, b in pairs}
