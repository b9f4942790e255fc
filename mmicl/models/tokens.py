"""Prompts as token ids. Slots and proxies come from segments, never from text."""

from functools import lru_cache
from typing import Any

from mmicl.errors import UserError
from mmicl.models.config import ModelConfig
from mmicl.prompt import Image, Prompt, Proxy

_ANCHOR = "Answer:"


class PromptTokenizer:
    """A stock tokenizer, plus ids for slots and proxies that are pinned in the model's config."""

    def __init__(self, tokenizer: Any, config: ModelConfig, slots: int, *, causal: bool) -> None:
        self.tokenizer, self.config, self.slots, self.causal = tokenizer, config, slots, causal
        self.slot_id: int = len(tokenizer) if config.slot_id is None else config.slot_id
        self.ids_needed = self.slot_id + 1 + config.proxies
        self.eos_id: int = tokenizer.eos_token_id
        pad = tokenizer.pad_token_id
        self.pad_id: int = self.eos_id if pad is None else pad
        unknown = tokenizer.unk_token_id
        self._unknown_id: int = self.pad_id if unknown is None else unknown
        ours = range(self.slot_id, self.ids_needed)
        special = {*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}
        taken = [i for i in ours if i < len(tokenizer) and i not in special]
        if taken or self.eos_id in ours or self.pad_id in ours:
            raise UserError(f"model.slot_id={self.slot_id} collides with the tokenizer's own ids.")
        self._reserved = frozenset((*tokenizer.all_special_ids, *ours))
        bos = tokenizer.bos_token_id
        self._start = [bos] if causal and bos is not None else []
        self._end = [] if causal else [self.eos_id]
        self._text = lru_cache(maxsize=16384)(self._tokenize)

    def _tokenize(self, text: str) -> tuple[int, ...]:
        ids = self.tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=True, verbose=False
        )
        # Some vocabularies spell `</s>` as a piece even so. Users' text never becomes control ids.
        return tuple(self._unknown_id if i in self._reserved else i for i in ids)

    def prompt_ids(self, prompt: Prompt) -> list[int]:
        ids = list(self._start)
        for segment in prompt.segments:
            if isinstance(segment, Image):
                ids += [self.slot_id] * self.slots
            elif isinstance(segment, Proxy):
                ids.append(self.slot_id + 1 + segment.number % self.config.proxies)
            else:
                ids += self._text(segment)
        return ids + self._end

    def answer_ids(self, answer: str) -> list[int]:
        """An answer's tokens and the end token, spelt as they are in a demonstration."""
        if self.causal:
            anchor, joined = self._text(_ANCHOR), self._text(f"{_ANCHOR} {answer}")
            if joined[: len(anchor)] == anchor:
                return [*joined[len(anchor) :], self.eos_id]
        return [*self._text(answer), self.eos_id]

    def fits(self, prompt: Prompt) -> bool:
        return (
            len(prompt.images) <= self.config.max_images
            and len(self.prompt_ids(prompt)) <= self.config.max_tokens
        )

    def decode(self, ids: list[int]) -> str:
        ids = ids[: ids.index(self.eos_id)] if self.eos_id in ids else ids
        known = [i for i in ids if i < len(self.tokenizer)]
        return str(self.tokenizer.decode(known, skip_special_tokens=True)).strip()
