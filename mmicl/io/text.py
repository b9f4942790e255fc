"""Users' values and bytes as text. A file is Unicode, or else what the setting `encoding` says."""

import io
import json
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

from mmicl.io.errors import UserError, shorten

_LATIN = ("cp1252", "cp1250", "cp1254", "cp1257")
_OTHER_SCRIPTS = ("cp1251", "gb18030", "cp932", "cp949", "cp950", "cp1253", "cp1255", "cp1256")
_NOT_ASCII_WORD = re.compile(rb"[@-~]*+[\x80-\xff][@-\xff]*")
_LONGEST_LINE = 16 << 20


def encoding_of(stream: IO[bytes], given: str | None = None) -> str:
    """The encoding to read a file in. `given` holds only for a file that is not Unicode."""
    try:
        keeps_ascii = "a".encode(given or "utf-8") == b"a"
    except (LookupError, TypeError, ValueError):
        raise UserError(f"encoding={given} is unknown. Give a name such as cp1250.") from None
    encoding: str = json.detect_encoding(stream.read(4))
    stream.seek(0)
    if given and encoding == "utf-8":
        is_ascii = all(block.isascii() for block in _blocks(stream))
        stream.seek(0)
        if keeps_ascii if is_ascii else _first_bad_line(stream):
            encoding = given
        stream.seek(0)
    return encoding


def decode(data: bytes, where: object, encoding: str | None = None) -> str:
    """The text of a whole file."""
    stream = io.BytesIO(data)
    try:
        encoding = encoding_of(stream, encoding)
        return data.decode(encoding)
    except UnicodeError:
        raise unreadable(stream, where, encoding or "utf-8") from None


def unreadable(stream: IO[bytes], where: object, encoding: str) -> UserError:
    """The refusal of a file that is not in `encoding`, with the settings that would read it."""
    stream.seek(0)
    name = "UTF-8" if encoding.startswith("utf-8") else encoding
    number, line = _first_bad_line(stream) or (0, b"")
    if encoding.startswith(("utf-16", "utf-32")) or not number:
        return UserError(f"{where} is not valid {name}. Save it as UTF-8.")
    words = b" ".join(_NOT_ASCII_WORD.findall(line[:_LONGEST_LINE])[:5])
    # Only the order of the choices: a Latin word has plain letters beside its accented ones.
    is_latin = re.search(rb"[a-z]", words) is not None or len(words) == 1
    readings: dict[str, str] = {}
    for page in (*_LATIN, *_OTHER_SCRIPTS) if is_latin else (*_OTHER_SCRIPTS, *_LATIN):
        with suppress(UnicodeError):
            readings.setdefault(words.decode(page), page)
    choices = [f"encoding={page} for {shorten(text, 30)}" for text, page in readings.items()]
    return UserError(
        f"{where}, line {number} is not {name}. Save the file as UTF-8, or set "
        f"{', '.join(choices[:8]) or 'encoding=NAME'}"
    )


def _blocks(stream: IO[bytes]) -> Iterator[bytes]:
    """The rest of a file, cut at ends of lines."""
    return iter(lambda: stream.read(1 << 20) + stream.readline(), b"")


def _first_bad_line(stream: IO[bytes]) -> tuple[int, bytes] | None:
    """The number and bytes of the first line that is not UTF-8."""
    number = 1
    for block in _blocks(stream):
        try:
            block.decode()
        except UnicodeDecodeError as error:
            start = block.rfind(b"\n", 0, error.start) + 1
            return number + block.count(b"\n", 0, start), block[start:].partition(b"\n")[0]
        number += block.count(b"\n")
    return None


def text_of(value: Any) -> str:
    """One value as text. Only a true null is missing: `NA` and `None` are answers.

    A whole number has no decimals, since one missing cell turns a column of them into floats.
    """
    if isinstance(value, str):
        return str(value).strip()
    if isinstance(value, dict | list | bytes):
        raise UserError(f"expected text, got {shorten(value)}")
    if is_missing(value):
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    return str(value).removesuffix(".0") if hasattr(value, "is_integer") else str(value)


def is_missing(value: Any) -> bool:
    """Whether a value is None, or one of the NaN, NaT and NA that stand for an empty cell."""
    try:
        return value is None or bool(value != value)
    except TypeError:  # pandas' NA is neither equal nor unequal to itself.
        return True


def one_form(name: str) -> str:
    """A name in Unicode's composed form. macOS writes `é` as two characters, a keyboard as one."""
    return unicodedata.normalize("NFC", name)
