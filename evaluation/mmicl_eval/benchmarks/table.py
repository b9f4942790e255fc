"""A user's own questions: a table, a datasets folder, or the rows that a build held out."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import ClassVar

from mmicl.classifier.config import ClassifierConfig
from mmicl.classifier.examples import Examples
from mmicl.episodes.formats import AS_WORDED
from mmicl.episodes.records import Episode
from mmicl.errors import UserError, note
from mmicl.io.bank import ImageBank
from mmicl.io.tables import TABLE_SUFFIXES
from mmicl.layouts.base import Rows, Split
from mmicl.layouts.classes import as_written
from mmicl.layouts.hugging_face import Datasets
from mmicl.layouts.rows import Row
from mmicl.shards.format import MANIFEST
from mmicl_eval.benchmarks.built import built_rows
from mmicl_eval.benchmarks.published import Published
from mmicl_eval.metrics import scores
from mmicl_eval.questions import Item, Question, Trial

_FOR_THE_MODEL = {"template", "letters", "calibrate", "abstain", "selection", "block", "seeds"}
"""Settings that say how the model alone is to be asked."""
_PEEK = 20


class Table(Published):
    """Your own questions."""

    kind: ClassVar[str] = "table"
    needs: ClassVar[str] = "a table or a datasets folder as mmicl build reads it, or its output"
    rule: ClassVar[str] = "accuracy; of an open reply, the final answer counts, with its signs"
    splits: ClassVar[tuple[Split, ...]] = ("test", "validation", "train")

    classifier: ClassifierConfig = ClassifierConfig()
    """For a table of labels that comes with examples."""

    def rows(self, path: str, split: Split) -> Rows:
        if not (folder := Path(path)).is_dir():
            return self.reader(path, split).rows()
        if (folder / MANIFEST).exists() and any(folder.glob("episodes-*.tar")):
            return built_rows(path, split, self.pool)
        if not any(file.suffix.lower() in (*TABLE_SUFFIXES, ".gz") for file in folder.rglob("*")):
            if self.demonstrations:
                return as_written(path, splits=[split]).rows()
            raise UserError(
                f"{path} holds no table. For class folders, the benchmark is fewshot, or give "
                "examples to classify them from with demonstrations=PATH."
            )
        return self.read_as(Datasets, path, split).rows()

    def classifier_trials(self, images: ImageBank) -> list[Trial]:
        if not (found := self._labelled_rows()):
            return []
        split, queries, shown = found
        if self.ranks > 1:
            raise UserError("The classifier runs in one process. Leave out ranks.")
        pairs = [(row.pictures[0].content, row.answers[0]) for row in shown]
        examples = Examples.check(pairs, [row.where for row in shown])
        _, samples = self._queries(self._eligible(queries), images)
        if own := set(examples.hashes).intersection(s.images[0].hash for s in samples):
            note(f"{len(own):,} of the queries are among the examples, and are not scored.")
        questions = [
            Question(Episode(replace(sample, options=()), (), AS_WORDED), tuple(examples.labels))
            for sample in samples
            if sample.images[0].hash not in own
        ]
        if not questions:
            raise UserError(f"{self.data} has no usable questions.")
        note(
            "The classifier answers, as in mmicl classify. answer_by=scoring asks the model alone."
        )
        setting = {"split": split, "shots": len(examples.hashes)}
        return [Trial("classifier", setting, questions, (examples, self.classifier))]

    def _labelled_rows(self) -> tuple[Split, list[Row], list[Row]] | None:
        """The split, queries and examples, if they are labelled images and all are to be used."""
        source, given = self.demonstrations or self.data, self.model_fields_set
        if self.answer_by != "auto" or given & _FOR_THE_MODEL or Path(source, MANIFEST).exists():
            return None
        first = (row for row in self.rows(source, "train") if isinstance(row, Row))
        if not _are_labels([*islice(first, _PEEK)]):
            return None
        (split, queries), shown = self._evaluated(), self._sound(source, "train")
        named = {row.demonstrations and frozenset(row.demonstrations) for row in queries}
        if len(named) > 1 or (split == "train" and not self.demonstrations):
            return None
        if (ids := named.pop()) is not None:
            shown = [row for row in shown if row.id in ids]
        labels = {row.answers for row in shown}
        others = sum(bool(row.answers) and row.answers not in labels for row in queries)
        if not _are_labels([*queries, *shown]) or len(labels) < 2 or 2 * others > len(queries):
            return None
        bare = not queries[0].question and not queries[0].options
        if ids and len(shown) == len(ids) and "shots" not in given:
            return split, queries, shown
        if ids is None and "shots" not in given and (bare or self.demonstrations):
            return split, queries, shown
        if ids is None and self.shots[0] >= len(shown):
            return split, queries, shown
        if max(self.shots):
            note(
                f"The model is asked alone. With --shots {len(shown)}, which is all the examples, "
                "the classifier answers, as in mmicl classify."
            )
        return None

    def score(self, items: Sequence[Item]) -> scores.Scores:
        return scores.accuracy(items, scores.states_truth)


def _are_labels(rows: Sequence[Row]) -> bool:
    """Whether rows differ only in one image and its answer."""
    whole = all(len(row.pictures) == 1 and not row.pictures[0].frame for row in rows)
    alike = len({(row.question, frozenset(row.options)) for row in rows}) == 1
    return whole and alike and all(len(row.answers) <= 1 for row in rows)
