"""The one renderer: an episode becomes a prompt, for training and evaluation alike."""

import string
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from mmicl.episodes.formats import FLAT, Format
from mmicl.episodes.kinds import OPEN_TASKS, Kind
from mmicl.episodes.records import Episode, Sample, Speaker, Template
from mmicl.io.errors import UserError

SLOT_TEXT = "图"
EXAMPLE_SEPARATOR = "\n\n"
_FIELDS = "{question}, {options}, {image} or {image_0}"


@dataclass(frozen=True, slots=True)
class Image:
    """The slots of one image."""

    hash: str


@dataclass(frozen=True, slots=True)
class Proxy:
    """The proxy token `<imageN>`."""

    number: int


@dataclass(frozen=True, slots=True)
class Role:
    """The start of a turn."""

    name: Speaker


Segment = str | Image | Proxy | Role
Message = tuple[Speaker, tuple[str | Image, ...]]


@dataclass(frozen=True, slots=True)
class Prompt:
    """What a model reads, and what it should answer. No text can stand for any other segment."""

    segments: tuple[Segment, ...]
    target: str = ""

    @property
    def images(self) -> list[str]:
        return [segment.hash for segment in self.segments if isinstance(segment, Image)]

    @property
    def text(self) -> str:
        """For people and exports, with one `图` for each image. Models read `segments`."""
        text = "".join(map(segment_text, self.segments))
        return text.removeprefix("\n") if self.has_turns else text

    @property
    def has_turns(self) -> bool:
        return bool(self.segments) and isinstance(self.segments[0], Role)

    def messages(self) -> list[Message]:
        """The turns, without proxies, which chat models lack. Flat text is one user's turn."""
        turns: list[tuple[Speaker, list[Segment]]] = [] if self.has_turns else [("user", [])]
        for segment in self.segments:
            if isinstance(segment, Role):
                turns.append((segment.name, []))
            elif not isinstance(segment, Proxy):
                turns[-1][1].append(segment)
        return [
            (role, tuple(s for s in join_text(parts) if isinstance(s, str | Image)))
            for role, parts in turns
        ]

    @property
    def words(self) -> str:
        """The text alone."""
        return "".join(segment for segment in self.segments if isinstance(segment, str))


def segment_text(segment: Segment) -> str:
    if isinstance(segment, str):
        return segment
    if isinstance(segment, Image):
        return SLOT_TEXT
    if isinstance(segment, Proxy):
        return f"<image{segment.number}>"
    return f"\n{segment.name.capitalize()}: "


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
    """Words a sample that a template does not suit, such as a text-only one among images."""
    kind: Kind | None = None
    if not sample.options:
        kind = OPEN_TASKS.get(sample.task, "plain" if sample.question else None)
    return Template(" ".join([*_fields_of(sample), "Answer:"]), kind=kind)


def _fields_of(sample: Sample) -> list[str]:
    """The fields that a template needs to show all of a sample's text."""
    texts = {"{question}": sample.question, "{options}": sample.options}
    return [field for field, text in texts.items() if text]


def render(episode: Episode, form: Format = FLAT) -> Prompt:
    """Write an episode out. Images are numbered here, once, from 0 through the whole prompt."""
    episode = form.word(episode)
    examples = []
    first = 0
    for sample in (*episode.demonstrations, episode.query):
        examples.append(_Example(episode, sample, first))
        first += len(sample.images)
    write = _as_turns if form.turns else _as_text
    segments = write(examples, form.system, _paragraphs(form.instruction, episode.instruction))
    return Prompt(join_text(segments), examples[-1].answer())


def _paragraphs(*texts: str) -> str:
    return "".join(text + EXAMPLE_SEPARATOR for text in texts if text)


def _as_text(examples: Sequence["_Example"], system: str, instruction: str) -> list[Segment]:
    segments: list[Segment] = [_paragraphs(system), instruction]
    for example in examples[:-1]:
        ending = example.episode.template.after_answer
        segments += [*example.segments(), " ", example.answer(), ending, EXAMPLE_SEPARATOR]
    return [*segments, *examples[-1].segments()]


def _as_turns(examples: Sequence["_Example"], system: str, instruction: str) -> list[Segment]:
    """Templates take one system turn, at the start, so all system texts are gathered there."""
    own = [e.named(turn.text) for e in examples for turn in e.sample.turns if turn.role == "system"]
    segments: list[Segment] = []
    for example in examples[:-1]:
        segments += [*example.turns(), Role("assistant"), example.answer()]
    segments += examples[-1].turns()
    segments.insert(segments.index(Role("user")) + 1, instruction)
    text = EXAMPLE_SEPARATOR.join(dict.fromkeys(filter(None, (system, *own))))
    return [Role("system"), text, *segments] if text else segments


def frame(segments: Sequence[Segment], form: Format) -> Prompt:
    """A user's own prompt, after the format's system text and instruction."""
    start: list[Segment] = [_paragraphs(form.system)]
    if form.turns:
        start = [Role("system"), form.system, Role("user")] if form.system else [Role("user")]
    return Prompt(join_text([*start, _paragraphs(form.instruction), *segments]))


def render_answers(episode: Episode, answers: Iterable[str], form: Format = FLAT) -> list[str]:
    """Candidate answers to the query, worded as its target would be."""
    answers, episode = form.say(episode, list(answers)), form.word(episode)
    first = sum(len(sample.images) for sample in episode.demonstrations)
    query = _Example(episode, episode.query, first)
    return [query.named(episode.shown(answer)) for answer in answers]


