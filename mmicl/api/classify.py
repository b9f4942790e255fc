"""Labelling images from a few labelled examples."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmicl.api.arguments import PathLike, as_flag, as_text, gather, workflow
from mmicl.api.freeing import freeing_models
from mmicl.api.in_memory import Data, are_pairs
from mmicl.api.shared.examples import open_examples
from mmicl.api.shared.inputs import ReaderSettings, open_inputs, own_paths
from mmicl.api.shared.models import Model, ModelSettings, find_model
from mmicl.api.shared.results import Stored
from mmicl.classifier.batch import Outcome, label_all
from mmicl.classifier.config import ClassifierConfig
from mmicl.classifier.core import Classifier
from mmicl.classifier.examples import Examples, Pairs, example_rows, group_of, label_text
from mmicl.classifier.predictor import voter
from mmicl.classifier.queries import Query, check_reader, known_label, read_queries
from mmicl.classifier.recent import classifier_of, examples_for
from mmicl.classifier.table import LabelTable, page_of
from mmicl.io.config import validate
from mmicl.io.errors import UserError, note
from mmicl.predictors.base import Predictor
from mmicl_eval.benchmarks.submissions import csv_bytes
from mmicl_eval.reports import classification

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


class Classifying(ModelSettings, ReaderSettings, ClassifierConfig):
    """The settings of `mmicl classify` and `mmicl serve`."""

    @property
    def classifier(self) -> ClassifierConfig:
        own = {*ClassifierConfig.model_fields}
        return ClassifierConfig(**self.model_dump(include=own, exclude_unset=True))


def read_settings(values: Mapping[str, Any], *, always_asks: bool = False) -> Classifying:
    """Refuses those that can have no effect. The playground `always_asks` the model."""
    config = validate(Classifying, dict(values))
    if "trials" in values and config.context is not None:
        raise UserError("trials chooses the model's share, which context fixes. Leave out one.")
    if config.context == 0 and not always_asks:
        for key in sorted(values.keys() & {"shortlist", "shots"}):
            raise UserError(f"With context=0 the model is not asked. Leave out {key}, or context.")
    return config


@dataclass(frozen=True)
class Classification(Stored):
    path: Path | str
    """The CSV file, or "" if none was asked for."""
    chosen: str = field(repr=False)
    """What the classifier chose from the examples, in plain sentences."""
    _rows: list[dict[str, Any]] = field(repr=False)
    _scores: dict[str, Any] = field(repr=False)
    _left_out: list[str] = field(repr=False)

    @property
    def labels(self) -> list[Any]:
        """For each image. `None` is "none of these", or an image that could not be read."""
        return [row["label"] for row in self._rows]

    @property
    def metrics(self) -> dict[str, float]:
        """In percent. Empty unless some queries have true labels."""
        return dict(self._scores.get("metrics", {}))

    @property
    def intervals(self) -> dict[str, tuple[float, float]]:
        return {name: (a, b) for name, (a, b) in self._scores.get("intervals", {}).items()}

    @property
    def report(self) -> Path | None:
        """The page of confusions, if there is one."""
        return page_of(Path(self.path)) if self.path and self._scores else None

    @property
    def figures(self) -> dict[str, "Figure"]:
        return classification.figures(self._scores) if self._scores else {}

    def to_pandas(self) -> "DataFrame":
        """A row for each image, with the CSV file's columns."""
        from pandas import DataFrame

        return DataFrame(self._rows)

    def to_dict(self) -> dict[str, Any]:
        notes = {"notes": self._left_out} if self._left_out else {}
        return {"images": len(self._rows), "errors": self._errors, **notes, **self._scores}

    @property
    def _errors(self) -> int:
        return sum(bool(row["error"]) for row in self._rows)

    def __str__(self) -> str:
        total, unlabelled = len(self._rows), self.labels.count(None)
        refused = unlabelled - self._errors
        line = f"Labelled {total - unlabelled:,} of {total:,} images."
        if refused:
            line += f' For {refused:,} the answer is "none of these".'
        if self._errors:
            line += f" {self._errors:,} could not be read: see the column error."
        above = [classification.text(self._scores)] if self._scores else self._left_out
        return "\n".join([*above, line])


