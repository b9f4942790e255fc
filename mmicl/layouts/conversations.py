"""LLaVA, ShareGPT and VisDial. Each assistant turn is a row, with the turns before it."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from mmicl.episode import escape_mentions, mention
from mmicl.errors import UserError
from mmicl.jsonfiles import json_items
from mmicl.layouts import coco
from mmicl.layouts.base import Layout, Rows, any_records, list_records
from mmicl.layouts.rows import Picture, Row, convert, text_of

_MARKER = "<image>"
_ROLES = {
    "human": "User",
    "user": "User",
    "gpt": "Assistant",
    "assistant": "Assistant",
    "system": "System",
}


class Conversations(Layout):
    """`conversations[]{from,value}` or `messages[]{role,content}`, with `image` or `images`."""

    takes_demonstrations: ClassVar[bool] = False

    def read(self) -> Rows:
        for path, split in self.split_files("llava_instruct_150k.json", "*.json", "*.jsonl"):
            yield from convert(
                any_records(path), partial(self._rows, path.name.split(".")[0], split)
            )

    def _picture(self, name: str) -> Picture:
        picture, number = self.picture(name, f"images/{name}"), coco.coco_id(name)
        return (
            picture
            if number is None or Path(picture.path).exists()
            else coco.coco_picture(self, number)
        )

    def _rows(self, file: str, split: str, where: str, record: Any) -> Iterator[Row]:
        names = record.get("image") or record.get("images") or []
        names = [names] if isinstance(names, str) else names
        pictures = tuple(map(self._picture, names))
        number = coco.coco_id(names[0]) if names else None
        # Ids repeat in the published files, so the record's position is part of ours.
        key = f"{text_of(record.get('id')) or file}@{where.rsplit(' ', 1)[-1]}"
        group = f"conversation:{key}" if number is None else coco.coco_group(number)
        turns = _turns(record)
        markers = sum(text.count(_MARKER) for role, text in turns if role != "Assistant")
        if pictures and markers not in (0, len(pictures)):
            raise UserError(f"it has {markers} {_MARKER} markers for {len(pictures)} pictures")
        if all(role != "Assistant" for role, _ in turns):
            raise UserError("it has no assistant turn")
        history: list[str] = []
        shown = 0 if markers else len(pictures)
        for index, (role, text) in enumerate(turns):
            if role == "Assistant":
                question = "\n".join(history).removeprefix("User: ")
                row = Row(where, f"{key}#{index}", "dialogue", pictures[:shown], (text,), question)
                yield replace(row, group=group, split=split, links="names")
            elif pictures:
                text, shown = _name_markers(text, shown, len(pictures))
            history.append(f"{role}: {text}")


def _turns(record: Any) -> list[tuple[str, str]]:
    turns = []
    for turn in record["conversations"] if "conversations" in record else record["messages"]:
        role, content = (
            (turn["from"], turn["value"]) if "from" in turn else (turn["role"], turn["content"])
        )
        if role.lower() not in _ROLES:
            raise UserError(f"the role {role!r} is not one of {', '.join(_ROLES)}")
        if isinstance(content, list):
            content = " ".join(
                part["text"] if part["type"] == "text" else _MARKER for part in content
            )
        turns.append((_ROLES[role.lower()], escape_mentions(text_of(content))))
    return turns


def _name_markers(text: str, shown: int, total: int) -> tuple[str, int]:
    """Each marker becomes its picture's name. A lone one at either end adds nothing, and goes."""
    first, *rest = text.split(_MARKER)
    if total == 1 and len(rest) == 1 and not (first.strip() and rest[0].strip()):
        return (first + rest[0]).strip(), 1
    named = first + "".join(mention(shown + index) + piece for index, piece in enumerate(rest))
    return re.sub(r"(?<=\d\})(?=\{image_|\w)", " ", named), shown + len(rest)


class Llava(Conversations):
    """LLaVA-Instruct-150K, on COCO's photographs."""

    licence: ClassVar[str] = "CC BY 4.0, and the terms of the model that wrote it"


class VisDial(Layout):
    """`visdial_1.0_{split}.json`. Each answered round is a row, with its 100 options."""

    licence: ClassVar[str] = "CC BY 4.0"

    def read(self) -> Rows:
        for path, split in self.split_files("visdial_1.0_val.json", "visdial_1.0_*.json"):
            texts = {key: list(json_items(path, f"data.{key}")) for key in ("questions", "answers")}
            yield from convert(
                list_records(path, "data.dialogs"), partial(self._rows, texts, split)
            )

    def _rows(self, texts: Any, split: str, where: str, record: Any) -> Iterator[Row]:
        number, folder = int(record["image_id"]), "VisualDialog_val2018"
        picture = self.picture(f"{folder}/{folder}_{number:012}.jpg")
        picture = coco.coco_picture(self, number) if split == "train" else picture
        history = f"{text_of(record['caption'])}."
        for turn, entry in enumerate(record["dialog"], 1):
            if "answer" not in entry:
                return
            history += f" Question: {texts['questions'][entry['question']]}?"
            answer = text_of(texts["answers"][entry["answer"]])
            options = tuple(text_of(texts["answers"][index]) for index in entry["answer_options"])
            row = Row(where, f"{number}#{turn}", "vqa", (picture,), (answer,), history, options)
            yield replace(row, group=f"visdial:{number}", split=split)
            history += f" Answer: {answer}."
