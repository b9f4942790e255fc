"""The labelled examples that a classifier is made from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mmicl.errors import UserError, note, shorten
from mmicl.io.bank import ImageBank
from mmicl.io.files import fingerprint
from mmicl.io.images import ImageInput
from mmicl.io.ledger import listed
from mmicl.io.text import one_form
from mmicl.layouts.class_folders import is_image, walk
from mmicl.layouts.classes import labelled_images
from mmicl.layouts.source import Source

Pairs = Sequence[tuple[ImageInput, Any]]


def read_examples(path: str | Path, **settings: Any) -> list[tuple[ImageInput, str]]:
    """The (image, label) pairs of class folders or a table. `settings` are for a table."""
    if (
        settings
        and Path(path).is_dir()
        and Source.resolve(path) == Source(str(path), "class_folders")
    ):
        settings = {}
    try:
        pairs: list[tuple[ImageInput, str]] = list(labelled_images(path, **settings))
    except UserError as error:
        more = _describe_folders(Path(path)) if str(error).startswith(f"{Path(path)} has") else ""
        raise UserError(f"{error} {more}".rstrip()) from None
    classes = {i.parent for i, label in pairs if isinstance(i, Path) and _is_in_own(i, label)}
    if classes and (empty := _empty_folders(Path(path), {folder.parent for folder in classes})):
        raise UserError(f"The class folder {listed(empty)} holds no image. Fill it or remove it.")
    return pairs


def _is_in_own(image: Path, label: str) -> bool:
    return one_form(image.parent.name) == label.rpartition("/")[2]


def _empty_folders(root: Path, parents: Iterable[Path]) -> list[str]:
    """The folders just below `parents` that hold no image at any depth."""
    files, parents = walk(root) if root.is_dir() else {}, set(parents)
    filled = {
        each
        for folder, names in files.items()
        if any(map(is_image, names))
        for each in (folder, *folder.parents)
    }
    return [str(folder) for folder in files if folder.parent in parents and folder not in filled]


def _describe_folders(root: Path) -> str:
    """Which classes a folder does have, where it has too few."""
    if not root.is_dir():
        return ""
    empty = _empty_folders(root, [root])
    filled = [f.name for f in walk(root) if f.parent == root and str(f) not in empty]
    alone = f"Its only class is '{filled[0]}'. " if len(filled) == 1 else ""
    return alone + f"No image is in {listed(empty)}." * bool(empty)


@dataclass(frozen=True)
class Examples:
    """Distinct, readable images, in an order that does not depend on how they were given."""

    labels: list[Any]
    """Each once, as the user gave it."""
    classes: np.ndarray
    """For each example, its label's place in `labels`."""
    hashes: list[str]
    names: list[str]
    """What messages call each example."""
    images: ImageBank

    @classmethod
    def check(cls, pairs: Pairs, names: Sequence[str] = ()) -> "Examples":
        """Name what is wrong with (image, label) pairs. It needs no model."""
        images, given = ImageBank(), dict[str, Any]()
        found: dict[str, tuple[str, str]] = {}
        for number, (image, label) in enumerate(pairs):
            name = str(names[number] if names else _name(image, number))
            if label is None or not (text := str(label)).strip():
                raise UserError(f"The example {name} has no label.")
            given[text] = label
            other, first = found.setdefault(add_image(images, image, name), (text, name))
            if other != text:
                raise UserError(
                    f"One image has two labels: {first} is {shorten(other)}, and {name} is "
                    f"{shorten(text)}. Remove one of them."
                )
        if len(given) < 2:
            only = f"have only one label, {shorten(min(given))}" if given else "are empty"
            raise UserError(f"The examples {only}. Give examples of at least two labels.")
        if repeats := len(pairs) - len(found):
            note(f"{repeats:,} of the examples repeat another's image. Each counts once.")
        places, hashes = {text: n for n, text in enumerate(sorted(given))}, sorted(found)
        classes = np.array([places[found[digest][0]] for digest in hashes])
        labels = [given[text] for text in places]
        return cls(labels, classes, hashes, [found[digest][1] for digest in hashes], images)

    @property
    def fingerprint(self) -> str:
        return fingerprint([[*map(repr, self.labels)], self.classes.tolist(), self.hashes])


def _name(image: object, number: int) -> object:
    return image if isinstance(image, Path) else f"number {number}"


def add_image(images: ImageBank, image: ImageInput, name: str) -> str:
    """Check an image and return its hash. An error calls an image in memory by `name`."""
    try:
        return images.add(image)
    except UserError as error:
        raise UserError(str(error).replace("given as bytes", name)) from None
