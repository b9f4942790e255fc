"""Hugging Face `datasets`, by hub name or folder, with the columns of a table."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mmicl.io.errors import UserError, first_line
from mmicl.io.ledger import NO_LEDGER
from mmicl.io.tables import keyed_rows, name_classes
from mmicl.layouts.base import Rows
from mmicl.layouts.folders.class_folders import walk
from mmicl.layouts.folders.labelled import METADATA, loose_tables, metadata_files, read_tables
from mmicl.layouts.split_paths import split_in_path
from mmicl.layouts.tables.table import Columns

SAVED_MARKERS = ("dataset_dict.json", "state.json")
_DESCRIPTIONS = ("dataset_info.json", "dataset_infos.json")
FOLDER_SIGNS = (*SAVED_MARKERS, "*.parquet", "data/*.parquet")


class Datasets(Columns):
    """Embedded images are kept byte for byte, and class numbers become their names."""

    subset: str | None = None
    """The data set's configuration, if it has several."""
    revision: str | None = None
    """A branch, tag or commit of the data set on the hub."""

    def read(self) -> Rows:
        if tables := self._own_tables():
            yield from read_tables(self, tables)
            return
        for name, split, records in self.parts():
            yield from self.read_rows(keyed_rows(records, self.opener.ledger), split, f"{name}-")

    def _own_tables(self) -> list[Path]:
        """A plain folder's tables, which are read as any table is.

        `datasets` would turn `007` into 7, and take words in images' names for splits.
        """
        root = Path(self.path)
        if self.subset or not root.is_dir() or any((root / n).exists() for n in SAVED_MARKERS):
            return []
        files = walk(root)
        tables = [path for path in loose_tables(root, files) if path.name not in _DESCRIPTIONS]
        shards = [p for p in tables if p.suffix == ".parquet" and p.name not in METADATA]
        if not shards:
            return metadata_files(files) or tables
        card = root / "README.md"
        return [] if card.is_file() and b"data_files:" in card.read_bytes() else shards

    def parts(self) -> Iterator[tuple[str, str, Iterator[tuple[str, Any]]]]:
        """Each split's own name, ours for it, and its records, which may name another."""
        for name, part in self._load().items():
            yield name, split_in_path([name]), self._records(name, part)

    def _load(self) -> dict[str, Any]:
        import datasets

        try:
            if any((Path(self.path) / marker).exists() for marker in SAVED_MARKERS):
                loaded = datasets.load_from_disk(self.path)
            else:
                loaded = datasets.load_dataset(self.path, self.subset, revision=self.revision)
                if self.opener.ledger is not NO_LEDGER and Path(self.path).is_dir():
                    builder = datasets.load_dataset_builder(self.path, self.subset)
                    for files in builder.config.data_files.values():
                        for file in files:
                            self.opener.ledger.use(file)
        except Exception as error:  # It raises the errors of Arrow, HTTP libraries and its own.
            cause = first_line(error)
            if cause.startswith("Config name is missing"):
                names = ", ".join(datasets.get_dataset_config_names(self.path, self.revision))
                cause = f"it has the subsets {names:.300}. Set subset=NAME"
            raise UserError(f"The data set {self.path} cannot be loaded: {cause}") from None
        if isinstance(loaded, dict):
            return dict(loaded)
        return {str(loaded.split or self.named_split): loaded}

    def _records(self, name: str, part: Any) -> Iterator[tuple[str, Any]]:
        kinds = {key: getattr(kind, "feature", kind) for key, kind in part.features.items()}
        classes = {key: kind.names for key, kind in kinds.items() if hasattr(kind, "names")}
        batches = part.with_format("arrow").iter(batch_size=256)
        for number, record in enumerate(
            record for batch in batches for record in batch.to_pylist()
        ):
            yield f"{self.path}, {name} row {number}", name_classes(record, classes)
