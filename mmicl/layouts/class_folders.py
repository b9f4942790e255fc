"""A folder of class folders, and its division into training, validation and test classes."""

import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import ClassVar

from pydantic import Field, model_validator

from mmicl.config import Section
from mmicl.errors import UserError, note
from mmicl.layouts.base import Layout, Rows
from mmicl.layouts.rows import Picture, Row
from mmicl.media import IMAGE_SUFFIXES

MAX_FOLDER_DEPTH = 8
MIN_CLASSES_TO_HOLD_OUT = 4


class ClassSplit(Section):
    """Which classes are held out. It ignores the run's seed, so test classes stay test classes."""

    validation: float = Field(0.16, ge=0, lt=1)
    """Share of the classes kept for choosing settings."""
    test: float = Field(0.2, ge=0, lt=1)
    """Share of the classes kept for the test. A small folder gives up to five, or half."""
    seed: int = 0
    """Picks another division."""

    @model_validator(mode="after")
    def _leave_some(self) -> "ClassSplit":
        if self.validation + self.test >= 1:
            raise ValueError("validation and test must leave some classes for training")
        return self

    def assign(self, classes: Iterable[str]) -> dict[str, str]:
        """The split of each class. Training and test are served before validation."""
        names = sorted(classes, key=lambda c: hashlib.sha256(f"{self.seed}/{c}".encode()).digest())
        total = len(names)
        test = validation = 0
        if total >= MIN_CLASSES_TO_HOLD_OUT:
            if self.test:
                test = min(max(round(total * self.test), min(5, total // 2)), total - 2)
            validation = min(round(total * self.validation), total - test - 5)
            validation = validation if validation >= 2 else 0
        train = total - test - validation
        splits = ["train"] * train + ["validation"] * validation + ["test"] * test
        return dict(zip(names, splits, strict=True))


def find_images(root: Path) -> list[Path]:
    """Every picture under a folder, in a fixed order. Hidden files and folders are passed over."""
    if not root.is_dir():
        raise UserError(f"The folder {root} does not exist.")
    found = []
    for folder, subfolders, files in os.walk(root, followlinks=True):
        if len(Path(folder).relative_to(root).parts) > MAX_FOLDER_DEPTH:
            raise UserError(f"{folder} is more than {MAX_FOLDER_DEPTH} folders deep in {root}.")
        subfolders[:] = sorted(
            name for name in subfolders if not name.startswith((".", "__MACOSX"))
        )
        for name in sorted(files):
            if not name.startswith(".") and Path(name).suffix.lower() in IMAGE_SUFFIXES:
                path = Path(folder, name)
                if re.search("[\ud800-\udfff]", str(path)):
                    raise UserError(f"The name of {os.fsencode(path)!r} is not UTF-8. Rename it.")
                found.append(path)
    return found


def read_class_folders(root: Path) -> dict[str, list[Path]]:
    """The pictures of each class. A class is a folder that holds pictures, at any depth."""
    folders: dict[Path, list[Path]] = {}
    for path in find_images(root):
        folders.setdefault(path.parent, []).append(path)
    loose = folders.pop(root, [])
    if len(folders) < 2:
        raise UserError(
            f"{root} has {len(folders)} folders with pictures, and at least 2 are needed. "
            "Give a folder with one subfolder for each class."
        )
    if loose:
        note(f"{len(loose)} pictures lie directly in {root}, in no class, and are not used.")
    shared = Path(os.path.commonpath(list(folders)))
    shared = shared.parent if shared in folders else shared
    classes: dict[str, list[Path]] = {}
    for folder, paths in folders.items():
        parts = folder.relative_to(shared).parts
        # In train/cat and test/cat, the first folder names no class.
        if len(parts) > 1 and parts[0].lower() in ("train", "val", "valid", "validation", "test"):
            parts = parts[1:]
        classes.setdefault("/".join(parts), []).extend(paths)
    return classes


def class_names(classes: Iterable[str]) -> dict[str, str]:
    """Folder names as words: `sea_horse` is "sea horse". Names that would clash stay."""
    words = {name: " ".join(re.split(r"[\s_/]+", name)).strip() for name in classes}
    distinct = all(words.values()) and len(set(words.values())) == len(words)
    return words if distinct else {name: name for name in words}


class ClassFolders(Layout):
    """One subfolder for each class. `task=caption` makes the class names captions, for Stage I."""

    has_classes: ClassVar[bool] = True
    class_split: ClassSplit = ClassSplit()

    def read(self) -> Rows:
        root = Path(self.path)
        classes = read_class_folders(root)
        names, splits = class_names(classes), self.class_split.assign(classes)
        if len(classes) < MIN_CLASSES_TO_HOLD_OUT:
            note(f"{root} has only {len(classes)} classes, so none is held out.")
        for folder, paths in classes.items():
            for path in paths:
                yield Row(
                    str(path),
                    id=path.relative_to(root).as_posix(),
                    task="classification",
                    pictures=(Picture(str(path)),),
                    answers=(names[folder],),
                    split=splits[folder],
                )
