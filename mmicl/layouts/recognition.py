"""Recognising the layout of a file or folder, and what else it could be."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

from mmicl.errors import UserError
from mmicl.io.jsonfiles import json_start
from mmicl.io.tables import column_key, table_suffix
from mmicl.layouts.chats import FIELDS, is_chat
from mmicl.layouts.class_folders import classes_of, is_image, walk
from mmicl.layouts.columns import COLUMNS
from mmicl.layouts.conversations import CHAT_SUFFIXES, chat_files, first_record
from mmicl.layouts.episode_shards import tar_kind
from mmicl.layouts.hugging_face import SAVED_MARKERS
from mmicl.layouts.labelled import METADATA, Files, caption_files, loose_tables, metadata_files

DESCRIPTIONS = {
    "class_folders": "class folders",
    "imagefolder": "images with tables of labels",
    "caption_files": "images with captions in text files",
    "label_studio": "a Label Studio export",
    "table": "a table",
    "conversations": "chats",
    "datasets": "a Hugging Face data set",
    "webdataset": "webdataset shards",
    "episodes": "shards of whole episodes",
    "coco": "COCO captions",
    "mic": "MIC records",
}
_COCO = re.compile(
    r'^\W*(info|licenses)"\s*:|"images"\s*:\s*\[\s*\{[^}]*"file_name"|"annotations"\s*:\s*\['
)
# Folders of these names sort files by their kind, not by what they show.
_NOT_CLASSES = re.compile(r"(.*[/_])?(images?|imgs?|masks?|labels?|data|thumbnails?)(_.*)?", re.I)


def is_built(path: str | Path) -> bool:
    """Whether a path is the output of `mmicl build`."""
    return Path(path, "manifest.json").exists() and any(Path(path).glob("episodes-*.tar"))


def recognise(path: Path, columns: Collection[str] = ()) -> list[str]:
    """The layouts that a file or folder could have, the likeliest first.

    `columns` are the names that the user maps.
    """
    if is_built(path):
        raise UserError(f"{path} is already a built data set.")
    kinds = _folder_kinds(path, columns) if path.is_dir() else _file_kinds(path, columns)
    return list(dict.fromkeys(kinds)) or ["class_folders"]


def _file_kinds(path: Path, columns: Collection[str]) -> Iterator[str]:
    suffix = table_suffix(path)
    if suffix == ".tar":
        yield tar_kind(str(path))
    elif suffix not in CHAT_SUFFIXES:
        is_listed = any(name in FIELDS and name not in COLUMNS for name in columns)
        yield "conversations" if is_listed else "table"
    else:
        start = json_start(path)
        is_coco = start.startswith("{") and _COCO.search(start)
        if is_coco and not re.search(
            r'"(answers?|result|messages|conversations)"\s*:', start, re.I
        ):
            yield "coco"
        else:
            yield from _record_kinds(first_record(path), columns)


def _record_kinds(record: dict[str, object], columns: Collection[str]) -> Iterator[str]:
    keys = set(map(column_key, record))
    answered = "answer" in columns or not keys.isdisjoint(("answer", "answers", "caption"))
    answered |= "label" in keys and not isinstance(record.get("label"), bool)
    is_table = answered and ("question" in keys or bool(columns and set(columns) <= COLUMNS.keys()))
    has_turns = any(isinstance(record.get(key), list | str) for key in FIELDS["messages"][:2])
    is_mapped = any(name in FIELDS and name not in COLUMNS for name in columns)
    if isinstance(record.get("data"), dict) and "annotations" in keys:
        yield "label_studio"
    elif not answered and not keys.isdisjoint(("input_text", "input_image")):
        yield "mic"
    elif is_mapped or (is_chat(record) and (not answered or (has_turns and not is_table))):
        yield "conversations"
        yield from ["table"] * answered
    else:
        yield "table"
        yield from ["conversations"] * has_turns


def _folder_kinds(root: Path, columns: Collection[str]) -> Iterator[str]:
    if any(root.glob("annotations/captions_*.json")):
        yield "coco"
        return
    if any((root / name).exists() for name in SAVED_MARKERS):
        described = [*root.glob("dataset_info.json"), *root.glob("*/dataset_info.json")]
        turns = any(re.search(r'"(messages|conversations)"\s*:', json_start(p)) for p in described)
        yield "conversations" if turns and "answer" not in columns else "datasets"
        return
    tars = list(root.glob("*.tar"))
    # img2dataset writes a Parquet file of notes beside each tar or folder of images.
    shards = [
        path
        for path in sorted([*root.glob("*.parquet"), *root.glob("data/*.parquet")])
        if path.name not in METADATA
        and path.with_suffix(".tar") not in tars
        and not (path.stem.isdecimal() and path.with_suffix("").is_dir())
    ]
    if shards:
        kinds = _file_kinds(shards[0], columns)
        yield from ("conversations" if kind == "conversations" else "datasets" for kind in kinds)
    if tars:
        yield tar_kind(str(root))
    if not shards and not tars:
        yield from _image_folder_kinds(root, walk(root), columns)


def _image_folder_kinds(root: Path, files: Files, columns: Collection[str]) -> Iterator[str]:
    """Class folders come first, unless the folders cannot be classes."""
    counts = {folder: sum(map(is_image, names)) for folder, names in files.items()}
    classes = classes_of(root, [folder for folder, count in counts.items() if count])
    names = {name for name, _ in classes.values()}
    metadata, tables = metadata_files(files), loose_tables(root, files)
    others = []
    if metadata:
        others.append("imagefolder")
    for path in chat_files(root, files)[:20]:
        kind = next(_file_kinds(path, columns))
        if kind in ("conversations", "mic"):
            others.append(kind)
            tables = [table for table in tables if table != path]
    if 2 * len(caption_files(files)) > sum(counts.values()):
        others.append("caption_files")
    if any(not path.with_suffix("").name.isdecimal() for path in tables):  # Not img2dataset's.
        others.append("imagefolder")
    if not others and not any(counts.values()) and any(root.glob("*/*.parquet")):
        others.append("datasets")  # One folder for each configuration.
    batches = any(path.parent in classes for path in metadata) or any(root.glob("*.parquet"))
    one_folder = len({folder.relative_to(root).parts[0] for folder in classes}) == 1
    unlikely = (
        batches
        or bool(columns)
        or all(map(_NOT_CLASSES.fullmatch, names))
        or (one_folder and "conversations" in others)
    )
    own = ["class_folders"] * (len(names) > 1)
    yield from [*others, *own] if unlikely else [*own, *others]
