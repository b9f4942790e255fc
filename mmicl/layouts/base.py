"""What every layout has: its settings, and helpers that keep a reader short."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextvars import copy_context
from dataclasses import replace
from functools import cache, cached_property, lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from mmicl.config import Section, as_list
from mmicl.errors import UserError
from mmicl.io.jsonfiles import json_items, json_lines, json_start, parse_json, read_text
from mmicl.io.ledger import Ledger, watch
from mmicl.io.paths import find_file
from mmicl.io.sources import ImageSource
from mmicl.io.text import assuming, text_of
from mmicl.layouts.rows import BadRow, Row, convert
from mmicl.layouts.splits import Split as Split
from mmicl.layouts.splits import held_out_folders, most_held_out, source_split
from mmicl.layouts.splits import split_in_name as split_in_name
from mmicl.layouts.splits import split_name as split_name

Rows = Iterator[Row | BadRow]
Records = Iterator[tuple[str, Any]]
Numbered = Iterator[tuple[str, int, Any]]
"""Records with their place, and their line or position in the file, from 1."""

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
        for row in ledger.follow(self._asked_for()):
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

    def _in_encoding(self) -> Rows:
        """Every row. The encoding holds while one is read, and not for the caller in between."""
        with assuming(self.encoding):
            context = copy_context()
        rows = context.run(lambda: iter(self._all_rows()))
        while (row := context.run(next, rows, None)) is not None:
            yield row

    def _asked_for(self) -> Rows:
        rows = self._in_encoding() if self.encoding else self._all_rows()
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
            if image.path
            for name, split in self._held_out_folders(image.path.rpartition("/")[0])
            # COCO's val2014 and val2017 are where many data sets keep their training images.
            if name != label and (label or not re.fullmatch(r"val20\d\d", name))
        )

    @cached_property
    def _held_out_folders(self) -> Callable[[str], list[tuple[str, str]]]:
        return lru_cache(maxsize=1 << 16)(partial(held_out_folders, root=self.folder))

    def text(self, path: Path, encoding: str | None = None) -> str:
        """The whole of one of the source's text files."""
        return read_text(path, encoding or self.encoding)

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
            if found := sorted([*path.glob(pattern), *path.glob(f"{pattern}.gz")]):
                return found
        raise UserError(f"{path} does not have the expected layout: no {' or '.join(patterns)}.")

    def split_files(self, *patterns: str) -> list[tuple[Path, str]]:
        """As `files`, where a file's name gives its split."""
        found = [(path, split_in_name(path.name)) for path in self.files(*patterns)]
        return [(path, split) for path, split in found if self.wants(split)]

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


def list_records(path: Path, key: str = "") -> Records:
    """The items of a list in a JSON file, each with its place."""
    return _unnumbered(_numbered_items(path, key))


def _numbered_items(path: Path, key: str = "") -> Numbered:
    count = 0
    for count, item in enumerate(json_items(path, key), 1):
        yield f"{path}, {key or 'item'} {count}", count, watch(item, key)
    if not count:
        raise UserError(f"{path} does not have the expected layout: no list {key!r} with items.")


def keyed_records(path: Path) -> Records:
    """The `(key, value)` entries of a JSON file that is one object."""
    entries = json_items(path, pairs=True)
    return ((f"{path}, id {name}", (name, watch(value))) for name, value in entries)


def line_records(path: Path) -> Records:
    """The objects of a JSON Lines file. A line that is not JSON gives its error."""
    return _unnumbered(_numbered_lines(path))


def _numbered_lines(path: Path) -> Numbered:
    for number, line in json_lines(path):
        try:
            record = parse_json(line, "it")
        except UserError as error:
            record = error
        yield f"{path}, line {number}", number, watch(record)


def numbered_records(path: Path) -> Numbered:
    """A list or JSON Lines, since files of both kinds are named `.json`, with each one's number."""
    return _numbered_items(path) if json_start(path).startswith("[") else _numbered_lines(path)


def any_records(path: Path) -> Records:
    """As `numbered_records`, without the numbers."""
    return _unnumbered(numbered_records(path))


def _unnumbered(records: Numbered) -> Records:
    return ((where, record) for where, _, record in records)


def convert_numbered(records: Numbered, read: Callable[[str, int, Any], Iterable[Row]]) -> Rows:
    """As `convert`, for a reader that makes ids from the records' numbers."""
    for where, number, record in records:
        yield from convert([(where, record)], lambda at, item: read(at, number, item))  # noqa: B023


def lookup(records: Records, key: str, *fields: str) -> dict[Any, tuple[Any, ...]]:
    """Some fields of each record by its key, for a join."""
    found = {}
    for where, record in records:
        try:
            found[record[key]] = tuple(record[name] for name in fields)
        except (KeyError, TypeError):
            raise UserError(f"{where}: expected the fields {', '.join((key, *fields))}.") from None
    return found


def commonest_first(answers: Iterable[Any]) -> tuple[str, ...]:
    """All of a question's answers, repeats included, with the one to learn at the front."""
    texts = [text_of(a["answer"] if isinstance(a, dict) else a) for a in answers]
    return tuple(sorted(filter(None, texts), key=lambda text: -texts.count(text)))
