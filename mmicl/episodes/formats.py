"""The formats in which an episode is written out, and the wording that a chat model knows."""

import string
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from pydantic import field_validator

from mmicl.episodes.kinds import OPEN_TASKS, Kind
from mmicl.episodes.records import Episode, Sample, Template, escape_mentions
from mmicl.episodes.schemas import outline
from mmicl.io.config import PRESETS, Section, read_yaml

AS_WORDED = Template("{question}", after_image="")
"""The template of an episode whose samples already hold their whole text."""


class Phrase(Section):
    """How one kind of question is put, and how it is answered."""

    ask: str
    """The user's text, with `{question}`, and `{options}` as lettered lines."""
    say: str = "{answer}"
    """The assistant's text, with `{answer}`, `{Answer}` with a capital, or the `{letter}`."""

    @field_validator("ask", "say")
    @classmethod
    def _has_known_fields(cls, text: str, info: object) -> str:
        asks = getattr(info, "field_name", "") == "ask"
        known = ("question", "options") if asks else ("answer", "Answer", "letter")
        for _, name, spec, conversion in string.Formatter().parse(text):
            if name not in (None, *known) or spec or conversion:
                raise ValueError(f"unknown field {{{name}}}; use {', '.join(known)}")
        return text


Wording = dict[Kind, Phrase]


@cache
def family_wording(name: str = "usual") -> Wording:
    """A family's phrases, and the usual ones where it has none of its own."""
    known = read_yaml(PRESETS / "wordings.yaml")
    return {kind: Phrase(**phrase) for kind, phrase in (known["usual"] | known[name]).items()}


@dataclass(frozen=True)
class Format:
    """How a model reads an episode. The default is MIC's flat text."""

    turns: bool = False
    """Whether each demonstration is a user's turn and an assistant's."""
    wording: Wording = field(default_factory=dict)
    """It takes the place of our own templates."""
    system: str = ""
    instruction: str = ""

    def rewords(self, episode: Episode) -> bool:
        return bool(self.wording) and episode.template.kind is not None

    def word(self, episode: Episode) -> Episode:
        """The episode in this format's wording. One with a user's template stays as it is."""
        episode = _with_request(episode)
        if not self.rewords(episode):
            return episode

        def worded(sample: Sample) -> Sample:
            if sample.turns:
                return replace(sample, answers=tuple(map(episode.shown, sample.answers)))
            lines = zip(option_names(sample), map(episode.shown, sample.options), strict=True)
            options = "\n".join(f"{letter}. {text}" for letter, text in lines)
            text = self._phrase(episode, sample).ask.format(
                question=sample.question, options=options
            )
            answers = self._said(episode, sample, sample.answers)
            return replace(sample, question=text.strip(), options=(), answers=answers)

        shown = tuple(map(worded, episode.demonstrations))
        query = worded(episode.query)
        return replace(episode, query=query, demonstrations=shown, template=AS_WORDED, labels=None)

    def say(self, episode: Episode, answers: Sequence[str]) -> tuple[str, ...]:
        """Answers to the query, as they read after `word`."""
        rewords = self.rewords(episode)
        return self._said(episode, episode.query, answers) if rewords else tuple(answers)

    def _phrase(self, episode: Episode, sample: Sample) -> Phrase:
        """The template says what is asked, unless the sample is of another shape."""
        kind = episode.template.kind or "plain"
        if sample.options:
            return self.wording["choice"]
        if kind in OPEN_TASKS.values():
            return self.wording.get(kind, self.wording["plain"])
        if sample.question:
            return self.wording["short" if kind in ("choice", "caption", "label") else kind]
        return self.wording[kind if kind in ("caption", "label") else "plain"]

    def _said(self, episode: Episode, sample: Sample, answers: Sequence[str]) -> tuple[str, ...]:
        letters = dict(zip(sample.options[::-1], option_names(sample)[::-1], strict=True))
        say = self._phrase(episode, sample).say

        def said(answer: str) -> str:
            text = episode.shown(answer)
            if sample.turns or (letters and answer not in letters):  # Such as "I don't know".
                return text
            capital = text[:1].upper() + text[1:]
            return say.format(answer=text, Answer=capital, letter=letters.get(answer, text))

        return tuple(map(said, answers))


def _with_request(episode: Episode) -> Episode:
    """With neither a demonstration nor a question, the prompt itself names what is wanted."""
    query, kind = episode.query, episode.template.kind
    is_told = episode.demonstrations or query.question or episode.instruction
    if is_told or kind not in OPEN_TASKS.values():
        return episode
    keys = outline(episode.schema or {})
    if kind == "long":
        request = "Transcribe the text in this image. If it has none, describe it in detail."
    elif kind == "list":
        request = "List what this image shows, as a JSON list"
        request += f" of objects with the keys {keys}." if keys else "."
    else:
        request = "Read this image, and answer with a JSON object"
        request += f" with the keys {keys}." if keys else " of its fields."
    question = request if query.links == "none" else escape_mentions(request)
    return replace(episode, query=replace(query, question=question))


def option_names(sample: Sample) -> list[str]:
    """What each option is called: a letter, or a number where the alphabet is too short."""
    count, alphabet = len(sample.options), string.ascii_uppercase
    return [*alphabet[:count]] if count <= len(alphabet) else [str(n + 1) for n in range(count)]


FLAT = Format()
TURNS = Format(turns=True)
"""Turns, in the episode's own wording."""
