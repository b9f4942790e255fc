"""Work that is saved as it comes: JSON Lines, each with a checksum of its entry."""

import json
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from mmicl.io.errors import note
from mmicl.io.files import append_bytes, to_json_lines


def _checksum(entry: Any) -> int:
    return zlib.crc32(json.dumps(entry).encode())


def entry_lines(entries: Iterable[Any]) -> bytes:
    return to_json_lines({"entry": entry, "crc32": _checksum(entry)} for entry in entries)


def append_entries(path: Path, entries: Iterable[Any]) -> None:
    append_bytes(path, entry_lines(entries))


def _lines(path: Path) -> Iterator[bytes]:
    with path.open("rb") as stream:
        yield from stream


def read_entries(path: Path) -> Iterator[Any]:
    """The entries that are whole. A bare list is an entry that was saved without a checksum."""
    damaged = 0
    for line in _lines(path):
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if isinstance(record, list):
            yield record
        elif isinstance(record, dict) and record.get("crc32") == _checksum(record.get("entry")):
            yield record["entry"]
        elif line.endswith(b"\n") and not (isinstance(record, dict) and "format" in record):
            damaged += 1  # It is no heading, nor the last line of an interrupted run.
    if damaged:
        note(f"{path} has {damaged:,} damaged lines. Their work is done again.")
