"""Holding a reply to a JSON Schema with llguidance, and closing one that has run out of room."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache
from typing import Any

import llguidance
import numpy as np
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from mmicl.io.errors import UserError

MOST_SCHEMA_BYTES, MOST_SCHEMA_DEPTH = 100_000, 64
_MOST_CLOSING_STEPS = 2_000
_SPACING = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
"""As `json.dumps` writes by default. Training's answers are written so."""
_STRING = re.compile(rb'"(?:[^"\\]|\\.)*"')
_CLOSERS = {True: b'"', False: b'}],n"ft'}
"""The bytes that lead soonest to an end, by whether a string is open."""
_STRING_ENDS = (b'",', b'"}', b'"]', b'"')
_FILLERS = bytes(dict.fromkeys([*b"0123456789", *range(0x20, 0x7F), *range(0x80, 0xF5)]))
_SAMPLE = '{"a": [1, "b C"]}'


class Grammars:
    """Compiles schemas for one tokenizer. It is a `UserError` if that cannot write JSON."""

    def __init__(
        self, tokenizer: Any, stop_ids: Collection[int], answer_ids: Callable[[str], list[int]]
    ) -> None:
        """`answer_ids` spells an answer as it stands after a prompt, with the end token."""
        try:
            self.tokens = _read_tokenizer(tokenizer, sorted(stop_ids))
            faithful = self.tokens.decode_str(self.tokens.tokenize_str(_SAMPLE)) == _SAMPLE
        except ValueError:
            faithful = False
        if not faithful:
            raise UserError("This model's tokenizer cannot write JSON. Leave out the schema.")
        ids = answer_ids(_SAMPLE)[:-1]
        rests = (self.tokens.decode_str(ids[first:]) for first in range(len(ids)))
        spaced = ((n, rest) for n, rest in enumerate(rests) if rest.lstrip() == _SAMPLE)
        first, answer = next(spaced, (0, _SAMPLE))
        self.lead_in, self._space = ids[:first], answer.removesuffix(_SAMPLE)
        """What the model's template puts before any answer: tokens, and then white space."""
        spelt = {byte: self.tokens.tokenize_bytes(bytes([byte])) for byte in _FILLERS}
        self.byte_tokens = {byte: ids[0] for byte, ids in spelt.items() if len(ids) == 1}
        self._compiled = lru_cache(maxsize=16)(self._compile)

    def constraint(self, schema: Mapping[str, Any], limit: int) -> "Constraint":
        """For one reply of at most `limit` tokens."""
        start, shortest = self._compiled(_as_text(schema))
        if shortest > limit:
            raise UserError(
                f"The shortest reply that follows this schema has {shortest:,} tokens, and the "
                f"limit is {limit:,}. Raise max_new_tokens."
            )
        return Constraint(self, start)

    def _compile(self, schema: str) -> tuple[llguidance.LLMatcher, int]:
        space = json.dumps(self._space) if self._space else ""
        grammar = f"start: {space} value\nvalue: %json {schema}"
        limits = llguidance.LLParserLimits(verbose_errors=False)
        start = llguidance.LLMatcher(self.tokens, grammar, log_level=0, limits=limits)
        if start.is_error():
            cause = start.get_error().partition("\n   1 |")[0].rpartition("JSON schema: ")[2]
            raise UserError(f"The schema cannot be followed: {' '.join(cause.split()):.200}")
        closing = Constraint(self, start).closing(_MOST_CLOSING_STEPS)
        if closing is None:
            raise UserError(
                "The schema cannot be followed: no short reply was found that fits it. Loosen "
                "its patterns, and its least lengths and counts."
            )
        return start, len(self.lead_in) + len(self.tokens.tokenize_bytes(closing))


def _read_tokenizer(tokenizer: Any, stop_ids: list[int]) -> llguidance.LLTokenizer:
    if isinstance(tokenizer, ByT5Tokenizer):
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Bytes(tokenizer)))
    if not isinstance(tokenizer, PreTrainedTokenizerFast):
        raise ValueError("llguidance reads only fast tokenizers")
    return _read_saved(tokenizer.backend_tokenizer.to_str(), tuple(stop_ids))


@lru_cache(maxsize=1)
def _read_saved(saved: str, stop_ids: tuple[int, ...]) -> llguidance.LLTokenizer:
    """It takes up to a second, and the models of a recipe all have one tokenizer."""
    plain = json.loads(saved) | {"padding": None, "truncation": None}
    return llguidance.LLTokenizer(json.dumps(plain), eos_token=list(stop_ids))


class _Bytes:
    """ByT5's tokenizer, as llguidance takes one that is written in Python."""

    def __init__(self, tokenizer: Any) -> None:
        self.eos_token_id, self.bos_token_id = tokenizer.eos_token_id, None
        self.special_token_ids = list(range(tokenizer.offset))
        names = tokenizer.convert_ids_to_tokens(self.special_token_ids)
        self.tokens = [name.encode() for name in names] + [bytes([byte]) for byte in range(256)]

    def __call__(self, text: bytes) -> list[int]:
        return [len(self.special_token_ids) + byte for byte in text]


def _is_in_string(written: bytes) -> bool:
    return b'"' in _STRING.sub(b"", written)


