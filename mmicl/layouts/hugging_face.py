"""Hugging Face `datasets`, by hub name or folder, with the columns of a table."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mmicl.errors import UserError, first_line
from mmicl.layouts.base import Rows, split_in_name
from mmicl.layouts.table import Columns
from mmicl.tables import keyed_rows

SAVED_MARKERS = ("dataset_dict.json", "state.json")
FOLDER_SIGNS = (*SAVED_MARKERS, "*.parquet", "data/*.parquet")


class Datasets(Columns):
    """Embedded pictures are kept byte for byte, and class numbers become their names."""

    subset: str | None = None
    """The data set's configuration, if it has several."""
    revision: str | None = None

    def read(self) -> Rows:
        for name, split, records in self.parts():
            yield from self.read_rows(keyed_rows(records), split, f"{name}-")

    def parts(self) -> Iterator[tuple[str, str, Iterator[tuple[str, Any]]]]:
        """Each wanted split's own name, ours for it, and its records with their places."""
        for name, part in self._load().items():
            if self.wants(split := split_in_name(name)):
                yield name, split, self._records(name, part)

    def _load(self) -> dict[str, Any]:
        import datasets

        try:
            if any((Path(self.path) / marker).exists() for marker in SAVED_MARKERS):
                loaded = datasets.load_from_disk(self.path)
            else:
                loaded = datasets.load_dataset(self.path, self.subset, revision=self.revision)
        except Exception as error:  # It raises the errors of Arrow, HTTP libraries and its own.
            cause = first_line(error)
            raise UserError(f"The data set {self.path} cannot be loaded: {cause}") from None
        return dict(loaded) if isinstance(loaded, dict) else {str(loaded.split or "train"): loaded}

    def _records(self, name: str, part: Any) -> Iterator[tuple[str, Any]]:
        classes = {key: kind.names for key, kind in part.features.items() if hasattr(kind, "names")}
        batches = part.with_format("arrow").iter(batch_size=256)
        for number, record in enumerate(
            record for batch in batches for record in batch.to_pylist()
        ):
            for key, names in classes.items():
                record[key] = names[record[key]] if record[key] in range(len(names)) else None
            yield f"{self.path}, {name} row {number}", record
