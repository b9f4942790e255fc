"""Prompts for a Hugging Face chat model, through its own processor and chat template."""

import re
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from PIL import Image as Pillow

from mmicl.errors import UserError
from mmicl.models.config import ModelConfig
from mmicl.models.tokens import PromptTokenizer
from mmicl.prompt import Image, Prompt, Proxy, join_text

DEFAULT_SIDE = 448
_NO_TILES = {"do_image_splitting": False}
_MARK = "ANSWER"


class Unsupported(UserError):
    """A model that works only through its own `forward`, which can evaluate but not train."""


def load_processor(folder: Path, settings: dict[str, Any]) -> Any:
    """The model's processor without its video part, which would need torchvision."""
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

    try:
        stock = PROCESSOR_MAPPING[type(transformers.AutoConfig.from_pretrained(folder))]
        parts = [name for name in stock.get_attributes() if name != "video_processor"]
        members = {"get_attributes": classmethod(lambda _: parts), "video_processor": None}
        stills: Any = type(stock.__name__, (stock,), members)
        processor = stills.from_pretrained(folder)
    except (OSError, ValueError, KeyError, ImportError, TypeError) as error:
        raise UserError(f"Cannot load the processor in {folder}: {error!s:.300}") from None
    if not getattr(processor, "chat_template", None) or not hasattr(processor, "image_processor"):
        raise UserError(f"The model in {folder} has no chat template, or takes no images.")
    for key, value in (_NO_TILES | settings).items():
        if hasattr(processor.image_processor, key):
            setattr(processor.image_processor, key, value)
        elif key in settings:
            raise UserError(f"model.processor: this model's image processor has no '{key}'.")
    return processor


def probe_picture(width: int, height: int) -> Pillow.Image:
    noise = np.random.default_rng(width).integers(256, size=(height, width, 3), dtype=np.uint8)
    return Pillow.fromarray(noise)


class ChatFormat:
    """A whole prompt is one user turn. Chat models have no proxy tokens, so names stand alone."""

    def __init__(self, processor: Any) -> None:
        self.processor, tokenizer = processor, processor.tokenizer
        added = [token.content for token in tokenizer.added_tokens_decoder.values()]
        control = [token for token in added if len(token) > 1 and token.strip()] or ["<>"]
        self._control = re.compile(f"(?=({'|'.join(map(re.escape, control))})).")
        asked = self.text(Prompt(("Question",)))
        turns = [_turn("user", "Question"), _turn("assistant", _MARK)]
        before, _, closing = str(processor.apply_chat_template(turns)).rpartition(_MARK)
        self.opening = before.removeprefix(asked) if before.startswith(asked) else ""
        """What the template puts between the end of a prompt and the answer."""
        special = [i for i in self.encode(closing) if i in tokenizer.added_tokens_decoder]
        self.eos_id: int = special[0] if special else tokenizer.eos_token_id
        self.stop_ids = frozenset({self.eos_id, tokenizer.eos_token_id} - {None})
        self._asked = asked, self.encode(asked)

    def encode(self, text: str, *, start: bool = False) -> list[int]:
        return list(self.processor.tokenizer.encode(text, add_special_tokens=start, verbose=False))

    def answer_ids(self, answer: str) -> list[int]:
        (asked, before), text = self._asked, self.opening + self.escape(answer)
        joined = self.encode(asked + text)
        ids = joined[len(before) :] if joined[: len(before)] == before else self.encode(text)
        return [*ids, self.eos_id]

    def escape(self, text: str) -> str:
        """A zero-width space inside a control token's spelling keeps it text."""
        return self._control.sub("\\g<0>\u200b", text)

    def text(self, prompt: Prompt) -> str:
        content = [
            {"type": "image"} if isinstance(s, Image) else _text(self.escape(str(s)))
            for s in join_text(s for s in prompt.segments if not isinstance(s, Proxy))
        ]
        turns = [{"role": "user", "content": content or [_text("")]}]
        return str(self.processor.apply_chat_template(turns, add_generation_prompt=True))

    def needs_start(self, text: str) -> bool:
        """Whether the tokenizer should add its start token, which some templates write."""
        start = self.processor.tokenizer.bos_token
        return not (start and text.startswith(start))

    def stock_inputs(self, prompt: Prompt, pictures: list[Pillow.Image], answer: str = "") -> Any:
        """What the model's own `forward` takes."""
        text = self.text(prompt) + answer
        return self.processor(
            text=[text],
            images=[pictures] if pictures else None,
            add_special_tokens=self.needs_start(text),
            return_tensors="pt",
        )


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _turn(role: str, text: str) -> dict[str, Any]:
    return {"role": role, "content": [_text(text)]}


class ChatTokenizer(PromptTokenizer):
    """Gives the processor's ids without opening a picture, so every picture takes as many."""

    def __init__(self, processor: Any, config: ModelConfig, stock_config: Any) -> None:
        self.format, self.tokenizer = ChatFormat(processor), processor.tokenizer
        self.config = config
        self.slot_id = getattr(stock_config, "image_token_id", -1)
        self.eos_id, self.stop_ids = self.format.eos_id, self.format.stop_ids
        self._marked = lru_cache(maxsize=4096)(self._tokenize)
        self._marker = self.tokenizer.convert_tokens_to_ids(getattr(processor, "image_token", ""))
        wide, tall = probe_picture(640, 240), probe_picture(90, 130)
        if self._expand(wide) != self._expand(tall):
            self.config = config.with_defaults(image_size=DEFAULT_SIDE)
        self._expansion = self._expand(tall)
        self.slots = self._expansion.count(self.slot_id)
        pair = Prompt(("One ", Image(""), ". Two ", Image(""), " Which?"))
        theirs = self.format.stock_inputs(pair, [self.squash(wide), self.squash(tall)])
        if not self.slots or theirs["input_ids"][0].tolist() != self.prompt_ids(pair):
            raise Unsupported("its processor does not give every picture the same tokens")

    def squash(self, picture: Pillow.Image) -> Pillow.Image:
        side = self.config.image_size
        return picture.resize((side, side), Pillow.Resampling.BICUBIC) if side else picture

    def _expand(self, picture: Pillow.Image) -> list[int]:
        """The ids that the processor puts in the place of one picture's marker."""
        prompt = Prompt(("See ", Image(""), ". What?"))
        marked = self._tokenize(prompt)
        if marked.count(self._marker) != 1:
            raise Unsupported("its chat template does not mark a picture with one token")
        start = marked.index(self._marker)
        ids = self.format.stock_inputs(prompt, [self.squash(picture)])["input_ids"][0].tolist()
        return list(ids[start : len(ids) - (len(marked) - start - 1)])

    def _tokenize(self, prompt: Prompt) -> list[int]:
        text = self.format.text(prompt)
        return self.format.encode(text, start=self.format.needs_start(text))

    def prompt_ids(self, prompt: Prompt) -> list[int]:
        ids: list[int] = []
        for token in self._marked(prompt):
            ids += self._expansion if token == self._marker else [token]
        return ids

    def answer_ids(self, answer: str) -> list[int]:
        return self.format.answer_ids(answer)
