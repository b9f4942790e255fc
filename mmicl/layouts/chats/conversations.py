"""Chats, LLaVA and VisDial. Each assistant turn is a row, with the turns before it."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

from pydantic import Field, field_validator

from mmicl.episodes.records import Turn
from mmicl.io.config import suggest
from mmicl.io.errors import UserError
from mmicl.io.images.paths import find_file
from mmicl.io.images.sources import DEFAULT_FRAMES, ImageSource
from mmicl.io.opener import Numbered, Opener, Records
from mmicl.io.tables import column_key, table_suffix
from mmicl.io.text import text_of
from mmicl.layouts.base import Layout, Rows, convert_numbered
from mmicl.layouts.chats import placing
from mmicl.layouts.chats.messages import (
    FIELDS,
    ROW_FIELDS,
    Dialect,
    Media,
    Message,
    is_chat,
    with_objects,
)
from mmicl.layouts.folders.boxes import upright_size
from mmicl.layouts.folders.class_folders import walk
from mmicl.layouts.hub.hugging_face import SAVED_MARKERS, Datasets
from mmicl.layouts.own_files import RECENT_IMAGES, OwnFiles, is_name
from mmicl.layouts.published import coco
from mmicl.layouts.rows import MAX_IMAGES, LeftOut, Row, UnreadableSource, convert
from mmicl.layouts.split_fields import other_split_fields, split_in_other_fields, split_in_record
from mmicl.layouts.split_paths import split_in_path
from mmicl.layouts.splits import folder_split, most_held_out, split_affix
from mmicl.layouts.tables.cells import items_of

CHAT_SUFFIXES = (".json", ".jsonl", ".ndjson", ".parquet")
MAX_TURNS = 1000
_DATASET_INFO = "dataset_info.json"


_other_split_fields = lru_cache(maxsize=256)(other_split_fields)


class _Seen(NamedTuple):
    """What a source's chats have shown so far."""

    ids: set[str]
    fields: set[str]


def chat_records(opener: Opener, path: Path, columns: Mapping[str, str] | None = None) -> Numbered:
    """The records of a JSON, JSON Lines or Parquet file, or the rows of another table."""
    if (suffix := table_suffix(path)) == ".parquet":
        return _in_order(opener.parquet_records(path), 1)
    if suffix in (".csv", ".tsv", ".xlsx"):
        rows = opener.table(
            path, partial(is_chat, columns=columns), "messages, or a prompt and a response"
        )
        return ((r.where, r.number, UserError(r.problem) if r.problem else r.cells) for r in rows)
    return opener.numbered_records(path)


def _in_order(records: Records, first: int) -> Numbered:
    return ((where, number, record) for number, (where, record) in enumerate(records, first))


def first_record(path: Path, encoding: str | None) -> dict[str, Any]:
    """The first record of such a file, or an empty one."""
    try:
        first = (record for _, _, record in islice(chat_records(Opener(encoding), path), 20))
        return next((record for record in first if isinstance(record, dict)), {})
    except UserError:
        return {}


def chat_files(root: Path, files: dict[Path, list[str]]) -> list[Path]:
    """The files that may hold a folder's chats: at its top, in `data/`, or in split folders."""
    return [
        folder / name
        for folder, names in files.items()
        if all(
            part == "data" or folder_split(part) or split_affix(part)
            for part in folder.relative_to(root).parts
        )
        for name in sorted(names, key=lambda name: table_suffix(Path(name)) != ".json")
        if table_suffix(Path(name)) in CHAT_SUFFIXES and name != _DATASET_INFO
    ]


