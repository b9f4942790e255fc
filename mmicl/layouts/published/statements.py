"""Statements that are true or false of images: NLVR2, NLVR and VSR. Answers are yes and no."""

from abc import abstractmethod
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from mmicl.episodes.records import escape_mentions, mention
from mmicl.io.errors import UserError
from mmicl.io.images.sources import ImageSource
from mmicl.io.opener import Opener, Records
from mmicl.io.text import text_of
from mmicl.layouts.hub.containers import DataSet, Fields, Part, Record, file_part
from mmicl.layouts.published import coco
from mmicl.layouts.published.yes_no import yes_or_no
from mmicl.layouts.rows import Row
from mmicl.layouts.splits import split_in_name


class Statements(DataSet):
    patterns: ClassVar[tuple[str, ...]]
    image_columns: ClassVar[tuple[str, ...]] = ("image",)

    @abstractmethod
    def locate(self, name: str, record: Any) -> dict[str, Any]:
        """The images and the `row_group` of a record in the file called `name`."""

    def wording(self, sentence: str) -> str:
        return sentence

    def file_parts(self) -> Iterator[Part]:
        for path in self.files(*self.patterns):
            fields = partial(self._fields, path.name.split(".")[0])
            yield file_part(
                path, split_in_name(path.name), partial(_numbered_lines, self.opener), fields
            )

    def _fields(self, name: str, line: tuple[int, Any]) -> Fields:
        number, record = line
        key = text_of(record.get("identifier")) or f"{name}-{number}"
        yield record | self.locate(name, record) | {"row_id": key}

    def rows_of(self, record: Record) -> Iterator[Row]:
        yield record.row(
            record.first("identifier", default=record.number),
            "statement",
            (self.image(record, column) for column in self.image_columns),
            answers=(yes_or_no(record.first("label", "answer")),),
            question=self.wording(text_of(record.first("sentence", "caption", "question"))),
            category=record.text("relation"),
            links="names" if len(self.image_columns) > 1 else "none",
        )


def _numbered_lines(opener: Opener, path: Path) -> Records:
    """The records of a JSON Lines file, each with the number of its line."""
    for where, number, record in opener.numbered_lines(path):
        yield where, record if isinstance(record, UserError) else (number, record)


class Nlvr2(Statements):
    """`{train,dev,test1}.json`, with a pair of images for each statement."""

    licence: ClassVar[str] = "annotations CC BY 4.0; photographs under their owners' terms"
    patterns: ClassVar[tuple[str, ...]] = ("data/*.json", "*.json")
    image_columns: ClassVar[tuple[str, ...]] = ("left_image", "right_image")

    def locate(self, name: str, record: Any) -> dict[str, Any]:
        pair = record["identifier"].rsplit("-", 1)[0]
        split = pair.split("-")[0]
        inner = f"{split}/{record['directory']}" if "directory" in record else split
        folders = f"images/{inner}/", f"{inner}/", f"{split}/", ""
        return {"row_group": f"nlvr2:{pair}"} | {
            column: self.picture(*(f"{folder}{pair}-img{side}.png" for folder in folders))
            for side, column in enumerate(self.image_columns)
        }

    def wording(self, sentence: str) -> str:
        text = escape_mentions(sentence)
        return f"With {mention(0)} on the left and {mention(1)} on the right: {text}"


class Nlvr(Statements):
    """`{split}/{split}.json`, with the first of the six orders of each scene."""

    licence: ClassVar[str] = "CC BY 4.0"
    patterns: ClassVar[tuple[str, ...]] = ("*/*.json", "*.json")

    def locate(self, name: str, record: Any) -> dict[str, Any]:
        file = f"images/{record['directory']}/{name}-{record['identifier']}-0.png"
        group = f"nlvr:{record['identifier'].split('-')[0]}"
        return {"image": self.picture(f"{name}/{file}", file), "row_group": group}


class Vsr(Statements):
    """`splits/random/{split}.jsonl`, on COCO 2017."""

    licence: ClassVar[str] = "annotations Apache 2.0; photographs under their Flickr owners' terms"
    patterns: ClassVar[tuple[str, ...]] = ("splits/random/*.jsonl", "*.jsonl")

    def locate(self, name: str, record: Any) -> dict[str, Any]:
        return {"row_group": coco.coco_group(record["image"].removesuffix(".jpg"))}

    def find_image(self, name: str) -> ImageSource:
        return coco.coco_image(self, name.removesuffix(".jpg"))
