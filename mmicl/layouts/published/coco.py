"""COCO's captions and object boxes, and how other data sets find its photographs."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import Field

from mmicl.episodes.records import mention
from mmicl.io.errors import UserError
from mmicl.io.images.sources import ImageSource
from mmicl.io.opener import Opener
from mmicl.io.text import text_of
from mmicl.layouts.base import Layout, Rows, lookup
from mmicl.layouts.hub.containers import DataSet, Fields, Part, Record, file_part
from mmicl.layouts.rows import BadRow, LeftOut, Row, convert
from mmicl.layouts.split_paths import split_in_path
from mmicl.layouts.splits import most_held_out, split_in_name

LICENCE = "annotations CC BY 4.0; photographs under their Flickr owners' terms"
INSTANCE_FILES = (
    *("annotations/instances_*.json", "instances_*.json"),
    *("*/_annotations.coco.json", "_annotations.coco.json"),  # Roboflow's.
)
_FOLDERS = ("train2017", "train2014", "val2014", "val2017", "test2015")


def coco_group(image_id: object) -> str:
    """The years divide the same photographs differently, so all sources name them by id."""
    return f"coco:{int(text_of(image_id))}"


def coco_id(file_name: str) -> int | None:
    match = re.fullmatch(r"(?:COCO_[a-z]+20\d\d_)?([0-9]{12})\.jpg", file_name.rsplit("/", 1)[-1])
    return int(match[1]) if match else None


def coco_image(layout: Layout, image_id: object, folder: str = "") -> ImageSource:
    """A photograph by id, from whichever year's folder is there."""
    bare = f"{int(text_of(image_id)):012}.jpg"
    places = []
    for name in filter(None, (folder, *_FOLDERS)):
        file = bare if name.endswith("2017") else f"COCO_{name}_{bare}"
        places += [f"{name}/{file}", file]
    return layout.picture(*dict.fromkeys(places), f"images/{bare}")


class Captioned(Layout):
    """A source with several captions for each image or clip."""

    one_row_per: Literal["caption", "picture"] = "caption"
    """With `picture`, a row has all the captions as answers, and training uses the first."""

    def caption_rows(
        self,
        where: str,
        name: str,
        images: tuple[ImageSource, ...],
        captions: Sequence[Any],
        **rest: Any,
    ) -> Iterator[Row]:
        texts = tuple(map(text_of, captions))
        task = "video_caption" if images[0].frame else "caption"
        if not texts:
            raise LeftOut("it has no caption")
        if self.one_row_per == "picture":
            yield Row(where, name, task, images, texts, **rest)
        else:
            for number, text in enumerate(texts):
                yield Row(where, f"{name}#{number}", task, images, (text,), **rest)


class ImageCaptions(Captioned, DataSet):
    """Images with their captions: in the hub form, a list in the column `caption` or `answer`."""

    def rows_of(self, record: Record) -> Iterator[Row]:
        name = record.first("question_id", "img_id", default=record.number)
        row = record.row(name, "caption", [self.image(record)])
        given = record.first("caption", default=None) or record["answer"] or []
        captions = [given] if isinstance(given, str) else given
        hidden = self.on_hub and record.split == "test" and captions in ([], ["None"])
        if hidden and self.unanswered:
            return iter([row])
        rest = {"group": row.group, "split": row.split}
        return self.caption_rows(
            row.where, row.id, row.pictures, [] if hidden else captions, **rest
        )