class Conversations(OwnFiles):
    """Chats as OpenAI, TRL, LLaMA-Factory, ms-swift and LLaVA write them."""

    takes_demonstrations: ClassVar[bool] = False

    columns: dict[str, str] = {}
    """Our field names, to the file's where they differ: `columns.images=imgs`."""
    marker: str = "<image>"
    """What stands for an image in a text. Empty, nothing does."""
    frames: int = Field(DEFAULT_FRAMES, ge=1, le=MAX_IMAGES)
    """Frames taken from each video."""
    boxes: Literal["as_written", "thousandths"] | None = None
    """How ms-swift's `<bbox>` is spelt: with the file's numbers, or in thousandths of the image's
    sides, as Qwen2-VL, Qwen3-VL and InternVL count. Chats with boxes need it."""

    @field_validator("columns")
    @classmethod
    def _known_fields(cls, mapping: dict[str, str]) -> dict[str, str]:
        known = [*FIELDS, *ROW_FIELDS]
        for name in sorted(mapping.keys() - set(known)):
            raise ValueError(f"unknown field of a chat '{name}'. {suggest(name, known)}")
        return mapping

    def read(self) -> Rows:
        root, seen = Path(self.path), _Seen(set(), set())
        if any((root / name).exists() for name in SAVED_MARKERS):
            for name, split, records in Datasets(path=self.path).parts():
                chats = _Chats(
                    self,
                    Dialect(self.columns, {}, self.opener.ledger),
                    self.image_folder,
                    name,
                    seen,
                )
                yield from convert_numbered(_in_order(records, 0), partial(chats.rows, split))
        else:
            for path in self._files():
                inner, dialect = path.relative_to(self.folder), self._dialect(path)
                split = split_in_path(inner.parts, self.named_split)
                name = inner.with_name(path.name.split(".")[0] or path.name).as_posix()
                chats = _Chats(self, dialect, path.parent, name, seen)
                numbered = chat_records(self.opener, path, dialect.columns)
                yield from convert_numbered(numbered, partial(chats.rows, split))
        for name, key in self.columns.items():
            if seen.fields and seen.fields.isdisjoint((key, column_key(key))):
                hint = suggest(key, seen.fields)
                raise UserError(f"columns.{name}: no chat in {root} has a field '{key}'. {hint}")

    def _files(self) -> list[Path]:
        if (root := Path(self.path)).is_file():
            return [root]
        if (llava := root / "llava_instruct_150k.json").is_file():
            return [llava]
        paths = [
            path
            for path in chat_files(root, walk(root)) or sorted(root.glob("*/*.parquet"))  # Subsets.
            if is_chat(first_record(path, self.encoding), self._dialect(path).columns)
        ]
        if not paths:
            raise UserError(
                f"{root} does not have the expected layout: no JSON, JSON Lines or Parquet file "
                "of chats. columns.messages=NAME maps another key."
            )
        return paths

    def _dialect(self, path: Path) -> Dialect:
        """What LLaMA-Factory's `dataset_info.json` says of a file beside it, and the settings."""
        if table_suffix(path) not in CHAT_SUFFIXES:
            return Dialect(
                {name: column_key(key) for name, key in self.columns.items()},
                {},
                self.opener.ledger,
            )
        info = path.with_name(_DATASET_INFO)
        entries = self.opener.json(info) if info.is_file() else {}
        for entry in entries.values() if isinstance(entries, dict) else ():
            if isinstance(entry, dict) and entry.get("file_name") == path.name:
                columns, tags = (_names(entry.get(key)) for key in ("columns", "tags"))
                return Dialect(columns | self.columns, tags, self.opener.ledger)
        return Dialect(self.columns, {}, self.opener.ledger)

    def find_image(self, value: Any, beside: Path) -> ImageSource:
        """An image beside its file, in `images/`, one folder up, or among COCO's."""
        if is_name(value) and "://" not in value and not value.startswith("data:"):
            near = find_file(str(self.images or beside), value)
            if os.path.isfile(near):  # noqa: PTH113 - Path raises for a long name
                return ImageSource(near)
            if os.path.isfile((image := self.picture(value, f"images/{value}")).path):  # noqa: PTH113
                return image
            if (number := coco.coco_id(value)) is not None:
                return coco.coco_image(self, number)
        return self.image(value, self.image_folder)


