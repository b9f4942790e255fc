"""Recognising the layout of a file or folder, and what else it could be."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from mmicl.io.errors import UserError
from mmicl.io.jsonfiles import json_start
from mmicl.io.tables import column_key, table_suffix
from mmicl.layouts import foreign
from mmicl.layouts.chats.conversations import CHAT_SUFFIXES, chat_files, first_record
from mmicl.layouts.chats.messages import FIELDS, is_chat
from mmicl.layouts.episode_shards import tar_kind
from mmicl.layouts.folders.class_folders import Files, classes_of, is_image, walk
from mmicl.layouts.folders.labelled import METADATA, caption_files, loose_tables, metadata_files
from mmicl.layouts.folders.stored_examples import LISTING
from mmicl.layouts.folders.voc import is_voc
from mmicl.layouts.folders.yolo import is_yolo_text, yolo_labels, yolo_settings
from mmicl.layouts.hub.hugging_face import SAVED_MARKERS
from mmicl.layouts.published.coco import INSTANCE_FILES
from mmicl.layouts.splits import file_split, folder_split
from mmicl.layouts.tables.columns import COLUMNS, find_meaning
from mmicl.layouts.tables.table import Table

DESCRIPTIONS = {
    "class_folders": "class folders",
    "imagefolder": "images with tables of labels",
    "caption_files": "images with captions in text files",
    "label_studio": "a Label Studio export",
    "voc": "Pascal VOC's boxes",
    "yolo": "YOLO's boxes",
    "table": "a table",
    "conversations": "chats",
    "datasets": "a Hugging Face data set",
    "webdataset": "webdataset shards",
    "episodes": "shards of whole episodes",
    "examples": "the examples of a way of answering",
    "coco": "COCO captions",
    "coco_instances": "COCO's boxes",
    "mic": "MIC records",
}
# Files that only one published data set has. Its folders would otherwise pass for classes.
# Of patterns in one text, all must match.
_PUBLISHED = {
    "examples": (LISTING,),
    "coco": ("annotations/captions_*.json",),
    "coco_instances": INSTANCE_FILES,
    "vqav2": ("v2_OpenEnded_mscoco_*_questions.json",),
    "okvqa": ("OpenEnded_mscoco_*_questions.json",),
    "textvqa": ("TextVQA_0.5*.json",),
    "gqa": ("*_balanced_questions.json",),
    "iconqa": ("choose_img/*/data.json", "*/choose_img/*/data.json"),
    "scienceqa": ("problems.json images/*/*/image.png",),
    "raven": ("*/RAVEN_*.npz",),
    "raven_iq": ("exp-*/answer-a.png",),
    "websrc": ("*/*/processed_data/*.html", "data/*/*/processed_data"),
    "nlvr": ("train/images/0/train-*-0.png", "dev/images/0/dev-*-0.png"),
    "mme": ("commonsense_reasoning/*.txt",),
    "sugarcrepe": ("swap_obj.json", "data/swap_obj.json"),
    "vl_icl": ("support.json query.json",),
}
_FILES_LOOKED_AT = 20
_COCO = re.compile(
    r'^\W*(info|licenses)"\s*:|"images"\s*:\s*\[\s*\{[^}]*"file_name"|"annotations"\s*:\s*\['
)
# Folders of these names sort files by their kind, not by what they show.
_NOT_CLASSES = re.compile(
    r"(.*[/_])?((jpeg)?images?|imgs?|masks?|labels?|data|thumbnails?|segmentation\w*)(_.*)?", re.I
)


def is_built(path: str | Path) -> bool:
    """Whether a path is the output of `mmicl build`."""
    return Path(path, "manifest.json").exists() and any(Path(path).glob("episodes-*.tar"))


def recognise(path: Path, columns: Collection[str] = (), encoding: str | None = None) -> list[str]:
    """The layouts that a file or folder could have, the likeliest first.

    `columns` are the names that the user maps.
    """
    if is_built(path):
        raise UserError(f"{path} is already a built data set.")
    kinds = (
        _folder_kinds(path, columns, encoding)
        if path.is_dir()
        else _file_kinds(path, columns, encoding)
    )
    return list(dict.fromkeys(kinds)) or ["class_folders"]


def _file_kinds(path: Path, columns: Collection[str], encoding: str | None) -> Iterator[str]:
    suffix = table_suffix(path)
    if suffix == ".tar":
        yield tar_kind(str(path))
        return
    foreign.refuse_file(path)
    if yolo_settings(path):
        yield "yolo"
    elif suffix == ".xml" and is_voc(path):
        yield "voc"
    elif suffix not in CHAT_SUFFIXES:
        is_listed = any(name in FIELDS and name not in COLUMNS for name in columns)
        is_chats = suffix in (".csv", ".tsv") and "messages" in first_record(path, encoding)
        yield "conversations" if is_listed or (is_chats and "answer" not in columns) else "table"
    else:
        start = "" if suffix == ".parquet" else json_start(path)
        is_coco = start.startswith("{") and _COCO.search(start)
        if is_coco and not re.search(
            r'"(answers?|result|messages|conversations)"\s*:', start, re.I
        ):
            has_boxes = '"bbox"' in start or '"categories"' in start or "instances" in path.name
            yield "coco_instances" if has_boxes and '"caption"' not in start else "coco"
        else:
            record = first_record(path, encoding)
            foreign.refuse_record(path, record)
            yield from _record_kinds(record, columns)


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
        if answered:
            yield "table"
    else:
        yield "table"
        if has_turns:
            yield "conversations"


def _folder_kinds(root: Path, columns: Collection[str], encoding: str | None) -> Iterator[str]:
    for kind, patterns in _PUBLISHED.items():
        if any(all(any(root.glob(p)) for p in together.split()) for together in patterns):
            yield kind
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
        kinds = _file_kinds(shards[0], columns, encoding)
        yield from ("conversations" if kind == "conversations" else "datasets" for kind in kinds)
    if tars:
        yield tar_kind(str(root))
    if not shards and not tars:
        yield from _image_folder_kinds(root, walk(root), columns, encoding)


def _image_folder_kinds(
    root: Path, files: Files, columns: Collection[str], encoding: str | None
) -> Iterator[str]:
    """Class folders come first, unless the folders cannot be classes."""
    counts = {folder: sum(map(is_image, names)) for folder, names in files.items()}
    classes = classes_of(root, [folder for folder, count in counts.items() if count])
    names = {name for name, _ in classes.values()}
    metadata, tables = metadata_files(files), loose_tables(root, files)
    others = list(_box_kinds(root, files))
    if not others:
        foreign.refuse_folder(root, names)
    are_classes = len(names) > 1 and not all(map(_NOT_CLASSES.fullmatch, names))
    if not others and not metadata:
        _refuse_foreign_files(root, files, are_classes)
    if metadata:
        others.append("imagefolder")
    for path in chat_files(root, files)[:_FILES_LOOKED_AT]:
        with suppress(foreign.ForeignLayout):
            if (kind := next(_file_kinds(path, columns, encoding))) in ("conversations", "mic"):
                others.append(kind)
                tables = [table for table in tables if table != path]
    if "yolo" not in others and 2 * len(caption_files(files)) > sum(counts.values()):
        others.append("caption_files")
    if any(not path.with_suffix("").name.isdecimal() for path in tables):  # Not img2dataset's.
        others.append("imagefolder")
    if not others and not any(counts.values()):
        for path in sorted(root.glob("*/*.parquet"))[:1]:  # One folder for each configuration.
            is_chats = next(_file_kinds(path, columns, encoding)) == "conversations"
            others.append("conversations" if is_chats else "datasets")
        if any(folder_split(path.parent.name) for path in root.glob("*/*.tar")):
            others.append("webdataset")
    if not others and not are_classes:
        for path in islice(_files_but_images(files), _FILES_LOOKED_AT):
            foreign.refuse_suffix(path)
    batches = any(path.parent in classes for path in metadata) or any(root.glob("*.parquet"))
    one_folder = len({folder.relative_to(root).parts[0] for folder in classes}) == 1
    has_chats = "conversations" in others or "mic" in others
    unlikely = (
        batches
        or bool(columns)
        or not are_classes
        or (one_folder and has_chats)
        or any((root / name).exists() for name in ("JPEGImages", "labels", "data.yaml"))
        or any(
            _outranks_folders(path, encoding) for path in [*metadata, *tables][:_FILES_LOOKED_AT]
        )
        or (has_chats and any(file_split(path.name) for path in chat_files(root, files)))
    )
    own = ["class_folders"] if len(names) > 1 else []
    yield from [*others, *own] if unlikely else [*own, *others]


def _files_but_images(files: Files) -> Iterator[Path]:
    return (folder / name for folder in files for name in files[folder] if not is_image(name))


def _box_kinds(root: Path, files: Files) -> Iterator[str]:
    xml = (path for path in _files_but_images(files) if path.suffix.lower() == ".xml")
    if any(map(is_voc, islice(xml, _FILES_LOOKED_AT))):
        yield "voc"
    if any(name.lower().endswith(".txt") for names in files.values() for name in names):
        texts = (path for path in yolo_labels(files, root).values() if path and path.stat().st_size)
        if any(is_yolo_text(json_start(path)) for path in islice(texts, _FILES_LOOKED_AT)):
            yield "yolo"


def _refuse_foreign_files(root: Path, files: Files, are_classes: bool) -> None:
    """Beside class folders, only a file at the top can say that they are something else."""
    paths = _files_but_images({root: files[root]} if are_classes else files)
    described = (path for path in paths if path.suffix.lower() in (".json", ".jsonl", ".xml"))
    for path in islice(described, _FILES_LOOKED_AT):
        foreign.refuse_file(path)


def _outranks_folders(path: Path, encoding: str | None) -> bool:
    """Whether a table says what folders of images cannot: which rows are held out or grouped."""
    try:
        keys = dict.fromkeys(
            chain.from_iterable(Table(path=str(path), encoding=encoding).first_cells(path))
        )
        meaning = find_meaning(keys, {}, labels=True, classes=False)
    except UserError:
        return False
    says_more = meaning.named.keys() & {"split", "group"} or meaning.may_be_splits
    is_whole = meaning.has_images and "answer" in meaning.named
    return is_whole and bool(says_more or file_split(path.name))
