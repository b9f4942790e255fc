"""How a reply is to be written, whether it was finished, and what only wraps its answer."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple

from mmicl.io.errors import UserError

REPLY_TOKENS = 512
"""The usual limit of a reply that a person reads."""
MOST_STOPS = 64

Listener = Callable[[int, str], bool]
"""Hears a row's number and its new text. It ends that row's reply by returning False."""

_FENCED = re.compile(r"(```+|~~~+)(?:[\w+-]*[ \t]*\r?\n(?=\s*[^\s`~]))?(.*?)(?:\1|\Z)", re.DOTALL)
_BEFORE_FENCE = re.compile(r"\A[^\n`~]*:\s*(?=```|~~~)")
_END_TOKEN = re.compile(
    r"(?:</s>|<eos>|<end_of_(?:turn|utterance)>|<\|(?:im_end|endoftext|end|eot_id)\|>)\Z"
)
_BOLD_START = re.compile(r"\A\*\*([^*\s][^*\n]*)\*\*(?!\w)")
_WRAPPERS = [
    re.compile(pattern + r"[.!]?", re.DOTALL | re.IGNORECASE)
    for pattern in (
        r"`([^`]+)`",
        r"\*([^*]+)\*",
        r'"([^"]+)"',
        r"'([^']+)'",
        r"[“‘«「]([^“”‘’«»「」]+)[”’»」]",
        r"<(?:answer|b|strong|code|p)>([^<>]+)</\w+>",
        r"<\|begin_of_box\|>([^|]+)<\|end_of_box\|>",
        r"\$*\\boxed\{([^{}]+)\}\$*",
        r'\{\s*"answer"\s*:\s*("[^"\\]+"|[\w.+-]+)\s*\}',
    )
]
_MOST_WRAPPERS = 4


@dataclass(frozen=True)
class Decoding:
    """How one reply is written. A wrong setting is refused as this is made."""

    max_new_tokens: int = 32
    """The reply's limit, its end token included."""
    temperature: float = 0.0
    """0 takes the likeliest token each time. Above that, tokens are drawn."""
    top_p: float = 1.0
    """Draw only from the likeliest tokens that together have this probability."""
    top_k: int | None = None
    """Draw only from so many of the likeliest tokens."""
    seed: int | None = None
    """With a seed, the same prompt gets the same draws, in any batch."""
    stop: Sequence[str] = ()
    """Texts that end the reply, and are left out of it."""
    schema: Mapping[str, Any] | None = None
    """A JSON Schema that the reply must follow."""
    logprobs: int | None = None
    """Record each token's log-probability, and those of so many of the likeliest in its place."""

    def __post_init__(self) -> None:
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        self._require("max_new_tokens", "a whole number above 0", Integral, lambda n: n > 0)
        self._require("temperature", "a number, 0 or more", Real, lambda t: 0 <= t < math.inf)
        self._require("top_p", "a number above 0, and at most 1", Real, lambda p: 0 < p <= 1)
        if self.top_k is not None:
            self._require("top_k", "a whole number above 0", Integral, lambda k: k > 0)
        if self.seed is not None:
            self._require("seed", "a whole number", Integral)
        if self.logprobs is not None:
            self._require("logprobs", "a whole number, 0 or more", Integral, lambda n: n >= 0)
        if self.schema is not None:
            self._require("schema", "a JSON Schema, as an object", Mapping)
        listed = isinstance(stop, list | tuple) and len(stop) <= MOST_STOPS
        if not listed or not all(isinstance(text, str) and text for text in stop):
            raise UserError(f"stop must be at most {MOST_STOPS} texts, and none of them empty.")
        object.__setattr__(self, "stop", tuple(stop))
        if self.stop and self.schema is not None:
            raise UserError("A stop text could cut the JSON short. With a schema, leave out stop.")

    def _require(
        self, name: str, wanted: str, kind: type, holds: Callable[[Any], bool] = lambda _: True
    ) -> None:
        value = getattr(self, name)
        if isinstance(value, bool) or not isinstance(value, kind) or not holds(value):
            raise UserError(f"{name} must be {wanted}, not {value!r:.60}.")

    def refuse_without_effect(self) -> None:
        """For settings that a user typed. A protocol's clients send them all, whatever they do."""
        given = {"top_p": self.top_p != 1, "top_k": self.top_k, "seed": self.seed is not None}
        if not self.temperature and (name := next(filter(given.get, given), None)):
            raise UserError(f"{name} has no effect at temperature 0. Give a temperature above 0.")

    def first_stop(self, text: str) -> int | None:
        """Where the first stop text starts."""
        return min((text.index(stop) for stop in self.stop if stop in text), default=None)


class Usage(NamedTuple):
    prompt_tokens: int
    reply_tokens: int


class TokenChoice(NamedTuple):
    """A token of a reply. Log-probabilities are the model's own; a token that is forced has 0."""

    text: str
    logprob: float
    likeliest: list[tuple[str, float]]


class Reply(str):
    """A reply with what else is known of it. Any `str` is a reply too."""

    usage: Usage | None
    logprobs: list[TokenChoice] | None
    """Where they were asked for."""

    def __new__(
        cls, text: str = "", usage: Usage | None = None, logprobs: list[TokenChoice] | None = None
    ) -> "Reply":
        reply = super().__new__(cls, text)
        reply.usage, reply.logprobs = usage, logprobs
        return reply


class CutReply(Reply):
    """A reply that its limit or its listener ended, or in which a string that looped was closed."""


def usage_of(reply: str) -> Usage | None:
    return reply.usage if isinstance(reply, Reply) else None


def plain(reply: str) -> str:
    """A reply as users get it: a whole one is a plain `str`."""
    return reply if isinstance(reply, CutReply) else str(reply)


def unwrapped(reply: str) -> str:
    """A reply without its end token, code fences, and the quotes, bold or tags round it all."""
    text = _BEFORE_FENCE.sub("", _END_TOKEN.sub("", reply.strip()))
    text = _FENCED.sub(lambda fenced: fenced[2].strip(), text)
    for _ in range(_MOST_WRAPPERS):
        text = _BOLD_START.sub(r"\1", text.strip())
        match = next(filter(None, (wrapper.fullmatch(text) for wrapper in _WRAPPERS)), None)
        if not match:
            break
        text = match[1]
    return text.strip()
