"""Multiple choice, where options may be images: IconQA, ScienceQA, MMBench and puzzles."""

import base64
import random
import string
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from mmicl.episodes.records import escape_mentions, mention
from mmicl.io.errors import UserError, shorten
from mmicl.io.images.decoding import MAX_IMAGE_BYTES, encode_image
from mmicl.io.images.sources import ImageSource
from mmicl.io.opener import Opener, Records
from mmicl.io.text import text_of
from mmicl.layouts.base import Layout, Rows
from mmicl.layouts.hub.containers import DataSet, Fields, Part, Record, file_part
from mmicl.layouts.rows import Row, convert
from mmicl.layouts.splits import split_in_name

_LICENCE = "CC BY-NC-SA 4.0"


def with_options(row: Row, options: list[Any], answer: int) -> Row:
    texts = tuple(map(text_of, options))
    if not 0 <= answer < len(texts):
        raise UserError(f"its answer is option {answer} of {len(texts)}")
    return replace(row, task="multiple_choice", options=texts, answers=(texts[answer],))


def with_image_options(row: Row, options: list[ImageSource], answer: int) -> Row:
    """Options that are images follow the row's own, and are called by their names."""
    names = [mention(len(row.pictures) + index) for index in range(len(options))]
    linked = replace(row, pictures=(*row.pictures, *options), links="names")
    return with_options(linked, names, answer)


class IconQa(DataSet):
    """`{split}/{choose_img,choose_txt,fill_in_blank}/{id}/`."""

    licence: ClassVar[str] = _LICENCE

    def file_parts(self) -> Iterator[Part]:
        files = self.files("*/*/*/data.json", "*/*/data.json")
        for name, paths in groupby(files, lambda path: path.absolute().parent.parent.parent.name):
            records = [(str(path), path) for path in paths]
            yield Part(name, split_in_name(name), records.copy, self._fields)

    def _fields(self, path: Path) -> Fields:
        record, folder = self.opener.json(path), path.parent
        kind = folder.parent.name
        shown = record.get("ques_type", kind) == "choose_img"
        files = record.get("choices", ()) if shown else ()
        yield (
            record
            | {f"choice_image_{n}": ImageSource.at(folder, name) for n, name in enumerate(files)}
            | {
                "row_id": f"{kind}/{folder.name}",
                "query_image": ImageSource.at(folder, "image.png"),
            }
            | {"ques_type": record.get("ques_type", kind), "row_category": kind}
        )

    def rows_of(self, record: Record) -> Iterator[Row]:
        kind, answer = record["ques_type"], record["answer"]
        row = record.row(
            record.first("question_id", default=record.number),
            "vqa",
            [self.image(record, "query_image")],
            question=text_of(record["question"]),
            category=record.text("row_category", "ques_type"),
        )
        if kind == "fill_in_blank" or not (texts := record.first("choices", default=None)):
            yield replace(row, answers=(text_of(answer),))
            return
        if isinstance(texts, str):  # The hub joins them, and may give the answer's text.
            texts = [text.strip() for text in texts.split(",")]
            answer = text_of(answer)
            answer = texts.index(answer) if answer in texts else int(answer)
        if kind == "choose_img":
            options = [self.image(record, f"choice_image_{n}") for n in range(len(texts))]
            row = replace(row, question=escape_mentions(row.question))
            yield with_image_options(row, options, answer)
        else:
            yield with_options(row, texts, answer)


class ScienceQa(DataSet):
    """`problems.json` and `images/{split}/{id}/`. Lecture and solution are never shown."""

    licence: ClassVar[str] = _LICENCE
    usual_subset: ClassVar[str] = "ScienceQA-FULL"

    def file_parts(self) -> Iterator[Part]:
        for path in self.files("problems.json"):
            yield file_part(path, None, self.opener.keyed_records, self._fields)

    def _fields(self, entry: Any) -> Fields:
        name, record = entry
        file = f"{record['split']}/{name}/{record['image']}"
        image = self.picture(f"images/{file}", file) if record["image"] else None
        yield record | {"row_id": name, "image": image}

    def rows_of(self, record: Record) -> Iterator[Row]:
        row = record.row(
            f"{record.part}-{record.number}",
            "",
            [self.image(record)] if record["image"] else [],
            question=" ".join(filter(None, (record.text("hint"), text_of(record["question"])))),
            category=record.text("subject"),
        )
        yield with_options(row, record["choices"], int(record["answer"]))


class PuzzleVqa(DataSet):
    """`data/{pattern}.json`. Caption, explanation and deduction are never shown."""

    def file_parts(self) -> Iterator[Part]:
        for path in self.files("data/*.json", "*.json"):
            yield file_part(
                path, "train", self.opener.line_records, partial(self._fields, path.stem)
            )

    def _fields(self, pattern: str, record: Any) -> Fields:
        yield record | {"row_id": Path(text_of(record["image"])).stem, "category": pattern}

    def find_image(self, name: str) -> ImageSource:
        return self.picture(f"data/{name}", name)

    def rows_of(self, record: Record) -> Iterator[Row]:
        options = [*map(text_of, record["options"])]
        answer = text_of(record["answer"])
        if answer not in options:
            raise UserError("its answer is not among its options")
        row = record.row(
            record.first("question_id", "id", default=record.number),
            "",
            [self.image(record)],
            question=text_of(record["question"]),
            category=record.text("category"),
        )
        yield with_options(row, options, options.index(answer))


