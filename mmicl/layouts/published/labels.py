"""Images with class labels in lists: Wikiart and MiniImageNet."""

from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from mmicl.io.errors import UserError
from mmicl.io.opener import Opener, Records
from mmicl.layouts.base import Layout, Rows
from mmicl.layouts.rows import Row, convert

_QUESTIONS = {
    "artist": "Who painted this picture?",
    "style": "In which style is this picture painted?",
    "genre": "To which genre does this picture belong?",
}


def _lines(opener: Opener, path: Path, separator: str = ",") -> Records:
    for number, cells in opener.cells(path, separator):
        if any(cells):
            yield f"{path}, row {number}", cells


class Wikiart(Layout):
    """`{artist,style,genre}_{split}.csv` with `{artist,style,genre}_class.txt`."""

    licence: ClassVar[str] = "non-commercial research, under WikiArt's terms"

    def read(self) -> Rows:
        for path, split in self.split_files("*_*.csv", "*/*_*.csv"):
            if (aspect := path.name.split("_")[0]) in _QUESTIONS:
                classes = _lines(self.opener, path.with_name(f"{aspect}_class.txt"), " ")
                names = {cells[0]: " ".join(cells[1:]).replace("_", " ") for _, cells in classes}
                yield from convert(
                    _lines(self.opener, path), partial(self._rows, aspect, names, split)
                )

    def _rows(
        self, aspect: str, names: dict[str, str], split: str, where: str, cells: Any
    ) -> list[Row]:
        name, label = ",".join(cells[:-1]), cells[-1].strip()
        if label not in names:
            raise UserError(f"the class {label!r} is not in {aspect}_class.txt")
        images = (self.picture(name, f"wikiart/{name}"),)
        answers = (names[label].strip(),)
        question, key = _QUESTIONS[aspect], f"{aspect}/{name}"
        return [Row(where, key, "vqa", images, answers, question, category=aspect, split=split)]


class MiniImageNet(Layout):
    """`{split}.csv` with `filename,label`. The labels are WordNet ids, so use made-up ones."""

    licence: ClassVar[str] = "non-commercial research, under ImageNet's terms"
    has_classes: ClassVar[bool] = True

    def read(self) -> Rows:
        for path, split in self.split_files("*.csv"):
            records = (
                (where, cells)
                for where, cells in _lines(self.opener, path)
                if cells[0].lower() != "filename"
            )
            yield from convert(records, partial(self._rows, path.name.split(".")[0], split))

    def _rows(self, folder: str, split: str, where: str, cells: Any) -> list[Row]:
        name, label = (cell.strip() for cell in cells)
        image = self.picture(f"images/{name}", f"{folder}/{label}/{name}", name)
        return [Row(where, name, "classification", (image,), (label,), split=split)]
