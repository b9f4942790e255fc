"""Accounting for a source: which of its files and fields a reader used, and which it left unread.

A source's `Opener` reports here, so a reader needs no code for it.
"""

import os
import re
from array import array
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from mmicl.io.errors import note, shorten

MAX_FILES_NAMED = 5
"""In one folder. Of more, the kinds are counted and the first of each is named."""

T = TypeVar("T")
note_once = cache(note)

_SYSTEM_FOLDERS = (
    r"\..*|__MACOSX.*|__pycache__|@eaDir|@__thumb|@Recycle|@Recently-Snapshot|#recycle|#snapshot"
    r"|\$RECYCLE\.BIN|RECYCLER|System Volume Information|lost\+found"
)
_JUNK = re.compile(
    rf"{_SYSTEM_FOLDERS}|~\$.*|Thumbs\.db|desktop\.ini|Icon\r"
    r"|(README|LICEN[CS]E)([._-].*)?(?<!png|jpg)",
    re.IGNORECASE | re.DOTALL,
)
_STORED = re.compile(r".*\.(parquet|arrow)|(state|dataset_dict|dataset_infos?)\.json")
_OURS = ".mmicl.json"


class _Fields:
    """The fields of one kind of record that held a value, and those that were looked at."""

    def __init__(self) -> None:
        self.filled: dict[Any, None] = {}
        self.read: set[Any] = set()
        self.inner: dict[Any, _Fields] = {}

    def watch(self, record: dict[Any, Any]) -> "_Watched":
        if not record.keys() <= self.filled.keys():
            self.filled |= {k: None for k, v in dict.items(record) if not _is_empty(v)}
        watched = _Watched(dict.items(record))
        watched.fields = self
        return watched

    def unread(self) -> Iterator[str]:
        yield from (str(name) for name in self.filled if name not in self.read)
        for name, fields in self.inner.items():
            yield from (f"{name}.{inner}" for inner in fields.unread())


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


class _Watched(dict[Any, Any]):
    """A record that remembers which of its fields are taken, at any depth."""

    __slots__ = ("fields",)
    fields: _Fields

    def __getitem__(self, key: Any) -> Any:
        value = dict.__getitem__(self, key)
        self.fields.read.add(key)
        if type(value) is str:
            return value
        if type(value) is list and value and type(value[0]) is dict:
            return [self._inner(key, item) for item in value]
        return self._inner(key, value) if type(value) is dict else value

    def _inner(self, key: Any, value: Any) -> Any:
        if type(value) is not dict or value.keys() == {"bytes", "path"}:  # An embedded file.
            return value
        if key not in self.fields.inner:
            self.fields.inner[key] = _Fields()
        return self.fields.inner[key].watch(value)

    def get(self, key: Any, default: Any = None, /) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def pop(self, key: Any, *default: Any) -> Any:
        self.fields.read.add(key)
        return dict.pop(self, key, *default)

    def items(self) -> Any:
        self.fields.read.update(self)
        return dict.items(self)

    def values(self) -> Any:
        self.fields.read.update(self)
        return dict.values(self)

    def __iter__(self) -> Iterator[Any]:
        """Makes `dict(record)` and `**record` take each field through `__getitem__`."""
        return dict.__iter__(self)

    def __or__(self, other: Any) -> Any:
        merged = _Watched([*dict.items(self), *other.items()])
        merged.fields = self.fields
        return merged


