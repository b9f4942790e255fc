"""Scoring short answers to in-context tasks, alone or beside a benchmark's official figure."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from mmicl_eval.metrics.questions import Item, Prediction
from mmicl_eval.metrics.replies import DIGITS, bare, final_answers
from mmicl_eval.metrics.scores import Metrics, Scores, Values, accuracy, ratio

OFFICIAL = "official_accuracy"
_NUMBER = re.compile(r"(?<![\w.-])-?[0-9]+(?:[.,][0-9]+)*(?!\w)")
_SENTENCE_END = re.compile(r"\n|[.!](?:\s|$)")
_BEFORE_RESULT = re.compile(r"[=:]|\b(?:is|equals)\b")


def number_in(reply: str) -> str | None:
    """The number that a reply's final answer gives, with its sign. Of two, neither counts.

    In "3 + 5 = 8" and "8 (3 + 5)" it is 8.
    """
    text = _first_sentence(final_answers(reply)[0].lower()).replace("−", "-").replace("–", "-")
    text = re.sub(r"^(?:minus|negative) |(?<=is )(?:minus|negative) ", "-", text)
    text = re.sub(r"[a-z]+", lambda word: DIGITS.get(word[0], word[0]), text)
    text = re.sub(r"(?<=[0-9])-", " - ", re.sub(r"(?<=\S) \(.*?\)", "", text))
    for part in reversed(_BEFORE_RESULT.split(text)):
        if numbers := set(_NUMBER.findall(part)):
            return numbers.pop() if len(numbers) == 1 else None
    return None


def _text_is_right(prediction: Prediction) -> bool:
    """Only case and the marks round an answer may differ: some of these tasks are transcription."""
    lines = final_answers(prediction.answer or "")
    said = {bare(text).casefold() for line in lines for text in (line, _first_sentence(line))}
    return any(bare(truth).casefold() in said for truth in prediction.truths)


def _first_sentence(text: str) -> str:
    return _SENTENCE_END.split(text)[0]


def right_number_or_text(items: Sequence[Item]) -> Scores:
    """Accuracy. Where all truths are whole numbers, a reply may say its number in a sentence."""
    firsts = [item[0] for item in items]
    if not (truths := [p.truths[0] for p in firsts if not p.candidates]):
        return accuracy(items)
    if all(re.fullmatch(r"-?[0-9]+", truth) for truth in truths):
        answers = [p.answer if p.candidates else number_in(p.answer or "") for p in firsts]
        return of_values(
            [text in p.truths for text, p in zip(answers, firsts, strict=True)], answers
        )
    return of_values([*map(_text_is_right, firsts)], [p.answer for p in firsts])


def of_values(values: Values, answers: list[str | None]) -> Scores:
    """Scores whose only metric is `accuracy`, the mean of the items' credits."""
    credits = np.asarray(values, dtype=float)
    return Scores(credits, answers, lambda w: {"accuracy": ratio(w @ credits, w.sum())})


def with_means(base: Scores, columns: Mapping[str, Values]) -> Scores:
    """Add a metric for each column: its mean in percent, over the items where it is not NaN."""
    arrays = {name: np.asarray(values, dtype=float) for name, values in columns.items()}
    counted = {name: ~np.isnan(values) for name, values in arrays.items()}
    credits = {name: np.nan_to_num(values) for name, values in arrays.items()}

    def measure(weights: np.ndarray) -> Metrics:
        added = {n: ratio(weights @ credits[n], weights @ counted[n]) for n in arrays}
        return base.measure(weights) | added

    return replace(base, measure=measure, shares={**base.shares, **counted})


def as_said(prediction: Prediction) -> str:
    """What an official scorer is given: the reply after any reasoning, or the best candidate."""
    return (prediction.said if prediction.scores is None else prediction.answer) or ""
