"""Deciding which rows are used: sound images, distinct ids, nothing from an evaluation set."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from mmicl.episodes.selection import Guard
from mmicl.errors import UserError
from mmicl.io.files import derive_seed
from mmicl.io.sources import ImageSource
from mmicl.io.text import one_form
from mmicl.layouts import find_layout
from mmicl.layouts.class_folders import find_images
from mmicl.layouts.rows import Row
from mmicl.shards import Dataset
from mmicl.shards.format import MANIFEST, SPLITS
from mmicl_data.catalog import Catalog
from mmicl_data.config import Source, SourceConfig
from mmicl_data.drops import Drops
from mmicl_data.executors import Executor
from mmicl_data.images import Findings, ImageList, examine
from mmicl_data.inputs import recognise


class Screening:
    """`usable` says which rows are still in."""

    def __init__(self, catalog: Catalog, findings: Findings, drops: Drops) -> None:
        self._catalog, self._findings, self._drops = catalog, findings, drops
        self.usable = np.ones(len(catalog), dtype=bool)
        self.fixed: dict[int, list[int]] = {}
        """The demonstrations of the rows that name their own."""

    def run(self, sources: Sequence[Source], excluded: Findings | None, distance: int) -> None:
        """Images within `distance` bits of an `excluded` one count as the same."""
        self._drop_broken_images()
        self._drop_repeated_ids()
        if excluded:
            self._drop_evaluation_images(excluded, distance)
        for number, source in enumerate(sources):
            if source.own.layout.by_class:
                self._drop_repeated_class_images(number)
            if source.own.is_n_way:
                self._drop_small_classes(number, max(source.shots) + 1)

    def _drop(self, row: int, cause: str, reason: str, *, fault: bool = True) -> None:
        if self.usable[row]:
            source = self._catalog.sources[self._catalog.rows["source"][row]]
            self._drops.add(source, self._catalog.where(row), cause, reason, fault=fault)
            self.usable[row] = False

    def _mentions(self, flagged: np.ndarray) -> Iterator[tuple[int, int]]:
        """The row and image of each mention of a flagged image."""
        catalog = self._catalog
        for entry in np.flatnonzero(flagged[catalog.image_numbers]):
            yield int(catalog.owners[entry]), int(catalog.image_numbers[entry])

    def _drop_broken_images(self) -> None:
        for row, image in self._mentions(self._findings.sizes == 0):
            self._drop(row, "bad picture", self._findings.problems[image])

    def _repeats(self, rows: np.ndarray, keys: np.ndarray) -> Iterator[tuple[int, int]]:
        """Each row whose key an earlier one has, with that earlier one."""
        _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
        for position in np.flatnonzero(first[inverse] != np.arange(len(rows))):
            yield int(rows[position]), int(rows[first[inverse[position]]])

    def _drop_repeated_ids(self) -> None:
        catalog, rows = self._catalog, np.flatnonzero(self.usable)
        for row, first in self._repeats(rows, catalog.rows["id"][rows]):
            reason = f"its id '{catalog.sample(row).id}' is also that of {catalog.where(first)}"
            self._drop(row, "repeated id", reason)

    def _drop_evaluation_images(self, excluded: Findings, distance: int) -> None:
        found = self._findings
        same = np.isin(found.hashes, excluded.hashes)
        alike = near_duplicates(found.perceptual, excluded.perceptual, distance)
        for flagged, verb in ((same, "is in"), (alike, "nearly equals one in")):
            for row, _ in self._mentions(flagged):
                reason = f"one of its images {verb} an excluded evaluation set"
                self._drop(row, "evaluation picture", reason, fault=False)

    def _rows_of(self, source: int) -> np.ndarray:
        return np.flatnonzero(self.usable & (self._catalog.rows["source"] == source))

    def _drop_repeated_class_images(self, source: int) -> None:
        """Of copies, a held-out one stays, so that training never sees a test image."""
        catalog, rows = self._catalog, self._rows_of(source)
        rows = rows[np.argsort(-catalog.rows["split"][rows], kind="stable")]
        hashes = self._findings.hashes[catalog.image_numbers[catalog.starts[rows]]]
        for row, first in self._repeats(rows, hashes):
            self._drop(
                row, "repeated picture", f"it is a copy of {catalog.where(first)}", fault=False
            )

    def _drop_small_classes(self, source: int, needed: int) -> None:
        """A source's own held-out split may have few images of a class. That is no fault."""
        rows = self._rows_of(source)
        classes = self._catalog.rows[["split", "label"]][rows]
        _, inverse, counts = np.unique(classes, return_inverse=True, return_counts=True)
        trained = classes["label"][classes["split"] == 0]
        shared = (classes["split"] > 0) & np.isin(classes["label"], trained)
        small = counts[inverse] < needed
        for position in np.flatnonzero(small):
            row, split = int(rows[position]), SPLITS[classes["split"][position]]
            reason = (
                f"the class '{self._catalog.sample(row).answers[0]}' has "
                f"{counts[inverse[position]]} distinct images"
                f"{f' in the {split} split' * int(shared.any())}, and needs {needed}: "
                "the shots and a query"
            )
            self._drop(row, "small class", reason, fault=not shared[position])
        for number in np.unique(classes["split"][shared]):
            left = ~small & (classes["split"] == number)
            if len(np.unique(classes["label"][left])) == 1:
                reason = f"no other class of the {SPLITS[number]} split has {needed} images"
                for row in rows[left].tolist():
                    self._drop(row, "small class", reason, fault=False)

    def resolve_fixed_demonstrations(self, guard: Guard) -> None:
        catalog = self._catalog
        queries = np.flatnonzero(self.usable & (catalog.rows["fixed"] == 1)).tolist()
        rows = np.flatnonzero(self.usable)
        rows = rows[np.argsort(catalog.rows["id"][rows])]
        ids = catalog.rows["id"][rows]
        for query in queries:
            source, split = (int(catalog.rows[key][query]) for key in ("source", "split"))
            for name in catalog.fixed_demonstrations(query):
                key = derive_seed(source, one_form(name))
                position = int(np.searchsorted(ids, key))
                if position == len(ids) or ids[position] != key:
                    problem = "is not the id of a usable row"
                elif not list(guard.filter(query, iter([row := int(rows[position])]))):
                    problem = "is the row itself, or shares its image or group"
                elif catalog.rows["split"][row] not in (0, split):
                    problem = f"is in the {SPLITS[catalog.rows['split'][row]]} split"
                else:
                    self.fixed.setdefault(query, []).append(row)
                    continue
                self._drop(query, "bad demonstration", f"its demonstration '{name}' {problem}")