class Ledger:
    """What one reading of one source used."""

    def __init__(self) -> None:
        self._files = array("q")
        self._fields: dict[str, _Fields] = {}
        self._parts: dict[str, None] = {}

    def use(self, path: str | Path) -> None:
        """Record that a file is read."""
        self._files.append(hash(os.path.abspath(path)))  # noqa: PTH100 - once for each image

    def leave_unread(self, part: str) -> None:
        """Record something unread that is neither a file nor a field, such as a sheet."""
        self._parts[part] = None

    def watch(self, record: T, kind: str = "") -> T:
        """The record, with its fields accounted for together with those of others of its kind."""
        if not isinstance(record, dict):
            return record
        if kind not in self._fields:
            self._fields[kind] = _Fields()
        return self._fields[kind].watch(record)  # type: ignore[return-value]

    def watch_by_shape(self, record: T) -> T:
        """As `watch`, for records whose fields' meaning depends on which of them are filled."""
        if not isinstance(record, dict):
            return record
        shape = sorted(str(name) for name, value in record.items() if not _is_empty(value))
        return self.watch(record, repr(shape))

    def check_folder(self, root: Path) -> None:
        """Record every file and empty folder under `root` that was not used and is not junk."""
        used, base = np.sort(np.frombuffer(self._files, "i8")), os.path.abspath(root)  # noqa: PTH100

        def unused(folder: str, names: list[str]) -> list[str]:
            hashes = np.array([hash(f"{folder}/{name}".rstrip("/")) for name in names], "i8")
            are_used = np.searchsorted(used, hashes, "right") > np.searchsorted(used, hashes)
            return [name for name, is_used in zip(names, are_used, strict=True) if not is_used]

        left, stored_used = [], False
        for folder, has_subfolders, names in _walk(base):
            left.append((folder, rest := unused(folder, names), not names and not has_subfolders))
            stored_used |= any(map(_STORED.fullmatch, set(names).difference(rest)))
        # Rows placed in the folder as a whole come from a library, which opens the files itself.
        by_library = not stored_used and not unused(base, [""])
        for folder, names, is_empty in left:
            prefix = f"{folder}/"[len(base) + 1 :]
            if prefix and is_empty:
                self._parts[f"the empty folder {prefix}"] = None
            names = [name for name in names if not (by_library and _STORED.fullmatch(name))]
            self._parts |= dict.fromkeys(_describe(folder, prefix, names))

    def unread(self) -> list[str]:
        """A phrase for each field, file, folder or other part that was left unread."""
        names = dict.fromkeys(name for fields in self._fields.values() for name in fields.unread())
        return [*(f"the field {shorten(name, 100)}" for name in names), *self._parts]

    def tell(self, source: object) -> None:
        """Name what was left unread, once in a process."""
        if unread := self.unread():
            note_once(f"Not read in {source}: {listed(unread)}.")


class _NoLedger(Ledger):
    def use(self, path: str | Path) -> None:
        pass

    def leave_unread(self, part: str) -> None:
        pass

    def watch(self, record: T, kind: str = "") -> T:
        return record


NO_LEDGER: Ledger = _NoLedger()
"""For a reading that nobody keeps account of, such as a look at a file to see what it is."""


def _walk(root: str) -> Iterator[tuple[str, bool, list[str]]]:
    """Each folder once, whether it has subfolders, and its files. Our own outputs are skipped."""
    seen = set()
    for folder, subfolders, files in os.walk(root, followlinks=True):
        real = os.path.realpath(folder)
        if real in seen or (_OURS in files and folder != root):
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(name for name in subfolders if not _JUNK.fullmatch(name))
        yield folder, bool(subfolders), sorted(name for name in files if not _JUNK.fullmatch(name))


def _describe(folder: str, prefix: str, names: list[str]) -> Iterator[str]:
    kinds: dict[str, list[str]] = {}
    for name in names:
        kinds.setdefault(Path(name).suffix.lower(), []).append(name)
    for alike in kinds.values():
        if len(alike) > MAX_FILES_NAMED:
            yield f"{len(alike):,} files like {prefix}{alike[0]}"
        else:
            for name in alike:
                yield f"the {'file' if Path(folder, name).exists() else 'dead link'} {prefix}{name}"


def is_junk(name: str) -> bool:
    """Whether a file of this name is known to hold no data."""
    return bool(_JUNK.fullmatch(name))


def is_system_folder(name: str) -> bool:
    """Whether a folder of this name is hidden, or holds a system's thumbnails or deleted files."""
    return bool(re.fullmatch(_SYSTEM_FOLDERS, name, re.IGNORECASE | re.DOTALL))


def ignore(record: Any, names: Iterable[str]) -> None:
    """Record that these fields of a record are known to mean nothing to a reader."""
    if isinstance(record, _Watched):
        record.fields.read.update(names)


def listed(parts: list[str], most: int = 20) -> str:
    """The first unread parts as one phrase."""
    rest = f", and {len(parts) - most:,} more" if len(parts) > most else ""
    return ", ".join(parts[:most]) + rest
