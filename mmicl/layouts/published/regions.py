"""Text that refers to boxes: RefCOCO and VCR. The scene is image 0, and its crops follow."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field

from mmicl.episodes.records import escape_mentions, mention
from mmicl.io.errors import UserError
from mmicl.io.jsonfiles import parse_json
from mmicl.io.text import text_of
from mmicl.layouts.base import Layout, Rows
from mmicl.layouts.hub.containers import numbered
from mmicl.layouts.own_files import image_from
from mmicl.layouts.published import coco
from mmicl.layouts.rows import LeftOut, Row, convert
from mmicl.layouts.splits import split_in_name, split_name


class RefCoco(Layout):
    """Parquet with `captions` or `answer` and `bbox`, or JSON with `img_id`, `sents` and `bbox`."""

    licence: ClassVar[str] = coco.LICENCE

    def read(self) -> Rows:
        for path in self.files("*.parquet", "data/*.parquet", "*.json"):
            if path.suffix == ".p":
                raise UserError(f"{path} is a pickle, which is never loaded. Use Parquet or JSON.")
            if path.suffix == ".parquet":
                records = ((row.where, row.cells) for row in self.opener.table(path, bool, ""))
                yield from convert(numbered(records), partial(self._rows, path))
            else:
                yield from convert(
                    numbered(self.opener.list_records(path)), partial(self._rows, path)
                )

    def _rows(self, path: Path, where: str, item: Any) -> Iterator[Row]:
        place, record = item
        if "img_id" in record:
            name, texts = re.sub(r"_\d+$", ".jpg", record["img_id"]), [record["sents"]]
        elif "raw_image_info" in record:
            name = parse_json(record["raw_image_info"], "raw_image_info")["file_name"]
            texts = record["captions"]
        else:
            name, texts = re.sub(r"(\d{12})_\d+", r"\1", record["file_name"]), record["answer"]
        if (number := coco.coco_id(name)) is None:
            raise UserError(f"{name!r} is not the name of a COCO photograph")
        if record.get("image"):
            scene = image_from(record["image"], self.image_folder)
        else:
            scene = coco.coco_image(self, number, "train2014")
        images = scene, scene.crop(record["bbox"], xywh="raw_image_info" not in record)
        split = split_name(record["split"]) if "split" in record else split_in_name(path.name)
        for index, text in enumerate(texts):
            key = f"{path.name.split('.')[0]}-{place}#{index}"
            group = coco.coco_group(number)
            yield Row(where, key, "region", images, (text_of(text),), group=group, split=split)


class Vcr(Layout):
    """`{split}.jsonl` and `vcr1images/`. Each record asks for the answer, then the reason."""

    licence: ClassVar[str] = "non-commercial research, under VCR's licence"
    takes_demonstrations: ClassVar[bool] = False
    max_images: int = Field(10, ge=1)
    """A question that needs more, the scene included, is left out."""

    def read(self) -> Rows:
        for path, split in self.split_files("*.jsonl"):
            for step in ("answer", "rationale"):
                yield from convert(self.opener.line_records(path), partial(self._rows, step, split))

    def _rows(self, step: str, split: str, where: str, record: Any) -> list[Row]:
        if f"{step}_label" not in record:
            raise LeftOut(f"its {step} is not published")
        question = record["question"]
        if step == "rationale":
            answer = record["answer_choices"][record["answer_label"]]
            question = [*question, "The answer is:", *answer, "Why", "?"]
        texts = [question, *record[f"{step}_choices"]]
        # Only the objects that are mentioned become images, in the order of their numbers.
        objects = sorted(
            {i for text in texts for token in text if isinstance(token, list) for i in token}
        )
        if len(objects) >= self.max_images:
            raise LeftOut(f"its {step} needs more than {self.max_images} images")
        scene, metadata = (
            self.picture(f"vcr1images/{record[key]}", record[key])
            for key in ("img_fn", "metadata_fn")
        )
        boxes = self.opener.json(Path(metadata.path))["boxes"]
        crops = [scene.crop(boxes[index], text_of(record["objects"][index])) for index in objects]
        question, *options = (_sentence(text, objects) for text in texts)
        answers = (options[record[f"{step}_label"]],)
        key = f"{record['annot_id']}#{step}"
        row = Row(where, key, "multiple_choice", (scene, *crops), answers, question, tuple(options))
        clip = record["img_fn"].rsplit("@", 1)[0]
        return [replace(row, category=step, group=f"vcr:{clip}", split=split, links="names")]


def _sentence(tokens: list[Any], objects: list[int]) -> str:
    words = [
        " and ".join(mention(objects.index(index) + 1) for index in token)
        if isinstance(token, list)
        else escape_mentions(token)
        for token in tokens
    ]
    text = re.sub(r" ?' (?=(s|t|re|ve|ll|d|m)\b)", "'", " ".join(words))
    return re.sub(r" (?=[.,?!;:]( |$))", "", text)
