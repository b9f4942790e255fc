"""What a reader yields: an annotated item whose pictures have not been opened yet."""

import os
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

from mmicl.episodes.records import ImageRef, Links, Sample, Turn
from mmicl.errors import UserError, shorten
from mmicl.io.images import IMAGE_SUFFIXES
from mmicl.io.ledger import watch

MAX_TEXT_CHARACTERS = 100_000
MAX_LIST_ITEMS = 1000
MAX_IMAGES = 64
DEFAULT_FRAMES = 8

T = TypeVar("T")
FloatBox = tuple[float, float, float, float]


@dataclass(frozen=True, slots=True)
class Picture:
    """A file or embedded bytes; optionally a box cut from it, or one frame of it."""

    path: str = ""
    data: bytes | None = None
    box: FloatBox | None = None
    """Left, top, right, bottom, in pixels."""
    frame: tuple[int, int] | None = None
    """Frame `i` of `n`, counted from 0, spread evenly over a video."""
    name: str = field(default="", compare=False)
    """What the text calls a crop when it is not shown, such as "person"."""

    @classmethod
    def at(cls, folder: Path | str, written: object) -> "Picture":
        """A path as a table gives it: relative to a folder, perhaps written on Windows."""
        return cls(find_file(str(folder), text_of(written)))

    def crop(self, box: Sequence[Any], name: str = "region", *, xywh: bool = False) -> "Picture":
        left, top, right, bottom = (float(value) for value in box[:4])
        if xywh:
            right, bottom = left + right, top + bottom
        return Picture(self.path, self.data, (left, top, right, bottom), name=name)

    def frames(self, count: int = DEFAULT_FRAMES) -> tuple["Picture", ...]:
        return tuple(Picture(self.path, self.data, frame=(i, count)) for i in range(count))


@dataclass(frozen=True, slots=True)
class Row:
    where: str
    """The file and row, for messages."""
    id: str
    task: str
    pictures: tuple[Picture, ...]
    answers: tuple[str, ...]
    question: str = ""
    options: tuple[str, ...] = ()
    category: str = ""
    group: str = ""
    """The photo or video it came from, where the pictures' content does not say it all."""
    split: str = "train"
    links: Links = "none"
    demonstrations: tuple[str, ...] | None = None
    """Ids of its demonstrations, where the source fixes them."""
    turns: tuple[Turn, ...] = ()
    """A conversation up to its answer. `question` holds the same as flat text."""

    def sample(self, images: Iterable[ImageRef] = ()) -> Sample:
        texts = self.question, self.answers, self.options, self.category, self.group
        return Sample(self.id, self.task, tuple(images), *texts, self.links, self.turns)

    def check(self) -> None:
        """Raise `UserError` if this row cannot be used."""
        if not self.answers or not self.answers[0].strip():
            raise UserError("it has no answer")
        if not self.pictures and not self.question:
            raise UserError("it has neither a picture nor a question")
        if len(self.pictures) > MAX_IMAGES:
            raise UserError(f"it has more than {MAX_IMAGES} pictures")
        if max(len(self.answers), len(self.options)) > MAX_LIST_ITEMS:
            raise UserError(f"it has more than {MAX_LIST_ITEMS} answers or options")
        texts = (self.question, *self.answers, *self.options)
        whole = "".join((self.id, self.category, self.group, *texts))
        if len(whole) > MAX_TEXT_CHARACTERS:
            raise UserError(f"its text is longer than {MAX_TEXT_CHARACTERS:,} characters")
        try:
            whole.encode()
        except UnicodeError:
            raise UserError("its text is not valid Unicode") from None
        if self.links != "none":
            sample = self.sample()
            for piece in (piece for text in texts for piece in sample.pieces(text)):
                if isinstance(piece, int) and piece >= len(self.pictures):
                    count = len(self.pictures)
                    raise UserError(f"it refers to {{image_{piece}}} but has {count} pictures")


@dataclass(frozen=True, slots=True)
class BadRow:
    """A row that is not used. `fault` is false where the source leaves it out by design."""

    where: str
    reason: str
    fault: bool = True


class LeftOut(Exception):
    """Raised by a reader for a sound record that it does not use, with the reason."""


def convert(
    records: Iterable[tuple[str, T]], read: Callable[[str, T], Iterable[Row]]
) -> Iterator[Row | BadRow]:
    """Turn records into rows. A record that fails becomes a `BadRow`, never a crash or a gap."""
    for where, record in records:
        try:
            if isinstance(record, UserError):
                raise record
            rows = list(read(where, watch(record) if type(record) is dict else record))
        except LeftOut as reason:
            yield BadRow(where, str(reason), fault=False)
        except UserError as error:
            yield BadRow(where, str(error))
        except KeyError as error:
            yield BadRow(where, f"it has no {error}")
        except (TypeError, ValueError, IndexError, AttributeError, OverflowError) as error:
            yield BadRow(where, f"it does not have the expected layout ({error!s:.100})")
        else:
            yield from rows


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


def find_file(folder: str, written: str) -> str:
    """Where a written path leads, or would lead if the file were there.

    Backslashes and letter case are read as Windows reads them, Unicode forms of a name are one
    name, and an image's suffix may be left off.
    """
    if "://" in written:
        if not written.startswith("file://"):
            raise UserError(
                f"{shorten(written)} is a URL, and is not fetched. Download the images first, or, "
                "for a table or chats, set download=true"
            )
        written = unquote(written.removeprefix("file://"))
    path = os.path.join(folder, written)  # noqa: PTH118 - pathlib is several times slower here
    if os.path.exists(path):  # noqa: PTH110
        return path
    parts = Path(written.replace("\\", "/")).parts
    # A path from another machine, such as C:\Users\x\set\img\1.jpg, ends in the part that moved.
    foreign = written[1:3] in (":\\", ":/") or written.startswith("\\\\")
    for start in range(1, len(parts)) if foreign else [0]:
        found = Path(folder)
        for part in parts[start:]:
            found /= _entry(found, part)
        if os.path.exists(found):  # noqa: PTH110 - Path.exists raises for a name that is too long
            return str(found)
    return path


def _entry(folder: Path, written: str) -> str:
    """The one name in a folder that is the written one, or else the written one."""
    try:
        names, stems = _list_folder(folder, folder.stat().st_mtime_ns)
    except (OSError, ValueError):
        return written
    key = one_form(written).lower()
    found = names.get(key) or stems.get(key, [])
    found = [n for n in found if one_form(n).startswith(one_form(written))] or found
    if len(found) > 1 and key not in names:
        raise UserError(f"{shorten(written)} could be {' or '.join(found)}. Add its suffix")
    return found[0] if len(found) == 1 else written


@lru_cache(maxsize=64)
def _list_folder(folder: Path, _modified: int) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    """A folder's names by their lower case, and its images' names by that without the suffix."""
    names: dict[str, list[str]] = {}
    stems: dict[str, list[str]] = {}
    for name in sorted(os.listdir(folder)):  # noqa: PTH208
        key = one_form(name).lower()
        names.setdefault(key, []).append(name)
        stem, dot, suffix = key.rpartition(".")
        if dot + suffix in IMAGE_SUFFIXES:
            stems.setdefault(stem, []).append(name)
    return names, stems
