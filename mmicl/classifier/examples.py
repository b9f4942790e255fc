"""The labelled examples that a classifier is made from."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mmicl.io.errors import UserError, note, shorten
from mmicl.io.files import fingerprint
from mmicl.io.images.bank import ImageBank
from mmicl.io.images.decoding import ImageInput
from mmicl.io.images.sources import ImageSource
from mmicl.io.ledger import listed
from mmicl.io.tables import table_suffix
from mmicl.io.text import is_missing, one_form, text_of
from mmicl.layouts.folders.class_folders import is_image, walk
from mmicl.layouts.labelling import usual_spellings
from mmicl.layouts.rows import BadRow, Row
from mmicl.layouts.source import Source

AnyImage = ImageInput | ImageSource
"""An `ImageSource` is a crop."""
Pairs = Sequence[tuple[AnyImage, Any]]


def label_text(label: Any) -> str:
    """A label in memory as a table would hold it: 1.0 is `1`, and a missing one is empty."""
    if isinstance(label, bool | np.bool_ | tuple | list | dict | bytes):
        return str(label)
    return "" if is_missing(label) else one_form(text_of(label))


def image_of(image: ImageSource) -> AnyImage:
    return image if image.box else image.content


def resolve_shared(path: str | Path, reader: Mapping[str, Any]) -> Source:
    """A source with those of the settings that apply to it. Examples and queries share them."""
    source = Source.resolve(path, {k: v for k, v in reader.items() if k != "columns"})
    if (source.kind == "class_folders" and source.other_kinds) or source.kind == "conversations":
        source = Source.resolve(path, reader)  # Mapped columns speak for a table.
    unused = {name for name in reader if name == "kind" or not source.takes(name)}
    if source.kind in ("class_folders", "yolo"):
        unused.add("images")
    if table_suffix(Path(path)) != ".xlsx":
        unused.add("sheet")
    return replace(source, settings={k: v for k, v in reader.items() if k not in unused})


def group_of(row: Row) -> str:
    """The group that a user gave it. A box's is only its image's name, which sources may share."""
    return "" if row.pictures[0].box else one_form(row.group)


def labelled_images(path: str | Path, **settings: Any) -> list[tuple[AnyImage, str]]:
    """Each example of any source of classes, with its label as the source spells it."""
    return [(image_of(row.pictures[0]), row.answers[0]) for row in example_rows(path, **settings)]


def example_rows(path: str | Path, **settings: Any) -> list[Row]:
    """Of a source with splits of its own, only the training split gives examples, if it has one."""
    rows: list[Row] = []
    for row in resolve_shared(path, settings).labelled().rows():
        try:
            if isinstance(row, Row):
                row.check()
                rows.append(row)
        except UserError as error:
            row = BadRow(row.where, str(error))
        if isinstance(row, BadRow) and row.fault:
            raise UserError(f"{row.where}: {row.reason.rstrip('.')}.")
    if not rows:
        raise UserError(f"{path} has no labelled images.")
    return [row for row in rows if row.split == "train"] or rows


def read_examples(path: str | Path, **settings: Any) -> list[tuple[AnyImage, str]]:
    """The (image, label) pairs of class folders or a table. `settings` are for a table."""
    try:
        pairs = labelled_images(path, **settings)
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
    return f"{alone}No image is in {listed(empty)}." if empty else alone


class _Example(NamedTuple):
    hash: str
    label: str
    name: str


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
        names = [str(names[n] if names else _name(image, n)) for n, (image, _) in enumerate(pairs)]
        texts = [label_text(label) for _, label in pairs]
        if "" in texts:
            raise UserError(f"The example {names[texts.index('')]} has no label.")
        spelt, images = usual_spellings(Counter(texts)), ImageBank()
        given = {
            text: pair[1] for text, pair in zip(texts, pairs, strict=True) if spelt[text] == text
        }
        by_pixels: dict[str, _Example] = {}
        for (image, _), text, name in zip(pairs, texts, names, strict=True):
            example = _Example(add_image(images, image, name), spelt[text], name)
            pixels = images.pixel_hash(example.hash)
            if (first := by_pixels.get(pixels, example)).label != example.label:
                raise UserError(
                    f"One image has two labels: {first.name} is {shorten(first.label)}, and {name} "
                    f"is {shorten(example.label)}. Remove one of them."
                )
            by_pixels[pixels] = example if example.hash < first.hash else first
        if len(given) < 2:
            only = f"have only one label, {shorten(min(given))}" if given else "are empty"
            raise UserError(f"The examples {only}. Give examples of at least two labels.")
        if repeats := len(pairs) - len(by_pixels):
            note(f"{repeats:,} of the examples repeat another's image. Each counts once.")
        places = {text: n for n, text in enumerate(sorted(given))}
        kept = sorted(by_pixels.values())
        classes = np.array([places[example.label] for example in kept])
        labels = [given[text] for text in places]
        return cls(labels, classes, [e.hash for e in kept], [e.name for e in kept], images)

    @property
    def fingerprint(self) -> str:
        return fingerprint([[*map(repr, self.labels)], self.classes.tolist(), self.hashes])


def _name(image: object, number: int) -> object:
    if isinstance(image, ImageSource):
        return f"{image.path}, box {[round(side) for side in image.box or ()]}"
    return image if isinstance(image, Path) else f"number {number}"


def add_image(images: ImageBank, image: AnyImage, name: str) -> str:
    """Check an image and return its hash. An error calls an image in memory by `name`."""
    try:
        return images.add(image)
    except UserError as error:
        raise UserError(str(error).replace("given as bytes", name)) from None
