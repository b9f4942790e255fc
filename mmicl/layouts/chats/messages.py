"""One chat record as messages, in the forms of OpenAI, TRL, LLaMA-Factory, ms-swift and LLaVA."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from mmicl.episodes.records import Speaker
from mmicl.episodes.schemas import canonical
from mmicl.io.errors import UserError, shorten
from mmicl.io.jsonfiles import parse_json
from mmicl.io.ledger import Ledger, ignore
from mmicl.io.text import text_of
from mmicl.layouts.rows import LeftOut

# Each field, by LLaMA-Factory's name for it, and the keys under which it is found.
FIELDS = {
    "messages": ("conversations", "messages", "conversation", "texts"),
    "images": ("image", "images"),
    "videos": ("video", "videos"),
    "audios": ("audio", "audios"),
    "system": ("system",),
    "history": ("history",),
    "prompt": ("prompt", "instruction", "query"),
    "query": ("input",),
    "response": ("completion", "output", "response"),
    "chosen": ("chosen",),
    "kto_tag": ("kto_tag",),
}
ROW_FIELDS = ("id", "group", "split")
"""These mean what they do in a table."""
ROLES: dict[str, Speaker] = {
    "human": "user",
    "user": "user",
    "gpt": "assistant",
    "assistant": "assistant",
    "model": "assistant",
    "system": "system",
    "developer": "system",
}
_TOOL_ROLES = ("tool", "function", "function_call", "observation", "tool_call", "tool_response")
_NO_TOOLS = "it calls a tool, and only what a system, a user and an assistant say is read"
_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA_PARTS = ("image", "image_url", "input_image", "video", "video_url")
_MEDIA_KEYS = ("image", "image_url", "video", "video_url", "url", "path", "base64", "value")


@dataclass(frozen=True, slots=True)
class Media:
    """An image or a video at its place in a message. With no `source`, it is the next in a list."""

    kind: Literal["image", "video"]
    source: Any = None


@dataclass(frozen=True, slots=True)
class Message:
    role: Speaker
    parts: tuple[str | Media, ...]
    learnt: bool = True
    """Off, an assistant's message is only context for later ones."""


def is_chat(keys: Collection[str], columns: Mapping[str, str] | None = None) -> bool:
    """Whether a record with these keys is a chat. `columns` names fields that have other keys."""

    def has(field: str) -> bool:
        return any(key in keys for key in (*FIELDS[field], (columns or {}).get(field)))

    return has("messages") or has("chosen") or (has("prompt") and has("response"))


@dataclass(frozen=True)
class Dialect:
    """A file's own keys, where they differ from the usual ones."""

    columns: Mapping[str, str]
    tags: Mapping[str, str]
    """LLaMA-Factory's `role_tag`, `content_tag`, `user_tag`, `assistant_tag` and `system_tag`."""
    ledger: Ledger

    def field(self, record: Any, name: str) -> Any:
        """The first of a field's keys that holds something."""
        for key in (self.columns[name],) if name in self.columns else FIELDS[name]:
            if key in record and (value := record[key]) not in (None, "", []):
                return value
        return None

    @cached_property
    def _roles(self) -> dict[str, Speaker]:
        return ROLES | {self.tags.get(f"{role}_tag", role).lower(): role for role in _ORDER}

    def messages(self, record: Any) -> list[Message]:
        if not isinstance(record, dict):
            raise UserError(f"expected an object with named fields, got {shorten(record)}")
        if self.field(record, "audios"):
            raise UserError("it has audio, which is not read")
        verdict = self.field(record, "kto_tag")
        if verdict is None and isinstance(dict.get(record, "label"), bool):
            verdict = record["label"]
        if text_of(verdict).lower() in ("false", "0"):
            raise LeftOut("it is marked as an undesirable answer")
        messages = self._all_messages(record)
        if system := text_of(self.field(record, "system")):
            own = messages[0].parts if messages and messages[0].role == "system" else ()
            messages[:0] = [] if own == (system,) else [Message("system", (system,))]
        return messages

    def _all_messages(self, record: Any) -> list[Message]:
        """Where a record names its answer apart, everything before that is context."""
        chosen = self.field(record, "chosen")
        if (given := self.field(record, "messages")) is not None:
            if isinstance(given, str):  # As a CSV file or a text column holds it.
                given = parse_json(given, "its messages")
            if not isinstance(given, list):
                raise UserError(f"its messages are not a list, but {shorten(given)}")
            start = self._said(given, "user")
            if start and start[-1].role == "assistant":
                return start
            answer = chosen or self.field(record, "response")
            if answer is None:
                return start
            return [*(replace(m, learnt=False) for m in start), *self._said(answer, "assistant")]
        prompt, answer = self.field(record, "prompt"), chosen or self.field(record, "response")
        if answer is None:
            raise UserError(
                f"it has no messages, only {', '.join(record.keys()):.200}. "
                "columns.messages=NAME maps another key"
            )
        end = self._said(answer, "assistant")
        if end[0].role != "assistant":  # The answer repeats its prompt.
            return [*(replace(m, learnt=False) for m in end[:-1]), end[-1]]
        if isinstance(prompt, list):
            return [*(replace(m, learnt=False) for m in self._said(prompt, "user")), *end]
        question = "\n".join(filter(None, map(text_of, (prompt, self.field(record, "query")))))
        earlier = [
            Message(role, (text_of(text),))
            for pair in self.field(record, "history") or ()
            for role, text in zip(_PAIR, pair, strict=True)
        ]
        return [*earlier, Message("user", (question,)), *end]

    def _said(self, given: Any, role: Speaker) -> list[Message]:
        """A text in that role, one turn, or a list of turns."""
        if not isinstance(given, list | dict):
            return [Message(role, (text_of(given),))]
        turn_keys = {"from", "role", self.tags.get("role_tag"), *ROLES}
        if role == "assistant" and isinstance(given, dict) and turn_keys.isdisjoint(given.keys()):
            return [Message(role, (canonical(given),))]
        turns = given if isinstance(given, list) else [given]
        return [message for turn in turns for message in self._turn(turn)]

    def _turn(self, turn: Any) -> Iterator[Message]:
        if not isinstance(turn, dict):
            raise UserError(f"its turn {shorten(turn)} is not an object with a role and content")
        role = _first(turn, self.tags.get("role_tag", "from"), "role")
        if role is None:  # A whole exchange: {"user": …, "assistant": …}.
            keys = sorted(turn.keys() & ROLES.keys(), key=lambda k: _ORDER.index(ROLES[k]))
            if not keys:
                raise UserError(f"its turn {shorten(turn)} has no role")
            yield from (Message(ROLES[k], _parts(turn[k])) for k in keys if turn[k] is not None)
            return
        roles, name = self._roles, text_of(role).lower()
        more = len(turn) > 2  # Than its role and its content.
        if name in _TOOL_ROLES or turn.get("tool_calls") or (more and turn.get("function_call")):
            raise UserError(_NO_TOOLS)
        if name not in roles:
            raise UserError(f"the role {shorten(role)} is not one of {', '.join(roles)}")
        content = _first(turn, self.tags.get("content_tag", "value"), "content", "text")
        parts = _parts(canonical(content) if _is_answer(content, roles[name]) else content)
        if more:
            parts = (*(Media("image", image) for image in turn.get("images") or ()), *parts)
        yield Message(roles[name], parts, not more or _is_learnt(turn, self.ledger))


