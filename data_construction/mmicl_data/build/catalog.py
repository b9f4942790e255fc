"""All rows of a build. Their text is on disk; memory holds a few numbers for each."""

import hashlib
import json
import re
from array import array
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from mmicl.episodes.records import Episode, Sample, Turn
from mmicl.io.config import suggest
from mmicl.io.errors import UserError
from mmicl.io.files import derive_seed
from mmicl.io.ledger import Ledger
from mmicl.io.text import one_form
from mmicl.layouts import Layout
from mmicl.layouts.rows import BadRow, Row
from mmicl.shards.format import SPLITS
from mmicl_data.build.ablations import disconnect
from mmicl_data.build.build_warnings import BuildWarnings
from mmicl_data.build.drops import Drops
from mmicl_data.build.images import ImageList
from mmicl_data.build.spool import Spool

ROW_TYPE = np.dtype(
    [(name, "<i8") for name in ("source", "split", "task", "id", "label", "group", "fixed")]
)


@dataclass(frozen=True)
class Catalog:
    """Row `i` has the images `image_numbers[starts[i]:starts[i + 1]]`."""

    sources: list[str]
    tasks: list[str]
    rows: np.ndarray
    """Of `ROW_TYPE`. Ids, labels and groups are 63-bit digests; no group is 0."""
    starts: np.ndarray
    image_numbers: np.ndarray
    images: ImageList
    texts: Spool
    places: Spool
    """Where each row is, and on a last line the ids of its demonstrations."""
    fingerprint: str
    unread: dict[str, list[str]]
    """What each source's reader left unread."""
    warnings: dict[str, BuildWarnings]

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def owners(self) -> np.ndarray:
        """The row of each entry of `image_numbers`."""
        return np.repeat(np.arange(len(self)), np.diff(self.starts))

    def images_of(self, row: int) -> list[int]:
        numbers: list[int] = self.image_numbers[self.starts[row] : self.starts[row + 1]].tolist()
        return numbers

    def sample(self, row: int) -> Sample:
        """A row's texts, without its images."""
        return Sample.from_dict(json.loads(self.texts[row]))

    def whole_episode(self, row: int) -> Episode | None:
        """The episode of a row whose source gives whole ones."""
        text = self.texts[row]
        return Episode.from_dict(json.loads(text)["episode"]) if b'"episode": {' in text else None

    def where(self, row: int) -> str:
        return self.places[row].rpartition(b"\n")[0].decode(errors="surrogatepass")

    def fixed_demonstrations(self, row: int) -> list[str]:
        return list(json.loads(self.places[row].rpartition(b"\n")[2]))

    def close(self) -> None:
        self.images.close()
        self.texts.close()
        self.places.close()


def read_sources(
    layouts: Mapping[str, Layout], tasks: Collection[str], drops: Drops, *, interconnected: bool
) -> Catalog:
    """Read every source once. Images are listed and must exist, but are not opened."""
    names, codes = list(layouts), {task: code for code, task in enumerate(tasks)}
    numbers, starts, mentions = array("q"), array("q", [0]), array("q")
    images = ImageList()
    texts = Spool()
    places = Spool()
    digest = hashlib.sha256()
    unread, warnings = {}, {name: BuildWarnings(layouts[name]) for name in names}
    for source, name in enumerate(names):
        ledger, is_empty = Ledger(), True
        if layouts[name].encoding and layouts[name].path.lower().endswith((".parquet", ".xlsx")):
            raise UserError(f"encoding= has no effect on {layouts[name].path}, which is Unicode.")
        for row in layouts[name].rows(ledger):
            is_empty = is_empty and isinstance(row, BadRow)
            if isinstance(row, BadRow):
                cause = "bad row" if row.fault else "left out"
                drops.add(name, row.where, cause, row.reason, fault=row.fault)
                continue
            if row.task not in codes:
                raise UserError(
                    f"There are no templates for the task '{row.task}'. {suggest(row.task, tasks)}"
                )
            cause = "bad row"
            try:
                row.check()
                row = row if interconnected else _disconnected(row)
                cause = "missing picture"
                mentions.extend([images.add(image) for image in row.pictures])
            except UserError as error:
                drops.add(name, row.where, cause, str(error))
                continue
            warnings[name].add(row)
            record = row.sample().to_dict()
            text = json.dumps(record).encode()
            texts.append(text)
            if record.pop("turns", None):  # The question says the same, and identifies the row.
                text = json.dumps(record).encode()
            fixed = json.dumps(row.demonstrations) if row.demonstrations else "[]"
            places.append(f"{row.where}\n{fixed}".encode(errors="surrogatepass"))
            starts.append(len(mentions))
            numbers.extend(_numbers(row, source, codes[row.task]))
            digest.update(
                text + repr((name, row.split, row.demonstrations, len(row.pictures))).encode()
            )
        if is_empty and (splits := layouts[name].splits):
            raise UserError(f"splits={','.join(splits)} matches no row of {layouts[name].path}.")
        unread[name] = ledger.unread()
    images.seal()
    arrays = (
        np.frombuffer(numbers, ROW_TYPE),
        np.frombuffer(starts, "i8"),
        np.frombuffer(mentions, "i8"),
    )
    return Catalog(
        names, list(tasks), *arrays, images, texts, places, digest.hexdigest(), unread, warnings
    )


def _disconnected(row: Row) -> Row:
    """The row without interconnected images, in its turns too. A clip is then mentioned once."""
    if (alone := disconnect(row)) is row:
        return row
    texts = (disconnect(replace(row, question=turn.text)).question for turn in row.turns)
    once = (re.sub(r"(\{image_[0-9]+\})(?:\{image_0\}|\1)+", r"\1", text) for text in texts)
    return replace(alone, turns=tuple(map(Turn, (turn.role for turn in row.turns), once)))


@lru_cache(maxsize=1024)
def _name_digest(name: str) -> int:
    return derive_seed(one_form(name))


def _numbers(row: Row, source: int, task: int) -> tuple[int, ...]:
    clip = next((image.path for image in row.pictures if image.frame), "")
    group = row.group or clip
    if group.startswith("conversation:"):  # Its number is of one source alone.
        group = f"{source}/{group}"
    return (
        source,
        SPLITS.index(row.split),
        task,
        derive_seed(source, one_form(row.id)),
        _name_digest(row.answers[0]),
        _name_digest(group) if group else 0,
        row.demonstrations is not None,
    )
