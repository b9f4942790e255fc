"""What audits do to questions. Inputs are swapped, never blanked, and answers stay in place."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice
from typing import TypeVar

from mmicl.episodes.fewshot import label_words, made_up_labels
from mmicl.episodes.prompt import image_name
from mmicl.episodes.records import Episode, Sample, escape_mentions, mention
from mmicl.io.errors import UserError
from mmicl_eval.metrics.questions import Question

T = TypeVar("T")
_TRIES = 50
Change = Callable[[Sequence[Question], random.Random], list[Question]]


def _with(question: Question, **changes: object) -> Question:
    return replace(question, episode=replace(question.episode, **changes))  # type: ignore[arg-type]


def _donor(pool: Sequence[T], rng: random.Random, *wishes: Callable[[T], bool]) -> T | None:
    """A random member that meets the first wish that any can."""
    for wish in wishes:
        drawn = (rng.choice(pool) for _ in range(_TRIES if pool else 0))
        if (donor := next(filter(wish, drawn), None)) is not None:
            return donor
        if fitting := list(filter(wish, pool)):
            return rng.choice(fitting)
    return None


def context_places(sample: Sample) -> list[int]:
    """Which of a sample's images are not options."""
    options = {p for text in sample.options for p in sample.pieces(text) if isinstance(p, int)}
    return [place for place in range(len(sample.images)) if place not in options]


def _apart(one: Sample, other: Sample) -> bool:
    same_group = one.group and one.group == other.group
    return not same_group and {i.hash for i in one.images}.isdisjoint(i.hash for i in other.images)


def _other_images(sample: Sample, pool: Sequence[Sample], rng: random.Random) -> Sample:
    """As many images as it has, from a sample of another photograph."""
    if not (places := context_places(sample)):
        return sample
    if (donor := _donor(pool, rng, lambda other: _apart(sample, other))) is None:
        raise UserError(
            f"This audit cannot answer: all the questions share an image with '{sample.id}'."
        )
    given = islice(cycle(donor.images[place] for place in context_places(donor)), len(places))
    swapped = dict(zip(places, given, strict=True))
    return replace(sample, images=tuple(swapped.get(n, i) for n, i in enumerate(sample.images)))


def _pictured(samples: Iterator[Sample]) -> list[Sample]:
    return [sample for sample in samples if context_places(sample)]


def swap_images(questions: Sequence[Question], rng: random.Random) -> list[Question]:
    """The donor ignores the answers, so a model that reads the image lands at chance."""
    pool = _pictured(question.episode.query for question in questions)
    return [_with(q, query=_other_images(q.episode.query, pool, rng)) for q in questions]


def swap_questions(questions: Sequence[Question], rng: random.Random) -> list[Question]:
    """The donor has other words and, where it can, neither the images shown nor their group."""
    pool = [question.episode.query for question in questions if question.episode.query.question]
    if len({sample.question for sample in pool}) < 2:
        raise UserError("This audit cannot answer: there are not two distinct questions to swap.")

    def swapped(query: Sample) -> Sample:
        def differs(other: Sample) -> bool:
            return other.question != query.question

        donor = _donor(pool, rng, lambda other: differs(other) and _apart(query, other), differs)
        return (
            replace(query, question=_reworded(donor or query, query), turns=())
            if query.question
            else query
        )

    return [_with(question, query=swapped(question.episode.query)) for question in questions]


def combine(texts: Sequence[Question], images: Sequence[Question]) -> list[Question]:
    """The first's questions, with the second's query images."""
    return [
        _with(one, query=replace(one.episode.query, images=other.episode.query.images))
        for one, other in zip(texts, images, strict=True)
    ]


def _reworded(source: Sample, target: Sample, text: str | None = None) -> str:
    """A text of one sample for another. A mention of an image that it lacks becomes plain."""
    linked = target.links != "none"

    def piece(part: str | int) -> str:
        if isinstance(part, str):
            return escape_mentions(part) if linked else part
        return mention(part) if linked and part < len(target.images) else image_name(part)

    return "".join(map(piece, source.pieces(source.question if text is None else text)))


