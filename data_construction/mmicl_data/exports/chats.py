"""Episodes as chats: `messages` for TRL, and `sharegpt` for LLaMA-Factory."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from mmicl.episodes.formats import TURNS
from mmicl.episodes.prompt import Image, Message, render
from mmicl.episodes.records import Episode
from mmicl.io.files import to_json
from mmicl.outputs.owning import OutputFolder
from mmicl.shards.reader import Dataset
from mmicl_data.exports.lines import ImageFiles, Inexpressible, write_splits

DATASET_INFO = "dataset_info.json"
_SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt"}
_MARKERS = re.compile("<(image|video|audio)>")


def write_messages(dataset: Dataset, folder: OutputFolder) -> dict[str, int]:
    """Write `SPLIT.jsonl` with `messages` and `images`. Returns each split's number of records."""
    record = partial(as_messages, name=ImageFiles(dataset, folder).path)
    return write_splits(dataset, folder, record, skip=False)


def write_sharegpt(dataset: Dataset, folder: OutputFolder, *, skip: bool = False) -> dict[str, int]:
    """Write `SPLIT.jsonl` with `conversations` and `images`, and the file that lists them."""
    record = partial(as_sharegpt, name=ImageFiles(dataset, folder).path)
    counts = write_splits(dataset, folder, record, skip=skip)
    layout = {
        "formatting": "sharegpt",
        "columns": {"messages": "conversations", "images": "images"},
    }
    listed = {split: {"file_name": f"{split}.jsonl"} | layout for split in counts if counts[split]}
    folder.publish(DATASET_INFO, to_json(listed))
    return counts


def as_messages(episode: Episode, name: Callable[[str], str]) -> dict[str, Any]:
    """An episode with lists of parts as content. `name` gives an image's file from its hash."""
    turns = _turns(episode)
    messages = [
        {"role": role, "content": [*map(_part, parts)]} | weight
        for (role, parts), weight in zip(turns, _weights(turns), strict=True)
    ]
    return {"messages": messages, "images": [*map(name, _images(turns))]}


def as_sharegpt(episode: Episode, name: Callable[[str], str]) -> dict[str, Any]:
    """An episode with an `<image>` in the text for each image."""
    turns = _turns(episode)
    roles = [role for role, _ in turns if role != "system"]
    if roles != ["user", "assistant"] * (len(roles) // 2):
        raise Inexpressible("ShareGPT needs the user and the assistant to speak in turn")
    for part in (part for _, parts in turns for part in parts):
        if isinstance(part, str) and (marker := _MARKERS.search(part)):
            raise Inexpressible(f"ShareGPT would read the {marker[0]} in its text as a file")
    conversations = [
        {"from": _SPEAKERS[role], "value": "".join(map(_text, parts))} | weight
        for (role, parts), weight in zip(turns, _weights(turns), strict=True)
    ]
    return {"conversations": conversations, "images": [*map(name, _images(turns))]}


def _turns(episode: Episode) -> list[Message]:
    prompt = render(episode, TURNS)
    return [*prompt.messages(), ("assistant", (prompt.target,))]


def _weights(turns: list[Message]) -> list[dict[str, int]]:
    """Mark the answers before the last as context, so that a reader makes one episode of all."""
    last = len(turns) - 1
    return [
        {"weight": int(place == last)} if role == "assistant" else {}
        for place, (role, _) in enumerate(turns)
    ]


def _images(turns: list[Message]) -> list[str]:
    return [part.hash for _, parts in turns for part in parts if isinstance(part, Image)]


def _part(part: str | Image) -> dict[str, str]:
    return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}


def _text(part: str | Image) -> str:
    return part if isinstance(part, str) else "<image>"