def _photographs(opener: Opener, path: Path, *fields: str) -> Iterator[tuple[str, Any]]:
    """Each image of an annotation file, with some fields of each of its annotations."""
    names = lookup(opener.list_records(path, "images"), "id", "file_name")
    notes: dict[Any, list[tuple[Any, ...]]] = {image_id: [] for image_id in names}
    for where, record in opener.list_records(path, "annotations"):
        try:
            notes[record["image_id"]].append(tuple(record[name] for name in fields))
        except (KeyError, TypeError):
            yield (
                where,
                UserError(f"it needs {', '.join(fields)} and the image_id of a listed image"),
            )
    folder = path.name.split(".")[0].rsplit("_", 1)[-1]
    for image_id, (name,) in names.items():
        places = f"{folder}/{name}", str(name), f"images/{folder}/{name}", f"images/{name}"
        # Other people's data in COCO's format has ids of its own.
        group = "" if (number := coco_id(str(name))) is None else coco_group(number)
        yield f"{path}, image {image_id}", (str(name), places, group, notes[image_id])


class Captions(ImageCaptions):
    """`annotations/captions_{split}.json`."""

    licence: ClassVar[str] = LICENCE

    def file_parts(self) -> Iterator[Part]:
        for path in self.files("annotations/captions_*.json", "captions_*.json"):
            yield file_part(
                path,
                split_in_name(path.name),
                lambda p: _photographs(self.opener, p, "caption"),
                self._fields,
            )

    def rows_of(self, record: Record) -> Iterator[Row]:
        for row in super().rows_of(record):
            split = most_held_out([row.split, self.split_of_images(row.pictures)])
            yield row if split == row.split else replace(row, split=split)

    def _fields(self, record: Any) -> Fields:
        name, places, group, notes = record
        captions = [caption for (caption,) in notes]
        yield {
            "row_id": name,
            "row_group": group,
            "image": self.picture(*places),
            "answer": captions,
        }


class Instances(Layout):
    """`annotations/instances_{split}.json`: naming a crop, and which of two lies further left."""

    licence: ClassVar[str] = LICENCE
    min_side: float = Field(32, ge=1)
    """Objects with a shorter side, in pixels, are left out."""

    def read(self) -> Rows:
        for path in self.files(*INSTANCE_FILES):
            inner = path.relative_to(self.folder)
            split = split_in_path(inner.parts)
            if not self.wants(split):
                continue
            names = lookup(self.opener.list_records(path, "categories"), "id", "name")
            records = _photographs(self.opener, path, "id", "category_id", "bbox", "iscrowd")
            for where, record in records:
                if isinstance(record, UserError):
                    yield BadRow(where, str(record))
                    continue
                name, places, group, notes = record
                scene = self.picture(*places, str(inner.parent / name))
                own = most_held_out([split, self.split_of_images([scene])])
                base = Row(where, name, "region", (scene,), (), group=group, split=own)
                objects = ((f"{where}, object {note[0]}", note) for note in notes)
                rows = list(convert(objects, partial(self._object, base, names)))
                yield from rows
                yield from _left_or_right(base, [row for row in rows if isinstance(row, Row)])

    def _object(self, base: Row, names: dict[Any, Any], where: str, note: Any) -> list[Row]:
        number, category, box, crowd = note
        if crowd:
            raise LeftOut("it is a crowd")
        if min(box[2:4]) < self.min_side:
            raise LeftOut(f"it is smaller than {self.min_side:g} pixels")
        name, scene = text_of(names[category][0]), base.pictures[0]
        images = scene, scene.crop(box, xywh=True)
        return [
            replace(base, where=where, id=f"{base.id}#{number}", pictures=images, answers=(name,))
        ]


def _left_or_right(base: Row, objects: list[Row]) -> Iterator[Row]:
    """One question, on the first two objects that do not overlap from side to side."""
    for pair in combinations(objects, 2):
        crops = [replace(row.pictures[1], name=row.answers[0]) for row in pair]
        first, second = (crop.box or (0, 0, 0, 0) for crop in crops)
        if first[2] < second[0] or second[2] < first[0]:
            yield replace(
                base,
                id=f"{base.id}#left",
                task="vqa",
                pictures=(*base.pictures, *crops),
                question="Which is further left in {image_0}: {image_1} or {image_2}?",
                answers=(mention(1 if first[2] < second[0] else 2),),
                links="names",
            )
            return
