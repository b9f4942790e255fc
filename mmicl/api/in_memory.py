"""Data in memory, written to a temporary folder in a form that the commands read.

So one reader serves a command and a Python call, and both write the same files.
"""

import io
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, suppress
from decimal import Decimal
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from PIL import Image

from mmicl.api.arguments import PathLike, Settings, as_text, wrong_type
from mmicl.io.errors import UserError
from mmicl.io.images.decoding import encode_image, from_array, load_image
from mmicl.io.tables import column_key, name_classes
from mmicl.io.text import is_missing
from mmicl.layouts.own_files import ORIGIN, is_base64_image
from mmicl.layouts.split_fields import names_split
from mmicl.layouts.split_paths import held_out_folders
from mmicl.layouts.tables.cells import items_of
from mmicl.layouts.tables.columns import find_meaning

if TYPE_CHECKING:
    import datasets
    import pandas

Data: TypeAlias = (
    "PathLike | datasets.Dataset | datasets.DatasetDict | pandas.DataFrame"
    " | Sequence[Mapping[str, Any]] | Sequence[tuple[Any, Any]]"
)
ACCEPTED = (
    "a path, a Dataset or DatasetDict, a DataFrame, a list of dicts, or a list of (image, label) "
    "pairs"
)


def are_pairs(data: object) -> bool:
    return _is_list_of(data, tuple | list) and all(len(pair) == 2 for pair in data)  # type: ignore[attr-defined]


@contextmanager
def as_path(name: str, data: Data, settings: Settings) -> Iterator[str]:
    """The path of `data` for the length of the block. `settings` are those of its reader."""
    if isinstance(data, str | os.PathLike):
        yield as_text(name, data, ACCEPTED)
        return
    with TemporaryDirectory(prefix="mmicl-") as folder:
        path = _write(name, data, Path(folder), settings)
        try:
            yield str(path)
        except UserError as error:
            raise UserError(_reworded(str(error), path)) from None


@contextmanager
def as_table(name: str, data: Any, settings: Settings) -> Iterator[Path]:
    """As `as_path`, but always one table, which need not have answers."""
    if _is_a(data, "datasets", "DatasetDict"):
        raise UserError(f"{name} is a DatasetDict. Give one of its splits: {', '.join(data)}.")
    if _is_a(data, "datasets", "Dataset"):
        import datasets

        names = {key: kind.names for key, kind in data.features.items() if hasattr(kind, "names")}
        for key, kind in data.features.items():
            if isinstance(kind, datasets.Image):  # A damaged one is then only its row's error.
                data = data.cast_column(key, datasets.Image(decode=False))
        data = [name_classes(row, names) for row in data.with_format(None)]
    with as_path(name, data, settings) as path:
        yield Path(path)


def _write(name: str, data: Any, folder: Path, settings: Settings) -> Path:
    if _is_a(data, "datasets", "Dataset", "DatasetDict"):
        return _save_datasets(data, folder / type(data).__name__, settings)
    if _is_a(data, "pandas", "DataFrame"):
        for column in data.columns[data.columns.duplicated()]:
            raise UserError(f"The DataFrame has two columns named '{column}'.")
        named = _with_index(data)
        # A column at a time, since a row of several types would make 0.1 of float32 0.100000001.
        columns = [list(named[column].array) for column in named.columns]
        rows = [
            dict(zip(named.columns, cells, strict=True)) for cells in zip(*columns, strict=True)
        ]
        return _save_rows(rows, folder / "DataFrame.jsonl", settings)
    if _is_list_of(data, Mapping):
        return _save_rows(data, folder / "list.jsonl", settings)
    if are_pairs(data):
        rows = [{"image": image, "label": label} for image, label in data]
        return _save_rows(rows, folder / "list.jsonl", settings)
    raise wrong_type(name, data, ACCEPTED)


def _with_index(frame: Any) -> Any:
    """An index is a column if it has a name, or names splits, as the keys of `concat` may."""
    index = frame.index
    if any(index.names):
        return frame.reset_index()
    if "split" not in map(column_key, frame.columns):
        for level in range(index.nlevels):
            if all(map(names_split, values := index.get_level_values(level))):
                return frame.assign(split=list(values))
    return frame


def _is_a(value: object, package: str, *classes: str) -> bool:
    """`isinstance`, without importing a package that the caller has not."""
    module = sys.modules.get(package)
    return module is not None and isinstance(value, tuple(getattr(module, c) for c in classes))


def _is_list_of(value: object, kind: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, kind) for item in value)


def _reworded(message: str, path: Path) -> str:
    """A message with the caller's object in place of the temporary file. Rows count from 0."""
    message = re.sub(r"(?<=\.jsonl), line (\d+)", lambda m: f", row {int(m[1]) - 1}", message)
    message = message.replace(str(path), f"the {path.stem}")
    return re.sub(rf"{re.escape(str(path.parent))}/row-(\d+)-\d+", r"of row \1", message)


