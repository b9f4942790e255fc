"""Statements that are true or false of pictures: NLVR2, NLVR and VSR. Answers are yes and no."""

from abc import abstractmethod
from functools import partial
from typing import Any, ClassVar

from mmicl.episode import Links, escape_mentions, mention
from mmicl.layouts import coco
from mmicl.layouts.base import Layout, Rows, line_records
from mmicl.layouts.rows import Picture, Row, convert, text_of
from mmicl.layouts.yes_no import yes_or_no


class Statements(Layout):
    patterns: ClassVar[tuple[str, ...]]

    @abstractmethod
    def describe(self, name: str, record: Any) -> tuple[str, tuple[Picture, ...], str]:
        """The statement, its pictures and its group, for a record of the file called `name`."""

    def read(self) -> Rows:
        for path, split in self.split_files(*self.patterns):
            yield from convert(
                line_records(path), partial(self._rows, path.name.split(".")[0], split)
            )

    def _rows(self, name: str, split: str, where: str, record: Any) -> list[Row]:
        answer = yes_or_no(record["label"])
        statement, pictures, group = self.describe(name, record)
        key = text_of(record.get("identifier")) or f"{name}-{where.rsplit(' ', 1)[-1]}"
        links: Links = "names" if len(pictures) > 1 else "none"
        category = text_of(record.get("relation"))
        texts = (answer,), statement, (), category, group
        return [Row(where, key, "statement", pictures, *texts, split, links)]


class Nlvr2(Statements):
    """`{train,dev,test1}.json`, with a pair of photographs for each statement."""

    licence: ClassVar[str] = "annotations CC BY 4.0; photographs under their owners' terms"
    patterns: ClassVar[tuple[str, ...]] = ("data/*.json", "*.json")

    def describe(self, name: str, record: Any) -> tuple[str, tuple[Picture, ...], str]:
        pair = record["identifier"].rsplit("-", 1)[0]
        split = pair.split("-")[0]
        inner = f"{split}/{record['directory']}" if "directory" in record else split
        folders = f"images/{inner}/", f"{inner}/", f"{split}/", ""
        pictures = (self.picture(*(f"{f}{pair}-img{side}.png" for f in folders)) for side in (0, 1))
        return self.statement(record["sentence"]), tuple(pictures), f"nlvr2:{pair}"

    @staticmethod
    def statement(sentence: Any) -> str:
        text = escape_mentions(text_of(sentence))
        return f"With {mention(0)} on the left and {mention(1)} on the right: {text}"


class Nlvr(Statements):
    """`{split}/{split}.json`, with the first of the six orders of each scene."""

    licence: ClassVar[str] = "CC BY 4.0"
    patterns: ClassVar[tuple[str, ...]] = ("*/*.json", "*.json")

    def describe(self, name: str, record: Any) -> tuple[str, tuple[Picture, ...], str]:
        file = f"images/{record['directory']}/{name}-{record['identifier']}-0.png"
        group = f"nlvr:{record['identifier'].split('-')[0]}"
        return text_of(record["sentence"]), (self.picture(f"{name}/{file}", file),), group


class Vsr(Statements):
    """`splits/random/{split}.jsonl`, on COCO 2017."""

    licence: ClassVar[str] = "annotations Apache 2.0; photographs under their Flickr owners' terms"
    patterns: ClassVar[tuple[str, ...]] = ("splits/random/*.jsonl", "*.jsonl")

    def describe(self, name: str, record: Any) -> tuple[str, tuple[Picture, ...], str]:
        number = record["image"].removesuffix(".jpg")
        return (
            text_of(record["caption"]),
            (coco.coco_picture(self, number),),
            coco.coco_group(number),
        )
