"""What rows share, by pixels or by group, and which rows would carry it from a split to another."""

from collections.abc import Iterator, Sequence

import numpy as np

from mmicl.episodes.selection import Guard
from mmicl.io.files import derive_seed
from mmicl_data.build.catalog import Catalog
from mmicl_data.build.images import Findings


def make_guard(catalog: Catalog, findings: Findings) -> Guard:
    """A row's keys: a negative one for the pixels of each image in turn, and then its group."""
    grouped = np.flatnonzero(catalog.rows["group"])
    owners = np.concatenate([catalog.owners, grouped])
    images = -1 - findings.originals[catalog.image_numbers]
    keys = np.concatenate([images, catalog.rows["group"][grouped]])
    starts = np.concatenate([[0], np.cumsum(np.bincount(owners, minlength=len(catalog)))])
    return Guard(starts, keys[np.argsort(owners, kind="stable")])


def split_guard(catalog: Catalog, guard: Guard, by_row: Sequence[bool]) -> Guard:
    """The keys that keep splits apart. In a source `by_row`, a row's images count as one."""
    keys, counts = guard.keys.copy(), np.diff(catalog.starts)
    for row in np.flatnonzero(np.array(by_row)[catalog.rows["source"]] & (counts > 1)):
        images = keys[guard.starts[row] : guard.starts[row] + counts[row]]
        images[:] = -1 - derive_seed(sorted(images.tolist()))
    return Guard(guard.starts, keys)


def leaking_rows(
    catalog: Catalog, guard: Guard, splits: np.ndarray, held_out: int
) -> Iterator[tuple[int, int, str]]:
    """Each row of an earlier split that shares something with a query of the split `held_out`.

    With it come that query's row, and the word for what they share. An unused row's split is -1.
    """
    owners = np.repeat(np.arange(len(splits)), np.diff(guard.starts))
    if not (asked := splits[owners] == held_out).any():
        return
    of_query = np.ones(len(owners), dtype=bool)
    for row in np.flatnonzero((splits > 0) & (np.diff(catalog.starts) > 1)).tolist():
        of_query[guard.starts[row] + np.array(_demonstrated(catalog, row), int)] = False
    keys, first = np.unique(guard.keys[asked & of_query], return_index=True)
    queries = owners[asked & of_query][first]
    earlier = (splits[owners] >= 0) & (splits[owners] < held_out)
    for entry in np.flatnonzero(earlier & of_query & np.isin(guard.keys, keys)):
        key = guard.keys[entry]
        shared = "an image" if key < 0 else "its group"
        yield int(owners[entry]), int(queries[np.searchsorted(keys, key)]), shared


def _demonstrated(catalog: Catalog, row: int) -> list[int]:
    """The places, among a row's images, of those that only its own demonstrations show.

    A held-out episode's demonstrations are training rows by design, and an export keeps them.
    """
    count = len(catalog.images_of(row))
    if episode := catalog.whole_episode(row):
        return list(range(len(episode.query.images), count))
    sample = catalog.sample(row)
    if sample.links == "placed":  # A finished prompt does not say where its query starts.
        return list(range(count - 1))
    answered = [n for n, turn in enumerate(sample.turns) if turn.role == "assistant"]
    last_turns = sample.turns[answered[-1] + 1 :] if answered else ()
    asked = {p for turn in last_turns for p in sample.pieces(turn.text) if isinstance(p, int)}
    return [place for place in range(count) if place not in asked] if asked else []