def near_duplicates(hashes: np.ndarray, banned: np.ndarray, distance: int) -> np.ndarray:
    """Which perceptual hashes differ from a banned one in at most `distance` bits."""
    found, banned = np.zeros(len(hashes), dtype=bool), np.unique(banned)
    step = max(1, (1 << 18) // max(len(banned), 1))
    for start in range(0, len(hashes), step):
        bits = np.bitwise_count(hashes[start : start + step, None] ^ banned)
        found[start : start + step] = (bits <= distance).any(axis=1)
    return found


def examine_excluded(entries: Sequence[str | SourceConfig], executor: Executor) -> Findings | None:
    """The images of the evaluation sets. Any that cannot be read is an error: it could leak."""
    if not entries:
        return None
    with closing(ImageList()) as images:
        for entry in entries:
            last = None
            for image in _images_in(entry):
                last = images.add(image)
            if last is None:
                path = entry if isinstance(entry, str) else entry.layout.path
                raise UserError(f"exclude: {path} has no images.")
        found = examine(images, executor, perceptual=True)
    for problem in found.problems.values():
        raise UserError(f"exclude: {problem}.")
    return found


def _holds_image_files(folder: str) -> bool:
    """Then every image in it is excluded, whether or not an annotation names it."""
    kind = recognise(folder).kind
    if kind in ("datasets", "webdataset"):
        return False
    return kind in ("class_folders", "coco") or bool(find_images(Path(folder)))


def _images_in(entry: str | SourceConfig) -> Iterator[ImageSource]:
    if isinstance(entry, str) and ("://" in entry or (Path(entry) / MANIFEST).exists()):
        dataset = Dataset(entry)
        for shard in dataset.manifest.media:
            yield from (ImageSource(data=data) for _, _, data in dataset.members(shard))
    elif isinstance(entry, str) and Path(entry).is_dir() and _holds_image_files(entry):
        yield from (ImageSource(str(path)) for path in find_images(Path(entry)))
    else:
        layout = (
            find_layout(recognise(entry).kind)(path=entry)
            if isinstance(entry, str)
            else entry.layout
        )
        for row in layout.model_copy(update={"unanswered": True}).rows():
            if isinstance(row, Row):
                yield from row.pictures
            elif row.fault:
                raise UserError(f"exclude: {row.where}: {row.reason}.")
