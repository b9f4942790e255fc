"""Deciding which rows are used: sound images, distinct ids, and nothing that is tested on."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing

import numpy as np

from mmicl.episodes.selection import Guard
from mmicl.io.errors import UserError, shorten
from mmicl.io.files import derive_seed
from mmicl.io.images.sources import ImageSource
from mmicl.io.text import one_form
from mmicl.layouts.rows import at_place
from mmicl.layouts.source import Source, is_built
from mmicl.shards.format import SPLITS
from mmicl.shards.reader import Dataset
from mmicl_data.build.alphabet import Alphabet
from mmicl_data.build.catalog import Catalog
from mmicl_data.build.config import SettledSource, SourceConfig
from mmicl_data.build.drops import Drops
from mmicl_data.build.executors import Executor
from mmicl_data.build.images import Findings, ImageList, examine
from mmicl_data.build.leaks import leaking_rows


class Screening:
    """`usable` says which rows are still in. `guard` has the keys that keep splits apart."""

    def __init__(self, catalog: Catalog, findings: Findings, guard: Guard, drops: Drops) -> None:
        self._catalog, self._findings, self._guard, self._drops = catalog, findings, guard, drops
        self.usable = np.ones(len(catalog), dtype=bool)
        self.fixed: dict[int, list[int]] = {}
        """The demonstrations of the rows that name their own."""
        self._gave_way_to: dict[int, int] = {}
        """For each row that would have leaked, the number of the split that it was dropped for."""

    @property
    def splits(self) -> np.ndarray:
        """Each row's split number, or -1 for one that is not used."""
        return np.where(self.usable, self._catalog.rows["split"], -1)

    def run(
        self,
        sources: Sequence[SettledSource],
        excluded: Findings | None,
        distance: int,
        alphabet: Alphabet | None,
    ) -> None:
        """Images within `distance` bits of an `excluded` one count as the same."""
        self._drop_broken_images()
        self._drop_repeated_ids()
        if alphabet:
            self._drop_unspellable(alphabet)
        if excluded:
            self._drop_evaluation_images(excluded, distance)
        for number, source in enumerate(sources):
            if source.own.layout.by_class:
                self._drop_repeated_class_images(number)
        self._separate_splits()
        for number, source in enumerate(sources):
            if source.own.is_n_way:
                self._drop_small_classes(number, max(source.shots))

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

    def _drop_unspellable(self, alphabet: Alphabet) -> None:
        for row in np.flatnonzero(self.usable).tolist():
            sample = self._catalog.sample(row)
            texts = (sample.question, *sample.answers[:1], *sample.options)
            words = (p for text in texts for p in sample.pieces(text) if isinstance(p, str))
            if lost := alphabet.unknown("".join(words)):
                reason = f"the tokenizer of {alphabet.model} cannot represent {shorten(lost)}"
                self._drop(row, "unknown characters", reason)

    def _drop_evaluation_images(self, excluded: Findings, distance: int) -> None:
        own = self._findings
        same = np.isin(own.hashes, excluded.hashes) | np.isin(
            own.pixel_hashes, excluded.pixel_hashes
        )
        alike = near_duplicates(own.perceptual, excluded.perceptual, distance)
        for flagged, verb in ((same, "is in"), (alike, "nearly equals one in")):
            for row, _ in self._mentions(flagged):
                reason = f"one of its images {verb} an excluded evaluation set"
                self._drop(row, "evaluation picture", reason, fault=False)

    def _rows_of(self, source: int) -> np.ndarray:
        return np.flatnonzero(self.usable & (self._catalog.rows["source"] == source))

    def _drop_repeated_class_images(self, source: int) -> None:
        """Of copies in one class, a held-out one stays. Copies in two classes contradict."""
        catalog, rows = self._catalog, self._rows_of(source)
        copies: dict[tuple[int, ...], list[int]] = {}
        for row in rows[np.argsort(-catalog.rows["split"][rows], kind="stable")].tolist():
            images = tuple(key for key in self._guard.keys_of(row) if key < 0)
            copies.setdefault(images, []).append(row)
        for same in (same for images, same in copies.items() if images and len(same) > 1):
            of_label = {catalog.sample(row).answers[0]: row for row in same}
            if len(of_label) == 1:
                for row in same[1:]:
                    reason = f"it is a copy of {catalog.where(same[0])}"
                    self._drop(row, "repeated picture", reason, fault=False)
                continue
            for row in same:
                own = catalog.sample(row).answers[0]
                label, other = next(item for item in of_label.items() if item[0] != own)
                reason = (
                    f"it is labelled {shorten(own)}, but the same image is labelled "
                    f"{shorten(label)} at {catalog.where(other)}"
                )
                self._drop(row, "two classes", reason)

    def _separate_splits(self) -> None:
        """What two splits share stays in the later one: test, then validation, then training."""
        catalog, examples = self._catalog, dict[int, str]()
        for held_out in reversed(range(1, len(SPLITS))):
            for row, query, shared in leaking_rows(catalog, self._guard, self.splits, held_out):
                reason = f"it shares {shared} with {catalog.where(query)}, a {SPLITS[held_out]} row"
                self._gave_way_to.setdefault(row, held_out)
                self._drop(row, "shared with a held-out row", reason, fault=False)
                if catalog.rows["split"][row] == 0:
                    source = int(catalog.rows["source"][row])
                    examples.setdefault(source, at_place(catalog.where(row), reason))
        for source, example in examples.items():
            if not (catalog.rows["split"][self._rows_of(source)] == 0).any():
                raise UserError(
                    f"Every training row of '{catalog.sources[source]}' would leak into a held-out "
                    f"split. For one, {example}. Give the splits images and groups of their own, "
                    "or train on all rows, with as_split=train for each source. If only some of a "
                    "row's images recur, and by design, set leak_by=row."
                )

    def _drop_small_classes(self, source: int, shots: int) -> None:
        """A class must have the shots for any query, whatever the query's group.

        A source's own held-out split may have few images of a class. That is no fault.
        """
        rows = self._rows_of(source)
        classes = self._catalog.rows[["split", "label"]][rows]
        _, inverse, counts = np.unique(classes, return_inverse=True, return_counts=True)
        largest_group = np.ones(len(counts), dtype=int)
        groups = zip(inverse.tolist(), self._catalog.rows["group"][rows].tolist(), strict=True)
        for (number, group), size in Counter(groups).items():
            if group:
                largest_group[number] = max(largest_group[number], size)
        trained = classes["label"][classes["split"] == 0]
        shared = (classes["split"] > 0) & np.isin(classes["label"], trained)
        small, has_own_splits = (counts - largest_group)[inverse] < shots, shared.any()
        for position in np.flatnonzero(small):
            row, number = int(rows[position]), inverse[position]
            split = f" in the {SPLITS[classes['split'][position]]} split" if has_own_splits else ""
            need = f"and needs {shots + 1}: the shots and a query"
            if largest_group[number] > 1:
                need = f"{largest_group[number]} in one group, and needs {shots} outside it"
            label = self._catalog.sample(row).answers[0]
            reason = f"the class '{label}' has {counts[number]} distinct images{split}, {need}"
            self._drop(row, "small class", reason, fault=not shared[position])
        for number in np.unique(classes["split"][shared]):
            left = ~small & (classes["split"] == number)
            if len(np.unique(classes["label"][left])) == 1:
                reason = f"no other class of the {SPLITS[number]} split has {shots + 1} images"
                for row in rows[left].tolist():
                    self._drop(row, "small class", reason, fault=False)

    def resolve_fixed_demonstrations(self, guard: Guard) -> None:
        """A row that was dropped for a split's sake may still demonstrate in that split."""
        catalog = self._catalog
        queries = np.flatnonzero(self.usable & (catalog.rows["fixed"] == 1)).tolist()
        rows = np.concatenate([np.flatnonzero(self.usable), np.fromiter(self._gave_way_to, int)])
        rows = rows[np.argsort(catalog.rows["id"][rows])]
        ids = catalog.rows["id"][rows]
        for query in queries:
            source, split = (int(catalog.rows[key][query]) for key in ("source", "split"))
            for name in catalog.fixed_demonstrations(query):
                key = derive_seed(source, one_form(name))
                position, fault = int(np.searchsorted(ids, key)), True
                if position == len(ids) or ids[position] != key:
                    problem = "is not the id of a usable row"
                elif not list(guard.filter(query, iter([row := int(rows[position])]))):
                    problem = "is the row itself, or shares its image or group"
                elif catalog.rows["split"][row] not in (0, split):
                    problem = f"is in the {SPLITS[catalog.rows['split'][row]]} split"
                elif (later := self._gave_way_to.get(row, 0)) > split:
                    problem, fault = f"shares an image or group with a {SPLITS[later]} row", False
                else:
                    self.fixed.setdefault(query, []).append(row)
                    continue
                reason = f"its demonstration '{name}' {problem}"
                self._drop(query, "bad demonstration", reason, fault=fault)


