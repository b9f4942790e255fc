"""Labelling many images. A damaged one gets its error, and answers are saved as they come."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

from mmicl.classifier.core import CHUNK, Classifier, Prediction
from mmicl.classifier.examples import add_image, label_text
from mmicl.classifier.queries import Query
from mmicl.io.errors import UserError, note
from mmicl.io.images.bank import ImageBank
from mmicl.io.progress import Progress

DIGITS = 4


@dataclass(frozen=True)
class Answer:
    """What is kept of a `Prediction`, with labels as text."""

    label: str
    confidence: float
    familiarity: float
    familiar: bool
    nearest_neighbour: str
    example: int
    asked: bool

    @classmethod
    def of(cls, prediction: Prediction) -> "Answer":
        return cls(
            label_text(prediction.label),
            round(prediction.confidence, DIGITS),
            round(prediction.familiarity, DIGITS),
            prediction.familiar,
            label_text(prediction.nearest_neighbour),
            prediction.example,
            prediction.vote is not None,
        )

    def columns(self, reject: bool) -> dict[str, Any]:
        """What users get, in a table and over HTTP."""
        label = "" if reject and not self.familiar else self.label
        return {"label": label, "confidence": self.confidence, "familiarity": self.familiarity}


class Seen(StrEnum):
    """Where the classifier has met a query's pixels, or its group, before."""

    EXAMPLES = "examples"
    GROUP = "group"
    TRAINING = "training"


@dataclass(frozen=True)
class Outcome:
    query: Query
    answer: Answer | None
    hash: str = ""
    error: str = ""
    pixels: str = ""
    """The pixel hash of a query that has a true label."""
    seen: Seen | None = None

    @property
    def is_scored(self) -> bool:
        return bool(self.answer and self.query.truth and not self.seen)


def label_all(
    classifier: Classifier,
    queries: Sequence[Query],
    saved: Mapping[str, Answer] | None = None,
    save: Callable[[Mapping[str, Answer]], None] | None = None,
    *,
    groups: Collection[str] = (),
) -> list[Outcome]:
    """`saved` are this classifier's earlier answers, and `save` is given the new ones.

    `groups` are those of the examples, such as patients.
    """
    known, outcomes = dict(saved or {}), list[Outcome]()
    if known:
        note(f"Carrying on from {len(known):,} saved answers.")
    examples = classifier.examples
    has_truths = any(query.truth for query in queries)
    shown = set(map(examples.images.pixel_hash, examples.hashes)) if has_truths else set()

    def recognised(outcome: Outcome, bank: ImageBank) -> Outcome:
        if not (outcome.hash and outcome.query.truth):
            return outcome
        try:
            pixels, seen = bank.pixel_hash(outcome.hash), None
        except UserError as error:
            return Outcome(outcome.query, None, error=str(error))
        if pixels in shown:
            seen = Seen.EXAMPLES
        elif outcome.query.group in groups:
            seen = Seen.GROUP
        elif classifier.training_images.holds(bank, outcome.hash):
            seen = Seen.TRAINING
        return replace(outcome, pixels=pixels, seen=seen)

    with Progress("Classifying", len(queries)) as progress:
        for start in range(0, len(queries), CHUNK):
            bank = ImageBank()
            opened = [recognised(_open(q, bank), bank) for q in queries[start : start + CHUNK]]
            new = list({o.hash: None for o in opened if o.hash and o.hash not in known})
            predictions = classifier.predict_hashes(new, bank)
            answers = dict(zip(new, map(Answer.of, predictions), strict=True))
            known |= answers
            if save:
                save(answers)
            outcomes += [replace(each, answer=known.get(each.hash)) for each in opened]
            progress.advance(len(opened))
    return outcomes


def _open(query: Query, bank: ImageBank) -> Outcome:
    if query.image is None:
        return Outcome(query, None, error=query.error)
    try:
        return Outcome(query, None, add_image(bank, query.image, query.name))
    except UserError as error:
        return Outcome(query, None, error=str(error))