def _save_datasets(data: Any, path: Path, settings: Settings) -> Path:
    import datasets

    def portable(part: Any) -> Any:
        if part.format["type"] == "custom":
            raise UserError("The Dataset has a transform, which cannot be saved. Apply it by map.")
        if not len(part):
            raise UserError("The Dataset has no rows.")
        part, order = part.with_format(None), part.column_names
        for column in _path_columns(order, settings):
            kind = part.features[column]
            if "string" in getattr(getattr(kind, "feature", kind), "dtype", ""):
                written = part[column]
            elif not isinstance(kind, datasets.Image) or not (written := _files_of(part, column)):
                continue
            paths = [_absolute(cell) for cell in written]
            part = part.remove_columns(column).add_column(column, paths).select_columns(order)
        return part

    if isinstance(data, dict):
        data = datasets.DatasetDict({split: portable(part) for split, part in data.items()})
    else:
        data = portable(data)
    with redirect_stderr(io.StringIO()):  # Its progress bars would speak of saving.
        data.save_to_disk(str(path))
    return path


def _files_of(part: Any, column: str) -> list[str]:
    """The files of a column of images, if it holds only files. Their folders may name a split."""
    paths: list[str] = []
    for batch in part.select_columns(column).with_format("arrow").iter(batch_size=256):
        for image in batch[column].to_pylist():
            if not image or image["bytes"] or not Path(image["path"] or "").is_file():
                return []
            paths.append(image["path"])
    return paths


def _save_rows(rows: Sequence[Mapping[Any, Any]], path: Path, settings: Settings) -> Path:
    if not rows:
        raise UserError(f"The {path.stem} has no rows.")
    columns = _path_columns({key: None for row in rows for key in row}, settings)
    with path.open("w", encoding="utf-8") as stream:
        for number, row in enumerate(rows):
            cells, images = {}, (path.with_name(f"row-{number}-{n}") for n in range(sys.maxsize))
            for key, value in row.items():
                try:
                    cell = _cell(value, images)
                except UserError as error:
                    raise UserError(f"the {path.stem}, row {number}, '{key}': {error}") from None
                cells[str(key)] = _absolute(cell) if key in columns else cell
            stream.write(json.dumps(cells) + "\n")
    return path


def _cell(value: Any, files: Iterator[Path]) -> Any:
    """A value in JSON's types. An image is written to the next of `files`."""
    if isinstance(value, float | np.floating):
        if is_missing(value):
            return None
        return int(value) if float(value).is_integer() else float(str(value))
    if value is None or isinstance(value, str | int):
        return value
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, Decimal):
        return str(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {str(key): _cell(item, files) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_cell(item, files) for item in value]
    if isinstance(value, bytes):
        (file := next(files)).write_bytes(value)
        return str(file)
    if isinstance(value, Image.Image):
        copy = _cell(encode_image(load_image(value), lossless=True)[0], files)
        if name := getattr(value, "filename", ""):
            origin = Path(os.fsdecode(name)).absolute()
            if held_out_folders(str(origin.parent), Path(copy).parent):
                return {"path": copy, ORIGIN: str(origin)}
        return copy
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        if array.ndim < 2:
            return _cell(array.tolist(), files)
        return _cell([*array] if array.ndim > 3 else from_array(array), files)
    if hasattr(value, "isoformat"):  # A date stays one, as in a spreadsheet.
        return value.isoformat().removesuffix("T00:00:00")
    raise wrong_type("a cell", value, "text, a number, a path, an image, or a list of these")


def _path_columns(columns: Iterable[Any], settings: Settings) -> list[Any]:
    """The columns of images and videos, unless the setting `images` says where their files are."""
    keys, mapping = {column_key(name): name for name in columns}, settings.get("columns", {})
    if settings.get("images") or not isinstance(mapping, dict):
        return []
    with suppress(UserError):  # The reader raises it again, with the place.
        named = find_meaning(keys, mapping, labels=False, classes=False).named
        path_keys = {key for name, key in named.items() if name.startswith(("image", "video"))}
        return [name for key, name in keys.items() if key in path_keys]
    return []


def _absolute(cell: Any) -> Any:
    """Paths in memory are relative to the working folder."""
    if isinstance(cell, list):
        return [_absolute(item) for item in cell]
    if isinstance(cell, dict) and cell.get("path") and not cell.get("bytes"):
        return cell | {"path": _absolute(cell["path"])}
    if not isinstance(cell, str) or not cell.strip() or is_base64_image(cell):
        return cell
    if cell.startswith("[") and (items := items_of(cell)) != [cell]:
        return json.dumps(_absolute(items))
    return cell if re.match(r"data:|\w+://", cell) else str(Path(cell.strip()).absolute())
