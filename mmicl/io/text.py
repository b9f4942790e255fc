"""Users' values and bytes as text. `chardet` guesses an encoding, and `encoding` settles it."""

import io
import json
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import islice
from typing import IO, Any

import chardet

from mmicl.errors import UserError, shorten
from mmicl.io.ledger import note_once

WESTERN = "Windows-1252"
ADVICE = "Save it as UTF-8, or set encoding=…"
_UNICODE = ("utf-8", "utf-8-sig", "utf-16")
# These are never read unasked. They are candidates so that such text does not pass for Western.
_OTHERS = ("cp1250", "cp1251", "cp1253", "cp1255", "cp1256", "cp874", "cp932", "cp949", "gb18030")
_WESTERN_ODDS = 2.5  # A word or two, such as "zèbre", fit several code pages about equally.
_WORD = re.compile(rb"[@-\xff]+")
_SAMPLED_LINES = 10_000
_LONGEST_LINE = 16 << 20
_GIVEN: ContextVar[str | None] = ContextVar("encoding", default=None)


@contextmanager
def assuming(encoding: str | None) -> Iterator[None]:
    """Within this, text that is not Unicode is read in this encoding, if one is given."""
    try:
        "".encode(encoding or "utf-8")
    except (LookupError, TypeError, ValueError):
        raise UserError(f"encoding={encoding} is unknown. Give a name such as cp1250.") from None
    token = _GIVEN.set(encoding or _GIVEN.get())
    try:
        yield
    finally:
        _GIVEN.reset(token)


def table_encoding(stream: IO[bytes], where: object) -> str:
    """Unicode, or the given encoding, or Excel's Western one. Any other is a `UserError`."""
    words, given = _words(stream), _GIVEN.get()
    if not words:
        return given or "utf-8-sig"
    found = _likeliest(words)
    if found.lower() in _UNICODE:
        return "utf-16" if found.lower() == "utf-16" else "utf-8-sig"
    if given:
        return given
    likely, western = (b" ".join(words).decode(name, "replace") for name in (found, WESTERN))
    if likely != western:
        raise UserError(
            f"{where} is not Unicode. As {found} it holds {shorten(likely)}, and as {WESTERN}, "
            f"{shorten(western)}. {ADVICE}, such as encoding={found}."
        )
    note_once(
        f"{where} is not UTF-8: reading it as {WESTERN}, so that it holds {shorten(western)}. "
        "If that is wrong, set encoding=…"
    )
    return WESTERN


def unicode_encoding(stream: IO[bytes], where: object) -> str:
    """For JSON and captions, which Excel does not write: Unicode, or the given encoding."""
    found = table_encoding(stream, where) if _GIVEN.get() else json.detect_encoding(stream.read(4))
    stream.seek(0)
    return found


def decode(data: bytes, where: object) -> str:
    """The text of a whole JSON file or caption."""
    encoding = unicode_encoding(io.BytesIO(data), where)
    try:
        return data.decode(encoding)
    except UnicodeError as error:
        raise unreadable(where, encoding, error) from None


def unreadable(where: object, encoding: str, error: Exception) -> UserError:
    name = "UTF-8" if encoding.startswith("utf-8") else encoding
    return UserError(f"{where} is not {name}: {error}. {ADVICE}")


def _likeliest(words: list[bytes]) -> str:
    """What `chardet` finds. A lone letter, such as French "à", is a word in most code pages."""
    if not (sample := b"".join(word + b" " for word in words if len(word) > 1)):
        return WESTERN
    guesses = chardet.detect_all(
        sample, ignore_threshold=True, include_encodings=(*_UNICODE, WESTERN, *_OTHERS)
    )
    best = max(guesses, key=lambda g: g["confidence"] * _WESTERN_ODDS ** (g["encoding"] == WESTERN))
    return best["encoding"] or "utf-8"


def _words(stream: IO[bytes]) -> list[bytes]:
    """The words that are not ASCII. Only they tell encodings apart, and paths would drown them."""
    blocks = iter(lambda: stream.read(1 << 20) + stream.readline(_LONGEST_LINE), b"")
    lines = (line for block in blocks if not block.isascii() for line in block.splitlines())
    sampled = islice((line for line in lines if not line.isascii()), _SAMPLED_LINES)
    words = dict.fromkeys(word for line in sampled for word in _WORD.findall(line))
    return [word for word in words if not word.isascii()]


def text_of(value: Any) -> str:
    """One value as text. Only a true null is missing: `NA` and `None` are answers."""
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, dict | list | bytes):
        raise UserError(f"expected text, got {shorten(value)}")
    if value is None or value != value:  # NaN is how some writers store an empty cell.
        return ""
    return str(value).lower() if isinstance(value, bool) else str(value)


def one_form(name: str) -> str:
    """A name in Unicode's composed form. macOS writes `é` as two characters, a keyboard as one."""
    return unicodedata.normalize("NFC", name)
