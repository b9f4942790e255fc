"""A folder of class folders, which may lie in or hold split folders."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import ClassVar, NamedTuple

from pydantic import Field

from mmicl.io.config import suggest
from mmicl.io.errors import UserError, note, shorten
from mmicl.io.files import OWNER_FILE
from mmicl.io.images.decoding import IMAGE_SUFFIXES
from mmicl.io.images.sources import ImageSource
from mmicl.io.ledger import Ledger, is_system_folder
from mmicl.io.opener import Opener
from mmicl.io.text import decode, one_form
from mmicl.layouts.base import Layout, Rows
from mmicl.layouts.labelling import placed, usual_spellings
from mmicl.layouts.rows import BadRow, Row
from mmicl.layouts.split_lists import SplitLists
from mmicl.layouts.splits import (
    MIN_CLASSES_TO_HOLD_OUT,
    ClassSplit,
    folder_split,
    most_held_out,
    split_affix,
)

__all__ = [
    "MIN_CLASSES_TO_HOLD_OUT",
    "ClassFolders",
    "ClassSplit",
    "class_names",
    "find_images",
    "read_class_folders",
]

MAX_FOLDER_DEPTH = 8

_DERIVED = re.compile(r"_*(thumb(nail)?s?|previews?|masks|resized|cache)_*", re.IGNORECASE)

Parts = tuple[str, ...]
Files = dict[Path, list[str]]


class ClassFolder(NamedTuple):
    name: str
    split: str
    images: list[Path]


def walk(root: Path) -> Files:
    """The files of every folder under `root`, in a fixed order, without the hidden ones."""
    if not root.is_dir():
        raise UserError(f"The folder {root} does not exist.")
    listing = {}
    for folder, subfolders, files in os.walk(root, followlinks=True):
        if OWNER_FILE in files and Path(folder) != root:  # The output of one of our commands.
            subfolders.clear()
            continue
        if len(Path(folder).parts) - len(root.parts) > MAX_FOLDER_DEPTH:
            raise UserError(f"{folder} is more than {MAX_FOLDER_DEPTH} folders deep in {root}.")
        shown = (name for name in subfolders if not is_system_folder(name))
        if any(map(is_image, files)) and Path(folder) != root:  # Copies of the images beside them.
            shown = (name for name in shown if not _DERIVED.fullmatch(name))
        subfolders[:] = sorted(shown, key=one_form)
        listing[Path(folder)] = sorted((n for n in files if not n.startswith(".")), key=one_form)
    return listing


def is_image(name: str) -> bool:
    return name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


def _images_by_folder(files: Files) -> dict[Path, list[Path]]:
    images = {}
    for folder, names in files.items():
        paths = [folder / name for name in names if is_image(name)]
        for path in paths:
            if re.search("[\ud800-\udfff]", str(path)):
                raise UserError(f"The name of {os.fsencode(path)!r} is not UTF-8. Rename it.")
        if paths:
            images[folder] = paths
    return images


def find_images(root: Path) -> list[Path]:
    """Every image under a folder, in a fixed order. Hidden files and folders are passed over."""
    return [path for paths in _images_by_folder(walk(root)).values() for path in paths]


def classes_of(root: Path, folders: Collection[Path]) -> dict[Path, tuple[str, str]]:
    """The class and split of each folder of images that has a class."""
    parts = {f: tuple(map(one_form, f.relative_to(root).parts)) for f in folders if f != root}
    parts = dict(zip(parts, _with_splits_apart([*parts.values()]), strict=True))
    splitting = _split_folders(parts.values())
    places: dict[Path, tuple[Parts, str | None]] = {}
    for folder, path in parts.items():
        levels = [n for n in range(len(path)) if path[: n + 1] in splitting]
        name = tuple(part for n, part in enumerate(path) if n not in levels)
        if name:
            places[folder] = (
                name,
                most_held_out(folder_split(path[n]) for n in levels) if levels else None,
            )
    if {split for _, split in places.values()} > {"train", None}:
        # Beside train/ and test/, a folder such as unlabelled/ is in neither, and is no class.
        beside = {path[:-1] for path in splitting}
        known = {name for name, split in places.values() if split}
        places = {
            folder: (name, split)
            for folder, (name, split) in places.items()
            if split or name in known or not any(name[:n] in beside for n in range(len(name)))
        }
    names = [name for name, _ in places.values()]
    shared = min([len(os.path.commonprefix(names)), *(len(name) - 1 for name in names)])  # noqa: RUF071
    return {f: ("/".join(name[shared:]), split or "train") for f, (name, split) in places.items()}


def _children(paths: Iterable[Parts]) -> dict[Parts, set[str]]:
    children: dict[Parts, set[str]] = {}
    for path in paths:
        for depth, name in enumerate(path):
            children.setdefault(path[:depth], set()).add(name)
    return children


def _with_splits_apart(paths: list[Parts]) -> list[Parts]:
    """The paths with `pets_test` as `pets/test`, where the folders beside it bear that out.

    They do if one is `pets_train` or holds the same classes, and so do class folders inside it.
    With neither, `blood_test` is a class.
    """
    children, rewritten = _children(paths), dict[Parts, Parts]()
    for parent, names in children.items():
        affixes = {name: affix for name in names if (affix := split_affix(name))}
        twins = Counter(rest for _, rest in set(affixes.values()))
        beside_plain = {n for n, (own, rest) in affixes.items() if rest in names and own != "train"}
        inner = Counter(n for name in names for n in children.get((*parent, name), ()))
        has_train = "train" in map(folder_split, names)
        for name, (split, rest) in affixes.items():
            classes = [n for n in children.get((*parent, name), ()) if not folder_split(n)]
            is_shared = any(inner[n] > 1 for n in classes)
            if twins[rest] > 1 or (name in beside_plain and (is_shared or len(beside_plain) > 1)):
                rewritten[*parent, name] = rest, split
            elif is_shared or (
                classes and split != "train" and (has_train or name.startswith(rest))
            ):
                rewritten[*parent, name] = (split,)
    return [
        tuple(part for n in range(len(path)) for part in rewritten.get(path[: n + 1], [path[n]]))
        for path in paths
    ]


def _split_folders(paths: Collection[Parts]) -> set[Parts]:
    """The folders that stand for splits. Among `bus` and `car`, `train` is a class."""
    children = _children(paths)
    splitting: set[Parts] = set()
    lone: set[Parts] = set()
    for parent, names in children.items():
        named = {(*parent, name) for name in names if folder_split(name)}
        hold_folders = named & children.keys()
        several = len({folder_split(path[-1]) for path in named}) > 1
        outermost = all(len(children[parent[:n]]) == 1 for n in range(len(parent)))
        if (several and hold_folders) or (len(named) == len(names) and (several or outermost)):
            splitting |= named
        elif outermost:
            splitting |= hold_folders
        elif len(names) == 1:
            lone |= named
        if not any(map(folder_split, parent)):
            splitting |= {path for path in named if _is_never_a_class(path[-1])}
    # A lone folder is a split if others are: dog/train beside cat/train and cat/test.
    return splitting | lone if splitting or len(lone) > 1 else splitting


def _is_never_a_class(name: str) -> bool:
    """`valid` may lie beside `invalid`, and `train` beside `bus`."""
    return folder_split(name) == "test" or name.lower() in ("val", "validation")


def find_class_folders(root: Path, opener: Opener) -> list[ClassFolder]:
    """The images of each class's folder, at any depth, by split. There must be two classes."""
    files = walk(root)
    images = _images_by_folder(files)
    classes, counts = classes_of(root, images), Counter[str]()
    for folder, (name, _) in classes.items():
        counts[name] += len(images[folder])
    spelt = usual_spellings(counts)
    others = (f / name for f in files if f not in classes for name in files[f])
    lists = SplitLists(opener.text).add_all(p for p in others if not is_image(p.name))
    class_folders = []
    for folder, (name, own) in classes.items():
        by_split: dict[str, list[Path]] = {}
        for path in images[folder]:
            listed = lists.of(path)
            by_split.setdefault(most_held_out([own, listed]) if listed else own, []).append(path)
        class_folders += [
            ClassFolder(spelt[name], split, paths) for split, paths in by_split.items()
        ]
    if (count := len({folder.name for folder in class_folders})) < 2:
        splits = sorted({f.name for f in images if f != root and folder_split(f.name)})
        cause = f" The folders {', '.join(splits)} are splits, not classes." if splits else ""
        raise UserError(
            f"{root} has {count} folders with images of a class, and at least 2 are needed."
            f"{cause} Give a folder with one subfolder for each class, or a table of labels."
        )
    return class_folders