def _names(given: Any) -> dict[str, str]:
    pairs = given.items() if isinstance(given, dict) else ()
    return {key: value for key, value in pairs if isinstance(value, str)}


class _Chats:
    """The chats of one file."""

    def __init__(
        self, layout: Conversations, dialect: Dialect, folder: Path, name: str, seen: _Seen
    ) -> None:
        self._layout, self._dialect, self._name = layout, dialect, name
        self._keys, self._fields = seen
        self._find = partial(layout.find_image, beside=folder)
        self._find_named = lru_cache(RECENT_IMAGES)(self._find)
        markers = f"{re.escape(layout.marker)}|<video>|<img>[^<>]+</img>"
        self._markers = re.compile(f"({markers})") if layout.marker else None

    def rows(self, split: str, where: str, position: int, record: Any) -> Iterator[Row]:
        record = self._dialect.ledger.watch_by_shape(record)
        messages = self._dialect.messages(record)
        self._fields.update(record.keys())
        objects = dict.get(record, "objects")
        if isinstance(objects, dict) and objects:
            messages = with_objects(messages, record["objects"], self._boxes(record))
        if len(messages) > MAX_TURNS:
            raise UserError(f"it has more than {MAX_TURNS} turns")
        answers = [n for n, message in enumerate(messages) if message.role == "assistant"]
        if not answers:
            raise UserError("it has no assistant turn")
        if not any(messages[n].learnt for n in answers):
            raise LeftOut("none of its answers is marked to be learnt")
        if answers[-1] < len(messages) - 1:
            self._dialect.ledger.leave_unread("the turns after a chat's last answer")
        plain = any(isinstance(part, Media) for message in messages for part in message.parts)
        written = [self._with_markers(message, plain) for message in messages]
        listed = {
            kind: items_of(self._dialect.field(record, f"{kind}s") or []) for kind in placing.KINDS
        }
        media = placing.bind(written, listed, self._layout.marker)
        shots = [self._sources_of(each) for each in media]
        images = tuple(image for shot in shots for image in shot)
        if len(images) > MAX_IMAGES:
            raise UserError(f"it has more than {MAX_IMAGES} images")
        key, group = self._key(position, record, media)
        split = split_in_record(record, self._key_of("split")) or most_held_out(
            [
                split,
                split_in_other_fields(record, _other_split_fields(tuple(record.keys()))),
                self._layout.split_of_images(images),
            ]
        )
        history, turns = list[str](), list[Turn]()
        for index, (flat, text, shown) in enumerate(placing.texts(written, list(map(len, shots)))):
            role = messages[index].role
            # A greeting that opens a chat answers nothing.
            asked = shown or index == answers[-1] or any(t.role == "user" for t in turns)
            if role == "assistant" and messages[index].learnt and asked:
                task, question = _flat(history)
                yield Row(
                    *(where, f"{key}#{index}", task, images[:shown], (flat,), question),
                    group=group,
                    split=split,
                    links="names",
                    turns=tuple(turns),
                )
            history.append(f"{role.capitalize()}: {flat}")
            turns.append(Turn(role, text))

    def _key_of(self, name: str) -> str:
        return self._dialect.columns.get(name, name)

    def _boxes(self, record: Any) -> Iterator[list[str]]:
        """The numbers of each of ms-swift's boxes, on the scale that the settings ask for."""
        objects, scale = record["objects"], self._layout.boxes
        for number, box in enumerate(objects.get("bbox") or ()):
            if scale is None:
                raise UnreadableSource(
                    f"{self._layout.path} has boxes, and models count them on different scales. "
                    "Set boxes=thousandths for Qwen2-VL, Qwen3-VL or InternVL, or boxes=as_written "
                    "to keep the file's numbers."
                )
            if scale == "thousandths":
                size: tuple[int, ...] = (1, 1)
                if objects.get("bbox_type") != "norm1":
                    images = items_of(self._dialect.field(record, "images") or [])
                    index = objects["image_id"][number] if objects.get("image_id") else 0
                    size = upright_size(self._find(images[index]))
                box = [round(1000 * float(value) / size[n % 2]) for n, value in enumerate(box)]
            yield list(map(text_of, box))

    def _key(self, position: int, record: Any, media: list[Media]) -> tuple[str, str]:
        """Its id and group. Ids repeat in published files, so the position is part of ours."""
        key = f"{text_of(record.get(self._key_of('id'))) or self._name}@{position}"
        key = f"{self._name}/{key}" if key in self._keys else key
        self._keys.add(key)
        if group := text_of(record.get(self._key_of("group"))):
            return key, group
        name = media[0].source if media else None
        number = coco.coco_id(name) if isinstance(name, str) else None
        return key, f"conversation:{key}" if number is None else coco.coco_group(number)

    def _with_markers(self, message: Message, plain: bool) -> list[list[str | Media]]:
        """Each part of a message, cut at its markers. Where images are parts, text is just text."""
        if message.role == "assistant" and any(isinstance(p, Media) for p in message.parts):
            raise UserError("an assistant's turn holds an image")
        return [
            [
                placing.marked(piece) if n % 2 else piece
                for n, piece in enumerate(self._markers.split(part))
            ]
            if isinstance(part, str) and self._markers and message.role != "assistant" and not plain
            else [part]
            for part in message.parts
        ]

    def _sources_of(self, media: Media) -> tuple[ImageSource, ...]:
        find = self._find_named if is_name(media.source) else self._find
        if media.kind == "image":
            return (find(media.source),)
        if isinstance(media.source, list):  # A video given as its frames.
            return tuple(map(find, media.source))
        return find(media.source).frames(self._layout.frames)


