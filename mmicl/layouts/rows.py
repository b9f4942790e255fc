"""What a reader yields: an annotated item whose images have not been opened yet."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

from mmicl.episodes.records import ImageRef, Links, Sample, Turn
from mmicl.io.errors import UserError
from mmicl.io.images.sources import ImageSource

MAX_TEXT_CHARACTERS = 100_000
MAX_LIST_ITEMS = 1000
MAX_IMAGES = 64

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Row:
    where: str
    """The file and row, for messages."""
    id: str
    task: str
    pictures: tuple[ImageSource, ...]
    answers: tuple[str, ...]
    question: str = ""
    options: tuple[str, ...] = ()
    category: str = ""
    group: str = ""
    """The photo or video it came from, where the images' content does not say it all."""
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
            raise UserError("it has neither an image nor a question")
        if len(self.pictures) > MAX_IMAGES:
            raise UserError(f"it has more than {MAX_IMAGES} images")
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
                    raise UserError(f"it refers to {{image_{piece}}} but has {count} images")


@dataclass(frozen=True, slots=True)
class BadRow:
    """A row that is not used. `fault` is false where the source leaves it out by design."""

    where: str
    reason: str
    fault: bool = True


class LeftOut(Exception):
    """Raised by a reader for a sound record that it does not use, with the reason."""


class UnreadableSource(UserError):
    """Raised by a reader for a fault of the whole source, which skipping a row would not mend."""


def convert(
    records: Iterable[tuple[str, T]], read: Callable[[str, T], Iterable[Row]]
) -> Iterator[Row | BadRow]:
    """Turn records into rows. A record that fails becomes a `BadRow`, never a crash or a gap."""
    for where, record in records:
        try:
            if isinstance(record, UserError):
                raise record
            rows = list(read(where, record))
        except LeftOut as reason:
            yield BadRow(where, str(reason), fault=False)
        except UnreadableSource:
            raise
        except UserError as error:
            yield BadRow(where, str(error))
        except KeyError as error:
            yield BadRow(where, f"it has no {error}")
        except (TypeError, ValueError, IndexError, AttributeError, OverflowError) as error:
            yield BadRow(where, f"it does not have the expected layout ({error!s:.100})")
        else:
            yield from rows


def sound_rows(
    rows: Iterable[Row | BadRow], problem: Callable[[str], None], *, hidden_answers: bool = False
) -> Iterator[Row]:
    """The rows that pass `Row.check` and have an id of their own. `problem` hears of each fault."""
    places: dict[str, str] = {}
    for row in rows:
        try:
            if isinstance(row, BadRow):
                if row.fault:
                    raise UserError(row.reason)
                continue
            (replace(row, answers=("?",)) if hidden_answers and not row.answers else row).check()
            if row.id in places:
                raise UserError(f"its id '{row.id}' is also that of {places[row.id]}")
        except UserError as error:
            problem(at_place(row.where, error))
        else:
            places[row.id] = row.where
            yield row


def at_place(where: str, reason: object) -> str:
    """A reason with its row's place, unless it names that already."""
    return str(reason) if where in str(reason) else f"{where}: {reason}"


def refusal(problem: str) -> UserError:
    """The error for a bad row under `on_error=stop`."""
    return UserError(f"{problem.rstrip('.')}. Mend it, or set on_error=skip to leave it out.")
