"""Putting queries to a model in some way, and getting its answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from mmicl.episodes.formats import Format
from mmicl.episodes.prompt import Prompt, render_answers
from mmicl.episodes.records import Episode, Sample
from mmicl.episodes.replies import Decoding, Listener
from mmicl.episodes.schemas import Schema
from mmicl.episodes.templates import usual_template
from mmicl.io.images.bank import ImageBank
from mmicl.io.images.decoding import ImageLoader
from mmicl.ways.way import Way


class Answering(Protocol):
    """The part of a `Predictor` that a way needs."""

    format: Format
    follows_schemas: bool
    least_new_tokens: int
    scores_any_text: bool

    def fitted(self, episode: Episode, images: ImageLoader) -> tuple[Episode, Prompt]: ...

    def reply(
        self,
        prompts: Sequence[Prompt],
        images: ImageLoader,
        decodings: Sequence[Decoding],
        listener: Listener | None = None,
    ) -> list[str]: ...

    def score_prompts(
        self, prompts: Sequence[Prompt], candidates: Sequence[Sequence[str]], images: ImageLoader
    ) -> list[list[float]]: ...


@dataclass(frozen=True)
class Posed:
    """A query as one model is asked it."""

    prompt: Prompt
    examples: tuple[str, ...]
    """The names of those that the prompt shows, in its order."""
    candidates: Mapping[str, str]
    """Where it is answered by scoring: each answer, by the words in which the model says it."""
    dropped: int = 0
    """How many more examples did not fit."""


def decoding_of(model: Answering, way: Way | None, **changes: Any) -> Decoding:
    """The way's room and schema. `changes` are fields of `Decoding`, and `None` is no change."""
    own: dict[str, Any] = {}
    if way:
        own["max_new_tokens"] = max(way.reply_tokens, model.least_new_tokens)
        own["schema"] = way.schema if model.follows_schemas else None
    return Decoding(**own | {key: value for key, value in changes.items() if value is not None})


def pose(
    model: Answering, way: Way, episode: Episode, images: ImageBank, decoding: Decoding
) -> Posed:
    """One of `way.episodes`, within the model's limits. Raises `UserError` if it cannot fit."""
    if decoding.schema is not None and decoding.schema != episode.schema:
        episode = _asking_for(dict(decoding.schema), episode)
    kept, prompt = model.fitted(episode, images)
    answers = way.candidates(kept.query) if is_scored(model, decoding) else ()
    said = render_answers(kept, answers, model.format)
    names = tuple(sample.id for sample in kept.demonstrations)
    dropped = len(episode.demonstrations) - len(names)
    return Posed(prompt, names, dict(zip(said, answers, strict=True)), dropped)


def is_scored(model: Answering, decoding: Decoding) -> bool:
    """Whether closed answers are scored. Some settings ask for a written reply."""
    is_written = decoding.temperature or decoding.stop or decoding.schema is not None
    return model.scores_any_text and not is_written


def _asking_for(schema: Schema, episode: Episode) -> Episode:
    """With no example to show the form, the wording asks for JSON, and not for a phrase."""
    task = {"object": "fields", "array": "list"}.get(str(schema.get("type")))
    if task and episode.template.kind and not episode.demonstrations:
        episode = replace(episode, template=usual_template(replace(episode.query, task=task)))
    return replace(episode, schema=schema)


def pose_all(
    model: Answering, way: Way, queries: Sequence[Sample], images: ImageBank, decoding: Decoding
) -> list[Posed]:
    episodes = way.episodes(queries, images)
    return [pose(model, way, episode, images, decoding) for episode in episodes]


def answer_all(
    model: Answering,
    posed: Sequence[Posed],
    images: ImageLoader,
    decoding: Decoding | Sequence[Decoding],
    listener: Listener | None = None,
) -> list[str]:
    """The likeliest candidate where there are some, and otherwise the model's reply."""
    decodings = [decoding] * len(posed) if isinstance(decoding, Decoding) else decoding
    answers = [""] * len(posed)
    if scored := [row for row, each in enumerate(posed) if each.candidates]:
        candidates = [list(posed[row].candidates) for row in scored]
        scores = model.score_prompts([posed[row].prompt for row in scored], candidates, images)
        for row, said, values in zip(scored, candidates, scores, strict=True):
            answers[row] = posed[row].candidates[said[values.index(max(values))]]
            if listener:
                listener(row, answers[row])
    if written := [row for row, each in enumerate(posed) if not each.candidates]:
        prompts = [posed[row].prompt for row in written]
        hear = (lambda place, text: listener(written[place], text)) if listener else None
        replies = model.reply(prompts, images, [decodings[row] for row in written], hear)
        for row, reply in zip(written, replies, strict=True):
            answers[row] = reply
    return answers