@workflow
@freeing_models
def classify(
    images: "Data | Sequence[Any]",
    model: Model,
    examples: Data,
    out: PathLike | None = None,
    *,
    reject: bool = False,
    overrides: Sequence[str] = (),
    **settings: Any,
) -> Classification:
    """Label images from labelled examples, or carry on with that, as `mmicl classify` does.

    `images` is a path or a table in memory, or a list of paths, images or (image, label) pairs.
    """
    values = gather(overrides, settings)
    config = read_settings(values)
    reject = as_flag("reject", reject)
    table = None if out is None else LabelTable(Path(as_text("out", out)))
    load = find_model(model, values).load
    with ExitStack() as stack:
        if table:
            stack.enter_context(table.claim())
        reader = _Reader(config.reader, stack)
        pairs = reader.examples(examples)
        remembering = voter(model) if isinstance(model, Predictor) and are_pairs(examples) else None
        checked = examples_for(remembering, pairs) if remembering else Examples.check(pairs)
        queries = list(reader.queries(images, set(map(label_text, checked.labels))))
        check_reader(config.reader, reader.paths)
        groups = reader.example_groups() if any(query.group for query in queries) else set()
        if table:
            has_page = any(query.truth for query in queries)
            table.check_work(checked.fingerprint, reader.inputs, has_page=has_page)
        if remembering:
            classifier = classifier_of(remembering, checked, config.classifier)
        else:
            classifier = Classifier(voter(load()), checked, config.classifier)
        if table:
            table.begin(classifier.fingerprint)
        note(chosen := classifier.describe())
        outcomes = (
            label_all(classifier, queries, table.answers, table.save, groups=groups)
            if table
            else label_all(classifier, queries, groups=groups)
        )
        scores = classification.score(outcomes, checked, reject)
        rows = _as_rows(outcomes, checked.labels, reject)
        if table:
            page = classification.page(scores, outcomes, checked, chosen) if scores else None
            cells = csv_bytes([[*rows[0]], *(_as_cells(row) for row in rows)])
            table.write(cells, page, {outcome.hash for outcome in outcomes})
    left_out = classification.left_out(outcomes)
    return Classification(table.path if table else "", chosen, rows, scores, left_out)


@dataclass
class _Reader:
    """Reads examples and queries from files or from memory, and notes where they were."""

    settings: dict[str, Any]
    stack: ExitStack
    paths: list[Path] = field(default_factory=list)
    """All that the settings could apply to."""
    inputs: list[Path] = field(default_factory=list)
    """The user's own files and folders of queries."""
    example_paths: list[Path] = field(default_factory=list)

    def examples(self, examples: Any) -> Pairs:
        given = self.stack.enter_context(open_examples(examples, self.settings))
        self.paths += given.paths
        self.example_paths = given.paths
        return given.pairs

    def example_groups(self) -> set[str]:
        rows = (row for path in self.example_paths for row in example_rows(path, **self.settings))
        return set(map(group_of, rows)) - {""}

    def queries(self, images: Any, labels: Collection[str]) -> Iterator[Query]:
        inputs = open_inputs("images", images, self.settings, self.stack)
        self.inputs = own_paths(inputs)
        for given in inputs:
            if not given.source:
                truth = known_label(label_text(given.label), labels)
                yield Query(given.name, given.content, truth)
                continue
            self.paths.append(given.source)
            for number, query in enumerate(read_queries(given.source, labels, self.settings)):
                yield replace(query, name=given.name_of(query.name, number))


def _as_rows(
    outcomes: Sequence[Outcome], labels: Sequence[Any], reject: bool
) -> list[dict[str, Any]]:
    """The labels are the examples' own objects."""
    given, rows = {label_text(label): label for label in labels}, []
    known, labelled = set(given), any(outcome.query.truth for outcome in outcomes)
    for outcome in outcomes:
        query, answer = outcome.query, outcome.answer
        row = {"image": query.name} | dict.fromkeys(("label", "confidence", "familiarity"))
        row |= answer.columns(reject) if answer else {}
        row |= {"label": given.get(row["label"] or ""), "error": outcome.error}
        if labelled:
            right = answer and classification.is_right(answer, query.truth, known, reject)
            truth = given.get(query.truth, query.truth or None)
            row |= {"true_label": truth, "correct": right if outcome.is_scored else None}
        rows.append(row)
    return rows


def _as_cells(row: Mapping[str, Any]) -> list[Any]:
    return [label_text(v) if "label" in key and v is not None else v for key, v in row.items()]
