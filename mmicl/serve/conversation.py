"""A client's turns as a prompt: as they are, or as the query of a way of answering."""

import base64
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self
from urllib.parse import unquote

from mmicl.episodes.formats import Format
from mmicl.episodes.prompt import (
    EXAMPLE_SEPARATOR,
    Image,
    Prompt,
    Role,
    Segment,
    declare,
    image_name,
    join_text,
)
from mmicl.episodes.records import Sample, Speaker, escape_mentions
from mmicl.episodes.replies import Decoding
from mmicl.io.errors import UserError
from mmicl.io.images.bank import ImageBank
from mmicl.predictors.base import Predictor
from mmicl.serve.chat_request import Message
from mmicl.serve.refusals import Refusal
from mmicl.serve.service import Upload, check_upload
from mmicl.ways.asking import Posed, pose
from mmicl.ways.parts import sample_of
from mmicl.ways.way import Way

MAX_IMAGES = 256
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)


class Turn(NamedTuple):
    role: Speaker
    parts: Sequence[str | Upload]

    @property
    def text(self) -> str:
        return "\n".join(part for part in self.parts if isinstance(part, str))


@dataclass(frozen=True)
class Conversation:
    turns: Sequence[Turn]
    """The user's and the assistant's. The last is the user's."""
    images: ImageBank
    system: str = ""

    @classmethod
    def read(cls, messages: Sequence[Message]) -> Self:
        """It checks the images. Templates take one system turn, so all such texts become one."""
        if sum(bool(part.image_url) for each in messages for part in each.content) > MAX_IMAGES:
            raise Refusal(f"The messages have more than {MAX_IMAGES} images.", "messages")
        bank, turns = ImageBank(), []
        for number, message in enumerate(messages):
            parts = [
                _inline_image(part.image_url.url, f"messages[{number}].content[{place}]", bank)
                if part.image_url
                else part.text
                for place, part in enumerate(message.content)
            ]
            role = "system" if message.role == "developer" else message.role
            turns.append(Turn(role, [part for part in parts if part]))
        if not turns[-1].parts:
            raise Refusal("The last message is empty. Give a text or an image.", "messages")
        system = EXAMPLE_SEPARATOR.join(t.text for t in turns if t.role == "system" and t.text)
        return cls([turn for turn in turns if turn.role != "system"], bank, system)

    def pose(
        self, model: Predictor, way: Way | None, decoding: Decoding, *, as_written: bool = False
    ) -> Posed:
        """Nothing that the client sent is dropped to make room."""
        form = Format(model.format.turns) if as_written else model.format
        posed = self._in_way(model, way, decoding) if way else Posed(self._as_it_is(form), (), {})
        is_known = self.system == form.system
        prompt = posed.prompt if is_known else _with_system(posed.prompt, self.system)
        model.measure(prompt.images, self.images)
        if not model.fits(prompt):
            raise _too_long()
        return replace(posed, prompt=prompt)

    def _as_it_is(self, form: Format) -> Prompt:
        """Flat text has no roles: an answer follows its question, as a demonstration's does."""
        segments: list[Segment] = []
        first_user = next(turn for turn in self.turns if turn.role == "user")
        for turn in self.turns:
            if form.turns:
                segments.append(Role(turn.role))
            elif turn is not self.turns[0]:
                segments.append(" " if turn.role == "assistant" else EXAMPLE_SEPARATOR)
            if turn is first_user and form.instruction:
                segments.append(form.instruction + EXAMPLE_SEPARATOR)
            shown = sum(isinstance(segment, Image) for segment in segments)
            segments += _as_turn(turn.parts) if form.turns else _as_flat(turn.parts, shown)
        return _with_system(Prompt(join_text(segments)), form.system)

    def _in_way(self, model: Predictor, way: Way, decoding: Decoding) -> Posed:
        """Earlier turns are further examples, after the way's own."""
        *earlier, last = self.turns
        if [turn.role for turn in earlier] != ["user", "assistant"] * (len(earlier) // 2):
            raise Refusal("Here each earlier message of the user needs one answer.", "messages")
        has_text = earlier or self.system or last.text not in ("", way.question)
        if has_text and way.method != "model":
            raise Refusal(f"The way {way.method} reads no text. Send only an image.", "messages")
        query = self._sample(last, "query")
        if not query.images and way.examples and all(each.images for each in way.examples.samples):
            raise Refusal("The last message needs an image, as each example has.", "messages")
        (episode,) = way.episodes([query], self.images)
        asked = [self._sample(turn, f"turn {2 * n}") for n, turn in enumerate(earlier[::2])]
        worded = [each.query for each in replace(way, shots=0).episodes(asked, self.images)]
        added = [*map(_answered, worded, earlier[1::2])]
        episode = replace(episode, demonstrations=(*episode.demonstrations, *added))
        posed = pose(model, way, episode, self.images, decoding)
        if not {sample.id for sample in added} <= {*posed.examples}:
            raise _too_long()
        return posed if decoding.logprobs is None else replace(posed, candidates={})

    def _sample(self, turn: Turn, name: str) -> Sample:
        parts = [part if isinstance(part, str) else part.data for part in turn.parts]
        if len(parts) == 2 and turn.text:  # Clients put an image on either side of its question.
            parts.sort(key=lambda part: isinstance(part, str))
        return sample_of(parts or [""], name, self.images)


def _inline_image(url: str, field: str, bank: ImageBank) -> Upload:
    if not (start := _DATA_URL.match(url)):
        advice = "an image must be inline, as data:image/png;base64,… No address or path is read."
        raise Refusal(f"{field}: {advice}", field, "invalid_image_url")
    try:
        data = base64.b64decode("".join(unquote(url[start.end() :]).split()), validate=True)
        return check_upload(data, "the image", field, bank)
    except ValueError:
        raise Refusal(f"{field}: the image is not valid base64.", field, "invalid_base64") from None
    except UserError as error:
        raise Refusal(str(error), field, "invalid_image") from None


def _answered(sample: Sample, answer: Turn) -> Sample:
    is_linked = sample.links != "none"
    return replace(sample, answers=(escape_mentions(answer.text) if is_linked else answer.text,))


def _as_turn(parts: Sequence[str | Upload]) -> list[Segment]:
    segments: list[Segment] = []
    for part in parts:
        if isinstance(part, str) and segments and isinstance(segments[-1], str):
            segments.append("\n")
        segments.append(part if isinstance(part, str) else Image(part.hash))
    return segments


def _as_flat(parts: Sequence[str | Upload], number: int) -> list[Segment]:
    """Images are declared from `number` on, unless the text before one has named it already."""
    segments: list[Segment] = []
    for part in parts:
        before = segments[-1] if segments else " "
        text_before = before if isinstance(before, str) else ""
        is_attached = isinstance(part, str) and (part[0].isspace() or part[0] in ".,;:?!")
        segments.append("" if is_attached or text_before[-1:].isspace() else " ")
        if isinstance(part, str):
            segments.append(part)
        else:
            is_named = text_before.endswith(f"{image_name(number)} is ")
            segments += declare(number, part.hash)[1 if is_named else 0 :]
            number += 1
    return segments


def _with_system(prompt: Prompt, system: str) -> Prompt:
    """It comes before any system text that the prompt has."""
    if not system:
        return prompt
    if not prompt.has_turns:
        return Prompt(join_text([system, EXAMPLE_SEPARATOR, *prompt.segments]))
    if prompt.segments[0] == Role("system"):
        return Prompt(join_text([Role("system"), system, EXAMPLE_SEPARATOR, *prompt.segments[1:]]))
    return Prompt((Role("system"), system, *prompt.segments))


def _too_long() -> Refusal:
    cause = "The messages have more tokens or images than the model takes."
    return Refusal(cause, "messages", "context_length_exceeded")