def read_class_folders(root: Path) -> dict[str, list[Path]]:
    """The images of each class. Of a folder with splits, only the training images, if any."""
    classes: dict[str, list[Path]] = {}
    ledger = Ledger()
    folders = find_class_folders(root, Opener(ledger=ledger))
    for folder in [folder for folder in folders if folder.split == "train"] or folders:
        classes.setdefault(folder.name, []).extend(folder.images)
        for path in folder.images:
            ledger.use(path)
    ledger.check_folder(root)
    ledger.tell(root)
    return classes


def class_names(classes: Iterable[str]) -> dict[str, str]:
    """Folder names as words: `sea_horse` is "sea horse". Names that would clash stay."""
    words = {name: " ".join(re.split(r"[\s_/]+", name)).strip() for name in classes}
    distinct = all(words.values()) and len(set(words.values())) == len(words)
    return words if distinct else {name: name for name in words}


def _listed(path: Path, root: Path, classes: Collection[str], encoding: str | None) -> set[str]:
    """The classes of `root` that a file lists. A name that is none of them is a mistake."""
    if not path.is_file():
        raise UserError(f"leave_out: {path} does not exist. Give a text file of class names.")
    known, listed = {name.casefold(): name for name in classes}, set()
    for number, line in enumerate(decode(path.read_bytes(), path, encoding).splitlines(), 1):
        cells = [one_form(cell.strip()).casefold() for cell in line.split("\t") if cell.strip()]
        if not cells or cells[0].startswith("#"):
            continue
        if len(cells) == 1 or cells[0] == one_form(root.absolute().name).casefold():
            if (name := cells[len(cells) > 1]) not in known:
                raise UserError(
                    f"{path}, line {number}: {root} has no class {shorten(name)}. "
                    f"{suggest(name, classes)}"
                )
            listed.add(known[name])
    if not listed:
        note(f"{path} lists no class of {root}, so none is left out.")
    return listed


