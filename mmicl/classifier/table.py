"""What `mmicl classify` writes: a table of labels, its page, and a hidden journal of answers."""

import json
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import astuple
from itertools import count
from pathlib import Path
from typing import Any

from mmicl.classifier.batch import Answer
from mmicl.io.errors import UserError, note
from mmicl.io.files import check_format, to_json_lines, write_bytes
from mmicl.io.images.decoding import content_hash
from mmicl.io.tables import TABLE_SUFFIXES
from mmicl.outputs import migrations
from mmicl.outputs.journal import append_entries, entry_lines, read_entries
from mmicl.outputs.owning import OutputFile

FORMAT = "mmicl-classified"
VERSION = 2
"""Version 2 gives each answer a checksum, and leaves the table's digest to its receipt."""
_ADVICE = "Nothing was changed. Choose another file, or delete this one."


def page_of(table: Path) -> Path:
    return table.with_name(f"{table.name}.html")


class LabelTable:
    """It belongs to one classifier, and grows with the images that it is given."""

    def __init__(self, path: Path) -> None:
        if path.is_dir() or path.suffix.lower() in {*TABLE_SUFFIXES} - {".csv", ".txt"}:
            raise UserError(f"{path} cannot be a CSV file. Name one, such as labels.csv.")
        self.path, self._journal = path, path.with_name(f".{path.name}.jsonl")
        self._table, self._page = OutputFile(path), OutputFile(page_of(path))
        self._head: dict[str, Any] = {}
        self._work: dict[str, Any] = {}
        self.answers: dict[str, Answer] = {}
        """By the images' hashes."""

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Lock it, and read its saved answers. Refuses a table that was edited, or is another's."""
        with self._table.claim():
            if self._journal.is_file():
                self._read_journal()
            self._table.check()
            yield

    def _read_journal(self) -> None:
        with self._journal.open("rb") as stream, suppress(ValueError):
            head = json.loads(stream.readline())
            if isinstance(head, dict) and "format" in head:
                self._head = check_format(head, FORMAT, VERSION, self._journal)
        for entry in read_entries(self._journal):
            with suppress(ValueError, TypeError):
                self.answers[entry[0]] = Answer(*entry[1:])
        self._head, written = migrations.labels_journal(self._head)
        if written and self.path.is_file() and content_hash(self.path.read_bytes()) in written:
            for output in (self._table, self._page):
                if output.path.is_file():
                    output.adopt()

    def check_work(self, examples: str, inputs: Sequence[Path], *, has_page: bool) -> None:
        """Refuse, before a model loads, to replace the labels of other examples or images."""
        folder = self.path.resolve().parent
        places = {path.resolve() for path in inputs}
        names = sorted(os.path.relpath(place, folder) for place in places)
        self._work = {"examples": examples, "inputs": names}
        if has_page:
            self._page.check()
        if not self._is_written():
            return
        if self._head.get("examples", examples) != examples:
            raise UserError(f"{self.path} was made with other examples. {_ADVICE}")
        for name in self._head.get("inputs", ()):
            earlier = (folder / name).resolve()
            if earlier.exists() and places.isdisjoint([earlier, *earlier.parents]):
                raise UserError(
                    f"{self.path} holds the labels of {earlier}, which would be lost. Nothing was "
                    "changed. Give that too, or choose another file."
                )

    def begin(self, classifier: str) -> None:
        """Keep the saved answers only if this classifier gave them. "" is one that cannot say."""
        if self._head.get("classifier", classifier) != classifier and self._is_written():
            raise UserError(
                f"{self.path} was made with another model, other examples or other settings. "
                + _ADVICE
            )
        if not classifier or self._head.get("classifier") != classifier:
            self.answers = {}
        self._head["classifier"] = classifier
        self._save_journal()

    def add(self, answers: Mapping[str, Answer]) -> None:
        self.answers |= answers
        append_entries(self._journal, _entries(answers))

    def write(self, table: bytes, page: bytes | None, hashes: Collection[str]) -> None:
        """`hashes` are those of its images. The labels of others that it had are kept beside it."""
        for output in (self._table, self._page) if page else (self._table,):
            output.check()
        if self._is_written() and (gone := self.answers.keys() - hashes):
            names = (f"{self.path.stem}.earlier-{n}{self.path.suffix}" for n in count(1))
            kept = next(path for path in map(self.path.with_name, names) if not path.exists())
            write_bytes(kept, self.path.read_bytes())
            note(f"{len(gone):,} images are no longer there. The table that has them is {kept}.")
        self._table.publish(table)
        self.answers = {key: answer for key, answer in self.answers.items() if key in hashes}
        self._head |= self._work
        self._save_journal()
        if page is None:
            self._page.withdraw()  # It would be about another table.
        else:
            self._page.publish(page)

    def _is_written(self) -> bool:
        return self.path.is_file() and self.path.stat().st_size > 0

    def _save_journal(self) -> None:
        head = self._head | {"format": FORMAT, "version": VERSION}
        write_bytes(self._journal, to_json_lines([head]) + entry_lines(_entries(self.answers)))


def _entries(answers: Mapping[str, Answer]) -> list[list[Any]]:
    return [[digest, *astuple(answer)] for digest, answer in answers.items()]