_ORDER: tuple[Speaker, ...] = ("system", "user", "assistant")
_PAIR = _ORDER[1:]


def _first(record: Any, *keys: str) -> Any:
    """Parquet gives every record every key, so a null is as good as none."""
    for key in keys:
        if key in record and (value := record[key]) is not None:
            return value
    return None


def _is_learnt(turn: Any, ledger: Ledger) -> bool:
    """OpenAI's `weight`, and ms-swift's `loss` and `loss_scale`, where they are 0 or 1."""
    keys = turn.keys() & {"weight", "loss", "loss_scale", "train"}
    for key in sorted(key for key in keys if turn[key] not in (None, 0, 1)):
        ledger.leave_unread(f"a turn's {key} where it is neither 0 nor 1")
    return all(turn[key] != 0 for key in keys)


def _is_answer(content: Any, role: Speaker) -> bool:
    """Whether an assistant's content is a JSON object of its own, and not one text or image."""
    if role != "assistant" or not isinstance(content, dict):
        return False
    is_typed = dict.get(content, "type") in (*_TEXT_PARTS, *_MEDIA_PARTS)
    return not is_typed and not content.keys() <= {"text", *_MEDIA_PARTS}


def _parts(content: Any) -> tuple[str | Media, ...]:
    if isinstance(content, list):
        return tuple(map(_part, content))
    return (_part(content),) if isinstance(content, str | dict) else (text_of(content),)


def _part(part: Any) -> str | Media:
    if isinstance(part, str):
        return part
    kind = part.get("type") or next((k for k in (*_MEDIA_PARTS, "text") if part.get(k)), None)
    if kind in _TEXT_PARTS:
        text = _first(part, "text", "value")
        return text if isinstance(text, str) else text_of(text)
    if kind not in _MEDIA_PARTS:
        raise UserError(f"it has a part of the type {shorten(kind)}, which is not read")
    ignore(part, ["detail"])  # A hint for a server.
    source = _first(part, *_MEDIA_KEYS)
    embedded = part.get("source")
    if isinstance(embedded, dict):
        ignore(embedded, ["type", "media_type"])
        source = _first(embedded, "data", "url")
    if source is None and isinstance(index := part.get("index"), int):
        source = index
    return Media("video" if "video" in kind else "image", source or (0 if source == 0 else None))


def with_objects(
    messages: list[Message], objects: Any, numbers: Iterable[list[str]]
) -> list[Message]:
    """Fill ms-swift's `<ref-object>` and `<bbox>` in order. `numbers` are those of each box."""
    boxes = (f"[{', '.join(box)}]" for box in numbers)
    values = {"<ref-object>": map(text_of, objects.get("ref") or ()), "<bbox>": boxes}

    def value(match: re.Match[str]) -> str:
        if (text := next(values[match[0]], None)) is None:
            raise UserError(f"it has more {match[0]} than its objects give")
        return text

    def filled(part: str | Media) -> str | Media:
        return re.sub("|".join(values), value, part) if isinstance(part, str) else part

    messages = [replace(message, parts=tuple(map(filled, message.parts))) for message in messages]
    for name, rest in values.items():
        if next(rest, None) is not None:
            raise UserError(f"its objects give more than it has {name} for")
    return messages
