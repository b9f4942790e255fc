"""A data set's Hugging Face form, read without its images, which stay in Arrow's files."""

import base64
import binascii
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from mmicl.io.errors import UserError, first_line
from mmicl.io.files import PARTIAL, fingerprint, writing
from mmicl.io.images.decoding import read_image_file
from mmicl.io.ledger import Ledger
from mmicl.io.opener import Records
from mmicl.io.tables import name_classes
from mmicl.layouts.embedded import deferred
from mmicl.layouts.hub.hugging_face import FOLDER_SIGNS, SAVED_MARKERS
from mmicl.layouts.splits import split_in_name

_IMAGE_COLUMN = re.compile(r"(\w+_)?image(_\d+)?")
_BASE64 = re.compile(r"[A-Za-z0-9+/=\s]{65,}")
_ROWS_AT_ONCE = 256

Splits = dict[str, Callable[[Ledger], Any]]
"""By each split's name, a function that gives its `datasets.Dataset`."""


def is_hub_form(path: str) -> bool:
    """Whether a path is a hub name, what `datasets` saves, or Parquet: a folder or one file."""
    if Path(path).is_file():
        return Path(path).suffix.lower() == ".parquet"
    # A downloaded repository may have a folder for each configuration, which its card lists.
    signs = [*FOLDER_SIGNS, "*/*.parquet"] if Path(path, "README.md").is_file() else FOLDER_SIGNS
    return is_hub_name(path) or any(any(Path(path).glob(sign)) for sign in signs)


def is_hub_name(path: str) -> bool:
    """Whether a path reads `owner/name`, where no folder is called `owner`."""
    return path.count("/") == 1 and path[0] not in "./" and not Path(path).parent.exists()


@contextmanager
def _loading(path: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # `datasets` raises the errors of Arrow, HTTP libraries and its own.
        raise UserError(f"The data set {path} cannot be loaded: {first_line(error)}") from None


def find_splits(path: str, subset: str | None, revision: str | None, usual: str) -> Splits:
    """The splits of a hub form. `usual` is the subset to take, if it has that one."""
    import datasets

    if (given := Path(path)).is_file():
        return {split_in_name(given.name): partial(_from_parquet, [path])}
    with _loading(path):
        if any((given / marker).exists() for marker in SAVED_MARKERS):
            return _splits_of(datasets.load_from_disk(path))
        if usual and not subset and usual in datasets.get_dataset_config_names(path, revision):
            subset = usual
        if (
            given.is_dir()
            and (builder := datasets.load_dataset_builder(path, subset)).name == "parquet"
        ):
            listed = builder.config.data_files.items()
            return {str(name): partial(_from_parquet, files) for name, files in listed}
        return _splits_of(datasets.load_dataset(path, subset, revision=revision))


def _splits_of(loaded: Any) -> Splits:
    named = loaded if isinstance(loaded, dict) else {str(loaded.split or "train"): loaded}
    return {name: partial(_loaded, named[name]) for name in named}


def _loaded(dataset: Any, _ledger: Ledger) -> Any:
    return dataset


def _from_parquet(files: Sequence[str], ledger: Ledger) -> Any:
    import datasets

    for file in files:
        ledger.use(file)
    root = Path(datasets.config.HF_DATASETS_CACHE) / "mmicl-arrow-v1"
    shards = [datasets.Dataset.from_file(str(_as_arrow(Path(file), root))) for file in files]
    return datasets.concatenate_datasets(shards)


def _as_arrow(source: Path, cache: Path) -> Path:
    """A Parquet file's copy in Arrow's form. `datasets` would hold all of it to make one."""
    import pyarrow.ipc
    import pyarrow.parquet

    stat = source.stat()
    path = cache / f"{fingerprint([source.resolve(), stat.st_size, stat.st_mtime_ns])}.arrow"
    if not path.is_file():
        unfinished = cache / f".{uuid.uuid4().hex}{PARTIAL}"
        try:
            with writing(path):
                cache.mkdir(parents=True, exist_ok=True)
                file = pyarrow.parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
                with pyarrow.ipc.new_stream(str(unfinished), file.schema_arrow) as writer:
                    for batch in file.iter_batches(_ROWS_AT_ONCE, use_threads=False):
                        writer.write_batch(batch)
                unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)
    return path


def hub_records(load: Callable[[Ledger], Any], path: str, name: str, ledger: Ledger) -> Records:
    """A split's records, with class numbers as names, and each image as a source or `None`."""
    with _loading(path):
        dataset = load(ledger)
    for folder in {Path(path), Path(path) / name}:
        for sign in (*SAVED_MARKERS, "dataset_info.json", "*.arrow"):
            for file in folder.glob(sign):
                ledger.use(file)
    table = dataset.data.table
    classes = {key: kind.names for key, kind in dataset.features.items() if hasattr(kind, "names")}
    images = {key: table[key] for key in table.column_names if _holds_images(key, table[key])}
    present = {key: column.is_valid().to_numpy() for key, column in images.items()}
    batches = table.drop_columns(list(images)).to_batches(_ROWS_AT_ONCE)
    for number, record in enumerate(record for batch in batches for record in batch.to_pylist()):
        for key, column in images.items():
            read = partial(_image_bytes, column, number)
            record[key] = deferred(read) if present[key][number] else None
        yield f"{path}, {name} row {number}", ledger.watch(name_classes(record, classes))


def _holds_images(name: str, column: Any) -> bool:
    """Whether a column holds bytes, or base64 text under an image's name."""
    if "binary" in str(column.type):
        return True
    cells = (cell.as_py() for cell in column if cell.is_valid)
    first = next(cells, None) if _IMAGE_COLUMN.fullmatch(name) else None
    return isinstance(first, dict) or (isinstance(first, str) and bool(_BASE64.fullmatch(first)))


def _image_bytes(column: Any, number: int) -> bytes:
    value = column[number].as_py()
    if isinstance(value, dict):
        return value.get("bytes") or read_image_file(value.get("path") or "")
    try:
        return base64.b64decode(value) if isinstance(value, str) else bytes(value)
    except (binascii.Error, ValueError, TypeError):
        raise UserError("its image is neither bytes nor base64") from None
