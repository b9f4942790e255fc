"""The rows of `mmicl predict`, and the file that they are written to."""

import json
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from mmicl.io.errors import UserError
from mmicl.outputs.answer_file import AnswerFile
from mmicl_eval.benchmarks.submissions import csv_bytes

COLUMNS = ("id", "image", "question", "prediction", "examples", "cut", "error")
"""The first and the third are there only for a table that has them."""


class SpooledRows:
    """Rows on disk, so that any number of them take the same memory."""

    def __init__(self) -> None:
        self._file = TemporaryFile()  # noqa: SIM115 - it lasts as long as the result does
        weakref.finalize(self, self._file.close)
        self.count = self.errors = self.cut = 0
        self._keys: set[str] = set()

    def add(self, row: Mapping[str, Any]) -> None:
        text = json.dumps(row, ensure_ascii=False)
        self._file.write(text.encode(errors="backslashreplace") + b"\n")
        self._keys.update(row)
        self.count += 1
        if row["error"]:
            self.errors += 1
        if row["cut"]:
            self.cut += 1

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(json.loads, self._lines())

    def write_json_lines(self, stream: IO[bytes]) -> None:
        stream.writelines(self._lines())

    def write_csv(self, stream: IO[bytes], fields: list[str]) -> None:
        """Objects and lists are JSON. Each of an object's `fields` has a column of its own too."""
        columns = [name for name in COLUMNS if name in self._keys]
        stream.write(csv_bytes([[*columns, *(f"prediction.{name}" for name in fields)]]))
        for row in self:
            values = row["prediction"] if isinstance(row["prediction"], dict) else {}
            cells = [*map(row.get, columns), *map(values.get, fields)]
            stream.write(csv_bytes([[_cell(value) for value in cells]]))

    def _lines(self) -> Iterator[bytes]:
        self._file.seek(0)
        return iter(self._file)


def _cell(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else value


class PredictionFile(AnswerFile):
    """Its answers are keyed by a fingerprint of the query."""

    FORMAT = "mmicl-predicted"

    def __init__(self, path: Path) -> None:
        if path.is_dir() or path.suffix.lower() not in (".jsonl", ".csv"):
            raise UserError(f"{path} must be a .jsonl or a .csv file, such as answers.jsonl.")
        super().__init__(path)

    def begin(self, answerer: str) -> None:
        """An unfinished run's answers may have taken hours, so no other work drops them."""
        is_unfinished = self.saved and "inputs" not in self._head and not self._is_written()
        if is_unfinished and self._head.get(self.ANSWERER) not in (answerer, "", None):
            raise UserError(
                f"{self.path} was begun with another model, other examples or other settings, and "
                f"{len(self.saved):,} of its answers are saved. Nothing was changed. Choose "
                f"another file, or delete {self._journal}."
            )
        super().begin(answerer)

    def write(self, rows: SpooledRows, gone: set[str], fields: list[str]) -> None:
        with self.publishing(gone) as stream:
            if self.path.suffix.lower() == ".csv":
                rows.write_csv(stream, fields)
            else:
                rows.write_json_lines(stream)
