"""Records kept in a temporary file, so that memory holds only their offsets."""

import json
import os
import tempfile
from array import array
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from mmicl.io.files import cache_root, note_unusable_cache, writing


class Spool:
    """The file has no name, so it is gone however the process ends."""

    def __init__(self) -> None:
        self._where = f"A temporary file in {cache_root()} (MMICL_CACHE moves it)"
        try:
            with writing(cache_root()):
                cache_root().mkdir(parents=True, exist_ok=True)
                self._file = tempfile.TemporaryFile(dir=cache_root())  # noqa: SIM115
        except OSError as error:
            note_unusable_cache(error)
            self._where = f"A temporary file in {tempfile.gettempdir()} (TMPDIR moves it)"
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._ends = array("q", [0])
        self._flushed = True

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __iter__(self) -> Iterator[bytes]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> bytes:
        if not self._flushed:
            with writing(self._where):
                self._file.flush()
            self._flushed = True
        start = self._ends[index]
        return os.pread(self._file.fileno(), self._ends[index + 1] - start, start)

    def append(self, data: bytes) -> int:
        try:
            self._file.write(data)
        except OSError:
            with writing(self._where):  # Entering it for every row would slow a build.
                raise
        self._ends.append(self._ends[-1] + len(data))
        self._flushed = False
        return len(self._ends) - 2

    def append_json(self, value: Any) -> int:
        return self.append(json.dumps(value).encode())

    def close(self) -> None:
        with suppress(OSError):  # Closing flushes, and nothing will read those bytes.
            self._file.close()
