"""Having a model write its replies, with the room that they need."""

from collections.abc import Iterable, Sequence

from mmicl.episodes.prompt import Prompt
from mmicl.episodes.replies import CutReply, Decoding, Reply, usage_of
from mmicl.episodes.schemas import Schema
from mmicl.io.images.decoding import ImageLoader
from mmicl.predictors.base import Predictor
from mmicl_eval.metrics.replies import goes_on_to_next_question

LEAST_TOKENS, USUAL_MOST_TOKENS = 32, 1024
_GROWTH = 8


def reply_limits(answers: Iterable[str], least: int = 0) -> tuple[int, ...]:
    """The limits to try in turn. Most replies end within the first, which any right one fits.

    No tokenizer takes more tokens for a text than it has bytes, and a few for its ends.
    """
    longest = max((len(answer.encode()) for answer in answers), default=0)
    limits = [max(LEAST_TOKENS, least, 1 << (longest + 4).bit_length())]
    most = max(USUAL_MOST_TOKENS, least, 2 << (longest + 4).bit_length())
    while limits[-1] < most:
        limits.append(min(limits[-1] * _GROWTH, most))
    return tuple(limits)


def write_replies(
    predictor: Predictor,
    prompts: Sequence[Prompt],
    images: ImageLoader,
    limits: Sequence[int],
    schemas: Sequence[Schema | None],
) -> list[str]:
    """Each prompt's reply. One that is cut is asked for again, under the next limit."""
    replies, waiting = [""] * len(prompts), list(range(len(prompts)))
    for limit in limits:
        decodings = [Decoding(limit, schema=schemas[row]) for row in waiting]
        written = predictor.reply([prompts[row] for row in waiting], images, decodings)
        for row, reply in zip(waiting, written, strict=True):
            has_answered = isinstance(reply, CutReply) and goes_on_to_next_question(reply)
            replies[row] = Reply(reply, usage_of(reply)) if has_answered else reply
        if not (waiting := [row for row in waiting if _needs_room(replies[row])]):
            break
    return replies


def _needs_room(reply: str) -> bool:
    """Whether a reply was cut, and is no loop: its second half does not repeat earlier text."""
    middle = len(reply) // 2
    return isinstance(reply, CutReply) and bool(reply) and reply.find(reply[middle:]) == middle
