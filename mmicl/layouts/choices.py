"""Multiple choice, where options may be pictures: IconQA, ScienceQA, PuzzleVQA and RAVEN."""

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

_LICENCE = "CC BY-NC-SA 4.0"


def _choice(row: Row, options: list[Any], answer: int) -> Row:
    texts = tuple(map(text_of, options))
    if not 0 <= answer < len(texts):
        raise UserError(f"its answer is option {answer} of {len(texts)}")
    return replace(row, task="multiple_choice", options=texts, answers=(texts[answer],))


def _picture_choice(row: Row, options: list[Picture], answer: int) -> Row:
    """Options that are pictures follow the row's own, and are called by their names."""
    names = [mention(len(row.pictures) + index) for index in range(len(options))]
    linked = replace(row, pictures=(*row.pictures, *options), links="names")
    return _choice(linked, names, answer)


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
            return [_choice(row, record["choices"], record["answer"])]
        options = [Picture.at(folder, name) for name in record["choices"]]
        return [
            _picture_choice(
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
        question = " ".join(
            filter(None, (text_of(record.get("hint")), text_of(record["question"])))
        )
        subject, split = text_of(record.get("subject")), split_name(record["split"])
        row = Row(where, name, "", pictures, (), question, category=subject, split=split)
        return [_choice(row, record["choices"], record["answer"])]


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
        return [_choice(row, options, options.index(answer))]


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
        question = f"{mention(0)} to {mention(7)} fill a 3 by 3 grid, row by row. Which comes last?"
        key, category = f"{path.parent.name}/{path.stem}", path.parent.name
        row = Row(where, key, "", tuple(pictures[:8]), (), question, category=category, split=split)
        return [_picture_choice(row, pictures[8:], target)]
