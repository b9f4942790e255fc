"""Multiple choice, where options may be pictures: IconQA, ScienceQA, MMBench and puzzles."""

import base64
import random
import zipfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from mmicl.episode import escape_mentions, mention
from mmicl.errors import UserError
from mmicl.jsonfiles import read_json
from mmicl.layouts.base import Layout, Rows, keyed_records, line_records, split_in_name, split_name
from mmicl.layouts.rows import Picture, Row, convert, text_of
from mmicl.media import MAX_IMAGE_BYTES, encode_image
from mmicl.tables import read_table

_LICENCE = "CC BY-NC-SA 4.0"


def with_options(row: Row, options: list[Any], answer: int) -> Row:
    texts = tuple(map(text_of, options))
    if not 0 <= answer < len(texts):
        raise UserError(f"its answer is option {answer} of {len(texts)}")
    return replace(row, task="multiple_choice", options=texts, answers=(texts[answer],))


def with_picture_options(row: Row, options: list[Picture], answer: int) -> Row:
    """Options that are pictures follow the row's own, and are called by their names."""
    names = [mention(len(row.pictures) + index) for index in range(len(options))]
    linked = replace(row, pictures=(*row.pictures, *options), links="names")
    return with_options(linked, names, answer)


class IconQa(Layout):
    """`{split}/{choose_img,choose_txt,fill_in_blank}/{id}/`."""

    licence: ClassVar[str] = _LICENCE

    def read(self) -> Rows:
        files = self.files("*/*/*/data.json", "*/*/data.json")
        return convert(((str(path), path) for path in files), self._rows)

    def _rows(self, where: str, path: Path) -> list[Row]:
        record, folder = read_json(path), path.parent
        kind, question = folder.parent.name, text_of(record["question"])
        split = split_in_name(folder.absolute().parent.parent.name)
        pictures = (Picture.at(folder, "image.png"),)
        row = Row(
            where,
            f"{kind}/{folder.name}",
            "vqa",
            pictures,
            (),
            question,
            category=kind,
            split=split,
        )
        if "choices" not in record:
            return [replace(row, answers=(text_of(record["answer"]),))]
        if record.get("ques_type", kind) != "choose_img":
            return [with_options(row, record["choices"], record["answer"])]
        options = [Picture.at(folder, name) for name in record["choices"]]
        return [
            with_picture_options(
                replace(row, question=escape_mentions(question)), options, record["answer"]
            )
        ]


class ScienceQa(Layout):
    """`problems.json` and `images/{split}/{id}/`. Lecture and solution are never shown."""

    licence: ClassVar[str] = _LICENCE

    def read(self) -> Rows:
        for path in self.files("problems.json"):
            yield from convert(keyed_records(path), self._rows)

    def _rows(self, where: str, entry: Any) -> list[Row]:
        name, record = entry
        file = f"{record['split']}/{name}/{record['image']}"
        pictures = (self.picture(f"images/{file}", file),) if record["image"] else ()
        return [self.row(where, name, pictures, record)]

    @staticmethod
    def row(where: str, name: str, pictures: tuple[Picture, ...], record: Any) -> Row:
        question = " ".join(
            filter(None, (text_of(record.get("hint")), text_of(record["question"])))
        )
        subject, split = text_of(record.get("subject")), split_name(record.get("split"))
        row = Row(where, name, "", pictures, (), question, category=subject, split=split)
        return with_options(row, record["choices"], int(record["answer"]))


class PuzzleVqa(Layout):
    """`data/{pattern}.json`. Caption, explanation and deduction are never shown."""

    def read(self) -> Rows:
        for path in self.files("data/*.json", "*.json"):
            yield from convert(line_records(path), partial(self._rows, path))

    def _rows(self, path: Path, where: str, record: Any) -> list[Row]:
        options, answer = (
            [text_of(option) for option in record["options"]],
            text_of(record["answer"]),
        )
        if answer not in options:
            raise UserError("its answer is not among its options")
        name = text_of(record["image"])
        pictures, question = (self.picture(f"data/{name}", name),), text_of(record["question"])
        row = Row(where, Path(name).stem, "", pictures, (), question, category=path.stem)
        return [with_options(row, options, options.index(answer))]


def panels_question(count: int) -> str:
    shape = {3: "fill a 2 by 2 grid, row by row", 8: "fill a 3 by 3 grid, row by row"}
    return (
        f"{mention(0)} to {mention(count - 1)} {shape.get(count, 'form a row')}. Which comes last?"
    )


class RavenIq(Layout):
    """IQ-50: `exp-N/query-K.png` and `answer-{a…f}.png`. `a` is right, so they are shuffled."""

    takes_demonstrations: ClassVar[bool] = False

    def read(self) -> Rows:
        files = self.files("exp-*/answer-a.png", "*/exp-*/answer-a.png")
        return convert(((str(path.parent), path.parent) for path in files), self._rows)

    def _rows(self, where: str, folder: Path) -> list[Row]:
        panels = tuple(Picture(str(path)) for path in sorted(folder.glob("query-*.png")))
        letters = random.Random(folder.name).sample("abcdef", 6)
        options = [Picture.at(folder, f"answer-{letter}.png") for letter in letters]
        if not panels:
            raise UserError("it has no query-1.png")
        row = Row(where, folder.name, "", panels, (), panels_question(len(panels)), split="test")
        return [with_picture_options(row, options, letters.index("a"))]


class MmBench(Layout):
    """`mmbench_{split}_*.tsv`, with base64 pictures. Rotated copies keep their own `index`."""

    def read(self) -> Rows:
        for path, split in self.split_files("*.tsv"):
            table = list(read_table(path, {"index", "a"}.issubset, "the columns index, A and B"))
            data = {row.cells.get("index"): row.cells.get("image", "") for row in table}

            def rows(where: str, row: Any, data: Any = data, split: str = split) -> list[Row]:
                if row.problem:
                    raise UserError(row.problem)
                image = row.cells["image"]
                encoded = data[image] if len(image) <= 64 else image  # Another row's index.
                picture = Picture(data=base64.b64decode(encoded))
                return [mmbench_row(where, row.cells, picture, split)]

            yield from convert(((row.where, row) for row in table), rows)


def mmbench_row(where: str, cells: Any, picture: Picture, split: str) -> Row:
    def given(name: str) -> str:
        return "" if (text := text_of(cells.get(name))) == "nan" else text

    question = " ".join(filter(None, (given("hint"), given("question"))))
    options = tuple(filter(None, map(given, "abcd")))
    answers = (options["ABCD".index(given("answer"))],) if given("answer") else ()
    texts = answers, question, options, given("category")
    return Row(where, given("index"), "multiple_choice", (picture,), *texts, split=split)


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
                panels, target = arrays["image"].reshape(16, 160, 160), int(arrays["target"])
        except (zipfile.BadZipFile, EOFError, OSError) as error:
            raise UserError(f"it is damaged: {error}") from None
        images = [Image.fromarray(panel.astype(np.uint8)) for panel in panels]
        pictures = [Picture(data=encode_image(image, lossless=True)[0]) for image in images]
        question = panels_question(8)
        key, category = f"{path.parent.name}/{path.stem}", path.parent.name
        row = Row(where, key, "", tuple(pictures[:8]), (), question, category=category, split=split)
        return [with_picture_options(row, pictures[8:], target)]
