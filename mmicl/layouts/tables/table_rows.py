"""Turning each row of a user's table into a `Row`."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache
from itertools import chain, compress, islice, takewhile
from pathlib import Path
from typing import Any

from mmicl.io.config import suggest
from mmicl.io.errors import UserError
from mmicl.io.images.sources import DEFAULT_FRAMES, ImageSource
from mmicl.io.ledger import note_once
from mmicl.io.tables import CLASSIFIED, TableRow, column_key
from mmicl.io.text import one_form, text_of
from mmicl.layouts.base import Rows
from mmicl.layouts.own_files import RECENT_IMAGES, is_base64_image, is_name, is_path
from mmicl.layouts.rows import MAX_IMAGES, LeftOut, Row, UnreadableSource, convert
from mmicl.layouts.split_fields import names_split, split_in_other_fields, split_in_record
from mmicl.layouts.splits import folder_split, most_held_out
from mmicl.layouts.tables import cells as cell
from mmicl.layouts.tables.answer_places import AnswerIs, is_number, only_reading, option_meant
from mmicl.layouts.tables.answers import ROWS_SEEN, Answers
from mmicl.layouts.tables.columns import (
    LABEL_NAMES,
    Meaning,
    find_column,
    find_meaning,
)
from mmicl.layouts.tables.settings import TableSettings

ROBOFLOW_TABLE = "_classes.csv"
MARKS = {"": False, "0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
"""What a column of one class may hold."""
ROWS_AHEAD = 1000
"""How many rows are looked at to settle what a column holds."""
_LARGE_ROWS_SEEN = 50
_IMAGE_FOLDERS = ("images", "image", "img", "imgs")
_IMG2DATASET = {"key", "url", "status", "error_message"}


class Reading:
    """One table's rows, and what they have shown of its columns."""

    def __init__(
        self, layout: TableSettings, file: Path, split: str, table: Iterable[TableRow]
    ) -> None:
        """`split` is the one that the table's name or folder says."""
        self._layout = layout
        self._file = file
        self._split = split
        self._table = iter(table)
        self._waiting = deque[TableRow]()
        """The rows that were looked at ahead of their turn."""
        self._folder = layout.image_folder if layout.images or not file.is_file() else file.parent
        self._keys: dict[str, None] = {}
        self._meaning = Meaning({})
        self._complete = self._has_looked_ahead = False
        self._numbered: list[tuple[int, str]] = []
        self._named = lru_cache(RECENT_IMAGES)(self._image)
        self._lettered: bool | None = None
        self._answer_is = layout.answer_is
        self._open_answers: Answers | None = None
        self._embedded: dict[str, str] = {}
        self._other_folders = cache(self._find_other_folders)

    def rows(self, prefix: str, first: int) -> Rows:
        table = iter(self._next_row, None)
        records = ((row.where, (f"{prefix}{n}", row)) for n, row in enumerate(table, first))
        yield from convert(records, lambda _, record: [self._row(*record)])
        if self._keys:
            self._check_settings()

    def _next_row(self) -> TableRow | None:
        return self._waiting.popleft() if self._waiting else next(self._table, None)

    def _ahead(self) -> Iterator[TableRow]:
        """The next rows, which are still read in their turn."""
        yield from list(self._waiting)
        try:
            for row in islice(self._table, ROWS_AHEAD - len(self._waiting)):
                self._waiting.append(row)
                yield row
        except UserError as error:
            raise UnreadableSource(str(error)) from None

    def _check_settings(self) -> None:
        layout, meaning = self._layout, self._meaning
        if layout.answer_is and "options" not in meaning.named and not meaning.letters:
            raise UserError(f"answer_is has no effect on {self._file}, which has no options.")
        if layout.answer_form and (layout.classes or meaning.one_hot):
            raise UserError(f"answer_form has no effect on {self._file}, which holds classes.")
        if layout.frames != DEFAULT_FRAMES and "video" not in meaning.named:
            raise UserError(f"frames has no effect on {self._file}, which has no column video.")

    def _row(self, default_id: str, row: TableRow) -> Row:
        if row.problem:
            raise UserError(row.problem)
        layout, meaning = self._layout, self._meaning_of(row)
        cells = {name: row.cells.get(key) for name, key in meaning.named.items()}
        # A query is labelled whatever its split is called.
        is_other = layout.unlabelled and not names_split(cells.get("split"))
        stated = None if is_other else split_in_record(cells, "split")
        if meaning.may_be_splits:
            stated = split_in_other_fields(row.cells, meaning.may_be_splits)
        if "error_message" in self._keys and self._was_not_fetched(row):
            raise LeftOut("img2dataset could not fetch its image")
        answers = self._answers(row, cells)
        images, numbers = self._sources_of(row, cells, stated)
        is_label = bool(answers) and (layout.classes or "question" not in cells)
        has_clip = "video" in cells and cell.is_filled(cells["video"])
        clips = [layout.image(cells["video"], self._folder)] if has_clip else []
        in_folder = layout.split_of_images([*images, *clips], answers[0] if is_label else "")
        if "split" in cells and stated:
            split = stated
        else:
            in_part = folder_split(row.part) if row.part else None
            split = most_held_out([stated, self._split, in_folder, in_part])
        is_unwanted = meaning.one_hot or (split != "train" and not layout.unanswered)
        if not answers and is_unwanted and not layout.unlabelled:
            raise LeftOut("it has no label")
        if layout.classes:
            fields = _as_class(images, answers)
        else:
            fields = self._asked(row, cells, images, numbers, answers)
        name = text_of(cells.get("id")) or default_id
        if layout.unlabelled and layout.classes:
            name = text_of(cells["image"]) if is_path(cells.get("image")) else row.where
        return Row(
            row.where,
            id=name,
            category=text_of(cells["category"]) if "category" in cells else "",
            group=text_of(cells["group"]) if "group" in cells else "",
            split=split,
            **fields,
        )

    def _was_not_fetched(self, row: TableRow) -> bool:
        return self._keys.keys() >= _IMG2DATASET and row.cells.get("status") != "success"

    def _meaning_of(self, row: TableRow) -> Meaning:
        if not row.cells.keys() <= self._keys.keys():
            self._learn(row)
        meaning = self._meaning
        if not self._complete:
            # In a table without images, a column that is not used may be theirs.
            used = {*meaning.named.values(), *meaning.letters, *meaning.may_be_splits}
            if self._layout.unlabelled or "answer" not in meaning.named:
                raise UnreadableSource(f"{self._file}: {self._unexpected()}")
            if row.cells.keys() - used:
                raise self._unexpected()
        return meaning

    def _learn(self, row: TableRow) -> None:
        """Take in a row's columns. Records need not all have every one, so later ones count too."""
        layout, keys = self._layout, self._keys | dict.fromkeys(row.cells.keys())
        mapped = {column_key(key): name for name, key in layout.columns.items()}
        has_usual = all(find_column(name, keys, layout.columns) for name in ("image", "answer"))
        if not (
            row.number or self._has_looked_ahead or (has_usual and mapped.keys() <= keys.keys())
        ):
            self._has_looked_ahead = True
            for later in takewhile(lambda later: not _holds_bytes(later), self._ahead()):
                keys |= dict.fromkeys(later.cells.keys())
        for key in (key for key in mapped if key not in keys):
            setting = f"columns.{mapped[key]}"
            raise UnreadableSource(
                f"{setting}: {self._file} has no column '{key}'. {suggest(key, keys)}"
            )
        self._keys, self._meaning = keys, self._find_meaning(keys, row)
        meaning, named = self._meaning, self._meaning.named
        for key in (key for key, name in mapped.items() if name not in named):
            raise UnreadableSource(f"columns.{mapped[key]} has no effect on a table of classes.")
        self._numbered = sorted((int(n[6:]), n) for n in named if n.startswith("image_"))
        has_answers = "answer" in named or bool(meaning.one_hot) or layout.unlabelled
        self._complete = meaning.has_images and has_answers
        for name, key in sorted(meaning.guessed.items() - {("image", "file_name")}):
            note_once(f"{layout.path}: the column '{key}' is read as columns.{name}.")

    def _find_meaning(self, keys: dict[str, None], row: TableRow) -> Meaning:
        layout = self._layout
        if self._file.name == ROBOFLOW_TABLE and not layout.columns:
            image, *classes = keys
            return Meaning({"image": image}, one_hot=classes)
        try:
            return find_meaning(
                keys,
                layout.columns,
                labels=layout.holds_labels,
                classes=layout.classes,
                unlabelled=layout.unlabelled,
                split_names_in=self._columns_of_split_names(row),
            )
        except UserError as error:
            raise UnreadableSource(f"{self._file}: {error}") from None

    def _columns_of_split_names(self, row: TableRow) -> set[str]:
        keys = {key for key, value in dict.items(row.cells) if names_split(value)} - {"split"}
        ahead = self._ahead()
        while keys and (later := next(ahead, None)):
            keys = {key for key in keys if names_split(dict.get(later.cells, key) or "train")}
        return keys

    def _unexpected(self) -> UserError:
        columns = ", ".join(self._keys)
        advice = " For chats, set kind=conversations; their JSON must be a plain list, or lines"
        chats = advice if "messages" in self._keys else ""
        return UserError(f"expected {self._layout.expected}, found {columns:.300}.{chats}")

    def _answers(self, row: TableRow, cells: dict[str, Any]) -> tuple[str, ...]:
        if self._meaning.one_hot:
            return self._hot_classes(row)
        if self._layout.classes or "answer" not in cells:
            return tuple(filter(None, cell.texts_of(cells.get("answer"))))
        if self._open_answers is None:
            self._open_answers = self._settle_answers(row)
        answers = self._open_answers(cells["answer"])
        return () if answers == ("?",) and "options" in cells else answers

    def _settle_answers(self, row: TableRow) -> Answers:
        """Rows that name their demonstrations may each teach another order of keys."""
        named, form = self._meaning.named, self._layout.answer_form
        seen = _LARGE_ROWS_SEEN if _holds_bytes(row) else ROWS_SEEN
        rows = [row, *islice(self._ahead(), seen - 1)]
        cells = [dict.get(each.cells, named["answer"]) for each in rows]
        if "options" in named and any(isinstance(answer, str) for answer in cells):
            form = form or "text"  # An option is text, whatever it looks like.
        fixed = "demonstrations" in named or any("demonstrations" in each.cells for each in rows)
        return Answers(form, cells, order_keys=not fixed)

    def _hot_classes(self, row: TableRow) -> tuple[str, ...]:
        marks = {key: text_of(row.cells.get(key)).lower() for key in self._meaning.one_hot}
        for key in (key for key, mark in marks.items() if mark not in MARKS):
            raise UserError(f"{self._unexpected()} If each is a class, '{key}' must be 0 or 1")
        hot = [k for k, mark in marks.items() if MARKS[mark] and k != "unlabeled"]
        names = tuple(row.headers.get(key, key) for key in hot)
        return names if self._layout.classes or not names else (", ".join(names),)

    def _asked(
        self,
        row: TableRow,
        cells: dict[str, Any],
        images: tuple[ImageSource, ...],
        numbers: list[int],
        answers: tuple[str, ...],
    ) -> dict[str, Any]:
        """The fields of a row that is a question or a caption."""
        question, places = text_of(cells.get("question")), list[str]()
        if "options" in cells or self._meaning.letters:
            places, is_shown = self._options(row, answers)
        if self._lettered:
            question = " ".join(filter(None, (text_of(row.cells.get("hint")), question)))
        written = [question, *places]
        if any(cell.BARE_MARKER in text for text in written):
            question, *places = cell.bare_markers_in_order(written, numbers)
        options = tuple(compress(places, is_shown)) if places else ()
        if any(places) and answers:
            reading = self._reading_of_numbers(row, answers[0])
            answers = cell.among(tuple(option_meant(a, places, reading) for a in answers), places)
        whole = " ".join((question, *options, *answers)) if images else ""
        markers = cell.NUMBERED_MARKER.findall(whole)
        has_mention = cell.BARE_MARKER in written[0] and "{image_" in question
        if linked := len(images) > 1 or bool(self._numbered or markers) or has_mention:
            # A list's images are counted from 1, unless the text speaks of image 0.
            first = int(not self._numbered and 0 not in map(int, markers))
            texts = [question, *options, *answers]
            texts = cell.words_as_markers(texts, numbers, is_list=not self._numbered)
            question, *rest = (cell.renumber(text, numbers, first) for text in texts)
            options, answers = tuple(rest[: len(options)]), tuple(rest[len(options) :])
        open_task = self._open_answers and self._open_answers.task(asked=bool(question))
        if options:
            task = "multiple_choice"
        elif open_task:
            task = open_task
        else:
            task = "vqa" if question else self._unasked_task()
        if "video" in cells and cell.is_filled(cells["video"]):
            clip = self._layout.image(cells["video"], self._folder)
            images += clip.frames(self._layout.frames)
            if not options and not open_task:
                task = "video_qa" if question else "video_caption"
        fixed = cells.get("demonstrations")
        # An empty cell leaves the choice to the build; an empty list asks for none.
        shown = fixed is not None and (isinstance(fixed, list) or cell.is_filled(fixed))
        return {
            "task": task,
            "pictures": images,
            "answers": answers,
            "question": question,
            "options": options,
            "links": "names" if linked else "none",
            "demonstrations": tuple(cell.texts_of(fixed, cell.LIST_SEPARATORS)) if shown else None,
        }

    def _unasked_task(self) -> str:
        column = self._meaning.named.get("answer")
        is_label = self._layout.holds_labels and column in ("label", "true_label")
        is_label |= self._meaning.guessed.get("answer") in (*LABEL_NAMES, "category")
        return "classification" if is_label or self._meaning.one_hot else "caption"

    def _options(self, row: TableRow, answers: tuple[str, ...]) -> tuple[list[str], list[bool]]:
        """The options in their lettered places, gaps included, and which of them are shown."""
        if places := self._lettered_options(row, answers):
            return places, list(map(bool, places))
        written = row.cells.get(self._meaning.named.get("options", ""))
        given = cell.places_of(written, cell.LIST_SEPARATORS)
        return [cell.item_text(item) for item in given], [item is not None for item in given]

    def _reading_of_numbers(self, row: TableRow, answer: str) -> AnswerIs:
        """What the table's answers are. The first rows with options settle that for all."""
        if self._answer_is is None:
            key = self._meaning.named["answer"]
            # Only a text table's rows have numbers, and its cells have no types.
            quoted = not row.number and type(row.cells[key]) is str
            rows = chain([row], self._ahead() if is_number(answer) else ())
            self._answer_is = only_reading(self._choices(rows, key), str(self._file), quoted)
        return self._answer_is

    def _choices(self, rows: Iterable[TableRow], key: str) -> Iterator[tuple[str, list[str]]]:
        """The answer and options of each row that has both. A bad row is named in its turn."""
        for row in rows:
            with suppress(UserError):
                answers = tuple(filter(None, cell.texts_of(row.cells.get(key))))
                if answers and any(places := self._options(row, answers)[0]):
                    yield answers[0], places

    def _lettered_options(self, row: TableRow, answers: tuple[str, ...]) -> list[str]:
        """The columns A, B, C… are options if the first row that fills them answers with one."""
        keys = self._meaning.letters
        if self._lettered is None and keys:
            places = [str(dict.get(row.cells, key) or "") for key in keys]  # Not yet a reading.
            if any(places):
                self._lettered = not answers or cell.names_option(answers[0], places)
                self._lettered |= self._layout.answer_is is not None
        texts = [text_of(row.cells.get(key)) for key in keys] if self._lettered else []
        return texts if any(texts) else []

    def _sources_of(
        self, row: TableRow, cells: dict[str, Any], split: str | None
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
        images = [(self._named if is_name(v) else self._image)(v, split) for v in values.values()]
        return tuple(images), list(values)

    def _image(self, value: Any, split: str | None) -> ImageSource:
        image = self._layout.image(value, self._folder, self._other_folders(split))
        return replace(image, name=value) if self._layout.unlabelled and is_path(value) else image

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
        split = split or self._split
        folders = [path for path in sorted(self._folder.iterdir()) if path.is_dir()]
        own = [f for f in folders if f.name.lower() in _IMAGE_FOLDERS]
        folders += [path for f in own for path in sorted(f.glob("*/"))]
        above = [] if self._folder == self._layout.folder else [self._layout.folder]
        if self._keys.keys() >= CLASSIFIED:  # It names images as the command was given them.
            above.append(Path.cwd())
        return [*own, *(f for f in folders if folder_split(f.name) == split), *above]


def _holds_bytes(row: TableRow) -> bool:
    """Such rows are large, and come from formats whose rows all have the same columns."""
    return any(
        isinstance(value, bytes) or (isinstance(value, dict) and "bytes" in value)
        for value in dict.values(row.cells)
    )


def _as_class(images: tuple[ImageSource, ...], answers: tuple[str, ...]) -> dict[str, Any]:
    if not images:
        raise UserError("it names no image")
    if len(images) > 1:
        raise UserError(f"it has {len(images)} images, and an example of a class has one")
    if len(answers) > 1:
        raise UserError(f"it has {len(answers)} labels, and an example of a class has one")
    return {
        "task": "classification",
        "pictures": images,
        "answers": tuple(map(one_form, answers)),
    }
