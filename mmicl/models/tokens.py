"""Prompts as token ids. Slots and proxies come from segments, never from text."""

import unicodedata
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

from mmicl.episodes.prompt import Image, Prompt, Proxy
from mmicl.io.errors import UserError
from mmicl.io.images.decoding import ImageLoader
from mmicl.models.config import LossOn, ModelConfig

ALONE = "alone"
"""In the key of an image's larger form, it stands between the hash and the tiles along."""
Mapper = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]
_ANCHOR = "Answer:"


@dataclass(frozen=True)
class ImageLayout:
    """The tokens of one image."""

    runs: tuple[int, ...]
    """The length of each unbroken run of its slots."""
    text: str = ""
    """What a chat model's processor writes for it, with one slot for each run."""
    grid: tuple[int, ...] = ()
    """Its patches in time, height and width, where positions depend on them."""
    size: tuple[int, ...] = ()
    """Its height and width, where the model needs them."""

    @property
    def slots(self) -> int:
        return sum(self.runs)


class PromptTokenizer(ABC):
    """An image's slots are tokens with the id `slot_id`. One of the usual size takes `slots`."""

    tokenizer: Any
    config: ModelConfig
    slots: int
    slot_id: int
    eos_id: int
    stop_ids: frozenset[int]
    context: int | None = None
    """The most tokens that a prompt and its answer can have together. T5 has no such limit."""

    @abstractmethod
    def prompt_ids(self, prompt: Prompt) -> list[int]: ...

    @abstractmethod
    def answer_ids(self, answer: str) -> list[int]:
        """An answer's tokens and the end token, spelt as they are after a prompt."""

    def target_ids(self, target: str) -> list[int]:
        """As `answer_ids`, for training. A chat model's target may start with reasoning."""
        return self.answer_ids(target)

    def unspellable(self, text: str) -> str:
        """The characters of a text that its tokens do not give back, each once.

        White space does not count, nor whether an accent is a character of its own.
        """
        wanted, spelt = (
            Counter("".join(unicodedata.normalize("NFC", each).split()))
            for each in (text, self._spelt(text))
        )
        return "".join(wanted - spelt)

    def _spelt(self, text: str) -> str:
        return str(self.tokenizer.decode(self.answer_ids(text), skip_special_tokens=True))

    def for_training(self, loss_on: LossOn) -> Self:
        """A tokenizer that writes each earlier answer with loss as the last would be written."""
        return self

    def measure(  # noqa: B027
        self, hashes: Iterable[str], images: ImageLoader, mapper: Mapper = map
    ) -> None:
        """Learn the sizes of these images, if their tokens depend on it."""

    def layouts(self, prompt: Prompt) -> list[ImageLayout]:
        return [ImageLayout((self.slots,))] * len(prompt.images)

    def feature_keys(self, prompt: Prompt) -> list[str]:
        """What each image's features are stored under."""
        return prompt.images

    def answer_places(
        self, prompt: Prompt, loss_on: LossOn = "all", without: Sequence[str] = ()
    ) -> list[int]:
        """Which of `prompt_ids` spell the earlier answers with loss, and their end tokens.

        Those that spell a text of `without` are left out.
        """
        return []

    def text(self, prompt: Prompt) -> str:
        """The prompt as the model is given it, with one marker for each image."""
        return prompt.text

    def name_of(self, token: int) -> str:
        """How a slot or a proxy is shown. Other tokens are decoded, and have no name."""
        return "<image>" if token == self.slot_id else ""

    def fits(self, prompt: Prompt) -> bool:
        if len(prompt.images) > self.config.max_images:
            return False
        limit = self.config.max_tokens
        return limit is None or len(self.prompt_ids(prompt)) <= limit

    def decode(self, ids: list[int]) -> str:
        end = next((n for n, token in enumerate(ids) if token in self.stop_ids), len(ids))
        size = len(self.tokenizer)
        known = [token for token in ids[:end] if token < size]
        return str(self.tokenizer.decode(known, skip_special_tokens=True)).strip()


class PlainTokenizer(PromptTokenizer):
    """A stock tokenizer, plus ids for slots and proxies that are pinned in the model's config."""

    def __init__(self, tokenizer: Any, config: ModelConfig, slots: int, *, causal: bool) -> None:
        self.tokenizer, self.config, self.slots, self._causal = tokenizer, config, slots, causal
        self.slot_id = len(tokenizer) if config.slot_id is None else config.slot_id
        self.ids_needed = self.slot_id + 1 + config.proxies
        self.eos_id = tokenizer.eos_token_id
        self.stop_ids = frozenset([self.eos_id])
        plain = (tokenizer.unk_token_id, tokenizer.pad_token_id, self.eos_id)
        self._unknown_id: int = next(token for token in plain if token is not None)
        ours = range(self.slot_id, self.ids_needed)
        special = {*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}
        taken = [i for i in ours if i < len(tokenizer) and i not in special]
        if taken or any(token in ours for token in plain):
            raise UserError(f"model.slot_id={self.slot_id} collides with the tokenizer's own ids.")
        if (first := tokenizer.get_added_vocab().get("<image0>")) not in (None, self.slot_id + 1):
            raise UserError(
                f"The tokenizer has <image0> at id {first}, which disagrees with "
                f"model.slot_id={self.slot_id}: it must follow the slot."
            )
        self._reserved = frozenset((*tokenizer.all_special_ids, *ours))
        bos = tokenizer.bos_token_id
        self._start = [bos] if causal and bos is not None else []
        self._end = [] if causal else [self.eos_id]
        self._space = tokenizer.convert_tokens_to_ids(["▁"] if config.space_before_proxy else [])
        self._text = lru_cache(maxsize=16384)(self._tokenize)

    def _tokenize(self, text: str) -> tuple[int, ...]:
        ids = self.tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=True, verbose=False
        )
        # Some vocabularies spell `</s>` as a piece even so. Users' text never becomes control ids.
        return tuple(self._unknown_id if i in self._reserved else i for i in ids)

    def name_of(self, token: int) -> str:
        is_proxy = self.slot_id < token < self.ids_needed
        return f"<image{token - self.slot_id - 1}>" if is_proxy else super().name_of(token)

    def prompt_ids(self, prompt: Prompt) -> list[int]:
        ids = list(self._start)
        for segment in prompt.segments:
            if isinstance(segment, Image):
                ids += [self.slot_id] * self.slots
            elif isinstance(segment, Proxy):
                ids += [*self._space, self.slot_id + 1 + segment.number % self.config.proxies]
            else:
                ids += self._text(segment)
        return ids + self._end

    def answer_ids(self, answer: str) -> list[int]:
        if self._causal:
            anchor, joined = self._text(_ANCHOR), self._text(f"{_ANCHOR} {answer}")
            if joined[: len(anchor)] == anchor:
                return [*joined[len(anchor) :], self.eos_id]
        return [*self._text(answer), self.eos_id]
