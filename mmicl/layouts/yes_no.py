"""Questions that are answered with yes or no: MME, POPE, Hateful Memes and Bongard-HOI."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from mmicl.errors import UserError, shorten
from mmicl.layouts import coco
from mmicl.layouts.base import Layout, Rows, line_records, list_records
from mmicl.layouts.rows import LeftOut, Picture, Row, convert, text_of
from mmicl.media import IMAGE_SUFFIXES, load_image
from mmicl.tables import delimited_lines, text_encoding

_OPEN_IMAGES_SCALE = 1.6


def yes_or_no(label: Any) -> str:
    words = {"yes": "yes", "true": "yes", "1": "yes", "no": "no", "false": "no", "0": "no"}
    if (answer := words.get(text_of(label).lower())) is None:
        raise UserError(f"the label {shorten(label)} is neither yes nor no")
    return answer


def mme_row(where: str, name: str, number: int, picture: Picture, cells: list[str]) -> Row:
    """`name` is `subtask/picture`, and `number` says which of the picture's two questions."""
    question, answer = cells
    texts = (yes_or_no(answer),), question.strip(), (), name.split("/")[0]
    return Row(where, f"{name}#{number}", "vqa", (picture,), *texts, split="test")


class Mme(Layout):
    """One folder for each subtask, with `x.txt` beside `x.jpg`, or in `questions_answers_YN/`."""

    def read(self) -> Rows:
        found = self.files("*/*.txt", "*/questions_answers_YN/*.txt")
        found += self.folder.glob("*/questions_answers_YN/*.txt")
        return convert(((str(path), path) for path in sorted(set(found))), self._rows)

    def _rows(self, where: str, path: Path) -> Iterator[Row]:
        apart = path.parent.name == "questions_answers_YN"
        subtask = path.parent.parent if apart else path.parent
        folder = f"{subtask.name}/images" if apart else subtask.name
        suffixes = (".jpg", *sorted(IMAGE_SUFFIXES))
        picture = self.picture(*(f"{folder}/{path.stem}{suffix}" for suffix in suffixes))
        lines = delimited_lines(path, "\t", text_encoding(path), quoted=False)
        if len(pairs := [cells for _, cells in lines if any(cells)]) != 2:
            raise UserError(f"it has {len(pairs)} questions, not 2")
        for number, cells in enumerate(pairs):
            yield mme_row(
                where, f"{subtask.name}/{Path(picture.path).name}", number, picture, cells
            )


class Pope(Layout):
    """`coco_pope_{subset}.json`. Ids restart in each, so of several files an id is `subset-N`."""

    def read(self) -> Rows:
        paths = self.files("*_pope_*.json", "coco/*_pope_*.json")
        for path in paths:
            subset = path.name.split(".")[0].rsplit("_", 1)[-1]
            prefix = f"{subset}-" if len(paths) > 1 else ""
            yield from convert(line_records(path), partial(self._rows, subset, prefix))

    def _rows(self, subset: str, prefix: str, where: str, record: Any) -> list[Row]:
        number = coco.coco_id(name := record["image"])
        picture = (
            self.picture(name) if number is None else coco.coco_picture(self, number, "val2014")
        )
        texts = (yes_or_no(record["label"]),), text_of(record["text"]), (), subset, name
        return [Row(where, f"{prefix}{record['question_id']}", "vqa", (picture,), *texts, "test")]


class HatefulMemes(Layout):
    """`{train,dev_seen,test_seen}.jsonl` and `img/`. For the unseen splits, give their file."""

    def read(self) -> Rows:
        for path, split in self.split_files("*.jsonl"):
            if "unseen" not in path.name or Path(self.path).is_file():
                yield from convert(line_records(path), partial(self._rows, split))

    def _rows(self, split: str, where: str, record: Any) -> list[Row]:
        if "label" not in record and not self.unanswered:
            raise LeftOut("its label is not published")
        return [replace(self.row(where, self.picture(record["img"]), record), split=split)]

    @staticmethod
    def row(where: str, picture: Picture, record: Any) -> Row:
        answers = (yes_or_no(record["label"]),) if "label" in record else ()
        question = f'This meme says: "{text_of(record["text"])}". Is it hateful?'
        return Row(where, text_of(record["id"]), "vqa", (picture,), answers, question)


class BongardHoi(Layout):
    """`bongard_hoi_{split}_*.json`. Each query has six positive and six negative examples."""

    def read(self) -> Rows:
        for path, split in self.split_files("bongard_hoi_*.json"):
            name = path.name.split(".")[0].split("_", 3)[-1]
            yield from convert(list_records(path), partial(self._rows, name, split))

    def _rows(self, name: str, split: str, where: str, record: Any) -> Iterator[Row]:
        key, question = f"{name}-{where.rsplit(' ', 1)[-1]}", "Does it show the same interaction?"
        shown = tuple(f"{key}-{side}{n}" for n in range(6) for side in ("yes", "no"))
        for answer, side in zip(("yes", "no"), record[:2], strict=True):
            if len(side) != 7:
                raise UserError(f"it has {len(side)} pictures on a side, not 7")
            for number, entry in enumerate(side):
                texts = (answer,), question, (), name, key * (number == 6)
                row = Row(where, f"{key}-{answer}{number}", "vqa", (self._crop(entry),), *texts)
                yield replace(row, split=split, demonstrations=shown) if number == 6 else row

    def _crop(self, entry: Any) -> Picture:
        picture = self.picture(text_of(entry["im_path"]).removeprefix("./"))
        if "openimages" not in entry["im_path"]:
            return picture.crop(entry["crop_bbox"])
        box = [value * _OPEN_IMAGES_SCALE for value in entry["crop_bbox"]]
        width, height = load_image(Path(picture.path)).size
        return picture.crop(box) if box[2] <= width and box[3] <= height else picture
