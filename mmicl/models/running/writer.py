"""One reply as it is written: which token comes next, when it ends, and what its listener hears."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from mmicl.episodes.replies import CutReply, Decoding, Reply, TokenChoice, Usage
from mmicl.models.running import drafts
from mmicl.models.running.grammar import Constraint

_PART_OF_A_CHARACTER = "\ufffd"
_LOOP, _LONGEST_ROUND = 96, 24
"""So many tokens that repeat one round are a loop, which a greedy model does not leave."""


class Vocabulary(NamedTuple):
    """How a model's tokens become a reply."""

    tokenizer: Any
    stop_ids: Collection[int]
    decode: Callable[[list[int]], str]
    """Up to an end token, and without white space at either end."""
    slot_id: int | None = None
    context: int | None = None
    """The most tokens that a prompt and its reply can have together."""


class Writer:
    def __init__(
        self,
        prompt: Sequence[int],
        decoding: Decoding,
        vocabulary: Vocabulary,
        constraint: Constraint | None = None,
        listener: Callable[[str], bool] | None = None,
    ) -> None:
        self._decoding, self._vocabulary = decoding, vocabulary
        self._constraint, self._listener = constraint, listener
        self._prompt_tokens, self.limit = len(prompt), decoding.max_new_tokens
        if vocabulary.context:
            self.limit = min(self.limit, max(1, vocabulary.context - len(prompt)))
        self._words = np.array([token for token in prompt if token != vocabulary.slot_id], int)
        self._random = None
        if decoding.temperature:
            seed = decoding.seed
            self._random = np.random.default_rng(None if seed is None else seed % (1 << 64))
        self._choices: list[TokenChoice] = []
        self._heard, self._has_looped = "", False
        self.ids: list[int] = []
        self.fed = 0
        """How many of `ids` the model has read."""
        self.reply: Reply | None = None
        """Set once it has ended."""
        self._append(constraint.opening() if constraint else [])

    @property
    def takes_likeliest(self) -> bool:
        """Whether each token is the likeliest, and nothing else is wanted of the logits."""
        return not (self._constraint or self._random) and self._decoding.logprobs is None

    def result(self) -> Reply:
        if self.reply is None:
            raise ValueError("the reply has not ended")
        return self.reply

    def draft(self) -> list[int]:
        """A guess at the tokens after `ids`."""
        guess = drafts.draft(np.concatenate([self._words, np.array(self.ids, int)]))
        guess = guess[: self.limit - len(self.ids) - 1]
        ends = (n for n, token in enumerate(guess) if token in self._vocabulary.stop_ids)
        guess = guess[: next(ends, None)]
        return guess[: self._constraint.allows(guess)] if self._constraint else guess

    def advance(self, logits: Tensor, likeliest: Sequence[int], draft: Sequence[int] = ()) -> None:
        """Take the logits after the `fed` tokens, and after each token of a draft that follows.

        Each token is chosen as it would be with no draft. The draft only says how many of the
        logits are of use.
        """
        for place, token in enumerate(likeliest):
            if self.reply is None and self.fed == len(self.ids):
                self._choose(logits, place, token)
            if self.reply is not None or place == len(draft) or self.ids[self.fed] != draft[place]:
                break
            self.fed += 1
        self.tell()

    def tell(self) -> None:
        """Give the listener the text that can no longer change, and let it end the reply."""
        if not self._listener:
            return
        text = self._settled() if self.reply is None else self.reply
        new = text[len(self._heard) :] if self.reply or text.startswith(self._heard) else ""
        self._heard += new
        if self._listener(new) is False and self.reply is None:
            self._end(whole=False)
        if self.reply is not None:
            self._listener = None

    def _choose(self, logits: Tensor, place: int, token: int) -> None:
        constraint = self._constraint
        if constraint and _loops(self.ids) and (ends := constraint.string_ends()):
            # At the limit, the fields after this one would stay empty.
            token, self._has_looped = ends[int(logits[place][ends].argmax())], True
        elif self._random or (constraint and not constraint.allows([token])):
            scores = logits[place].float().cpu()
            if constraint:
                refused = torch.from_numpy(~constraint.allowed(len(scores)))
                scores = scores.masked_fill(refused, -torch.inf)
            token = self._draw(scores, self._random) if self._random else int(scores.argmax())
        forced = constraint.take(token) if constraint else []
        if self._decoding.logprobs is not None and token not in self._vocabulary.stop_ids:
            self._choices.append(self._describe(token, logits[place]))
        self.ids.append(token)
        self._append(forced)

    def _draw(self, scores: Tensor, random: np.random.Generator) -> int:
        """Each token has noise of its own, so that a batch's rounding seldom changes the draw."""
        decoding = self._decoding
        scaled: Any = (scores.double() - scores.max())[None] / decoding.temperature
        if decoding.top_k:
            scaled = TopKLogitsWarper(int(decoding.top_k))(scaled, scaled)
        if decoding.top_p < 1:
            scaled = TopPLogitsWarper(decoding.top_p)(scaled, scaled)
        return int((scaled[0].numpy() + random.gumbel(size=len(scores))).argmax())

    def _describe(self, token: int, logits: Tensor) -> TokenChoice:
        spell, scores = self._vocabulary.tokenizer.decode, logits.float().log_softmax(-1)
        best = scores.topk(min(self._decoding.logprobs or 0, len(scores)))
        texts = [spell([other]) for other in best.indices.tolist()]
        likeliest = list(zip(texts, best.values.tolist(), strict=True))
        return TokenChoice(spell([token]), float(scores[token]), likeliest)

    def _append(self, forced: list[int]) -> None:
        """Add the tokens that a schema forces, and end the reply if it is time."""
        self.ids += forced
        if self._decoding.logprobs is not None:
            texts = (self._vocabulary.tokenizer.decode([token]) for token in forced)
            self._choices += [TokenChoice(text, 0.0, []) for text in texts]
        if self._constraint and self._constraint.ended:
            self._end(whole=self._constraint.whole and len(self.ids) <= self.limit)
        elif self.ids and not self._constraint and self._has_stopped():
            self._end(whole=True)
        elif len(self.ids) >= self.limit:
            self._end(whole=False)

    def _has_stopped(self) -> bool:
        if self.ids[-1] in self._vocabulary.stop_ids:
            return True
        return bool(self._decoding.stop) and self._decoding.first_stop(self._text()) is not None

    def _text(self) -> str:
        """With the white space at its end, which a stop text may be: a letter keeps it there."""
        vocabulary = self._vocabulary
        letter = vocabulary.tokenizer.convert_tokens_to_ids(["a"])
        return vocabulary.decode(self.ids + letter).removesuffix(vocabulary.decode(letter))

    def _settled(self) -> str:
        if self._constraint:
            return self._constraint.text() if self._constraint.can_close(self.limit) else ""
        text = self._text().rstrip(_PART_OF_A_CHARACTER)
        begun = (
            size
            for stop in self._decoding.stop
            for size in range(1, min(len(stop), len(text) + 1))
            if text.endswith(stop[:size])
        )
        return text[: len(text) - max(begun, default=0)].rstrip()

    def _end(self, *, whole: bool) -> None:
        count = len(self.ids)
        if self._constraint and whole:
            text = self._constraint.text()
        elif self._constraint:
            text, count = self._constraint.closed(self.limit)
        else:
            text = self._vocabulary.decode(self.ids)
            if self._decoding.stop and (end := self._decoding.first_stop(self._text())) is not None:
                text = text[:end].rstrip()
        self._words, self._constraint = np.zeros(0, int), None  # A caller may keep many writers.
        choices = None if self._decoding.logprobs is None else self._choices
        kind = Reply if whole and not self._has_looped else CutReply
        self.reply = kind(text, Usage(self._prompt_tokens, count), choices)


def _loops(ids: list[int]) -> bool:
    last = ids[-_LOOP:]
    rounds = range(1, _LONGEST_ROUND + 1)
    return len(last) == _LOOP and any(last[size:] == last[:-size] for size in rounds)
