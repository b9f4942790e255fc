"""SMMILE and SMMILE++, with open answers or with choices."""

import random
import re
import string
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from mmicl.episodes.fewshot import Shots
from mmicl.episodes.records import Episode, Sample, Template
from mmicl.io.errors import UserError, note
from mmicl.io.files import derive_seed
from mmicl.io.images.bank import ImageBank
from mmicl_eval.benchmarks import submissions
from mmicl_eval.benchmarks.in_context.prescribed import Prescribed
from mmicl_eval.benchmarks.submissions import ReplyFile
from mmicl_eval.metrics.in_context import OFFICIAL, as_said, of_values, with_means
from mmicl_eval.metrics.questions import Item, Prediction, Question, Trial
from mmicl_eval.metrics.scores import Scores, accuracy, ratio

_COLUMNS = ("problem_id", "final_question", "true_answer", "generated_answer")
_MOST_PUBLISHED_SHOTS = 19
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
# A number with its sign and all the marks inside it, or a sign that stands by itself after a word.
_MEANT = re.compile(r"((?:[<>]\s*|(?<!\w)[-+])?\d+(?:[.,/:-]\d+)*[-+]?(?!\w)|(?<=\w)[-+]+(?!\w))")


def _official_form(answer: str) -> str:
    return " ".join(answer.lower().translate(_NO_PUNCTUATION).split())


def _form(answer: str) -> str:
    """The official form, but keeping what tells 1.5 from 15, and CD20+ from CD20-."""
    pieces = _MEANT.split(re.sub("[´’]", "'", answer).replace("−", "-").lower())
    pieces[::2] = [piece.translate(_NO_PUNCTUATION) for piece in pieces[::2]]
    return " ".join("".join(pieces).split())


@dataclass(frozen=True)
class _WrongLetter(Prediction):
    """A published choice whose letter was not the true option's. Its text may be the same."""

    chosen: str = ""


def _officially_right(prediction: Prediction) -> bool:
    if isinstance(prediction, _WrongLetter) and prediction.reply == prediction.chosen:
        return False
    return _official_form(as_said(prediction)) == _official_form(prediction.truths[0])


def _copying_is_right(episode: Episode) -> bool:
    """Whether the commonest demonstration's answer, the first of equals, is the query's."""
    shown = Counter(_form(sample.answers[0]) for sample in episode.demonstrations)
    return [text for text, _ in shown.most_common(1)] == [_form(episode.query.answers[0])]


class Smmile(Prescribed):
    """SMMILE or SMMILE++: medical questions with their own demonstrations."""

    kind: ClassVar[str] = "smmile"
    needs: ClassVar[str] = "its table, or a folder with data/*.parquet"
    origin: ClassVar[str] = "github.com/eth-medical-ai-lab/smmile"
    rule: ClassVar[str] = f"exact match; {OFFICIAL} also deletes signs and decimal points"
    shots: Shots | None = None
    """The most of a problem's demonstrations that are shown. Default: all, which is up to 19."""
    template: str = "{question}"
    """The wording of one example, with `{question}`."""
    choices: bool = False
    """Offer the problem's distinct answers, in random order."""

    @property
    def shot_counts(self) -> list[int]:
        return self.shots or [_MOST_PUBLISHED_SHOTS]

    def question(self, query: Sample, pool: Sequence[Sample], shots: int, seed: int) -> Question:
        if len(pool) > shots and self.shots is None:
            raise UserError(f"'{query.id}' has {len(pool)} demonstrations. Set --shots.")
        episode = self.episode(query, pool[:shots])
        if not self.choices:
            return Question(episode)
        spelt = {_form(sample.answers[0]): sample.answers[0] for sample in (*pool, query)}
        rng = random.Random(derive_seed(seed, "options", query.id))
        options = tuple(rng.sample(list(spelt.values()), len(spelt)))
        query, *shown = (
            replace(sample, options=options, answers=(spelt[_form(sample.answers[0])],))
            for sample in (query, *episode.demonstrations)
        )
        template = Template(self.template.replace("{question}", "{question} {options}"), "")
        return Question(replace(self.episode(query, shown), template=template), options)

    def trials(self, images: ImageBank) -> list[Trial]:
        """Each also gives `copying_accuracy`: that of the commonest demonstration's answer."""
        trials = super().trials(images)
        for trial in (trial for trial in trials if trial.setting["shots"]):
            right = sum(_copying_is_right(question.episode) for question in trial.questions)
            trial.setting["copying_accuracy"] = share = round(ratio(right, len(trial.questions)), 6)
            note(f"{trial.name}: copying the commonest demonstration's answer scores {share:.2f}.")
        return trials

    def score(self, items: Sequence[Item]) -> Scores:
        firsts = [item[0] for item in items]
        if all(p.candidates for p in firsts):
            chosen = accuracy(items)
            return with_means(chosen, {OFFICIAL: chosen.values})
        right = [bool(p.answer) and _form(p.answer or "") == _form(p.truths[0]) for p in firsts]
        official = [_officially_right(p) for p in firsts]
        return with_means(of_values(right, [p.answer for p in firsts]), {OFFICIAL: official})

    def submission(self, items: Sequence[Item]) -> dict[str, bytes]:
        rows = [
            (p.id, p.question, p.truths[0], (p.answer or "") if p.candidates else as_said(p))
            for p, *_ in items
        ]
        return {"result.csv": submissions.csv_bytes([_COLUMNS, *rows])}

    def read_submission(self, file: ReplyFile) -> list[Prediction]:
        """A table with `problem_id`, `true_answer` and `generated_answer`."""
        predictions: dict[str, Prediction] = {}
        for row in file.rows(["generated_answer"]):
            name, truth, reply = (file.text(row, column) for column in (_COLUMNS[0], *_COLUMNS[2:]))
            if name in predictions or not truth:
                fault = "is there twice" if truth else "has no true_answer"
                raise UserError(f"{row.where}: the problem '{name}' {fault}.")
            predictions[name] = Prediction(name, [truth], reply)
            if row.cells.get("selected_option") != row.cells.get("correct_option"):
                predictions[name] = _WrongLetter(name, [truth], reply, chosen=reply)
        return self.checked(list(predictions.values()), file.path)