def join_text(segments: Iterable[Segment]) -> tuple[Segment, ...]:
    """Merge neighbouring texts, so that a tokenizer sees them whole."""
    joined: list[Segment] = []
    text = ""
    for segment in segments:
        if isinstance(segment, str):
            text += segment
        else:
            joined += (text, segment) if text else (segment,)
            text = ""
    return (*joined, text) if text else tuple(joined)


@dataclass(slots=True)
class _Example:
    """One sample at its place in a prompt, where its images are numbered from `first`."""

    episode: Episode
    sample: Sample
    first: int

    def named(self, text: str) -> str:
        if self.sample.links == "none":
            return text
        return "".join(
            piece if isinstance(piece, str) else image_name(self.first + piece)
            for piece in self.sample.pieces(text)
        )

    def answer(self) -> str:
        answers = self.sample.answers
        return self.named(self.episode.shown(answers[0])) if answers else ""

    def segments(self) -> list[Segment]:
        """The sample as flat text, up to its answer."""
        template, sample = self.episode.template, self.sample
        segments: list[Segment] = []
        if sample.links != "placed":
            for index in range(len(sample.images)):
                segments += [" " if index else "", *self._declare(index), template.after_image]
        text = (template if suits(template, sample) else fallback_for(sample)).text
        return [*segments, " " if segments and text else "", *self._filled(text)]

    def turns(self) -> list[Segment]:
        """The sample as turns, up to its answer. Images are named if the text may need it."""
        template, sample = self.episode.template, self.sample
        if sample.turns:
            return self._conversation()
        is_worded = suits(template, sample) and template.kind not in OPEN_TASKS.values()
        text = template.text if is_worded else " ".join(_fields_of(sample))
        pieces = (
            p for t in (sample.question, *sample.options, *sample.answers) for p in sample.pieces(t)
        )
        named = (
            len(sample.images) > 1 or "{image_" in text or any(isinstance(p, int) for p in pieces)
        )
        if not named:
            self = replace(self, episode=replace(self.episode, declarations=False))
        segments: list[Segment] = [Role("user")]
        if sample.links != "placed":
            for index in range(len(sample.images)):
                segments += [*self._declare(index), "\n" if self.episode.declarations else ""]
        return [s for s in (*segments, *self._filled(text)) if not isinstance(s, Proxy)]

    def _conversation(self) -> list[Segment]:
        waiting = {index: Image(image.hash) for index, image in enumerate(self.sample.images)}
        segments: list[Segment] = []
        for turn in self.sample.turns:
            if turn.role != "system":
                segments.append(Role(turn.role))
                for piece in self.sample.pieces(turn.text):
                    if isinstance(piece, str):
                        segments.append(piece)
                    elif turn.role == "user" and piece in waiting:
                        segments.append(waiting.pop(piece))
                    else:
                        segments.append(image_name(self.first + piece))
        if Role("user") not in segments:
            segments.append(Role("user"))
        start = segments.index(Role("user")) + 1
        return [*segments[:start], *waiting.values(), *segments[start:]]

    def _filled(self, text: str) -> list[Segment]:
        segments: list[Segment] = []
        for literal, field in parse_template(text):
            segments.append(literal)
            if field:
                segments += self._field(field)
        return segments

    def _declare(self, index: int) -> list[Segment]:
        digest = self.sample.images[index].hash
        return declare(self.first + index, digest, self.episode.declarations)

    def _field(self, field: str) -> Iterator[Segment]:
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
        else:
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


def needed_demonstrations(episode: Episode) -> int:
    """The fewest demonstrations from which an episode can be answered.

    Where they teach labels, that is one of each: keeping only the query's would give it away.
    """
    query, shown = episode.query, episode.demonstrations
    if episode.fixed:
        return len(shown)
    labels = {sample.answers[:1] for sample in shown}
    same_question = all(sample.question == query.question for sample in shown)
    if (episode.labels or same_question) and query.answers[:1] in labels:
        return len(labels)
    return 0


def truncate(
    episode: Episode, fits: Callable[[Prompt], bool], form: Format = FLAT
) -> tuple[Episode, Prompt]:
    """Drop whole demonstrations until the prompt fits: oldest first, evenly over the labels.

    The query and an image's slots are never cut. Raises `UserError` if the episode fits only
    without a demonstration that its answer needs.
    """
    prompt = render(episode, form)
    if fits(prompt):
        return episode, prompt
    shown = episode.demonstrations
    left = Counter[tuple[str, ...]]()
    turns = []
    for index in reversed(range(len(shown))):  # A label loses its oldest when it is the commonest.
        left[shown[index].answers[:1]] += 1
        turns.append((-left[shown[index].answers[:1]], index))
    order = [index for _, index in sorted(turns)]

    def without(count: int) -> Episode:
        return replace(episode, demonstrations=tuple(shown[n] for n in sorted(order[count:])))

    count = bisect_left(
        range(len(shown) + 1), True, 1, key=lambda n: fits(render(without(n), form))
    )
    if count > len(shown):
        raise UserError(
            f"The query '{episode.query.id}' is too long for the model even without "
            "demonstrations. Raise model.max_tokens or model.max_images, or shorten it."
        )
    if (kept := len(shown) - count) < (needed := needed_demonstrations(episode)):
        raise UserError(
            f"The episode of '{episode.query.id}' is too long for the model: its answer needs "
            f"{needed} of the demonstrations, and only {kept} fit. Raise model.max_tokens or "
            "model.max_images, or use fewer ways or demonstrations."
        )
    return without(count), render(without(count), form)
