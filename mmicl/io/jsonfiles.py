"""Reading JSON and JSON Lines within stated limits, with errors that name the place."""

import codecs
import gzip
import io
import json
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

import ijson
import numpy as np

from mmicl.io.errors import UserError, first_line
from mmicl.io.text import decode, encoding_of, unreadable

MAX_DEPTH = 32
MAX_LINE_BYTES = 256 << 20
MAX_WHOLE_BYTES = 512 << 20

_DEPTH_CHANGE = np.array([{"[": 1, "{": 1, "]": -1, "}": -1}.get(chr(n), 0) for n in range(256)])
"""For each byte outside a string."""


class Number(str):
    """A JSON number, as it was written."""

    __slots__ = ()


def _each_key_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        counts = Counter(key for key, _ in pairs)
        raise ValueError(f"the key '{counts.most_common(1)[0][0]}' is given twice")
    return record


_TYPED = json.JSONDecoder(object_pairs_hook=_each_key_once)
_AS_TEXT = json.JSONDecoder(
    object_pairs_hook=_each_key_once,
    parse_int=Number,
    parse_float=Number,
    parse_constant=lambda name: None if name == "NaN" else Number(name),
)


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Open a file, or what a `.gz` holds."""
    if not path.is_file():
        raise UserError(f"The file {path} does not exist.")
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as stream:
            yield cast(IO[bytes], stream)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is damaged: {error}") from None


def parse_json(text: str, where: object, *, numbers_as_text: bool = False) -> Any:
    """Parse one document. With `numbers_as_text`, `3.10` stays as it was written."""
    if text.count("[") + text.count("{") > MAX_DEPTH:
        _DepthGuard(where).check(text.encode(errors="surrogatepass"))
    try:
        return (_AS_TEXT if numbers_as_text else _TYPED).decode(text)
    except ValueError as error:
        raise UserError(f"{where} is not valid JSON: {error}.") from None


def read_text(path: Path, encoding: str | None = None) -> str:
    with open_bytes(path) as stream:
        data = stream.read(MAX_WHOLE_BYTES + 1)
    if len(data) > MAX_WHOLE_BYTES:
        advice = " Save it as JSON Lines." if ".json" in path.suffixes else ""
        raise UserError(f"{path} is larger than {MAX_WHOLE_BYTES >> 20} MB.{advice}")
    return decode(data, path, encoding)


def read_json(path: Path, *, numbers_as_text: bool = False, encoding: str | None = None) -> Any:
    """A whole file. Use `json_items` or `json_lines` for large ones."""
    return parse_json(read_text(path, encoding), path, numbers_as_text=numbers_as_text)


def json_lines(path: Path, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """The number and text of each line that is not blank."""
    with open_bytes(path) as stream:
        encoding = encoding_of(stream, encoding)
        lines = io.TextIOWrapper(stream, encoding)
        number = 0
        try:
            while line := lines.readline(MAX_LINE_BYTES + 1):
                number += 1
                if len(line) > MAX_LINE_BYTES:
                    raise UserError(
                        f"{path}, line {number} is over {MAX_LINE_BYTES >> 20} MB long."
                    )
                if line.strip():
                    yield number, line
        except UnicodeError:
            raise unreadable(stream, path, encoding) from None


def json_items(
    path: Path, key: str = "", *, pairs: bool = False, encoding: str | None = None
) -> Iterator[Any]:
    """Stream the list at a dotted key of a large file; with `pairs`, the object's entries."""
    with open_bytes(path) as stream:
        encoding = encoding_of(stream, encoding)
        # The parser takes UTF-8 without a byte order mark.
        recoded = stream if encoding == "utf-8" else codecs.EncodedFile(stream, "utf-8", encoding)
        checked = _GuardedStream(recoded, _DepthGuard(path))
        try:
            if pairs:
                yield from ijson.kvitems(checked, key, use_float=True)
            else:
                yield from ijson.items(checked, f"{key}.item".lstrip("."), use_float=True)
        except (ijson.JSONError, UnicodeError) as error:
            cause = first_line(error)
            if isinstance(error, UnicodeError) or "UTF8" in cause:
                raise unreadable(stream, path, encoding) from None
            raise UserError(f"{path} is not valid JSON: {cause}") from None


def json_start(path: Path) -> str:
    """The first text of a JSON file, to see what it holds."""
    with open_bytes(path) as stream:
        encoding = json.detect_encoding(stream.read(4))
        stream.seek(0)
        return stream.read(1 << 16).decode(encoding, "replace").lstrip()


class _DepthGuard:
    """Refuses deep nesting before a parser sees it: ijson's memory grows with the depth squared."""

    def __init__(self, where: object) -> None:
        self._where, self._depth, self._in_string, self._open_escape = where, 0, False, b""

    def check(self, data: bytes) -> None:
        """Take the document's next bytes."""
        unescaped = (self._open_escape + data).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._open_escape = b"\\" if unescaped.endswith(b"\\") else b""
        parts = unescaped.split(b'"')
        outside_strings = b"".join(parts[1::2] if self._in_string else parts[::2])
        if unescaped.count(b'"') % 2:
            self._in_string = not self._in_string
        depths = self._depth + np.cumsum(_DEPTH_CHANGE[np.frombuffer(outside_strings, np.uint8)])
        if depths.max(initial=0) > MAX_DEPTH:
            raise UserError(f"{self._where} is nested more than {MAX_DEPTH} levels deep.")
        if len(depths):
            self._depth = int(depths[-1])


@dataclass(frozen=True)
class _GuardedStream:
    stream: IO[bytes]
    guard: _DepthGuard

    def read(self, size: int) -> bytes:
        data = self.stream.read(size) if size else b""
        self.guard.check(data)
        return data
