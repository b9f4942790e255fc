"""One reader for a published data set, whether it comes as its own files or in the hub's form.

A container only finds records and their images. What a record means is said once, in `rows_of`.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator

from mmicl.io.config import as_list, suggest
from mmicl.io.errors import UserError
from mmicl.io.images.sources import ImageSource
from mmicl.io.opener import Records
from mmicl.io.text import text_of
from mmicl.layouts.base import Layout, Rows
from mmicl.layouts.hub.hub_form import Splits, find_splits, hub_records, is_hub_form
from mmicl.layouts.rows import BadRow, Row, convert
from mmicl.layouts.splits import split_in_name, split_name

Fields = Iterator[Mapping[str, Any]]
_REQUIRED: Any = object()


def _unchanged(record: Any) -> Fields:
    yield record


@dataclass(frozen=True)
class Part:
    """A piece of a data set that can be read alone: an annotation file, or a split on the hub."""

    name: str
    split: str | None
    """`None` where each record has a field `split`."""
    records: Callable[[], Iterable[tuple[str, Any] | BadRow]]
    fields: Callable[[Any], Fields] = _unchanged
    """Gives a record the hub form's columns, with each image as an `ImageSource`. It may add
    `row_id` and `row_group`, where the files know more than those columns."""


def file_part(
    path: Path,
    split: str | None,
    read: Callable[[Path], Iterable[tuple[str, Any] | BadRow]],
    fields: Callable[[Any], Fields] = _unchanged,
) -> Part:
    """The part that one file is, named by the file without its suffix."""
    return Part(Path(path.name.removesuffix(".gz")).stem, split, partial(read, path), fields)


@dataclass(frozen=True, slots=True)
class Record:
    """One record's fields and its place."""

    where: str
    fields: Mapping[str, Any]
    part: str
    split: str
    number: int
    """Its place in its part, from 0."""

    def __getitem__(self, name: str) -> Any:
        return self.fields[name]

    def first(self, *names: str, default: Any = _REQUIRED) -> Any:
        """The value of the first of these fields that it has."""
        for name in names:
            if name in self.fields:
                return self.fields[name]
        if default is _REQUIRED:
            raise KeyError(names[0])
        return default

    def text(self, *names: str, default: object = "") -> str:
        return text_of(self.first(*names, default=default))

    def row(self, default_id: object, task: str, images: Iterable[ImageSource], **rest: Any) -> Row:
        """A row with this record's place, split and group."""
        name, group = self.text("row_id", default=default_id), self.text("row_group")
        given: dict[str, Any] = {"answers": (), "group": group, "split": self.split, **rest}
        return Row(self.where, name, task, tuple(images), **given)


class DataSet(Layout):
    """A subclass says where its own files are, in `file_parts`, and what a record means."""

    usual_subset: ClassVar[str] = ""
    """The configuration of the hub form that is read where there are several."""

    subset: str | None = None
    """The data set's configuration, if it has several."""
    revision: str | None = None
    """A branch, tag or commit of the data set on the hub."""
    parts: Annotated[list[str], BeforeValidator(as_list)] | None = None
    """Read only these annotation files, named without their suffix, or these splits of the hub."""

    @abstractmethod
    def file_parts(self) -> Iterable[Part]:
        """The parts of the data set as its publisher lays it out."""

    @abstractmethod
    def rows_of(self, record: Record) -> Iterable[Row]:
        """The rows of one record, from any container."""

    def split_of(self, name: str) -> str | None:
        """The split of the part with this name."""
        return split_in_name(name)

    def find_image(self, name: str) -> ImageSource:
        """The file of an image that a record names."""
        return self.picture(name)

    def image(self, record: Record, column: str = "image") -> ImageSource:
        """A record's image, be it embedded, found by its container, or named."""
        if not (value := record[column]):
            raise UserError(f"its {column} is empty")
        return value if isinstance(value, ImageSource) else self.find_image(text_of(value))

    @cached_property
    def on_hub(self) -> bool:
        """Whether the data is in the Hugging Face form, by folder or by name."""
        return is_hub_form(self.path)

    def all_parts(self) -> list[Part]:
        if not self.on_hub:
            return list(self.file_parts())
        return [
            Part(
                name,
                self.split_of(name),
                partial(hub_records, load, self.path, name, self.opener.ledger),
            )
            for name, load in self._hub_splits.items()
        ]

    @cached_property
    def _hub_splits(self) -> Splits:
        return find_splits(self.path, self.subset, self.revision, self.usual_subset)

    def usual_parts(self) -> list[Part]:
        """The parts that are read unless `parts` names others."""
        return self.all_parts()

    def named_parts(self, names: Iterable[str]) -> list[Part]:
        """The parts with these names, each of which must be there."""
        parts, wanted = self.all_parts(), set(names)
        known = {part.name for part in parts}
        for name in sorted(wanted - known):
            raise UserError(f"{self.path} has no part '{name}'. {suggest(name, known)}")
        return [part for part in parts if part.name in wanted]

    def read(self) -> Rows:
        for part in self.usual_parts() if self.parts is None else self.named_parts(self.parts):
            if part.split is None or self.wants(part.split):
                for number, record in enumerate(part.records()):
                    if isinstance(record, BadRow):
                        yield record
                    else:
                        yield from convert([record], partial(self._rows, part, number))

    def _rows(self, part: Part, number: int, where: str, record: Any) -> Iterator[Row]:
        for fields in part.fields(record):
            split = part.split or split_name(fields.get("split"))
            yield from self.rows_of(Record(where, fields, part.name, split, number))


def numbered(records: Records) -> Records:
    """Each record of a list with its number, from 1, as `(number, record)`."""
    return ((where, (number, record)) for number, (where, record) in enumerate(records, 1))
