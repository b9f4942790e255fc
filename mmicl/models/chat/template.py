"""Prompts as the text that a model's own chat template writes."""

import re
import uuid
from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError
from PIL import Image as Pillow

from mmicl.episodes.prompt import Image, Prompt, Role
from mmicl.errors import UserError, first_line

THINK, THOUGHT = "<think>", "</think>"
_EDGE = uuid.uuid4().hex
"""Marks where an answer starts and ends, while a template is searched for it."""


class ChatTemplate:
    def __init__(self, processor: Any, *, think: bool = False) -> None:
        self.processor, tokenizer, self._think = processor, processor.tokenizer, think
        added = [token.content for token in tokenizer.added_tokens_decoder.values()]
        control = [token for token in added if len(token) > 1 and token.strip()] or ["<>"]
        self._control = re.compile(f"(?=({'|'.join(map(re.escape, control))})).")
        source = str(processor.chat_template)
        self.options = {"enable_thinking": think} if "enable_thinking" in source else {}
        if think and not self.options and THINK not in source:
            raise UserError("model.think is set, but this model's template has no thinking.")
        question, self.ending = Prompt(("Question",)), ""
        """What closes the reasoning that a template opens, so that the answer comes at once."""
        self._starts_thinking = (asked := self.text(question)).rstrip().endswith(THINK)
        if self._starts_thinking and not think:
            self.ending, self._starts_thinking = f"\n{THOUGHT}\n\n", False
            asked += self.ending
        turns = self.messages(Prompt((Role("user"), "Question", Role("assistant"), _EDGE)))
        before, _, closing = self._apply(turns).rpartition(_EDGE)
        self.opening = before.removeprefix(asked) if before.startswith(asked) else ""
        """What the template puts between the end of a prompt and the answer."""
        special = [i for i in self.encode(closing) if i in tokenizer.added_tokens_decoder]
        self.eos_id: int = special[0] if special else tokenizer.eos_token_id
        self.stop_ids = frozenset({self.eos_id, tokenizer.eos_token_id} - {None})
        self._asked = asked, self.encode(asked)

    def encode(self, text: str, *, start: bool = False) -> list[int]:
        return list(self.processor.tokenizer.encode(text, add_special_tokens=start, verbose=False))

    def answer_ids(self, answer: str) -> list[int]:
        if self._think:
            raise UserError("A model that thinks can only generate. Remove model.think.")
        (asked, before), text = self._asked, self.opening + self.escape(answer)
        joined = self.encode(asked + text)
        ids = joined[len(before) :] if joined[: len(before)] == before else self.encode(text)
        return [*ids, self.eos_id]

    def reply(self, ids: Sequence[int]) -> str:
        """Generated tokens as text. Reasoning keeps its marks, so that it can be set aside."""
        tokenizer = self.processor.tokenizer
        end = next((n for n, token in enumerate(ids) if token in self.stop_ids), len(ids))
        known = [token for token in ids[:end] if token < len(tokenizer)]
        text = str(tokenizer.decode(known, skip_special_tokens=not self._think))
        return (THINK * self._starts_thinking + text).strip()

    def escape(self, text: str) -> str:
        """A zero-width space inside a control token's spelling keeps it text."""
        return self._control.sub("\\g<0>\u200b", text)

    def messages(self, prompt: Prompt, edge: str = "") -> list[dict[str, Any]]:
        """The prompt as `apply_chat_template` takes it. `edge` goes around each answer."""

        def part(role: str, segment: str | Image) -> dict[str, str]:
            if isinstance(segment, Image):
                return {"type": "image"}
            text = self.escape(segment)
            return {
                "type": "text",
                "text": edge + text.strip() + edge if role == "assistant" else text,
            }

        return [
            {"role": role, "content": [part(role, segment) for segment in segments or ("",)]}
            for role, segments in prompt.messages()
        ]

    def text(self, prompt: Prompt, edge: str = "") -> str:
        """The prompt up to its answer, with one marker for each image."""
        turns = self.messages(prompt, edge)
        text = self._apply(turns, add_generation_prompt=True)
        if turns[0]["role"] == "system" and turns[0]["content"][0]["text"].strip() not in text:
            raise UserError("This model's template drops system text. Use model.instruction.")
        return text + self.ending

    def around_answers(self, prompt: Prompt) -> list[str]:
        """`text` in pieces, of which every second is an assistant's answer."""
        pieces = self.text(prompt, _EDGE).split(_EDGE)
        if "".join(pieces) != self.text(prompt):
            raise UserError("This model's template rewrites earlier answers. Use loss_on=last.")
        return pieces

    def needs_start(self, text: str) -> bool:
        """Whether the tokenizer should add its start token, which some templates write."""
        start = self.processor.tokenizer.bos_token
        return not (start and text.startswith(start))

    def stock_inputs(self, prompt: Prompt, images: list[Pillow.Image], answer: str = "") -> Any:
        """What the model's own `forward` takes, from its own processor."""
        text = self.text(prompt) + answer
        return self.processor(
            text=[text],
            images=[images] if images else None,
            add_special_tokens=self.needs_start(text),
            return_tensors="pt",
        )

    def _apply(self, turns: list[dict[str, Any]], **options: bool) -> str:
        try:
            return str(self.processor.apply_chat_template(turns, **options, **self.options))
        except TemplateError as error:
            roles = ", ".join(turn["role"] for turn in turns[:8])
            cause = first_line(error)
            raise UserError(f"The model's template refuses the turns {roles}: {cause}") from None
