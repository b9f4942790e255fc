"""Prompts as the text that a model's own chat template writes."""

import re
import uuid
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from jinja2 import TemplateError
from PIL import Image as Pillow

from mmicl.episodes.prompt import Image, Prompt, Role
from mmicl.io.errors import UserError, first_line
from mmicl.models.chat.escaping import Escaper

THINK, THOUGHT = "<think>", "</think>"
_REASONED = re.compile(rf"\s*{THINK}(.*?){THOUGHT}(.*)", re.DOTALL)
_EDGE = uuid.uuid4().hex
"""Marks where an answer starts and ends, while a template is searched for it."""
_IMAGE = {"type": "image"}
Part = dict[str, str]


class ChatTemplate:
    def __init__(self, processor: Any, *, think: bool = False) -> None:
        self.processor, tokenizer, self._think = processor, processor.tokenizer, think
        self._escaper = Escaper(tokenizer)
        source = str(self.processor.chat_template)
        self.options = {"enable_thinking": think} if "enable_thinking" in source else {}
        if think and not self.options and THINK not in source:
            raise UserError("model.think is set, but this model's template has no thinking.")
        self._knows_reasoning = THINK in source or THOUGHT in source
        self._inline_image = self._image_if_moved()
        self.teaches_earlier_answers = False
        """Whether earlier answers carry loss, and so must stand where the last one will."""
        question, self.ending = Prompt(("Question",)), ""
        """What closes the reasoning that a template opens, so that the answer comes at once."""
        self._starts_thinking = (asked := self.text(question)).rstrip().endswith(THINK)
        if self._starts_thinking and not think:
            self.ending, self._starts_thinking = f"\n{THOUGHT}\n\n", False
            asked += self.ending
        answered = (Role("user"), "Question", Role("assistant"), _EDGE)
        before, _, closing = self._apply(self.messages(Prompt(answered))).rpartition(_EDGE)
        self.opening = before.removeprefix(asked) if before.startswith(asked) else ""
        """What the template puts between the end of a prompt and the answer."""
        earlier = self.text(Prompt((*answered, Role("user"), "Question"))).partition(_EDGE)[0]
        last = asked if think else asked + self.opening
        self._lead_in = last.removeprefix(earlier) if last.startswith(earlier) else ""
        """What stands before the last answer and before no earlier one: a reasoning block."""
        special = [i for i in self.encode(closing) if i in tokenizer.added_tokens_decoder]
        self.eos_id: int = special[0] if special else tokenizer.eos_token_id
        self.stop_ids = frozenset({self.eos_id, tokenizer.eos_token_id} - {None})
        self._asked = asked, self.encode(asked)

    def encode(self, text: str, *, start: bool = False) -> list[int]:
        return list(self.processor.tokenizer.encode(text, add_special_tokens=start, verbose=False))

    def answer_ids(self, answer: str) -> list[int]:
        """Of a candidate, which comes at once."""
        if self._think:
            raise UserError("A model that thinks can only generate. Remove model.think.")
        return self._after_prompt(self.opening + self.escape(answer))

    def target_ids(self, target: str) -> list[int]:
        """Of what the model is taught to write, which may start with reasoning."""
        opening = "" if self._think else self.opening
        return self._after_prompt(opening + self._taught(target))

    def reply(self, ids: Sequence[int]) -> str:
        """Generated tokens as text. Reasoning keeps its marks, so that it can be set aside."""
        tokenizer = self.processor.tokenizer
        end = next((n for n, token in enumerate(ids) if token in self.stop_ids), len(ids))
        size = len(tokenizer)
        known = [token for token in ids[:end] if token < size]
        text = self._escaper.unescape(tokenizer.decode(known, skip_special_tokens=not self._think))
        return (THINK + text if self._starts_thinking else text).strip()

    def escape(self, text: str) -> str:
        """A user's text, in which no control token can be read."""
        return self._escaper.escape(text)

    def messages(self, prompt: Prompt) -> list[dict[str, Any]]:
        """The prompt as `apply_chat_template` takes it."""
        return [
            {"role": role, "content": self._parts(role, segments or ("",))}
            for role, segments in prompt.messages()
        ]

    def escaped_text(self, prompt: Prompt) -> str:
        """The prompt up to its answer, with one marker for each image. It is for the tokenizer."""
        if self.teaches_earlier_answers:
            return "".join(self.around_answers(prompt))
        return self._ask(self.messages(prompt))

    def text(self, prompt: Prompt) -> str:
        """`escaped_text`, for people."""
        return self._escaper.unescape(self.escaped_text(prompt))

    def around_answers(self, prompt: Prompt) -> list[str]:
        """The prompt in pieces, of which every second is an earlier answer, as it is taught."""
        turns, answers = self.messages(prompt), []
        for turn, (role, segments) in zip(turns, prompt.messages(), strict=True):
            if role == "assistant":
                answers.append(self._taught("".join(s for s in segments if isinstance(s, str))))
                turn["content"] = [_text(_EDGE)]
        *befores, rest = self._ask(turns).split(_EDGE)
        if len(befores) != len(answers):
            raise UserError("This model's template rewrites earlier answers. Use loss_on=last.")
        pairs = zip(befores, answers, strict=True)
        return [*(p for before, answer in pairs for p in (before + self._lead_in, answer)), rest]

    def needs_start(self, text: str) -> bool:
        """Whether the tokenizer should add its start token, which some templates write."""
        start = self.processor.tokenizer.bos_token
        return not (start and text.startswith(start))

    def stock_inputs(self, prompt: Prompt, images: list[Pillow.Image], answer: str = "") -> Any:
        """What the model's own `forward` takes, from its own processor."""
        text = self.escaped_text(prompt) + answer
        return self.processor(
            text=[text],
            images=[images] if images else None,
            add_special_tokens=self.needs_start(text),
            return_tensors="pt",
        )

    def _after_prompt(self, text: str) -> list[int]:
        asked, before = self._asked
        joined = self.encode(asked + text)
        ids = joined[len(before) :] if joined[: len(before)] == before else self.encode(text)
        return [*ids, self.eos_id]

    def _apart(self, answer: str) -> tuple[str, str]:
        """An answer's reasoning, if the template knows of such a thing, and the rest. Escaped."""
        reasoned = _REASONED.fullmatch(answer) if self._knows_reasoning else None
        reasoning, rest = reasoned.groups() if reasoned else ("", answer)
        return self.escape(reasoning.strip()), self.escape(rest.strip())

    def _taught(self, answer: str) -> str:
        """An answer as the model would write it after a prompt."""
        reasoning, rest = self._apart(answer)
        if not self._think:
            if reasoning:
                raise UserError(
                    f"An answer starts with reasoning in {THINK} tags, and this model is set to "
                    "answer at once. Set model.think=true to teach it the reasoning too."
                )
            return rest
        if not self._knows_reasoning:
            raise UserError(f"This model does not reason in {THINK} tags. Remove model.think.")
        start = "" if self._starts_thinking else f"{THINK}\n"
        return f"{start}{reasoning}\n{THOUGHT}\n\n{rest}"

    def _parts(self, role: str, segments: Sequence[str | Image]) -> list[Part]:
        if role == "assistant":  # The template decides whether earlier reasoning is shown.
            reasoning, rest = self._apart("".join(s for s in segments if isinstance(s, str)))
            return [_text(f"{THINK}\n{reasoning}\n{THOUGHT}\n\n{rest}" if reasoning else rest)]
        parts = [_IMAGE if isinstance(s, Image) else _text(self.escape(s)) for s in segments]
        leading = list(takewhile(lambda part: part is _IMAGE, parts))
        if not self._inline_image or len(leading) == len(parts):
            return parts
        written = (part.get("text", self._inline_image) for part in parts[len(leading) :])
        return [*leading, _text("".join(written))]

    def _image_if_moved(self) -> str:
        """What the template writes for an image, if it takes images to the front of their turn."""

        def written(*parts: Part) -> str:
            return self._apply([{"role": "user", "content": list(parts)}])

        first = written(_IMAGE, _text(_EDGE))
        if written(_text(_EDGE), _IMAGE) != first:
            return ""
        twice = written(_IMAGE, _IMAGE, _text(_EDGE))
        pairs = enumerate(zip(written(_text(_EDGE)), first, strict=False))
        start = next((n for n, (without, beside) in pairs if without != beside), 0)
        return twice[start : start + len(twice) - len(first)]

    def _ask(self, turns: list[dict[str, Any]]) -> str:
        text = self._apply(turns, add_generation_prompt=True)
        if turns[0]["role"] == "system" and turns[0]["content"][0]["text"].strip() not in text:
            raise UserError("This model's template drops system text. Use model.instruction.")
        return text + self.ending

    def _apply(self, turns: list[dict[str, Any]], **options: bool) -> str:
        try:
            return str(self.processor.apply_chat_template(turns, **options, **self.options))
        except TemplateError as error:
            roles = ", ".join(turn["role"] for turn in turns[:8])
            cause = first_line(error)
            raise UserError(f"The model's template refuses the turns {roles}: {cause}") from None


def _text(text: str) -> Part:
    return {"type": "text", "text": text}
