"""Benchmarks whose protocol says which demonstrations a query gets, and how it is worded."""

import random
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, Literal

from pydantic import field_validator

from mmicl.episodes.prompt import parse_template
from mmicl.episodes.records import Episode, ImageRef, Sample, Template
from mmicl.io.errors import UserError
from mmicl.io.files import derive_seed
from mmicl.io.images.bank import ImageBank
from mmicl.io.progress import track
from mmicl.layouts import find_layout
from mmicl.layouts.rows import Row, sound_rows
from mmicl_eval.benchmarks.base import Benchmark
from mmicl_eval.metrics.questions import Prediction, Question, Trial


class Prescribed(Benchmark):
    """The layout's test rows are the queries. A subclass draws their demonstrations from a pool.

    A query's pool is the rows that it names, or else the training rows of its category or of none.
    """

    kind: ClassVar[str]

    images: str | None = None
    """Where the images are, if not in their usual place."""
    template: str = "{question}\nAnswer:"
    """The wording of one example, with `{question}`."""
    instruction: str = ""
    """Text before the first demonstration."""
    answer_by: Literal["auto", "scoring", "generation"] = "generation"
    """The protocol's is `generation`. Where there are candidates, they can be scored instead."""

    @field_validator("template")
    @classmethod
    def _shows_the_question(cls, text: str) -> str:
        fields = {field for _, field in parse_template(text)}
        if "question" not in fields or "options" in fields:
            raise ValueError("it needs {question}, which lists any options itself")
        return text

    @abstractmethod
    def question(self, query: Sample, pool: Sequence[Sample], shots: int, seed: int) -> Question:
        """The query with its demonstrations. `seed` is the same for all the queries of a draw."""

    def episode(self, query: Sample, shown: Iterable[Sample]) -> Episode:
        """The protocol chose the demonstrations, so a prompt may lose none of them."""
        template = Template(self.template, after_image="")
        return Episode(query, tuple(shown), template, instruction=self.instruction, fixed=True)

    def trials(self, images: ImageBank) -> list[Trial]:
        rows = self._rows()
        asked = self._queries(rows)
        pools = self._pools(asked, rows)
        needed = {row.id: row for pool in (asked, *pools.values()) for row in pool}
        samples = self._open(list(needed.values()), images)
        opened = {
            key: [samples[r.id] for r in pool if r.id in samples] for key, pool in pools.items()
        }
        queries = [(samples[row.id], opened[_pool_key(row)]) for row in asked if row.id in samples]
        if not queries:
            raise UserError(f"{self.data} has no usable questions.")
        return [self._trial(queries, shots) for shots in self.shot_counts]

    def _trial(self, queries: Sequence[tuple[Sample, list[Sample]]], shots: int) -> Trial:
        questions = [
            replace(self.question(query, pool, shots, self.seed + repeat), repeat=repeat)
            for repeat in range(self.seeds if shots else 1)
            for query, pool in queries
        ]
        return Trial(f"{shots}-shot", {"shots": shots}, questions)

    def _rows(self) -> dict[str, Row]:
        """The sound rows by id."""
        layout = find_layout(self.kind)(path=self.data, images=self.images, encoding=self.encoding)
        return {row.id: row for row in sound_rows(layout.rows(), self.problem)}

    def _queries(self, rows: dict[str, Row]) -> list[Row]:
        queries = [row for row in rows.values() if row.split == "test"]
        rng, count = random.Random(derive_seed(self.seed, "subset")), len(queries)
        return [
            queries[n] for n in sorted(rng.sample(range(count), min(self.limit or count, count)))
        ]

    @staticmethod
    def _pools(queries: Sequence[Row], rows: dict[str, Row]) -> dict[object, list[Row]]:
        training = [row for row in rows.values() if row.split == "train"]
        return {
            key: [row for row in training if row.category in ("", key)]
            if isinstance(key, str)
            else [rows[name] for name in key if name in rows]
            for key in dict.fromkeys(map(_pool_key, queries))
        }

    def _open(self, rows: Sequence[Row], images: ImageBank) -> dict[str, Sample]:
        samples = {}
        for row in track(rows, "Checking images", len(rows)):
            try:
                samples[row.id] = row.sample(ImageRef(images.add(p)) for p in row.pictures)
            except UserError as error:
                self.problem(f"{row.where}: {error}")
        return samples

    def asked_rows(self) -> list[Row]:
        """The queries, from the annotations alone."""
        if not self.data:
            raise UserError("This file has no true answers in it. Give --data.")
        return self._queries(self._rows())

    def checked(self, predictions: list[Prediction], path: Path) -> list[Prediction]:
        """Predictions from a file that holds its own truths. Any data must have the same."""
        if not predictions:
            raise UserError(f"{path} is empty.")
        if self.data:
            truths = Counter(row.answers[0] for row in self.asked_rows())
            if truths != Counter(prediction.truths[0] for prediction in predictions):
                raise UserError(
                    f"The {len(predictions)} true answers in {path} are not the {truths.total()} "
                    f"of {self.data}. A partial file is not scored."
                )
        return predictions


def _pool_key(query: Row) -> str | tuple[str, ...]:
    return query.category if query.demonstrations is None else query.demonstrations
