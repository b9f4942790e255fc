"""Labelling many images. A damaged one gets its error, and answers are saved as they come."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

from mmicl.classifier.core import CHUNK, Classifier, Prediction
from mmicl.classifier.examples import add_image
from mmicl.classifier.queries import Query
from mmicl.errors import UserError, note
from mmicl.io.bank import ImageBank
from mmicl.io.files import append_bytes, check_format, to_json_lines, write_bytes
from mmicl.io.images import content_hash
from mmicl.io.progress import Progress
from mmicl.io.tables import TABLE_SUFFIXES

FORMAT = "mmicl-classified"
DIGITS = 4


@dataclass(frozen=True)
class Answer:
    """What is kept of a `Prediction`, with labels as text."""

    label: str
    confidence: float
    familiarity: float
    familiar: bool
    nearest_neighbour: str
    example: int
    asked: bool

    @classmethod
    def of(cls, found: Prediction) -> "Answer":
        return cls(
            str(found.label),
            round(found.confidence, DIGITS),
            round(found.familiarity, DIGITS),
            found.familiar,
            str(found.nearest_neighbour),
            found.example,
            found.vote is not None,
        )

    def columns(self, reject: bool) -> dict[str, Any]:
        """What users get, in a table and over HTTP."""
        label = self.label * (self.familiar or not reject)
        return {"label": label, "confidence": self.confidence, "familiarity": self.familiarity}


@dataclass(frozen=True)
class Outcome:
    query: Query
    answer: Answer | None
    hash: str = ""
    error: str = ""


class Journal:
    """A hidden file beside a table of results: its answers so far, and the table's digests."""

    def __init__(self, table: Path) -> None:
        """Refuses a table that a run did not write, or that has been edited since."""
        self._table, self._path = table, table.with_name(f".{table.name}.jsonl")
        self._head: dict[str, Any] = {}
        self._written: list[str] = []
        self.answers: dict[str, Answer] = {}
        for line in self._path.read_bytes().splitlines() if self._path.is_file() else ():
            with suppress(ValueError, TypeError):  # The last line of an interrupted run.
                self._read(json.loads(line))
        if table.is_dir() or table.suffix.lower() in {*TABLE_SUFFIXES} - {".csv", ".txt"}:
            raise UserError(f"{table} cannot be a CSV file. Name one, such as labels.csv.")
        data = table.read_bytes() if table.exists() else b""
        if data and content_hash(data) not in self._written:
            raise UserError(
                f"{table} exists, and is not as mmicl classify left it. Nothing was changed. "
                "Choose another file, or delete this one."
            )
        self.had_table = bool(data)
        self._save()

    def _read(self, record: Any) -> None:
        if isinstance(record, dict):
            self._head = check_format(record, FORMAT, 1, self._path)
            self._written = list(record.get("written", ()))
        else:
            digest, *fields = record
            self.answers[digest] = Answer(*fields)

    def _save(self) -> None:
        head = self._head | {"format": FORMAT, "version": 1, "written": self._written}
        write_bytes(self._path, to_json_lines([head]) + _lines(self.answers.items()))

    def begin(self, fingerprint: str) -> None:
        """Keep the saved answers only if this classifier gave them."""
        if self.answers and self._head.get("classifier") != fingerprint:
            note(f"{self._table} was made with other examples or settings, and will be replaced.")
            self.answers = {}
        self._head["classifier"] = fingerprint
        self._save()

    def add(self, answers: dict[str, Answer]) -> None:
        append_bytes(self._path, _lines(answers.items()))

    def write_table(self, data: bytes) -> None:
        """The digest comes first, so that an interruption leaves a table that is known."""
        self._written = list(dict.fromkeys([*self._written, content_hash(data)]))
        self._save()
        write_bytes(self._table, data)


def _lines(answers: Iterable[tuple[str, Answer]]) -> bytes:
    return to_json_lines([digest, *astuple(answer)] for digest, answer in answers)


def label_all(
    classifier: Classifier, queries: Sequence[Query], journal: Journal | None = None
) -> list[Outcome]:
    if journal:
        journal.begin(classifier.fingerprint)
    known, outcomes = journal.answers if journal else {}, list[Outcome]()
    if known:
        note(f"Carrying on from {len(known):,} saved answers.")
    with Progress("Classifying", len(queries)) as progress:
        for start in range(0, len(queries), CHUNK):
            bank = ImageBank()
            opened = [_open(query, bank) for query in queries[start : start + CHUNK]]
            new = list({o.hash: None for o in opened if o.hash and o.hash not in known})
            answers = map(Answer.of, classifier.predict_hashes(new, bank))
            known |= (found := dict(zip(new, answers, strict=True)))
            if journal:
                journal.add(found)
            outcomes += [Outcome(o.query, known.get(o.hash), o.hash, o.error) for o in opened]
            progress.advance(len(opened))
    return outcomes


def _open(query: Query, bank: ImageBank) -> Outcome:
    if query.image is None:
        return Outcome(query, None, error=query.error)
    try:
        return Outcome(query, None, add_image(bank, query.image, query.name))
    except UserError as error:
        return Outcome(query, None, error=str(error))
