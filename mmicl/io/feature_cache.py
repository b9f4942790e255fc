"""The folder of cached image features, with one budget for every process that uses it."""

import json
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

import filelock

from mmicl.io.errors import note
from mmicl.io.files import (
    LOCK,
    cache_root,
    note_unusable_cache,
    read_cache,
    to_json,
    write_bytes,
    writing,
)

DEFAULT_BUDGET = 50e9
_ENTRIES = "v1"
_LEDGER = "usage.json"
_MOST_LEFT_FREE = 10e9
_LOCK_SECONDS = 60
_FILE_CLOCK_LAG = 0.02


class Entry(NamedTuple):
    last_used: float
    size: int
    group: str
    path: str


@dataclass
class Ledger:
    """Spares each writer a look at every file."""

    version: int = 1
    budget: float = DEFAULT_BUDGET
    used: int | None = None
    """Bytes. It is too high after files were deleted by hand, until they are counted again."""
    titles: dict[str, str] = field(default_factory=dict)
    """What each group of entries holds."""


class FeatureCache:
    """Each entry is a file, in a group such as one encoder's features.

    When the budget is reached, the entries that were used longest ago make room. Those used since
    this object was made never do: a run that goes round more data than fits would otherwise evict
    each entry just before it needs it again. It keeps a part, and computes the rest.
    """

    def __init__(self, folder: Path | None = None, budget: float | None = None) -> None:
        """`budget` is in bytes. Default: the folder's own."""
        self.folder = folder or cache_root() / "features"
        self.budget = self.ledger().budget if budget is None else budget
        self._began = time.time() - _FILE_CLOCK_LAG
        self._stale: list[Entry] | None = None
        """What may be evicted, the oldest last."""
        self._closed = False

    def read(self, group: str, key: str) -> bytes | None:
        path = self._path(group, key)
        if data := read_cache(path):
            with suppress(OSError):
                os.utime(path)
        return data

    def write(self, group: str, title: str, entries: Mapping[str, bytes], *, spare: bool) -> None:
        """Keep as many as there is room for. `spare` ones may only fill half of the budget."""
        if self._closed or not self.budget:
            return
        try:
            sizes = [len(data) for data in entries.values()]
            count = self._reserve(sizes, {group: title}, spare)
            for key, data in list(entries.items())[:count]:
                write_bytes(self._path(group, key), data, durable=False)
        except OSError as error:  # A lock that is never released is one too.
            self._closed = True
            note_unusable_cache(error)

    def ledger(self) -> Ledger:
        with suppress(ValueError, TypeError):
            ledger = Ledger(**json.loads(read_cache(self.folder / _LEDGER) or b""))
            if ledger.budget >= 0 and (ledger.used or 0) >= 0:
                return ledger
        return Ledger()

    def entries(self) -> Iterator[Entry]:
        for group in (self.folder / _ENTRIES).glob("*/"):
            for path in group.glob("??/*"):
                with suppress(FileNotFoundError):
                    status = path.stat()
                    yield Entry(status.st_mtime, status.st_size, group.name, str(path))

    def set_budget(self, budget: float) -> None:
        with self._changing() as ledger:
            self.budget = ledger.budget = budget

    def prune(self, size: float, unused_since: float = 0) -> int:
        """Evict down to `size` bytes, and all not used since a time. Returns the bytes freed."""
        entries = self._count()
        used = before = sum(entry.size for entry in entries)
        while entries and (used > size or entries[-1].last_used < unused_since):
            Path((entry := entries.pop()).path).unlink(missing_ok=True)
            used -= entry.size
        with self._changing() as ledger:
            ledger.used = max(0, (ledger.used or 0) - before + used)
        return before - used

    def _path(self, group: str, key: str) -> Path:
        return self.folder.joinpath(_ENTRIES, group, key[:2], f"{key}.safetensors")

    @contextmanager
    def _changing(self) -> Iterator[Ledger]:
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(self.folder / LOCK, timeout=_LOCK_SECONDS):
                yield (ledger := self.ledger())
                write_bytes(self.folder / _LEDGER, to_json(asdict(ledger)), durable=False)

    def _count(self) -> list[Entry]:
        """Every entry, the oldest last. This can take long, so others go on writing meanwhile.

        What they have reserved and not yet written is missed, and may pass the budget by so much.
        """
        before, entries = self.ledger().used, sorted(self.entries(), reverse=True)
        with self._changing() as ledger:
            meanwhile = 0 if before is None else (ledger.used or 0) - before
            if before is not None or ledger.used is None:
                ledger.used = max(0, sum(entry.size for entry in entries) + meanwhile)
        return entries

    def _reserve(self, sizes: list[int], titles: dict[str, str], spare: bool) -> int:
        """Enter files of these sizes in the ledger, as far as they fit. Returns how many do."""
        used = self.ledger().used
        full = not spare and (used or 0) + sum(sizes) > self.budget
        if used is None or (full and self._stale is None):
            entries = self._count()
            self._stale = entries if full else None
        with self._changing() as ledger:
            used, disk = ledger.used or 0, shutil.disk_usage(self.folder)
            if disk.free - sum(sizes) < min(disk.total / 20, _MOST_LEFT_FREE):
                self._close(f"The disk of {self.folder} has only {disk.free / 1e9:.1f} GB free")
                return 0
            # Another process may have a larger budget. Its entries go only to make way for ours.
            limit, count = self.budget / 2 if spare else max(self.budget, used), 0
            for size in sizes:
                while not spare and used + size > limit and self._stale:
                    used -= self._evict(self._stale.pop())
                if used + size > limit:
                    break
                used, count = used + size, count + 1
            ledger.used, ledger.titles = used, ledger.titles | titles
        if count < len(sizes) and not spare and self._stale is not None:
            self._close(f"{self.folder} has reached its budget of {self.budget / 1e9:g} GB")
        return count

    def _evict(self, entry: Entry) -> int:
        """Delete an entry, unless it has been used meanwhile. Returns the bytes freed."""
        with suppress(FileNotFoundError):
            if (path := Path(entry.path)).stat().st_mtime < self._began:
                path.unlink()
                return entry.size
        return 0

    def _close(self, reason: str) -> None:
        self._closed = True
        note(
            f"{reason}. The cached features are used, and other images are encoded each time. "
            "mmicl cache shows the cache, and changes its budget."
        )