class ClassFolders(Layout):
    """One subfolder for each class. `task=caption` makes the class names captions, for Stage I."""

    has_classes: ClassVar[bool] = True
    tells_unread: ClassVar[bool] = True
    class_split: ClassSplit = ClassSplit()
    images_per_class: int | None = Field(None, ge=1)
    """Read only the first images of each class's folder."""
    leave_out: str | None = None
    """A text file of classes not to read, one a line. A line `FOLDER<tab>CLASS<tab>…` holds only
    for class folders named FOLDER, and `#` starts a comment line."""

    def labels(self, classes: Iterable[str]) -> dict[str, str]:
        """The label of each class, by its folder's name."""
        return class_names(classes)

    def read(self) -> Rows:
        root = Path(self.path)
        if self.images:
            raise UserError(f"images= has no effect on {root}, whose class folders hold them.")
        folders = find_class_folders(root, self.opener)
        if all(folder.split == "train" for folder in folders):
            folders = [folder._replace(split=self.named_split) for folder in folders]
        labels = self.labels(dict.fromkeys(folder.name for folder in folders))
        places = self.class_split.place({(folder.name, folder.split) for folder in folders})
        if set(places.values()) == {"train"} and self.class_split.test:
            note(f"{root} has only {len(labels)} classes, so none is held out.")
        order = {name: number for number, name in enumerate(labels)}
        unwanted = (
            _listed(Path(self.leave_out), root, labels, self.encoding) if self.leave_out else set()
        )
        for name, own, paths in sorted(folders, key=lambda folder: order[folder.name]):
            split, answers = places[name, own], (labels[name],)
            kept = 0 if name in unwanted else self.images_per_class or len(paths)
            reason = "it is beyond images_per_class" if kept else "leave_out names its class"
            yield from (BadRow(str(path), reason, fault=False) for path in paths[kept:])
            for path in paths[:kept]:
                key = one_form(path.relative_to(root).as_posix())
                images = (ImageSource(str(path)),)
                row = Row(str(path), key, "classification", images, answers, split=split or own)
                yield placed(row, split)


class FoldersAsNamed(ClassFolders):
    """Class folders whose labels are their names as they are written."""

    def labels(self, classes: Iterable[str]) -> dict[str, str]:
        return {name: name for name in classes}
