"""The labelled examples of a way: read from a user's source, or from the way's own copy."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from mmicl.episodes.records import ImageRef, Sample
from mmicl.io.errors import UserError
from mmicl.io.files import link_or_copy, to_json_lines
from mmicl.io.images.bank import ImageBank
from mmicl.io.images.decoding import content_hash, read_image_file
from mmicl.io.images.sets import ImageSet
from mmicl.io.progress import track
from mmicl.layouts.folders.stored_examples import LISTING, listing_record, read_listing, row_of
from mmicl.layouts.labelling import usual_spellings
from mmicl.layouts.rows import MAX_LIST_ITEMS, BadRow, Row, at_place, sound_rows
from mmicl.layouts.source import Source
from mmicl.models.embedding import VECTORS


@dataclass(frozen=True)
class ExampleSet:
    samples: Sequence[Sample] = ()
    """Each one's id is what an answer calls it."""
    images: ImageBank = field(default_factory=ImageBank)
    files: Mapping[str, Path] = field(default_factory=dict)
    """Where a way's folder holds each image, by its hash."""
    stored_listing: bytes = b""
    """As it was read, so that its digest holds however a later release writes a sample."""

    def __len__(self) -> int:
        return len(self.samples)

    @classmethod
    def of_source(cls, path: str | Path, reader: Mapping[str, Any] | None = None) -> "ExampleSet":
        """From anything that a build reads: its training rows, or all if it has none."""
        if Path(path, LISTING).is_file():
            return cls.read(Path(path).absolute())
        rows = list(_sound(Source.resolve(path, reader).questions().rows()))
        if not rows:
            raise UserError(f"{path} has no labelled examples.")
        rows = [row for row in rows if row.split == "train"] or rows
        return cls.of_rows(as_classes(rows) or rows, folder_of(path))

    @classmethod
    def of_rows(
        cls, rows: Sequence[Row], folder: Path | None = None, images: ImageBank | None = None
    ) -> "ExampleSet":
        """Examples are named by their images' paths from `folder`, if those tell them apart.

        Images that the bank `images` holds already are not read again.
        """
        images, samples = ImageBank() if images is None else images, []
        named = zip(rows, _names(rows, folder), strict=True)
        for row, name in track(named, "Checking examples", len(rows)):
            try:
                row.check()
                sample = row.sample(ImageRef(images.add(image)) for image in row.pictures)
            except UserError as error:
                raise _bad_example(at_place(row.where, error)) from None
            samples.append(replace(sample, id=name))
        return cls(samples, images)

    @classmethod
    def read(cls, folder: Path) -> "ExampleSet":
        """What `write` wrote. Each image must be the one that its hash names."""
        images, samples, files = ImageBank(), [], dict[str, Path]()
        for example in read_listing(folder):
            try:
                row_of(example).check()
            except UserError as error:
                raise UserError(f"{example.where} is damaged: {error}.") from None
            refs = example.sample.images
            for image, file, pixels in zip(refs, example.files, example.pixels, strict=True):
                if image.hash not in files and content_hash(read_image_file(file)) != image.hash:
                    raise UserError(f"{file} was altered. Copy its folder again, whole.")
                files[image.hash] = file
                images.add_checked(image.hash, file, pixels)
            samples.append(example.sample)
        return cls(samples, images, files, (folder / LISTING).read_bytes())

    def write(self, folder: Path) -> None:
        """Images that another way holds already take no more room, where links are possible."""
        folder.mkdir(parents=True, exist_ok=True)
        for digest in self.hashes:
            if file := self.files.get(digest):
                link_or_copy(file, folder / file.name)
            else:
                data, extension = self.images.stored(digest)
                (folder / f"{digest}.{extension}").write_bytes(data)
        for file in self.folder.glob(f"{VECTORS}*") if self.folder else ():
            if not file.is_symlink():
                link_or_copy(file, folder / file.name)
        (folder / LISTING).write_bytes(self._listing)

    @property
    def folder(self) -> Path | None:
        """Where they are stored, if they have images and are."""
        return next((file.parent for file in self.files.values()), None)

    @cached_property
    def digest(self) -> str:
        """Of the examples' texts and images, in their order."""
        return content_hash(self._listing)

    def image_set(self) -> ImageSet:
        return ImageSet.of([*self.hashes, *map(self.images.pixel_hash, self.hashes)])

    @cached_property
    def hashes(self) -> list[str]:
        """Of their images, each once."""
        return list(dict.fromkeys(i.hash for sample in self.samples for i in sample.images))

    @cached_property
    def _listing(self) -> bytes:
        if self.stored_listing:
            return self.stored_listing
        pixels = {digest: self.images.pixel_hash(digest) for digest in self.hashes}
        return to_json_lines(listing_record(sample, pixels) for sample in self.samples)


def folder_of(source: str | Path) -> Path:
    return Path(source) if Path(source).is_dir() else Path(source).parent


def as_classes(rows: Sequence[Row]) -> list[Row] | None:
    """Short answers that recur are labels, whatever their column is called; captions seldom do.

    A label that is written in several letter cases takes its usual one.
    """
    are_plain = all(row.task in ("classification", "caption") for row in rows)
    if not are_plain or not closed_labels([row.answers for row in rows]):
        return None
    spelt = usual_spellings(Counter(answer for row in rows for answer in row.answers))
    return [
        replace(row, task="classification", answers=tuple(spelt[a] for a in row.answers))
        for row in rows
    ]


def closed_labels(answers: Sequence[Sequence[str]]) -> tuple[str, ...]:
    """All that some rows have, unless most occur once: those are open answers, such as codes."""
    names = sorted({answer for row in answers for answer in row})
    return tuple(names) if 1 < len(names) <= min(len(answers) / 2, MAX_LIST_ITEMS) else ()


def _bad_example(problem: str) -> UserError:
    return UserError(f"{problem.rstrip('.')}. Mend this example, or remove it.")


def _sound(rows: Iterable[Row | BadRow]) -> Iterable[Row]:
    def refuse(problem: str) -> None:
        raise _bad_example(problem)

    # A test split may hide its answers.
    wanted = (r for r in rows if isinstance(r, BadRow) or r.answers or r.split == "train")
    return sound_rows(wanted, refuse)


def _names(rows: Sequence[Row], folder: Path | None) -> list[str]:
    """They hold no path of this machine, since a way's folder may be handed on."""
    first_images = [row.pictures[0] for row in rows if row.pictures]
    paths = {image.path for image in first_images if image.path and image.data is None}
    if not rows or len(paths) < len(rows):
        return [row.id for row in rows]
    files = [Path(os.path.abspath(image.path)) for image in first_images]  # noqa: PTH100
    root = Path(os.path.abspath(folder)) if folder else None  # noqa: PTH100
    if not root or not all(file.is_relative_to(root) for file in files):
        root = Path(os.path.commonpath([file.parent for file in files]))
    return [file.relative_to(root).as_posix() for file in files]
