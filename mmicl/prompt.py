"""The one renderer: an episode becomes a prompt, for training and evaluation alike."""

import string
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from mmicl.episode import Episode, Sample, Template
from mmicl.errors import UserError

SLOT_TEXT = "图"
EXAMPLE_SEPARATOR = "\n\n"
_FIELDS = "{question}, {options}, {image} or {image_0}"


@dataclass(frozen=True, slots=True)
class Image:
    """The slots of one picture."""

    hash: str


@dataclass(frozen=True, slots=True)
class Proxy:
    """The proxy token `<imageN>`."""

    number: int


Segment = str | Image | Proxy


@dataclass(frozen=True, slots=True)
class Prompt:
    """What a model reads, and what it should answer. No text can stand for an image or a proxy."""

    segments: tuple[Segment, ...]
    target: str = ""

    @property
    def images(self) -> list[str]:
        return [segment.hash for segment in self.segments if isinstance(segment, Image)]

    @property
    def text(self) -> str:
        """For people and exports, with one `图` for each image. Models read `segments`."""
        return "".join(map(segment_text, self.segments))

    @property
    def words(self) -> str:
        """The text alone."""
        return "".join(segment for segment in self.segments if isinstance(segment, str))


def segment_text(segment: Segment) -> str:
    if isinstance(segment, str):
        return segment
    return SLOT_TEXT if isinstance(segment, Image) else f"<image{segment.number}>"


def image_name(number: int) -> str:
    return f"image {number}"


def declare(number: int, digest: str, declarations: bool = True) -> list[Segment]:
    """An image with its name and proxy, or bare for the ablation without declarations."""
    if not declarations:
        return [Image(digest)]
    return [f"{image_name(number)} is ", Proxy(number), Image(digest)]


@lru_cache(maxsize=4096)
def parse_template(text: str) -> tuple[tuple[str, str | None], ...]:
    """Pairs of literal text and the field after it. Raises `ValueError` for a bad template."""
    parts = []
    for literal, field, spec, conversion in string.Formatter().parse(text):
        numbered = field is not None and field.startswith("image_") and field[6:].isdecimal()
        known = numbered or field in (None, "image", "question", "options")
        if spec or conversion or not known:
            raise ValueError(f"unknown field {{{field}}}; use {_FIELDS}")
        parts.append((literal, field))
    return tuple(parts)


@lru_cache(maxsize=4096)
def _needs(text: str) -> tuple[bool, bool, int]:
    fields = {field for _, field in parse_template(text) if field}
    images = [int(field[6:] or 0) + 1 for field in fields if field.startswith("image")]
    return "question" in fields, "options" in fields, max(images, default=0)


def suits(template: Template, sample: Sample) -> bool:
    """Whether a template shows all of a sample and names no image that the sample lacks."""
    question, options, images = _needs(template.text)
    return (
        question == bool(sample.question)
        and options == bool(sample.options)
        and images <= len(sample.images)
    )


def fallback_for(sample: Sample) -> Template:
    """Words a sample that a template does not suit, such as a text-only one among pictures."""
    return Template(
        "{question} " * bool(sample.question) + "{options} " * bool(sample.options) + "Answer:"
    )


def render(episode: Episode) -> Prompt:
    """Word an episode. Images are numbered here, once, from 0 through the whole prompt."""
    segments: list[Segment] = []
    first = 0
    for sample in episode.demonstrations:
        example = _Example(episode, sample, first)
        segments += example.segments()
        segments += [" ", example.answer(), episode.template.after_answer, EXAMPLE_SEPARATOR]
        first += len(sample.images)
    query = _Example(episode, episode.query, first)
    return Prompt(join_text([*segments, *query.segments()]), query.answer())


def render_answers(episode: Episode, answers: Iterable[str]) -> list[str]:
    """Candidate answers to the query, worded as its target would be."""
    first = sum(len(sample.images) for sample in episode.demonstrations)
    query = _Example(episode, episode.query, first)
    return [query.named(episode.shown(answer)) for answer in answers]


def join_text(segments: Iterable[Segment]) -> tuple[Segment, ...]:
    """Merge neighbouring texts, so that a tokenizer sees them whole."""
    joined: list[Segment] = []
    for segment in segments:
        if isinstance(segment, str) and joined and isinstance(joined[-1], str):
            joined[-1] += segment
        elif segment != "":
            joined.append(segment)
    return tuple(joined)


@dataclass(slots=True)
class _Example:
    """One sample at its place in a prompt, where its images are numbered from `first`."""

    episode: Episode
    sample: Sample
    first: int

    def named(self, text: str) -> str:
        return "".join(
            piece if isinstance(piece, str) else image_name(self.first + piece)
            for piece in self.sample.pieces(text)
        )

    def answer(self) -> str:
        answers = self.sample.answers
        return self.named(self.episode.shown(answers[0])) if answers else ""

    def segments(self) -> list[Segment]:
        template, sample = self.episode.template, self.sample
        segments: list[Segment] = []
        if sample.links != "placed":
            for index in range(len(sample.images)):
                segments += [" " if index else "", *self._declare(index), template.after_image]
        parts = parse_template((template if suits(template, sample) else fallback_for(sample)).text)
        if segments and parts:
            segments.append(" ")
        for literal, field in parts:
            segments += [literal, *self._field(field)]
        return segments

    def _declare(self, index: int) -> list[Segment]:
        digest = self.sample.images[index].hash
        return declare(self.first + index, digest, self.episode.declarations)

    def _field(self, field: str | None) -> Iterator[Segment]:
        if field == "question":
            yield from self._question()
        elif field == "options":
            options = [self.named(self.episode.shown(text)) for text in self.sample.options]
            yield " ".join(
                f"option {index}: {text}{'' if text.endswith(('.', '?', '!')) else '.'}"
                for index, text in enumerate(options)
            )
        elif field == "image":
            yield self._all_images()
        elif field is not None:
            yield image_name(self.first + int(field[6:]))

    def _question(self) -> Iterator[Segment]:
        if self.sample.links != "placed":
            yield self.named(self.sample.question)
            return
        for piece in self.sample.pieces(self.sample.question):
            # The text around a placed image names it in its own words.
            yield from [piece] if isinstance(piece, str) else self._declare(piece)[-2:]

    def _all_images(self) -> str:
        count = len(self.sample.images)
        if not self.episode.declarations:
            return "the image" if count == 1 else "the images"
        start, end = image_name(self.first), image_name(self.first + count - 1)
        return start if count == 1 else f"{start} {'and' if count == 2 else 'to'} {end}"


def truncate(episode: Episode, fits: Callable[[Prompt], bool]) -> tuple[Episode, Prompt]:
    """Drop whole demonstrations until the prompt fits: oldest first, evenly over the labels.

    The query and an image's slots are never cut.
    """
    while not fits(prompt := render(episode)):
        kept = list(episode.demonstrations)
        if not kept:
            raise UserError(
                f"The query '{episode.query.id}' is too long for the model even without "
                "demonstrations. Raise model.max_tokens or model.max_images, or shorten it."
            )
        counts = Counter(sample.answers[:1] for sample in kept)
        del kept[max(range(len(kept)), key=lambda index: counts[kept[index].answers[:1]])]
        episode = replace(episode, demonstrations=tuple(kept))
    return episode, prompt
