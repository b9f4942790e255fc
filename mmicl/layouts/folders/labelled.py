"""Labelled images as other tools keep them: folders with tables or text files, and Label Studio."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

from mmicl.io.errors import UserError, shorten
from mmicl.io.images.sources import ImageSource
from mmicl.io.jsonfiles import open_bytes
from mmicl.io.ledger import Ledger, ignore
from mmicl.io.tables import TABLE_SUFFIXES, NoHeader, TableRow, keyed_rows, table_suffix
from mmicl.io.text import decode, one_form, text_of
from mmicl.layouts.base import Layout, Rows
from mmicl.layouts.folders.class_folders import Files, is_image, walk
from mmicl.layouts.folders.yolo import is_yolo_text
from mmicl.layouts.rows import MAX_TEXT_CHARACTERS, BadRow, LeftOut, Row, convert
from mmicl.layouts.split_paths import split_in_path
from mmicl.layouts.splits import folder_split, most_held_out, split_affix
from mmicl.layouts.tables.columns import find_meaning
from mmicl.layouts.tables.table import Columns
from mmicl.layouts.tables.table_rows import MARKS, ROBOFLOW_TABLE

METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet", ROBOFLOW_TABLE)
_SPLIT_ORDER = ("train", "validation", "test")
_SHARD = re.compile(r"-[0-9]{5}-of-[0-9]{5}")
_BOOKKEEPING = (
    *("id", "inner_id", "unique_id", "import_id", "project", "task", "file_upload", "origin"),
    *("created_at", "updated_at", "draft_created_at", "completed_by", "updated_by", "lead_time"),
    *("total_annotations", "cancelled_annotations", "total_predictions", "result_count"),
    *("comment_count", "unresolved_comment_count", "bulk_created", "from_name", "to_name"),
)


def metadata_files(files: Files) -> list[Path]:
    """The tables that `datasets` and Roboflow put beside images, at any depth."""
    return [folder / n for folder, names in files.items() for n in names if n.lower() in METADATA]


def loose_tables(root: Path, files: Files) -> list[Path]:
    """The tables at the top of a folder, or of its split folders. A sample submission is none."""
    return [
        folder / name
        for folder, names in files.items()
        if folder == root or (folder.parent == root and _may_hold_tables(folder.name))
        for name in names
        if table_suffix(Path(name)) in TABLE_SUFFIXES
        and not re.search(r"submission|\.txt$|^~\$", name, re.IGNORECASE)
    ]


def _may_hold_tables(name: str) -> bool:
    return name.lower() in ("data", "annotations") or bool(folder_split(name) or split_affix(name))


def read_tables(layout: Columns, paths: list[Path]) -> Rows:
    """The rows of a folder's tables. Each table's folder or name says its split."""
    root, counts = Path(layout.path), Counter[str]()
    splits = {
        path: split_in_path(path.relative_to(root).parts, layout.named_split) for path in paths
    }
    for path in sorted(paths, key=lambda path: _SPLIT_ORDER.index(splits[path])):
        split = splits[path]
        table = (_without_file_name(row, layout.opener.ledger) for row in layout.open_table(path))
        for row in layout.read_rows(table, split, f"{split}-", file=path, first=counts[split]):
            counts[split] += 1
            yield row


def _without_file_name(row: TableRow, ledger: Ledger) -> TableRow:
    """`datasets` reads the column `image_1_file_name` as `image_1`."""
    if not any(key.endswith(("_file_name", "_file_names")) for key in row.cells):
        return row
    cells = {re.sub(r"(?<=.)_file_names?$", "", key): value for key, value in row.cells.items()}
    return next(keyed_rows([(row.where, cells)], ledger), row)


class ImageFolder(Columns):
    """Images with `metadata.csv`, Roboflow's `_classes.csv`, or Kaggle's table for each split."""

    holds_labels: ClassVar[bool] = True

    def read(self) -> Rows:
        root = Path(self.path)
        files = walk(root)
        paths = metadata_files(files) or self._answered(loose_tables(root, files))
        if not paths:
            raise NoHeader(f"{root} holds no table with {self.expected}.")
        places: dict[tuple[Path, str], Path] = {}
        for path in paths:
            place = path.parent, split_in_path(path.relative_to(root).parts)
            if (other := places.setdefault(place, path)) != path and not _SHARD.search(path.name):
                raise UserError(
                    f"{other} and {path.name} could each be the {place[1]} split. Give one of "
                    "them in place of the folder, or make each a source of a config."
                )
        return read_tables(self, paths)

    def _answered(self, paths: list[Path]) -> list[Path]:
        """The tables that have answers. A column that is none in one table is none in another."""
        columns = {path: self._answer_columns(path) for path in paths}
        others = {key for keys, answers in columns.values() for key in keys - answers}
        return [path for path, (_, answers) in columns.items() if answers - others]

    def _answer_columns(self, path: Path) -> tuple[set[str], set[str]]:
        """A table's columns, and those that hold its answers."""
        try:
            rows = self.first_cells(path)
            keys = dict.fromkeys(chain.from_iterable(rows))
            meaning = find_meaning(keys, self.columns, labels=True, classes=self.classes)
        except NoHeader:
            return set(), set()
        except UserError as error:
            raise (error if str(path) in str(error) else UserError(f"{path}: {error}.")) from None
        if "answer" in meaning.named:
            return set(keys), {meaning.named["answer"]}
        marks = {str(row.get(key) or "").lower() for row in rows for key in meaning.one_hot}
        return set(keys), set(meaning.one_hot) if marks <= MARKS.keys() else set()


