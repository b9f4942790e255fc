"""Layouts that we know and do not read. Each is refused by name, not taken for another."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmicl.io.errors import UserError
from mmicl.io.jsonfiles import json_start

_EXPORT = "Export it as class folders, Pascal VOC or YOLO."
_CONVERT = "Save its images as files, in class folders or with a table."
_REWRITE = "Write it as chats, or as a table with the columns image, question and answer."
_INTERLEAVED = f"interleaved documents, which have no questions and answers. {_REWRITE}"

# By the name of a file or folder at the top of the source.
_BY_NAME = {
    r"gtfine|leftimg8bit": f"Cityscapes, whose labels are masks. {_EXPORT}",
    r"label_2": f"KITTI. {_EXPORT}",
    r"data_batch_1|cifar-10+-(batches-py|python)": f"CIFAR's pickles, never loaded. {_CONVERT}",
}
# By the name of a file, where the source holds nothing else to read.
_BY_SUFFIX = {
    r".*\.tfrecords?(-.*)?": f"TFRecord. {_CONVERT}",
    r".*\.(mdb|lmdb)": f"LMDB. {_CONVERT}",
    r".*\.(h5|hdf5)": f"HDF5. {_CONVERT}",
    r".*\.rec": f"MXNet's RecordIO. {_CONVERT}",
    r".*\.mds(\.zstd)?": f"Mosaic's MDS shards. {_CONVERT}",
    r".*idx[13][-.]ubyte(\.gz)?": f"MNIST's IDX format. {_CONVERT}",
    r".*\.(npz|npy|mat)": f"NumPy or MATLAB arrays. {_CONVERT}",
    r".*\.(pkl|pickle|pt|pth)": f"a pickle, which is never loaded. {_CONVERT}",
    r".*\.(dcm|nii|nii\.gz)": f"DICOM or NIfTI scans. {_CONVERT}",
    r".*\.(zip|7z|rar|tgz|tar\.gz)": "an archive. Unpack it, and give its folder.",
    r".*\.(xls|ods|numbers)": "a spreadsheet of another kind. Save it as xlsx or CSV.",
}
# By the start of a JSON or XML file: all of the patterns match.
_BY_CONTENT = {
    (r"<annotations>", r"<(version|image|track)\b"): f"a CVAT export. {_EXPORT}",
    (r'^\{\s*"(classes|labels)"', r'"labels"\s*:\s*\{'): f"a FiftyOne export. {_EXPORT}",
    (r'^\{\s*"samples"', r'"(filepath|_media_type)"'): f"a FiftyOne data set. {_EXPORT}",
    (r'"shapes"\s*:', r'"(imagePath|shape_type)"'): f"LabelMe's shapes. {_EXPORT}",
    (r'"regions"\s*:', r'"(shape|file)_attributes"'): f"a VGG Image Annotator export. {_EXPORT}",
    (r'"annotations?"\s*:', r'"coordinates"\s*:\s*\{'): f"Create ML's boxes. {_EXPORT}",
    (r'^\{\s*"classes"', r'"shape"\s*:', r'"tags"'): f"a Supervisely project. {_EXPORT}",
    (r'"dm_format_version"',): f"a Datumaro data set. {_EXPORT}",
    (r'"rel_ins_ids"\s*:',): f"MIMIC-IT. {_REWRITE}",
    (r'"text_list"\s*:', r'"image_info"\s*:'): f"MMC4's {_INTERLEAVED}",
}
_IMAGES = re.compile(r"(.*[/_])?(jpeg)?(images?|imgs?)", re.IGNORECASE)
_MASKS = re.compile(
    r"(.*[/_])?(masks?|labels?|annotations?|segmentation\w*|gt|ground_?truths?)", re.I
)


class ForeignLayout(UserError):
    def __init__(self, path: Path, what: str) -> None:
        super().__init__(f"{path} is in a layout that is not read: {what}")


def refuse_file(path: Path) -> None:
    """Raise `ForeignLayout` if a file's name or first text shows it to be one."""
    refuse_suffix(path)
    if path.suffix.lower() in (".json", ".jsonl", ".xml"):
        start = json_start(path)
        for patterns, what in _BY_CONTENT.items():
            if all(re.search(pattern, start) for pattern in patterns):
                raise ForeignLayout(path, what)


def refuse_suffix(path: Path) -> None:
    for pattern, what in _BY_SUFFIX.items():
        if re.fullmatch(pattern, path.name.lower()):
            raise ForeignLayout(path, what)


def refuse_record(path: Path, record: Mapping[str, Any]) -> None:
    texts = record.get("texts")
    if "images" in record and isinstance(texts, list) and None in texts:
        raise ForeignLayout(path, f"OBELICS' {_INTERLEAVED}")


def refuse_folder(root: Path, classes: set[str]) -> None:
    """`classes` are the names that its folders of images would have as classes."""
    for path in sorted(root.iterdir()):
        for pattern, what in _BY_NAME.items():
            if re.fullmatch(pattern, path.name.lower()):
                raise ForeignLayout(root, what)
    masks = sorted(filter(_MASKS.fullmatch, classes))
    if masks and any(map(_IMAGES.fullmatch, classes)):
        raise ForeignLayout(
            root,
            f"images with segmentation masks, in {masks[0]}. {_EXPORT} If its folders are "
            "classes, set kind=class_folders.",
        )