def near_duplicates(hashes: np.ndarray, banned: np.ndarray, distance: int) -> np.ndarray:
    """Which perceptual hashes differ from a banned one in at most `distance` bits."""
    near, banned = np.zeros(len(hashes), dtype=bool), np.unique(banned)
    step = max(1, (1 << 18) // max(len(banned), 1))
    for start in range(0, len(hashes), step):
        bits = np.bitwise_count(hashes[start : start + step, None] ^ banned)
        near[start : start + step] = (bits <= distance).any(axis=1)
    return near


def examine_excluded(entries: Sequence[str | SourceConfig], executor: Executor) -> Findings | None:
    """The images of the evaluation sets. Any that cannot be read is an error: it could leak."""
    if not entries:
        return None
    with closing(ImageList()) as images:
        for entry in entries:
            last = None
            try:
                for image in _images_in(entry):
                    last = images.add(image)
            except UserError as error:
                raise UserError(f"exclude: {error}") from None
            if last is None:
                path = entry if isinstance(entry, str) else entry.layout.path
                raise UserError(f"exclude: {path} has no images.")
        findings = examine(images, executor, perceptual=True)
    for problem in findings.problems.values():
        raise UserError(f"exclude: {problem}.")
    return findings


def _images_in(entry: str | SourceConfig) -> Iterator[ImageSource]:
    if not isinstance(entry, str):
        settings = entry.layout.model_dump(exclude={"path"}, exclude_unset=True)
        return Source(entry.layout.path, entry.kind, settings).images()
    if "://" in entry or is_built(entry):
        return (ImageSource(data=data) for data in Dataset(entry).all_image_bytes())
    return Source.resolve(entry).images()
