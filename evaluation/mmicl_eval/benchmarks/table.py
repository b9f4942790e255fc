"""A user's own questions: anything that a build reads, or the rows that a build held out."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import PrivateAttr

from mmicl.episodes.records import Sample
from mmicl.io.errors import UserError, note
from mmicl.io.images.bank import ImageBank
from mmicl.io.ledger import note_once
from mmicl.layouts import Layout
from mmicl.layouts.base import Rows
from mmicl.layouts.rows import Row
from mmicl.layouts.source import Source, is_built
from mmicl.layouts.splits import Split
from mmicl.layouts.tables.cells import is_filled
from mmicl.layouts.tables.columns import find_meaning
from mmicl.layouts.tables.table import Table as TableLayout
from mmicl.ways.examples import closed_labels
from mmicl.ways.folder import open_example_set
from mmicl.ways.way import FIXED, Way, names_encoder
from mmicl_eval.benchmarks.base import OwnEncoder
from mmicl_eval.benchmarks.built import built_rows
from mmicl_eval.benchmarks.published import Published
from mmicl_eval.metrics.questions import Question, Trial

_WAY_SETTINGS = ("template", "selection", "seed")
_UNUSED_BY_A_WAY = ("pool", "block", "show_options", "after_image")


class Table(Published):
    """Your own questions."""

    kind: ClassVar[str] = "table"
    needs: ClassVar[str] = "a table or a folder as mmicl build reads it, or a build's output"
    rule: ClassVar[str] = "accuracy; of an open reply, the final answer counts, with its signs"
    splits: ClassVar[tuple[Split, ...]] = ("test", "validation", "train")

    _way: Way | None = PrivateAttr(None)

    def answered_in(self, way: Way, given: Mapping[str, Any]) -> Self:
        """The same questions, put in a way of answering. The user's `given` settings change it."""
        for name in (name for name in _UNUSED_BY_A_WAY if name in given):
            raise UserError(f"{name} has no effect on a way of answering. Leave it out.")
        changes = {name: given[name] for name in _WAY_SETTINGS if name in given}
        if self.shots:
            changes["shots"] = max(self.shots)
        examples = None
        if self.demonstrations:
            if way.method == "classifier":
                raise UserError("The classifier has its own examples. Leave out demonstrations.")
            examples = open_example_set(self.demonstrations, self._reader_settings)
        way = way.changed(changes, examples)
        way.require_examples()
        if self.seeds > 1 and not way.draws_examples:
            raise UserError("seeds has no effect: this way draws no examples. Leave it out.")
        shown = {"selection": way.selection} if way.shots and way.selection else {}
        copy = self.model_copy(update={"template": way.template, **shown})
        copy._way = way
        return copy

    def retrieving_by(self, encoder: OwnEncoder) -> Self:
        """Documents are found by their text, unless the user or a way has named an encoder."""
        if self._way or not self.selection.encoders or names_encoder(self.selection):
            return self
        rows = (row for split in self.splits for row in self.rows(self.data, split))
        first = next((row for row in rows if isinstance(row, Row) and row.answers), None)
        if not first or first.task not in ("fields", "list") or not (own := encoder()):
            return self
        return self.model_copy(update={"selection": self.selection.model_copy(update=own)})

    def trials(self, images: ImageBank) -> list[Trial]:
        try:
            return self._trials_in(self._way, images) if self._way else super().trials(images)
        except UserError as error:
            if "expected the columns" not in str(error):
                raise
            raise UserError(f"{error} If it has no answers, use mmicl predict.") from None

    def _trials_in(self, way: Way, images: ImageBank) -> list[Trial]:
        alone = self.model_copy(update={"shots": [0], "demonstrations": None, "template": None})
        (trial,) = Published.trials(alone, images)
        for episode in (q.episode for q in trial.questions if q.episode.fixed):
            raise UserError(
                f"{self.data}: '{episode.query.id}' names its own demonstrations, and a way of "
                "answering chooses them. Remove that column, or give the way's model itself."
            )
        queries = [question.episode.query for question in trial.questions]
        if way.method == "classifier":
            queries = _outside_the_groups_of(way, queries, self.data)
        trials = []
        for shots in self.shots or [way.shots]:
            shown = way if shots == way.shots else way.changed({"shots": shots})
            questions = [
                Question(episode, shown.candidates(episode.query), repeat=repeat)
                for repeat in range(self.seeds if shots else 1)
                for episode in replace(shown, seed=way.seed + repeat).episodes(queries, images)
            ]
            chosen_by = shown.selection.method if shown.selection else FIXED
            facts = {"method": way.method, "examples": len(way.examples), "selection": chosen_by}
            facts["fingerprint"] = shown.fingerprint
            setting = trial.setting | {"demonstrations_from": "way", "shots": shots, "way": facts}
            trials.append(Trial(f"{shots}-shot", setting, questions))
        return trials

    @property
    def _reader_settings(self) -> dict[str, Any]:
        return {"images": self.images, "encoding": self.encoding} | self.layout

    def reader(self, path: str, split: Split) -> Layout:
        source = Source.resolve(path, self._reader_settings)
        if path != self.data or not _has_no_answers(source):
            return source.questions(splits=[split])
        note_once(
            f"{path} has no answers, so nothing is scored. mmicl predict answers such a table "
            "into one file."
        )
        own_splits: list[Split] | None = None if split == "test" else []  # All are a test's.
        return source.questions(splits=own_splits, as_split="test", unlabelled=True)

    def rows(self, path: str, split: Split) -> Rows:
        if not is_built(path):
            return self.reader(path, split).rows()
        if path == self.data and (names := [*self.layout, *(["images"] if self.images else [])]):
            raise UserError(f"{names[0]} has no effect: {path} is built already. Leave it out.")
        return built_rows(path, split, self.pool)

    def labels(self, rows: Sequence[Row]) -> tuple[str, ...]:
        if self._way:
            return self._way.labels
        labelled = [row for row in rows if row.task == "classification" and row.answers]
        if labelled and not self.demonstrations and rows[-1].split != "train":
            training = self.rows(self.data, "train")
            labelled += [r for r in training if isinstance(r, Row) and r.task == "classification"]
        return closed_labels([row.answers for row in labelled])


def _has_no_answers(source: Source) -> bool:
    """Whether a table holds only queries. Any column that is not known may hold the answers."""
    table = source.reader(unlabelled=True) if source.kind == "table" else None
    if not isinstance(table, TableLayout):
        return False
    try:
        rows = table.first_cells(Path(source.path), table.sheet)
        keys = {key for row in rows for key in row}
        meaning = find_meaning(keys, table.columns, labels=False, classes=False, unlabelled=True)
    except UserError:  # The reader says what is wrong.
        return False
    if not meaning.has_images or keys - {*meaning.named.values(), *meaning.letters}:
        return False
    if "answer" not in meaning.named:
        return True
    is_empty = not any(is_filled(dict.get(row, meaning.named["answer"])) for row in rows)
    return is_empty and "split" not in meaning.named


def _outside_the_groups_of(way: Way, queries: list[Sample], data: str) -> list[Sample]:
    """The classifier cannot leave out one query's examples, such as those of the same patient."""
    groups = {sample.group for sample in way.examples.samples if sample.group}
    kept = [query for query in queries if query.group not in groups]
    if not kept:
        raise UserError(f"Every row of {data} shares its group with an example. Give other rows.")
    if len(kept) < len(queries):
        note(f"Left out: {len(queries) - len(kept):,} rows of {data}, in the examples' groups.")
    return kept
