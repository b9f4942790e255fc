"""Turning each row of a user's table into a `Row`."""

from functools import cache, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmicl.config import suggest
from mmicl.errors import UserError
from mmicl.io.ledger import note_once
from mmicl.io.sources import ImageSource
from mmicl.io.tables import TableRow, column_key
from mmicl.io.text import one_form, text_of
from mmicl.layouts import cells as cell
from mmicl.layouts.columns import (
    LABEL_NAMES,
    Meaning,
    find_meaning,
)
from mmicl.layouts.own_files import RECENT_IMAGES, is_base64_image, is_name
from mmicl.layouts.rows import MAX_IMAGES, LeftOut, Row
from mmicl.layouts.splits import folder_split, mentioned_split, split_name

if TYPE_CHECKING:
    from mmicl.layouts.table import Columns

ROBOFLOW_TABLE = "_classes.csv"
MARKS = {"": False, "0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
"""What a column of one class may hold."""
_IMAGE_FOLDERS = ("images", "image", "img", "imgs")
_IMG2DATASET = {"key", "url", "status", "error_message"}


class Reading:
    """One table's rows, and what the earlier ones have shown of its columns."""

    def __init__(self, layout: "Columns", file: Path, split: str) -> None:
        self._layout, self._file, self._split = layout, file, split
        self._folder = layout.image_folder if layout.images or not file.is_file() else file.parent
        self._keys: dict[str, None] = {}
        self._meaning = Meaning({})
        self._complete = False
        self._numbered: list[tuple[int, str]] = []
        self._named = lru_cache(RECENT_IMAGES)(self._image)
        self._lettered: bool | None = None
        self._embedded: dict[str, str] = {}
        self._other_folders = cache(self._find_other_folders)

    def row(self, default_id: str, row: TableRow) -> Row:
        if row.problem:
            raise UserError(row.problem)
        meaning = self._meaning_of(row)
        cells = {name: row.cells.get(key) for name, key in meaning.named.items()}
        split = split_name(cells["split"]) if "split" in cells else self._split
        answers = self._answers(row, cells, split)
        images, numbers = self._sources_of(row, cells, split)
        if self._layout.classes:
            fields = _as_class(images, answers)
        else:
            fields = self._asked(row, cells, images, numbers, answers)
        return Row(
            row.where,
            id=text_of(cells.get("id")) or default_id,
            category=text_of(cells["category"]) if "category" in cells else "",
            split=split if "split" in cells else self._split_of(images),
            **fields,
        )

    def _meaning_of(self, row: TableRow) -> Meaning:
        layout = self._layout
        if not row.cells.keys() <= self._keys.keys():
            keys = self._keys | dict.fromkeys(row.cells.keys())
            if self._file.name == ROBOFLOW_TABLE and not layout.columns:
                image, *classes = keys
                self._meaning = Meaning({"image": image}, one_hot=classes)
            else:
                kinds = {"labels": layout.holds_labels, "classes": layout.classes}
                self._meaning = find_meaning(keys, layout.columns, **kinds)
            self._keys, named = keys, self._meaning.named
            self._numbered = sorted((int(n[6:]), n) for n in named if n.startswith("image_"))
            self._complete = self._meaning.has_images and "answer" in named
            for name, key in sorted(self._meaning.guessed.items() - {("image", "file_name")}):
                note_once(f"{layout.path}: the column '{key}' is read as columns.{name}.")
        meaning = self._meaning
        for key in layout.columns.values():
            if column_key(key) not in self._keys:
                raise UserError(f"there is no column '{key}'. {suggest(key, self._keys)}")
        if not self._complete:
            # In a table without images, a column that is not used may be theirs.
            unused = row.cells.keys() - {*meaning.named.values(), *meaning.letters}
            if not meaning.one_hot and (unused or "answer" not in meaning.named):
                raise self._unexpected()
        return meaning

    def _unexpected(self) -> UserError:
        found = ", ".join(self._keys)
        chats = " For chats, set kind=conversations" * ("messages" in self._keys)
        return UserError(f"expected {self._layout.expected}, found {found:.300}.{chats}")

    def _answers(self, row: TableRow, cells: dict[str, Any], split: str) -> tuple[str, ...]:
        if self._keys.keys() >= _IMG2DATASET and row.cells.get("status") != "success":
            raise LeftOut("img2dataset could not fetch its image")
        if self._meaning.one_hot:
            return self._hot_classes(row)
        answers = tuple(filter(None, cell.texts_of(cells["answer"])))
        hidden = cells["answer"] is None or (answers == ("?",) and "options" in cells)
        if hidden and split != "train":
            if not self._layout.unanswered:
                raise LeftOut("it has no label")
            return ()
        return answers

    def _hot_classes(self, row: TableRow) -> tuple[str, ...]:
        marks = {key: text_of(row.cells.get(key)).lower() for key in self._meaning.one_hot}
        for key in (key for key, mark in marks.items() if mark not in MARKS):
            raise UserError(f"{self._unexpected()} If each is a class, '{key}' must be 0 or 1")
        hot = [k for k, mark in marks.items() if MARKS[mark] and k != "unlabeled"]
        if not hot:
            raise LeftOut("it has no label")
        names = tuple(row.headers.get(key, key) for key in hot)
        return names if self._layout.classes else (", ".join(names),)

    def _asked(
        self,
        row: TableRow,
        cells: dict[str, Any],
        images: tuple[ImageSource, ...],
        numbers: list[int],
        answers: tuple[str, ...],
    ) -> dict[str, Any]:
        """The fields of a row that is a question or a caption."""
        question, options = text_of(cells.get("question")), tuple[str, ...]()
        if "options" in cells or self._meaning.letters:
            places, options = self._options(row, cells, answers)
            answers = cell.among(answers, places)
        if self._lettered:
            question = " ".join(filter(None, (text_of(row.cells.get("hint")), question)))
        whole = " ".join((question, *options, *answers)) if images else ""
        markers = cell.NUMBERED_MARKER.findall(whole)
        if linked := len(images) > 1 or bool(self._numbered or markers):
            # A list's images are counted from 1, unless the text speaks of image 0.
            first = int(not self._numbered and 0 not in map(int, markers))
            renumber = partial(cell.renumber, numbers=numbers, first_marker=first)
            question = renumber(question)
            answers, options = (tuple(map(renumber, texts)) for texts in (answers, options))
        task = "multiple_choice" if options else "vqa" if question else self._unasked_task()
        if "video" in cells and cell.is_filled(cells["video"]):
            clip = self._layout.image(cells["video"], self._folder)
            images += clip.frames(self._layout.frames)
            task = {"vqa": "video_qa", "multiple_choice": task}.get(task, "video_caption")
        fixed = cells.get("demonstrations")
        # An empty cell leaves the choice to the build; an empty list asks for none.
        shown = fixed is not None and (isinstance(fixed, list) or cell.is_filled(fixed))
        return {
            "task": task,
            "pictures": images,
            "answers": answers,
            "question": question,
            "options": options,
            "group": text_of(cells.get("group")),
            "links": "names" if linked else "none",
            "demonstrations": tuple(cell.texts_of(fixed, cell.LIST_SEPARATORS)) if shown else None,
        }

    def _unasked_task(self) -> str:
        is_label = self._layout.holds_labels and self._meaning.named.get("answer") == "label"
        is_label |= self._meaning.guessed.get("answer") in (*LABEL_NAMES, "category")
        return "classification" if is_label or self._meaning.one_hot else "caption"

    def _options(
        self, row: TableRow, cells: dict[str, Any], answers: tuple[str, ...]
    ) -> tuple[list[str], tuple[str, ...]]:
        """The options in their lettered places, gaps included, and as they are shown."""
        if places := self._lettered_options(row, answers):
            return places, tuple(filter(None, places))
        given = cell.places_of(cells.get("options"), cell.LIST_SEPARATORS)
        places = [cell.item_text(item) for item in given]
        return places, tuple(text for text, i in zip(places, given, strict=True) if i is not None)

    def _lettered_options(self, row: TableRow, answers: tuple[str, ...]) -> list[str]:
        """The columns A, B, C… are options if the first row that fills them answers with one."""
        keys = self._meaning.letters
        if self._lettered is None and keys:
            places = [str(dict.get(row.cells, key) or "") for key in keys]  # Not yet a reading.
            if any(places):
                named = {*(key[-1] for key in keys), *(place.lower() for place in places)}
                self._lettered = not answers or answers[0].lower() in named
        texts = [text_of(row.cells.get(key)) for key in keys] if self._lettered else []
        return texts if any(texts) else []

    def _sources_of(
        self, row: TableRow, cells: dict[str, Any], split: str
    ) -> tuple[tuple[ImageSource, ...], list[int]]:
        """The images, and the number by which the text calls each."""
        value = cells.get("image")
        values = dict(
            enumerate(cell.items_of(self._shared(row, value) if "index" in row.cells else value))
        )
        if numbered := {
            n: cells[name] for n, name in self._numbered if cell.is_filled(cells[name])
        }:
            if min(numbered) < len(values):
                raise UserError(f"both image and image_{min(numbered)} are filled")
            values |= numbered
        if len(values) > MAX_IMAGES:
            raise UserError(f"it has more than {MAX_IMAGES} images")
        own = split if "split" in cells else None
        found = [(self._named if is_name(v) else self._image)(v, own) for v in values.values()]
        return tuple(found), list(values)

    def _image(self, value: Any, split: str | None) -> ImageSource:
        return self._layout.image(value, self._folder, self._other_folders(split))

    def _shared(self, row: TableRow, value: Any) -> Any:
        """VLMEvalKit embeds an image once. Later rows give the `index` of that row instead."""
        if not isinstance(value, str):
            return value
        if is_base64_image(value.strip("[]'\" ").partition("'")[0].partition('"')[0]):
            self._embedded[text_of(row.cells["index"])] = value
        return self._embedded.get(value, value)

    def _find_other_folders(self, split: str | None) -> list[Path]:
        """Where a table's images usually are, if not beside it: `images/`, or its split's."""
        if self._layout.images or not self._folder.is_dir():
            return []
        split = split or mentioned_split(self._file.name) or self._split
        folders = [path for path in sorted(self._folder.iterdir()) if path.is_dir()]
        own = [f for f in folders if f.name.lower() in _IMAGE_FOLDERS]
        folders += [path for f in own for path in sorted(f.glob("*/"))]
        return [*own, *(f for f in folders if folder_split(f.name) == split)]

    def _split_of(self, images: tuple[ImageSource, ...]) -> str:
        """Where a table of labels gives no splits, an image's own folder may."""
        layout = self._layout
        if self._split == "train" and (layout.holds_labels or layout.classes) and images:
            inner = images[0].path.removeprefix(f"{self._folder}/")
            folders = [] if inner.startswith("/") else inner.split("/")[:-1]
            return next(filter(None, map(folder_split, folders)), "train")
        return self._split


def _as_class(images: tuple[ImageSource, ...], answers: tuple[str, ...]) -> dict[str, Any]:
    if len(images) != 1:
        raise UserError(f"it has {len(images)} images, and an example of a class has one")
    if len(answers) > 1:
        raise UserError(f"it has {len(answers)} labels, and an example of a class has one")
    return {
        "task": "classification",
        "pictures": images,
        "answers": tuple(map(one_form, answers)),
    }
