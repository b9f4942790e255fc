"""A file of answers among the user's own, with a hidden journal that saves them as they come."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import IO, Any, ClassVar

from mmicl.io.errors import UserError, note
from mmicl.io.files import Folder, check_format, to_json_lines
from mmicl.outputs.journal import append_entries, entry_lines, read_entries
from mmicl.outputs.owning import OutputFile

ADVICE = "Nothing was changed. Choose another file, or delete this one."


class AnswerFile:
    """It belongs to one answerer, and grows with the inputs that it is given."""

    FORMAT: ClassVar[str]
    """Of the journal, whose first line is a heading."""
    VERSION: ClassVar[int] = 1
    ANSWERER: ClassVar[str] = "answerer"
    """The heading's key for the fingerprint of what answered."""
    HOLDS: ClassVar[str] = "answers"
    """What messages call them."""

    def __init__(self, path: Path) -> None:
        self.path, self._journal = path, path.with_name(f".{path.name}.jsonl")
        self._file = OutputFile(path)
        self._head: dict[str, Any] = {}
        self._work: dict[str, Any] = {}
        self.saved: dict[str, list[Any]] = {}
        """The answers of earlier runs, by their keys. New ones go only to the disk."""

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Lock it, and read its saved answers. Refuses a file that was edited, or is another's."""
        with self._file.claim():
            if self._journal.is_file():
                self._read_journal()
            self._file.check()
            yield

    def check_inputs(self, inputs: Sequence[Path]) -> None:
        """Refuse, before a model loads, to replace the answers of other inputs."""
        folder = self.path.resolve().parent
        places = {path.resolve() for path in inputs}
        self._work["inputs"] = sorted(os.path.relpath(place, folder) for place in places)
        for name in self._head.get("inputs", ()) if self._is_written() else ():
            earlier = (folder / name).resolve()
            if earlier.exists() and places.isdisjoint([earlier, *earlier.parents]):
                raise UserError(
                    f"{self.path} holds the {self.HOLDS} of {earlier}, which would be lost. "
                    "Nothing was changed. Give that too, or choose another file."
                )

    def begin(self, answerer: str) -> None:
        """Keep the saved answers only if this answerer gave them. "" is one that cannot say."""
        if self._head.get(self.ANSWERER, answerer) != answerer and self._is_written():
            raise UserError(
                f"{self.path} was made with another model, other examples or other settings. "
                + ADVICE
            )
        if not answerer or self._head.get(self.ANSWERER) != answerer:
            self.saved = {}
        self._head[self.ANSWERER] = answerer
        self._write_journal([key, *answer] for key, answer in self.saved.items())

    def add(self, answers: Mapping[str, Sequence[Any]]) -> None:
        append_entries(self._journal, ([key, *answer] for key, answer in answers.items()))

    @contextmanager
    def publishing(self, gone: set[str]) -> Iterator[IO[bytes]]:
        """`gone` are the keys of saved answers that it will lack. Its earlier form is then kept."""
        self._file.check()
        if gone and self._is_written():
            names = (f"{self.path.stem}.earlier-{n}{self.path.suffix}" for n in count(1))
            kept = next(path for path in map(self.path.with_name, names) if not path.exists())
            with (
                Folder(kept.absolute().parent).create(kept.name) as copy,
                self.path.open("rb") as old,
            ):
                shutil.copyfileobj(old, copy)
            note(f"{len(gone):,} images are no longer there. The table that has them is {kept}.")
        with self._file.publishing() as stream:
            yield stream
        self._head |= self._work
        self._write_journal(entry for entry in self._entries() if entry[0] not in gone)

    def _is_written(self) -> bool:
        return self.path.is_file() and self.path.stat().st_size > 0

    def _read_journal(self) -> None:
        with self._journal.open("rb") as stream, suppress(ValueError, RecursionError):
            head = json.loads(stream.readline())
            if isinstance(head, dict) and "format" in head:
                self._head = check_format(head, self.FORMAT, self.VERSION, self._journal)
        self.saved = {key: answer for key, *answer in self._entries()}

    def _entries(self) -> Iterator[list[Any]]:
        entries = read_entries(self._journal)
        return (e for e in entries if isinstance(e, list) and e and isinstance(e[0], str))

    def _write_journal(self, entries: Iterator[list[Any]]) -> None:
        head = self._head | {"format": self.FORMAT, "version": self.VERSION}
        with Folder(self._journal.absolute().parent).create(self._journal.name) as stream:
            stream.write(to_json_lines([head]))
            for entry in entries:
                stream.write(entry_lines([entry]))
