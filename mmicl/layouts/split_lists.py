"""Text files that list the images of a split, such as `meta/test.txt`."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

from mmicl.io.images.decoding import IMAGE_SUFFIXES
from mmicl.io.text import one_form
from mmicl.layouts.splits import folder_split, most_held_out

_CUB_FLAGS = "train_test_split.txt"


def list_split(name: str) -> str | None:
    """The split that a file of this name lists. Of several folds, only the first counts."""
    stem, _, suffix = name.lower().rpartition(".")
    stem = re.sub(r"_?(list|ids|names)?_?(0?1)?$", "", stem)
    return folder_split(stem) if suffix in ("txt", "lst") and not stem[-1:].isdigit() else None


def _key(name: str) -> tuple[str, ...]:
    """A path's parts, without letter case or an image's suffix."""
    name = one_form(name).lower().replace("\\", "/")
    stem, dot, suffix = name.rpartition(".")
    parts = (stem if dot + suffix in IMAGE_SUFFIXES else name).split("/")
    return tuple(part for part in parts if part not in ("", ".", ".."))


class SplitLists:
    """The splits that a source's lists give to its images."""

    def __init__(self, read: Callable[[Path], str]) -> None:
        self._read = read
        self._splits: dict[tuple[str, ...], str] = {}
        self.lists_training = False
        """Whether the training images are listed too."""

    def add_all(self, files: Iterable[Path]) -> "SplitLists":
        """Take in those of the files that are named as lists."""
        for path in files:
            if split := list_split(path.name):
                self.add(path, split)
            elif path.name == _CUB_FLAGS and (names := path.with_name("images.txt")).is_file():
                by_id = dict(line.partition(" ")[::2] for line in self._lines(names))
                for number, _, flag in (line.partition(" ") for line in self._lines(path)):
                    self._put(by_id.get(number, ""), "train" if flag == "1" else "test")
        return self

    def add(self, path: Path, split: str) -> None:
        """Each line names an image, which a label may follow."""
        for line in self._lines(path):
            for name in {line, re.sub(r"([\s,]+-?[0-9]+)+$", "", line), line.split()[0]}:
                self._put(name, split)

    def _lines(self, path: Path) -> list[str]:
        return [line.strip() for line in self._read(path).splitlines() if line.strip()]

    def _put(self, name: str, split: str) -> None:
        key = _key(name)[-2:]  # What lies before its folder differs from machine to machine.
        self._splits[key] = most_held_out([split, self._splits.get(key)])
        self.lists_training |= split == "train"

    def of(self, image: Path) -> str | None:
        """The split of an image that is listed with its folder, or by its name alone."""
        if not self._splits:
            return None
        key = _key(f"{image.parent.name}/{image.name}")
        return self._splits.get(key) or self._splits.get(key[-1:])
