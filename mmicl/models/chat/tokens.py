"""A chat model's prompts as token ids: those of its processor, but without touching pixels."""

import copy
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, Self

from mmicl.episodes.prompt import Prompt
from mmicl.io.errors import UserError
from mmicl.io.images.decoding import ImageLoader
from mmicl.models.chat.processor import Processor, Unsupported
from mmicl.models.chat.template import ChatTemplate
from mmicl.models.config import LossOn
from mmicl.models.tokens import ALONE, ImageLayout, Mapper, PromptTokenizer

SQUASHED_SIDE = 448
"""In the `mic` format, for a model whose number of slots would otherwise vary."""
USUAL_SIZE = (640, 480)
_TRIED_SIZES = ((1600, 600), (90, 130), (32, 32))
_MARKER_NAMES = ("image_placeholder_token", "image_token")
_MOST_SIZES = 1 << 18


class ChatTokenizer(PromptTokenizer):
    """An image's tokens depend only on its size, and for many models not even on that."""

    def __init__(self, processor: Processor) -> None:
        self.processor, self.tokenizer = processor, processor.stock.tokenizer
        self.template = ChatTemplate(processor.stock, think=processor.config.think)
        self.context = processor.context
        self.eos_id, self.stop_ids = self.template.eos_id, self.template.stop_ids
        markers = (getattr(processor.stock, name, None) for name in _MARKER_NAMES)
        self._marker = str(next(filter(None, markers), ""))
        if processor.slot_id is None or not self._marker:
            raise Unsupported("it has no token for an image's slots")
        self.slot_id, self._slot = processor.slot_id, processor.slot
        self._sizes: dict[str, tuple[int, int]] = {}
        self._layout = lru_cache(maxsize=4096)(self._lay_out)
        self._collapsed = lru_cache(maxsize=256)(self._tokenize)
        self.varies = processor.follows_shape or self._lone_form or self._sizes_differ()
        """Whether images differ in their tokens."""
        if self.varies and processor.config.squashes:
            processor.config = processor.config.with_defaults(image_size=SQUASHED_SIDE)
        self.config = processor.config
        self.varies &= self._lone_form or not self.config.image_size
        self.slots = self.usual_layout.slots

    def _sizes_differ(self) -> bool:
        shapes = [self._lay_out(size, alone=False) for size in _TRIED_SIZES]
        return len({(shape.text, shape.runs, shape.grid) for shape in shapes}) > 1

    def use(self, template: ChatTemplate) -> None:
        """Write prompts with another template from now on."""
        self.template = template
        self._collapsed = lru_cache(maxsize=256)(self._tokenize)

    @property
    def _lone_form(self) -> bool:
        return self.processor.family.lone_form

    @property
    def usual_layout(self) -> ImageLayout:
        return self._layout(USUAL_SIZE, False)

    def measure(self, hashes: Iterable[str], images: ImageLoader, mapper: Mapper = map) -> None:
        if self.varies:
            if len(self._sizes) > _MOST_SIZES:
                self._sizes.clear()
            new = [digest for digest in dict.fromkeys(hashes) if digest not in self._sizes]
            self._sizes.update(zip(new, mapper(lambda h: images(h).size, new), strict=True))

    def feature_keys(self, prompt: Prompt) -> list[str]:
        forms, along = (
            zip(prompt.images, self._forms(prompt), strict=True),
            self.processor.tiles_along,
        )
        return [f"{key}{ALONE}{along(size)}" if larger else key for key, (size, larger) in forms]

    def layouts(self, prompt: Prompt) -> list[ImageLayout]:
        return [self._layout(size, larger) for size, larger in self._forms(prompt)]

    def prompt_ids(self, prompt: Prompt) -> list[int]:
        layouts = tuple(self.layouts(prompt))
        ids: list[int] = []
        tokens = self._collapsed(prompt, layouts)
        for token, count in zip(tokens, self._counts(tokens, layouts), strict=True):
            ids += [token] * count
        return ids

    def for_training(self, loss_on: LossOn) -> Self:
        """It shares the sizes of the images that either has measured."""
        tokens, template = copy.copy(self), copy.copy(self.template)
        template.teaches_earlier_answers = loss_on != "last"
        tokens.use(template)
        return tokens

    def answer_places(
        self, prompt: Prompt, loss_on: LossOn = "all", without: Sequence[str] = ()
    ) -> list[int]:
        if loss_on == "last":
            return []
        layouts, pieces = self.layouts(prompt), self.template.around_answers(prompt)
        if "".join(pieces) != self.template.escaped_text(prompt):
            raise UserError("This model's template rewrites earlier answers. Use loss_on=last.")
        pieces = self._with_images(pieces, layouts)
        text = "".join(pieces)
        encoded = self._encode(text, return_offsets_mapping=True)
        left_out = [use.span() for each in without for use in re.finditer(re.escape(each), text)]
        tokens, ends = encoded["input_ids"], list(accumulate(map(len, pieces)))
        places = [0, *accumulate(self._counts(tokens, layouts))]
        answers, chosen = pieces[1::2], []
        spans = [
            (ends[2 * number], ends[2 * number + 1])
            for number in reversed(range(len(answers)))
            if loss_on == "all"
            or (loss_on == "later" and number > 0)
            or answers[number] in answers[:number]
        ]
        for index, (first, last) in enumerate(encoded["offset_mapping"]):
            if not spans or last <= spans[-1][0]:
                continue
            is_answer = first < spans[-1][1] or tokens[index] == self.eos_id
            if is_answer and not any(first < end and start < last for start, end in left_out):
                chosen.append(places[index])
            if first >= spans[-1][1]:  # The token after an answer, which should end its turn.
                spans.pop()
        return chosen

    def answer_ids(self, answer: str) -> list[int]:
        return self.template.answer_ids(answer)

    def target_ids(self, target: str) -> list[int]:
        return self.template.target_ids(target)

    def _spelt(self, text: str) -> str:
        ids = self.template.encode(self.template.escape(text))
        return str(self.tokenizer.decode(ids, skip_special_tokens=True))

    def decode(self, ids: list[int]) -> str:
        return self.template.reply(ids)

    def text(self, prompt: Prompt) -> str:
        return self.template.text(prompt)

    def name_of(self, token: int) -> str:
        return self._slot if token == self.slot_id else ""

    def _forms(self, prompt: Prompt) -> list[tuple[tuple[int, int], bool]]:
        """Each image's size, and whether it takes its larger form.

        An image that was never measured counts as one of the usual size.
        """
        sizes = [self._sizes.get(digest, USUAL_SIZE) for digest in prompt.images]
        if self.processor.follows_shape:  # Images that stay whole all have one layout.
            along = self.processor.tiles_along
            return [(size, True) if along(size) > 1 else (USUAL_SIZE, False) for size in sizes]
        return [(size, self._lone_form and len(sizes) == 1) for size in sizes]

    def _lay_out(self, size: tuple[int, int], alone: bool) -> ImageLayout:
        pixels, text = self.processor.sketch(size, alone)
        run = re.compile(f"(?:{re.escape(self._slot)})+")
        runs = tuple(len(slots) // len(self._slot) for slots in run.findall(text))
        grid, own = (_numbers(pixels.get(key)) for key in ("image_grid_thw", "image_sizes"))
        return ImageLayout(runs, run.sub(lambda _: self._slot, text), grid, own)

    def _with_images(self, pieces: Sequence[str], layouts: Sequence[ImageLayout]) -> list[str]:
        """Each marker becomes its image's text, which may join the text around it in one token."""
        if sum(piece.count(self._marker) for piece in pieces) != len(layouts):
            raise Unsupported("its chat template does not mark each image with one token")
        texts = (layout.text for layout in layouts)
        return [re.sub(re.escape(self._marker), lambda _: next(texts), piece) for piece in pieces]

    def _encode(self, text: str, **options: bool) -> Any:
        start = self.template.needs_start(text)
        return self.tokenizer(text, add_special_tokens=start, verbose=False, **options)

    def _tokenize(self, prompt: Prompt, layouts: tuple[ImageLayout, ...]) -> list[int]:
        """The ids, with one for each run of slots."""
        text = self._with_images([self.template.escaped_text(prompt)], layouts)[0]
        return list(self._encode(text)["input_ids"])

    def _counts(self, tokens: Sequence[int], layouts: Sequence[ImageLayout]) -> Iterator[int]:
        runs = (run for layout in layouts for run in layout.runs)
        return (next(runs) if token == self.slot_id else 1 for token in tokens)


def _numbers(values: Any) -> tuple[int, ...]:
    return () if values is None else tuple(map(int, values[0]))