def panels_question(count: int) -> str:
    shape = {3: "fill a 2 by 2 grid, row by row", 8: "fill a 3 by 3 grid, row by row"}
    return (
        f"{mention(0)} to {mention(count - 1)} {shape.get(count, 'form a row')}. Which comes last?"
    )


class RavenIq(Layout):
    """IQ-50: `exp-N/query-K.png` and `answer-{a…f}.png`. `a` is right, so they are shuffled.

    A `labels.tsv` beside the folders is for another copy's composite images, and is not read.
    """

    takes_demonstrations: ClassVar[bool] = False

    def read(self) -> Rows:
        files = self.files("exp-*/answer-a.png", "*/exp-*/answer-a.png")
        return convert(((str(path.parent), path.parent) for path in files), self._rows)

    def _rows(self, where: str, folder: Path) -> list[Row]:
        panels = tuple(ImageSource(str(path)) for path in sorted(folder.glob("query-*.png")))
        letters = random.Random(folder.name).sample("abcdef", 6)
        options = [ImageSource.at(folder, f"answer-{letter}.png") for letter in letters]
        if not panels:
            raise UserError("it has no query-1.png")
        row = Row(where, folder.name, "", panels, (), panels_question(len(panels)), split="test")
        return [with_image_options(row, options, letters.index("a"))]


class MmBench(DataSet):
    """`mmbench_{split}_*.tsv`, with base64 images. Rotated copies keep their own `index`."""

    usual_subset: ClassVar[str] = "en"

    def file_parts(self) -> Iterator[Part]:
        for path in self.files("*.tsv"):
            yield file_part(
                path, split_in_name(path.name), partial(_rows_with_images, self.opener), _decoded
            )

    def rows_of(self, record: Record) -> Iterator[Row]:
        def given(*names: str) -> str:
            return "" if (text := record.text(*names)) == "nan" else text

        cells = {letter: given(letter, letter.lower()) for letter in string.ascii_uppercase}
        if (letter := given("answer").upper()) and not cells.get(letter):
            raise UserError(f"its answer {shorten(letter)} is not the letter of a filled option")
        yield record.row(
            given("index"),
            "multiple_choice",
            [self.image(record)],
            answers=(cells[letter],) if letter else (),
            question=" ".join(filter(None, (given("hint"), given("question")))),
            options=tuple(filter(None, cells.values())),
            category=given("category"),
        )


def _rows_with_images(opener: Opener, path: Path) -> Records:
    """Each row, with the `image` cell of every row by its index."""
    table = list(opener.table(path, {"index", "a"}.issubset, "the columns index, A and B"))
    images = {row.cells.get("index"): row.cells.get("image", "") for row in table}
    return ((row.where, (row, images)) for row in table)


def _decoded(record: Any) -> Fields:
    row, images = record
    if row.problem:
        raise UserError(row.problem)
    cell = row.cells["image"]
    encoded = images[cell] if len(cell) <= 64 else cell  # A short cell is another row's index.
    yield row.cells | {"image": ImageSource(data=base64.b64decode(encoded))}


class Raven(Layout):
    """`{configuration}/RAVEN_{n}_{split}.npz`, of RAVEN or I-RAVEN: 8 panels and 8 candidates."""

    takes_demonstrations: ClassVar[bool] = False

    def read(self) -> Rows:
        files = self.split_files("*/RAVEN_*.npz", "RAVEN_*.npz")
        return convert(((str(file[0]), file) for file in files), self._rows)

    def _rows(self, where: str, file: tuple[Path, str]) -> list[Row]:
        path, split = file
        try:
            with np.load(path, allow_pickle=False) as arrays:
                if arrays.zip.getinfo("image.npy").file_size > MAX_IMAGE_BYTES:
                    raise UserError(f"its panels take more than {MAX_IMAGE_BYTES >> 20} MB")
                panels = arrays["image"].reshape(16, 160, 160)
                target = int(arrays["target"])
        except (zipfile.BadZipFile, EOFError, OSError) as error:
            raise UserError(f"it is damaged: {error}") from None
        images = [Image.fromarray(panel.astype(np.uint8)) for panel in panels]
        sources = [ImageSource(data=encode_image(image, lossless=True)[0]) for image in images]
        question = panels_question(8)
        key, category = f"{path.parent.name}/{path.stem}", path.parent.name
        row = Row(where, key, "", tuple(sources[:8]), (), question, category=category, split=split)
        return [with_image_options(row, sources[8:], target)]