def caption_files(files: Files) -> dict[Path, Path]:
    """Each image that has a text file of the same name beside it, with that file."""
    pairs = {}
    for folder, names in files.items():
        texts = {name[:-4]: name for name in names if name.lower().endswith(".txt")}
        for name in names if texts else ():
            if is_image(name) and (text := texts.get(name.rpartition(".")[0])):
                pairs[folder / name] = folder / text
    return pairs


class CaptionFiles(Layout):
    """`NAME.jpg` beside its caption in `NAME.txt`, as img2dataset writes them without tars."""

    tells_unread: ClassVar[bool] = True

    def read(self) -> Rows:
        if self.images:
            raise UserError(f"images= has no effect on {self.path}, which holds its own.")
        pairs = caption_files(walk(Path(self.path))).items()
        if not pairs:
            raise UserError(f"{self.path} has no image with a .txt file of the same name.")
        return convert(((str(text), (image, text)) for image, text in pairs), self._rows)

    def _rows(self, where: str, pair: tuple[Path, Path]) -> list[Row]:
        self.opener.ledger.use(pair[1])
        with open_bytes(pair[1]) as stream:
            caption = decode(stream.read(4 * MAX_TEXT_CHARACTERS + 4), "it", self.encoding).strip()
        if not caption:
            raise LeftOut("it has no caption")
        if is_yolo_text(caption):
            raise UserError("it holds YOLO boxes, not a caption. Set kind=yolo")
        name = pair[0].relative_to(self.path)
        images = (ImageSource(str(pair[0])),)
        split = most_held_out([self.named_split, self.split_of_images(images, caption)])
        return [Row(where, one_form(name.as_posix()), "caption", images, (caption,), split=split)]


class LabelStudio(Columns):
    """Label Studio's full JSON export, with choices or text. Its flat exports are tables."""

    holds_labels: ClassVar[bool] = True

    def read(self) -> Rows:
        unlabelled: list[BadRow] = []

        def records() -> Iterator[tuple[str, Any]]:
            for where, task in self.opener.any_records(Path(self.path)):
                try:
                    yield where, task if isinstance(task, UserError) else self._flat(task)
                except LeftOut as reason:
                    unlabelled.append(BadRow(where, str(reason), fault=False))
                except UserError as error:
                    yield where, error
                except (KeyError, TypeError, AttributeError):
                    yield where, UserError("it is not a Label Studio task with data and results")

        yield from self.read_rows(keyed_rows(records(), self.opener.ledger))
        yield from unlabelled

    def _flat(self, task: Any) -> dict[str, Any]:
        """Several choices are one answer, but as classes they stay several, and are refused."""
        return _flat_task(task, list if self.classes else ", ".join)


def _flat_task(task: Any, join: Callable[[list[str]], Any]) -> dict[str, Any]:
    """A task's data, and a column for each control. A lone control is the label or the answer."""
    ignore(task, _BOOKKEEPING)
    data = dict(task["data"].items())
    if "image" not in data and len(data) == 1:  # The key is the project's choice.
        data = {"image": next(iter(data.values()))}
    done = [a for a in task["annotations"] if not a.get("was_cancelled") and a["result"]]
    for annotation in task["annotations"]:
        ignore(annotation, (*_BOOKKEEPING, "ground_truth"))
    if not done:
        raise LeftOut("it has no annotation")
    results = [_results(a) for a in [a for a in done if a.get("ground_truth")] or done]
    if any(result != results[0] for result in results):
        raise UserError("its annotations disagree. Mark one of them as the ground truth")
    columns = {name: join(texts) for name, (_, texts) in results[0].items()}
    if len(columns) == 1:
        ((kind, texts),) = results[0].values()
        columns = {"answer" if kind == "text" or "answer" in data else "label": join(texts)}
    return {"id": task.get("id")} | data | columns


def _results(annotation: Any) -> dict[str, tuple[str, list[str]]]:
    """Each control's kind of value, and its texts."""
    controls = {}
    for result in annotation["result"]:
        ignore(result, (*_BOOKKEEPING, "type"))
        value = result["value"]
        kind = next((kind for kind in ("choices", "text", "taxonomy") if kind in value), None)
        if kind is None or "x" in value:
            raise UserError(
                f"its result is of the type {shorten(result.get('type'))}, and only choices and "
                "text for a whole image are read. For regions, export COCO"
            )
        items = [item[-1] if isinstance(item, list) else item for item in value[kind]]
        texts = list(map(text_of, items))
        controls[result["from_name"]] = kind, [" ".join(texts)] if kind == "text" else sorted(texts)
    return controls