def _flat(history: list[str]) -> tuple[str, str]:
    """The task and question. A dialogue's templates open with the user, so others are verbatim."""
    if not history or history[0].startswith("User: "):
        return "dialogue", "\n".join(history).removeprefix("User: ")
    return "verbatim", "\n".join([*history, "Assistant:"])


class Llava(Conversations):
    """LLaVA-Instruct-150K, on COCO's photographs."""

    tells_unread: ClassVar[bool] = False
    licence: ClassVar[str] = "CC BY 4.0, and the terms of the model that wrote it"


class VisDial(Layout):
    """`visdial_1.0_{split}.json`. Each answered round is a row, with its 100 options."""

    licence: ClassVar[str] = "CC BY 4.0"

    def read(self) -> Rows:
        for path, split in self.split_files("visdial_1.0_val.json", "visdial_1.0_*.json"):
            texts = {
                key: list(self.opener.items(path, f"data.{key}"))
                for key in ("questions", "answers")
            }
            yield from convert(
                self.opener.list_records(path, "data.dialogs"), partial(self._rows, texts, split)
            )

    def _rows(self, texts: Any, split: str, where: str, record: Any) -> Iterator[Row]:
        number, folder = int(record["image_id"]), "VisualDialog_val2018"
        image = self.picture(f"{folder}/{folder}_{number:012}.jpg")
        image = coco.coco_image(self, number) if split == "train" else image
        history = f"{text_of(record['caption'])}."
        for turn, entry in enumerate(record["dialog"], 1):
            if "answer" not in entry:
                return
            history += f" Question: {texts['questions'][entry['question']]}?"
            answer = text_of(texts["answers"][entry["answer"]])
            options = tuple(text_of(texts["answers"][index]) for index in entry["answer_options"])
            row = Row(where, f"{number}#{turn}", "vqa", (image,), (answer,), history, options)
            yield replace(row, group=f"visdial:{number}", split=split)
            history += f" Answer: {answer}."
