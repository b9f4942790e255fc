"""The model's vote: it decides among a shortlist of labels, with demonstrations of each."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass

from mmicl.classifier.examples import Examples, label_text
from mmicl.episodes.fewshot import TERSE, made_up_labels
from mmicl.episodes.prompt import Prompt, render, render_answers
from mmicl.episodes.records import Episode, ImageRef, Sample
from mmicl.episodes.replies import CutReply
from mmicl.episodes.templates import builtin_templates
from mmicl.io.errors import UserError, note
from mmicl.io.files import derive_seed
from mmicl.io.images.decoding import ImageLoader
from mmicl.io.ledger import note_once
from mmicl.predictors.base import Predictor, probabilities

REPLY_TOKENS = 32
"""Room for a reply, beyond its longest label."""
LONGER_REPLY = 16
"""A reply that was cut is asked for again, with so many times the room."""


@dataclass(frozen=True)
class Demonstration:
    example: int
    """Its place among the classifier's examples."""
    word: str
    """What the prompt calls its label: the label itself, or a made-up word."""


@dataclass(frozen=True)
class Vote:
    """What the model made of one query."""

    shares: dict[int, float]
    """The probability of each class that it was shown. Empty if its reply named none."""
    prompt: str
    shown: tuple[Demonstration, ...]
    """In the prompt's order. The query is the image after them."""


def ask(
    predictor: Predictor,
    examples: Examples,
    queries: Sequence[tuple[str, Sequence[int]]],
    images: ImageLoader,
    *,
    may_shorten: bool = True,
) -> list[Vote]:
    """Each query is an image's hash, and the places of the examples to show before it."""
    if not queries:
        return []
    fitted = [_fit(predictor, examples, *query, images, may_shorten) for query in queries]
    episodes, prompts = zip(*fitted, strict=True)
    shown = [[int(sample.id) for sample in episode.demonstrations] for episode in episodes]
    classes = [sorted({int(examples.classes[row]) for row in rows}) for rows in shown]
    names = [[label_text(examples.labels[number]) for number in row] for row in classes]
    if predictor.scores_any_text:
        form = predictor.format
        answers = [render_answers(e, row, form) for e, row in zip(episodes, names, strict=True)]
        shares = [*map(probabilities, predictor.score_prompts(prompts, answers, images))]
    else:
        labels = [[*map(e.shown, row)] for e, row in zip(episodes, names, strict=True)]
        replies = _replies(predictor, prompts, labels, images)
        shares = [named_in(reply, row) for reply, row in zip(replies, labels, strict=True)]
    if lost := sum(not sum(row) > 0 for row in shares):
        note(
            f"{lost} of the model's {len(shares)} answers name no label, or do not end. "
            "They count as no vote."
        )
    return [
        Vote(
            dict(zip(own, row, strict=True)) if sum(row) > 0 else {},
            predictor.prompt_text(prompt),
            tuple(Demonstration(int(s.id), e.shown(s.answers[0])) for s in e.demonstrations),
        )
        for (e, prompt), own, row in zip(fitted, classes, shares, strict=True)
    ]


def _replies(
    predictor: Predictor,
    prompts: Sequence[Prompt],
    labels: Sequence[Sequence[str]],
    images: ImageLoader,
) -> list[str]:
    longest = max(len(label.encode()) for row in labels for label in row)  # No token is shorter.
    limit = max(longest + REPLY_TOKENS, predictor.least_new_tokens)
    replies = predictor.generate_prompts(prompts, images, limit)
    cut = [number for number, reply in enumerate(replies) if isinstance(reply, CutReply)]
    if cut and not predictor.least_new_tokens:  # A model that thinks has had more room already.
        longer = predictor.generate_prompts([prompts[n] for n in cut], images, LONGER_REPLY * limit)
        for number, reply in zip(cut, longer, strict=True):
            replies[number] = reply
    return replies


def _fit(
    predictor: Predictor,
    examples: Examples,
    query: str,
    rows: Sequence[int],
    images: ImageLoader,
    may_shorten: bool,
) -> tuple[Episode, Prompt]:
    """The episode of a query. `rows` start with the likeliest label's, and the last give way."""
    predictor.measure([query, *(examples.hashes[row] for row in rows)], images)
    for count in range(len(rows), 0, -1):
        if len(set(examples.classes[rows[:count]])) < 2:
            break
        episode = _episode(predictor, examples, query, rows[:count])
        prompt = render(episode, predictor.format)
        if predictor.fits(prompt):
            return episode, prompt
        if not may_shorten:
            raise UserError(
                f"The model's prompt cannot hold {len(rows)} demonstrations and a query. Lower "
                "shortlist or shots, or raise model.max_tokens or model.max_images."
            )
        note_once(
            "The model's prompt holds fewer labels than usual, so it votes on a shorter shortlist. "
            "model.max_tokens and model.max_images set the limits."
        )
    raise UserError(
        "The model's prompt cannot hold two demonstrations and a query. Raise model.max_tokens "
        "or model.max_images, or set context=0 to use the features alone."
    )


def _episode(predictor: Predictor, examples: Examples, query: str, rows: Sequence[int]) -> Episode:
    def sample(name: object, digest: str, *answers: str) -> Sample:
        return Sample(str(name), "classification", (ImageRef(digest),), answers=answers)

    # Training shows classes in random order. The seed keeps a query's prompt the same everywhere.
    rng = random.Random(derive_seed(query))
    shown = [
        sample(row, examples.hashes[row], label_text(examples.labels[examples.classes[row]]))
        for row in rng.sample(sorted(rows), len(rows))
    ]
    names = sorted({each.answers[0] for each in shown})
    if predictor.made_up_labels:
        words = made_up_labels(names, "train", rng)
        return Episode(sample("query", query), tuple(shown), TERSE, words)
    listing = "" if predictor.scores_any_text else ask_for_one_of(names)
    template = builtin_templates()["classification"][0]
    return Episode(sample("query", query), tuple(shown), template, instruction=listing)


def ask_for_one_of(labels: Sequence[str]) -> str:
    """What tells a model that cannot score them which answers there are."""
    return f"Answer with one of: {', '.join(labels)}."


def named_in(reply: str, labels: Sequence[str]) -> list[float]:
    """1 for the label that a reply is, or for the only one that it holds. Otherwise all 0."""
    if isinstance(reply, CutReply):
        return [0.0] * len(labels)

    def words(text: str) -> str:
        return " " + " ".join(re.findall(r"[^\W_]+", text.casefold())) + " "

    said = "" if reply.count("<think>") > reply.count("</think>") else reply.split("</think>")[-1]
    for named in (
        [label == said.strip() for label in labels],
        [words(label) == words(said) for label in labels],
        [words(label) in words(said) for label in labels],
    ):
        if said.strip() and sum(named) == 1:
            return [*map(float, named)]
    return [0.0] * len(labels)