def _as_text(schema: Mapping[str, Any]) -> str:
    level: list[Any] = [schema]
    for _ in range(MOST_SCHEMA_DEPTH):
        groups = (each.values() if isinstance(each, Mapping) else each for each in level)
        level = [v for group in groups for v in group if isinstance(v, Mapping | list | tuple)]
        if len(level) > MOST_SCHEMA_BYTES:
            break
    text = ""
    if not level:
        try:
            text = json.dumps({**schema, "x-guidance": _SPACING}, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise UserError(f"The schema is not JSON: {error}") from None
    if level or len(text) > MOST_SCHEMA_BYTES:
        raise UserError(
            f"A schema may have at most {MOST_SCHEMA_BYTES:,} bytes, and {MOST_SCHEMA_DEPTH} "
            "levels of nesting."
        )
    return text


class Constraint:
    """Where one reply stands in its schema."""

    def __init__(self, grammars: Grammars, start: llguidance.LLMatcher) -> None:
        self._grammars, self._tokens, self._start = grammars, grammars.tokens, start
        self._matcher = start.deep_copy()
        self._ids: list[int] = []

    @property
    def ended(self) -> bool:
        """Whether nothing can follow: the value is whole, or else llguidance gave up."""
        return self._matcher.is_stopped()

    @property
    def whole(self) -> bool:
        return self.ended and not self._matcher.is_error()

    def opening(self) -> list[int]:
        """The tokens that every reply starts with."""
        return [*self._grammars.lead_in, *self._take_forced()]

    def allows(self, ids: list[int]) -> int:
        """How many of these tokens may come next."""
        known = next((n for n, i in enumerate(ids) if i >= self._tokens.vocab_size), len(ids))
        return self._matcher.validate_tokens(ids[:known])

    def allowed(self, size: int) -> np.ndarray:
        """[size]: whether each token may come next."""
        mask = np.zeros(size, bool)
        bias = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[:size]
        mask[: len(bias)] = bias
        return mask

    def take(self, token: int) -> list[int]:
        """Accept a token, and return those that it forces.

        Forced text whose last token could join what follows is left to the model, so that the
        tokens are those that the tokenizer would give the finished reply.
        """
        if not self._matcher.consume_token(token) or token in self._tokens.eos_tokens:
            return []
        self._ids.append(token)
        return self._take_forced()

    def _take_forced(self) -> list[int]:
        forced = [] if self.ended else self._matcher.compute_ff_tokens()
        if not forced or not self._matcher.consume_tokens(forced):
            return []
        self._ids += forced
        return forced

    def string_ends(self) -> list[int]:
        """The tokens that may come next and end a string that is open."""
        if not _is_in_string(self._tokens.decode_bytes(self._ids)):
            return []
        spelt = (self._tokens.tokenize_bytes(end) for end in _STRING_ENDS)
        return [ids[0] for ids in spelt if len(ids) == 1 and self.allows(ids)]

    def text(self) -> str:
        """Without a last character that is not yet whole."""
        return self._tokens.decode_bytes(self._ids).decode(errors="ignore").lstrip()

    def can_close(self, limit: int) -> bool:
        """Whether `closed` would keep all that is written."""
        return self.closing(limit - len(self._grammars.lead_in) - len(self._ids)) is not None

    def closed(self, limit: int) -> tuple[str, int]:
        """The longest start of the reply that can be closed within `limit`, closed; its tokens."""
        room = limit - len(self._grammars.lead_in)
        self._ids, self._matcher = self._ids[: max(room, 0)], self._start.deep_copy()
        self._matcher.consume_tokens(self._ids)
        while self._ids and not self.can_close(limit):
            self._ids.pop()
            self._matcher.rollback(1)
        if not self._ids:
            self._matcher = self._start.deep_copy()
        closing = self.closing(_MOST_CLOSING_STEPS) or b""
        count = limit - room + len(self._ids) + len(self._tokens.tokenize_bytes(closing))
        return (self._tokens.decode_bytes(self._ids) + closing).decode().strip(), count

    def closing(self, room: int) -> bytes | None:
        """A short way to end the value, if there is one of at most `room` tokens.

        Where no byte that closes is allowed, the others take turns, which gets through most
        patterns.
        """
        matcher, byte_tokens = self._matcher.deep_copy(), self._grammars.byte_tokens
        written, closing = self._tokens.decode_bytes(self._ids), b""
        uses: Counter[int] = Counter()
        for _ in range(min(_MOST_CLOSING_STEPS, 4 * room + 1)):
            if matcher.is_accepting():
                return closing if len(self._tokens.tokenize_bytes(closing)) <= room else None
            if not (step := matcher.compute_ff_bytes()):
                closers = _CLOSERS[_is_in_string(written + closing)]
                choices = (*closers, *sorted(byte_tokens, key=uses.__getitem__))
                allowed = (byte for byte in choices if matcher.validate_tokens([byte_tokens[byte]]))
                if (byte := next(allowed, None)) is None:
                    return None
                step = bytes([byte])
                uses[byte] += 1
            if not set(step) <= byte_tokens.keys():
                return None
            matcher.consume_tokens([byte_tokens[byte] for byte in step])
            closing += step
        return None
