"""What every layout has: its settings, and helpers that keep a reader short."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, cached_property, lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, PrivateAttr

from mmicl.io.config import Section, as_list
from mmicl.io.errors import UserError
from mmicl.io.images.paths import find_file
from mmicl.io.images.sources import ImageSource
from mmicl.io.ledger import NO_LEDGER, Ledger
from mmicl.io.opener import Numbered, Opener, Records
from mmicl.io.text import text_of
from mmicl.layouts.rows import BadRow, Row, convert
from mmicl.layouts.split_paths import held_out_folders, source_split
from mmicl.layouts.splits import Split, most_held_out, split_in_name

Rows = Iterator[Row | BadRow]

MAX_ROWS = 10**12


class Layout(Section, ABC):
    """A data set as its publisher lays it out. A subclass adds its settings, and `read`."""

    licence: ClassVar[str] = "not stated"
    """The terms as the publisher states them, for the data card."""
    takes_demonstrations: ClassVar[bool] = True
    has_classes: ClassVar[bool] = False
    """Whether its rows make N-way K-shot episodes."""
    tells_unread: ClassVar[bool] = False
    """Whether what it leaves unread is named outside a build too, as for a user's own files."""

    path: str
    """The data set's folder, or one annotation file."""
    images: str | None = None
    """Where the images or videos are, if not in their usual place."""
    splits: Annotated[list[Split], BeforeValidator(as_list)] | None = None
    """Read only these of the source's own splits."""
    as_split: Split | None = None
    """Put every row in this split."""
    task: str | None = None
    """Word every row with this task's templates."""
    limit: int | None = Field(None, ge=1, le=MAX_ROWS)
    """Read only the first rows."""
    unanswered: bool = False
    """Also read test questions whose answers are not published, to write a submission."""
    encoding: str | None = None
    """Of text files that are not Unicode, such as `cp1250`."""
    _ledger: Ledger = PrivateAttr(default_factory=lambda: NO_LEDGER)

    @abstractmethod
    def read(self) -> Rows:
        """Every record, as a `Row`, or as a `BadRow` with the reason."""

    @property
    def by_class(self) -> bool:
        """Whether, with these settings, its rows are images of classes."""
        return self.has_classes

    def rows(self, ledger: Ledger | None = None) -> Rows:
        """The rows that the settings ask for. Afterwards, `ledger` knows what was left unread."""
        if ledger is None and not self.tells_unread:
            return self._asked_for()
        return self._accounted(ledger or Ledger(), tell=ledger is None)

    def _accounted(self, ledger: Ledger, *, tell: bool) -> Rows:
        whole = self.limit is None and self.splits is None
        named = (self.path, self.images) if whole else ()
        folders = [Path(name) for name in named if name and Path(name).is_dir()]
        reading = self.model_copy()
        reading._ledger = ledger
        for row in reading._asked_for():
            if folders:
                ledger.use(row.where.rpartition(", ")[0] or row.where)
                for image in row.pictures if isinstance(row, Row) else ():
                    ledger.use(image.path)
            yield row
        for folder in folders:
            if not any(other.absolute() in folder.absolute().parents for other in folders):
                ledger.check_folder(folder)
        if tell:
            ledger.tell(self.path)

    def _all_rows(self) -> Rows:
        return self.read()

    def _asked_for(self) -> Rows:
        rows = self._all_rows()
        if self.named_split != "train":
            rows = self._held_out(rows)
        splits = self.splits
        wanted = (r for r in rows if isinstance(r, BadRow) or splits is None or r.split in splits)
        for row in islice(wanted, self.limit):
            if isinstance(row, Row) and (self.as_split or self.task):
                row = replace(row, split=self.as_split or row.split, task=self.task or row.task)
            yield row

    def _held_out(self, rows: Rows) -> Rows:
        """A source that is named as held out has no training rows, unless it has its own splits."""

        @cache
        def is_divided() -> bool:
            everything = self.model_copy(update={"splits": None}).read()
            return any(isinstance(row, Row) and row.split != "train" for row in everything)

        for row in rows:
            if isinstance(row, Row) and row.split == "train" and not is_divided():
                row = replace(row, split=self.named_split)
            yield row

    def wants(self, split: str) -> bool:
        """Whether a file of this split may hold rows that the settings ask for."""
        possible = (split, self.named_split) if split == "train" else (split,)
        return self.splits is None or any(each in self.splits for each in possible)

    @cached_property
    def named_split(self) -> str:
        """The split that its path names, as `test.csv` and `data/val` do."""
        return source_split(self.path)

    def split_of_images(self, images: Iterable[ImageSource], label: str = "") -> str:
        """The split that images' folders name. A folder with the name of the label is a class."""
        return most_held_out(
            split
            for image in images
            if (path := image.origin or image.path)
            for name, split in self._held_out_folders(path.rpartition("/")[0])
            # COCO's val2014 and val2017 are where many data sets keep their training images.
            if _letters(name) != _letters(label) and (label or not re.fullmatch(r"val20\d\d", name))
        )

    @cached_property
    def _held_out_folders(self) -> Callable[[str], list[tuple[str, str]]]:
        return lru_cache(maxsize=1 << 16)(partial(held_out_folders, root=self.folder))

    @property
    def opener(self) -> Opener:
        """What its files are opened with."""
        return Opener(self.encoding, self._ledger)

    @cached_property
    def folder(self) -> Path:
        path = Path(self.path)
        return path.parent if path.is_file() else path

    @cached_property
    def image_folder(self) -> Path:
        return Path(self.images) if self.images else self.folder

    def files(self, *patterns: str) -> list[Path]:
        """The file that `path` names, or what the first matching pattern finds in its folder."""
        path = Path(self.path)
        if path.is_file():
            return [path]
        if not path.is_dir():
            raise UserError(f"{path} does not exist.")
        for pattern in patterns:
            if paths := sorted([*path.glob(pattern), *path.glob(f"{pattern}.gz")]):
                return paths
        raise UserError(f"{path} does not have the expected layout: no {' or '.join(patterns)}.")

    def split_files(self, *patterns: str) -> list[tuple[Path, str]]:
        """As `files`, where a file's name gives its split."""
        pairs = [(path, split_in_name(path.name)) for path in self.files(*patterns)]
        return [(path, split) for path, split in pairs if self.wants(split)]

    def picture(self, *places: str) -> ImageSource:
        """The first of these relative paths that exists; else the first, to be reported."""
        paths = (find_file(root, place) for root in self._roots for place in places)
        first = next(paths)
        if Path(first).is_file():
            return ImageSource(first)
        return ImageSource(next((path for path in paths if Path(path).is_file()), first))

    @cached_property
    def _roots(self) -> list[str]:
        """An annotation file often lies one folder below its images."""
        below = self.images is None and Path(self.path).is_file()
        return [str(self.image_folder), *([str(self.folder.absolute().parent)] if below else [])]


def _letters(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def convert_numbered(records: Numbered, read: Callable[[str, int, Any], Iterable[Row]]) -> Rows:
    """As `convert`, for a reader that makes ids from the records' numbers."""
    for where, number, record in records:
        yield from convert([(where, record)], lambda at, item: read(at, number, item))  # noqa: B023


def lookup(records: Records, key: str, *fields: str) -> dict[Any, tuple[Any, ...]]:
    """Some fields of each record by its key, for a join."""
    by_key = {}
    for where, record in records:
        try:
            by_key[record[key]] = tuple(record[name] for name in fields)
        except (KeyError, TypeError):
            raise UserError(f"{where}: expected the fields {', '.join((key, *fields))}.") from None
    return by_key


def commonest_first(answers: Iterable[Any]) -> tuple[str, ...]:
    """All of a question's answers, repeats included, with the one to learn at the front."""
    texts = [text_of(a["answer"] if isinstance(a, dict) else a) for a in answers]
    return tuple(sorted(filter(None, texts), key=lambda text: -texts.count(text)))
