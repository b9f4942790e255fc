"""Pairing runs' answers. Two questions are the same by their content, whatever their wording."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from mmicl.io.errors import UserError, shorten
from mmicl_eval.metrics.choosing import core
from mmicl_eval.metrics.questions import DONT_KNOW, Item, Prediction

# An image's number depends on how many demonstrations come before it.
_IMAGE_NAME = re.compile(r"\{image_\d+\}|\bimage \d+")
_LETTERED = re.compile(r"(?:^|\n)A\. .*\nB\. .*\Z", re.DOTALL)


class _Content(NamedTuple):
    images: Sequence[str]
    text: str
    options: Sequence[str]
    answers: Sequence[str]


def pair(text_is_labels: bool, runs: Sequence[tuple[str, Sequence[Item]]]) -> list[list[Item]]:
    """Each named run's items, in one order. One seed is paired with each of another run's."""
    sides = [{(item[0].repeat, item[0].id): item for item in items} for _, items in runs]
    longest = max(sides, key=len)
    keys, paired = [*longest], list[list[Item]]()
    for side in sides:
        side |= {key: side[0, key[1]] for key in keys if key not in side and (0, key[1]) in side}
    for (name, _), side in zip(runs, sides, strict=True):
        problem = f"{runs[0][0]} and {name} asked different questions"
        if odd := sides[0].keys() ^ side.keys():
            raise UserError(
                f"{problem}, such as '{min(odd)[1]}'. Give both the same data, limit and seed; "
                "without a training split, the same --shots too. unseen_by=RUN leaves out of one "
                "the training images of the other."
            )
        for key in keys if side is not sides[0] else ():
            if cause := _difference(text_is_labels, sides[0][key], side[key]):
                raise UserError(f"{problem} under the id '{key[1]}': {cause}.")
    for side in sides:
        paired.append([[_as_repeat(part, key[0]) for part in side[key]] for key in keys])
    return paired


def _as_repeat(prediction: Prediction, repeat: int) -> Prediction:
    return prediction if prediction.repeat == repeat else replace(prediction, repeat=repeat)


def _difference(text_is_labels: bool, first: Item, second: Item) -> str:
    parts = {prediction.part: prediction for prediction in second}
    if parts.keys() != {prediction.part for prediction in first}:
        return "their parts differ"
    for prediction in first:
        ours, theirs = (_contents(text_is_labels, p) for p in (prediction, parts[prediction.part]))
        if not any(content in theirs for content in ours):
            fields = zip(_Content._fields, ours[0], theirs[0], strict=True)
            name, one, other = next(field for field in fields if field[1] != field[2])
            return f"one has the {name} {shorten(one)}, and the other {shorten(other)}"
    return ""


def _contents(text_is_labels: bool, prediction: Prediction) -> list[_Content]:
    """What was asked. Lettered lines may be the options, or the question's own text."""
    images = prediction.images[len(prediction.images) - prediction.query_images :]
    candidates = [text for text in prediction.candidates if text != DONT_KNOW]
    if text_is_labels:  # The labels may be any words.
        return [_Content(images, "", [f"one of {len(candidates)}"], [])]

    def content(text: str, meanings: dict[str, str]) -> _Content:
        def plain(answers: Sequence[str]) -> list[str]:
            return sorted({_plain(meanings.get(answer, answer)) for answer in answers})

        # An answer that is no option is dropped when the options get letters.
        truths = [truth for truth in prediction.truths if truth in candidates] or prediction.truths
        return _Content(images, " ".join(text.split()), plain(candidates), plain(truths))

    written = content(prediction.question, {})
    if not prediction.options:
        return [written]
    meanings = dict(zip(candidates, prediction.options, strict=False))
    return [content(_LETTERED.sub("", prediction.question), meanings), written]


def _plain(answer: str) -> str:
    return _IMAGE_NAME.sub("image", core(answer.strip().split("\n")[0])).casefold()