def _each_context(change: Callable[[Episode, random.Random], Sequence[Sample]]) -> Change:
    """Change the demonstrations. Questions that share one draw of them share its change."""

    def changed(questions: Sequence[Question], rng: random.Random) -> list[Question]:
        made: dict[str | int, tuple[Sample, ...]] = {}
        for number, question in enumerate(questions):
            if (question.draw or number) not in made:
                made[question.draw or number] = tuple(change(question.episode, rng))
        return [_with(q, demonstrations=made[q.draw or n]) for n, q in enumerate(questions)]

    return changed


def _shuffled_labels(episode: Episode, rng: random.Random) -> list[Sample]:
    """Dealt out again uniformly, so that a perfect learner lands at chance."""
    shown = episode.demonstrations
    return [
        replace(sample, answers=(_reworded(donor, sample, donor.answers[0]),))
        for sample, donor in zip(shown, rng.sample(shown, len(shown)), strict=True)
    ]


def _without_images(episode: Episode, _rng: random.Random) -> list[Sample]:
    def plain(sample: Sample) -> Sample:
        bare = replace(sample, images=(), links="none", turns=())
        answers, options = (
            tuple(_reworded(sample, bare, text) for text in texts)
            for texts in (sample.answers, sample.options)
        )
        return replace(bare, question=_reworded(sample, bare), answers=answers, options=options)

    return [plain(sample) for sample in episode.demonstrations]


def _reordered(episode: Episode, rng: random.Random) -> list[Sample]:
    shown = list(episode.demonstrations)
    order = rng.sample(shown, len(shown))
    return order if order != shown else shown[::-1]


def swap_demonstration_images(questions: Sequence[Question], rng: random.Random) -> list[Question]:
    pool = _pictured(sample for question in questions for sample in question.episode.demonstrations)
    blocks: dict[str | int, list[Sample]] = {}
    for number, question in enumerate(questions):
        blocks.setdefault(question.draw or number, []).append(question.episode.query)
    in_turn = iter(blocks.values())

    def swapped(episode: Episode, rng: random.Random) -> list[Sample]:
        queries = next(in_turn)
        others = [
            sample
            for sample in rng.sample(pool, min(len(pool), 200))
            if all(_apart(sample, query) for query in queries)
        ]
        return [_other_images(sample, others, rng) for sample in episode.demonstrations]

    return _each_context(swapped)(questions, rng)


def swap_demonstrations(questions: Sequence[Question], rng: random.Random) -> list[Question]:
    """As many of those that other questions were shown: random ones, in place of retrieved."""
    pool = list(dict.fromkeys(s for question in questions for s in question.episode.demonstrations))

    def swapped(episode: Episode) -> tuple[Sample, ...]:
        own = episode.demonstrations
        drawn = rng.sample(pool, min(len(pool), _TRIES + 2 * len(own)))
        others = [sample for sample in drawn if sample not in own and _apart(sample, episode.query)]
        return (*others, *own)[: len(own)]

    return [replace(_with(q, demonstrations=swapped(q.episode)), draw="") for q in questions]


def can_rename(questions: Sequence[Question]) -> bool:
    """Whether the answers are a few labels that the demonstrations could reveal under new names."""
    return all(
        0 < len(q.candidates) < len(label_words("test")) and not q.episode.query.options
        for q in questions
    )


def rename_labels(questions: Sequence[Question], rng: random.Random) -> list[Question]:
    """Give the candidates made-up names: the same ones to questions that share a draw."""
    keys = [(q.draw or number, q.candidates) for number, q in enumerate(questions)]
    names = {key: made_up_labels(key[1], "test", rng) for key in dict.fromkeys(keys)}
    return [_with(q, labels=names[key]) for q, key in zip(questions, keys, strict=True)]


remove_demonstrations = _each_context(lambda _episode, _rng: ())
shuffle_labels = _each_context(_shuffled_labels)
remove_demonstration_images = _each_context(_without_images)
reorder = _each_context(_reordered)
