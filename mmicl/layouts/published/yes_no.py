"""Questions that are answered with yes or no: MME, POPE, Hateful Memes and Bongard-HOI."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from mmicl.io.errors import UserError, shorten
from mmicl.io.images.decoding import IMAGE_SUFFIXES, load_image
from mmicl.io.images.sources import ImageSource
from mmicl.io.text import text_of
from mmicl.layouts.base import Layout, Rows
from mmicl.layouts.hub.containers import DataSet, Fields, Part, Record, file_part, numbered
from mmicl.layouts.published import coco
from mmicl.layouts.rows import LeftOut, Row, convert
from mmicl.layouts.splits import split_in_name

_OPEN_IMAGES_SCALE = 1.6


def yes_or_no(label: Any) -> str:
    words = {"yes": "yes", "true": "yes", "1": "yes", "no": "no", "false": "no", "0": "no"}
    if (answer := words.get(text_of(label).lower())) is None:
        raise UserError(f"the label {shorten(label)} is neither yes nor no")
    return answer


class Mme(DataSet):
    """One folder for each subtask, with `x.txt` beside `x.jpg`, or in `questions_answers_YN/`."""

    def file_parts(self) -> Iterator[Part]:
        texts = self.files("*/*.txt", "*/questions_answers_YN/*.txt")
        texts += self.folder.glob("*/questions_answers_YN/*.txt")
        files = [(str(path), path) for path in sorted(set(texts))]
        yield Part("test", "test", lambda: files, self._fields)

    def _fields(self, path: Path) -> Fields:
        apart = path.parent.name == "questions_answers_YN"
        subtask = path.parent.parent if apart else path.parent
        folder = f"{subtask.name}/images" if apart else subtask.name
        suffixes = (".jpg", *sorted(IMAGE_SUFFIXES))
        image = self.picture(*(f"{folder}/{path.stem}{suffix}" for suffix in suffixes))
        lines = self.opener.cells(path, "\t", quoted=False)
        pairs = [cells for _, cells in lines if any(cells)]
        if len(pairs) != 2:
            raise UserError(f"it has {len(pairs)} questions, not 2")
        shared = {"question_id": image.path, "image": image, "category": subtask.name}
        for question, answer in pairs:
            yield shared | {"question": question, "answer": answer}

    def rows_of(self, record: Record) -> Iterator[Row]:
        subtask = text_of(record["category"])
        yield record.row(
            f"{subtask}/{Path(text_of(record['question_id'])).name}",
            "vqa",
            [self.image(record)],
            answers=(yes_or_no(record["answer"]),),
            question=text_of(record["question"]),
            category=subtask,
        )

    def read(self) -> Rows:
        """An id is `subtask/image#N`, where N says which of the image's two questions."""
        seen = Counter[str]()
        for row in super().read():
            if isinstance(row, Row):
                seen[row.id] += 1
                row = replace(row, id=f"{row.id}#{seen[row.id] - 1}")
            yield row


class Pope(DataSet):
    """`coco_pope_{subset}.json`. Ids restart in each, so of several files an id is `subset-N`."""

    def split_of(self, name: str) -> str:
        return "test"

    def file_parts(self) -> Iterator[Part]:
        paths = self.files("*_pope_*.json", "coco/*_pope_*.json")
        for path in paths:
            subset = path.name.split(".")[0].rsplit("_", 1)[-1]
            prefix = f"{subset}-" if len(paths) > 1 else ""
            yield file_part(
                path, "test", self.opener.line_records, partial(self._fields, subset, prefix)
            )

    def _fields(self, subset: str, prefix: str, record: Any) -> Fields:
        name = f"{prefix}{record['question_id']}"
        yield record | {"category": subset, "row_id": name, "row_group": record["image"]}

    def find_image(self, name: str) -> ImageSource:
        number = coco.coco_id(name)
        return self.picture(name) if number is None else coco.coco_image(self, number, "val2014")

    def rows_of(self, record: Record) -> Iterator[Row]:
        subset = record.text("category")
        yield record.row(
            f"{subset}-{record.text('question_id', 'id', default=record.number)}",
            "vqa",
            [self.image(record)],
            answers=(yes_or_no(record.first("label", "answer")),),
            question=text_of(record.first("text", "question")),
            category=subset,
        )


class HatefulMemes(DataSet):
    """`{train,dev_seen,test_seen}.jsonl` and `img/`. For the unseen splits, name their part."""

    def file_parts(self) -> Iterator[Part]:
        for path in self.files("*.jsonl"):
            yield file_part(path, split_in_name(path.name), self.opener.line_records)

    def usual_parts(self) -> list[Part]:
        """The unseen splits repeat ids of the seen ones."""
        parts = self.all_parts()
        return [part for part in parts if "unseen" not in part.name] or parts

    def rows_of(self, record: Record) -> Iterator[Row]:
        label = record.first("label", default=None)
        if label is None and not self.unanswered:
            raise LeftOut("its label is not published")
        yield record.row(
            record["id"],
            "vqa",
            [self.image(record, "image" if "image" in record.fields else "img")],
            answers=() if label is None else (yes_or_no(label),),
            question=f'This meme says: "{text_of(record["text"])}". Is it hateful?',
        )


class BongardHoi(Layout):
    """`bongard_hoi_{split}_*.json`. Each query has six positive and six negative examples."""

    def read(self) -> Rows:
        for path, split in self.split_files("bongard_hoi_*.json"):
            name = path.name.split(".")[0].split("_", 3)[-1]
            yield from convert(
                numbered(self.opener.list_records(path)), partial(self._rows, name, split)
            )

    def _rows(self, name: str, split: str, where: str, item: Any) -> Iterator[Row]:
        place, record = item
        key, question = f"{name}-{place}", "Does it show the same interaction?"
        shown = tuple(f"{key}-{side}{n}" for n in range(6) for side in ("yes", "no"))
        for answer, side in zip(("yes", "no"), record[:2], strict=True):
            if len(side) != 7:
                raise UserError(f"it has {len(side)} images on a side, not 7")
            for number, entry in enumerate(side):
                texts = (answer,), question, (), name, key if number == 6 else ""
                row = Row(where, f"{key}-{answer}{number}", "vqa", (self._crop(entry),), *texts)
                yield replace(row, split=split, demonstrations=shown) if number == 6 else row

    def _crop(self, entry: Any) -> ImageSource:
        image = self.picture(text_of(entry["im_path"]).removeprefix("./"))
        if "openimages" not in entry["im_path"]:
            return image.crop(entry["crop_bbox"])
        box = [value * _OPEN_IMAGES_SCALE for value in entry["crop_bbox"]]
        width, height = load_image(Path(image.path)).size
        return image.crop(box) if box[2] <= width and box[3] <= height else image
