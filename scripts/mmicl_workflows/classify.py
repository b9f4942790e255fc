"""Labelling images from a few labelled examples."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from mmicl.classifier.batch import Journal, Outcome, label_all
from mmicl.classifier.config import ClassifierConfig
from mmicl.classifier.core import Classifier
from mmicl.classifier.examples import Examples, Pairs, read_examples
from mmicl.classifier.queries import Query, read_queries
from mmicl.classifier.recent import classifier_for
from mmicl.config import validate
from mmicl.errors import UserError, note
from mmicl.io.files import write_bytes
from mmicl.predictors.base import Predictor
from mmicl_eval.reports import classification
from mmicl_eval.submissions import csv_bytes
from mmicl_workflows.arguments import PathLike, as_text, gather, workflow, wrong_type
from mmicl_workflows.in_memory import Data, are_pairs, as_path, as_table
from mmicl_workflows.models import Model, find_model, freeing_models
from mmicl_workflows.results import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

_IMAGES = (bytes, Image.Image, np.ndarray)


class Classifying(ClassifierConfig):
    """The settings of `mmicl classify` and `mmicl serve`."""

    columns: dict[str, str] = {}
    """Our column names, to the tables' where they differ: `columns.answer=breed`."""
    images: str | None = None
    """Where the tables' images are, if not beside them."""
    encoding: str | None = None
    """Of tables that are not Unicode, such as `cp1250`."""
    model: dict[str, Any] = {}
    """Changes to the model's settings, such as `model.max_tokens=1024`."""
    device: str = "auto"
    """`cpu`, `cuda` or `cuda:N`, for the model and the encoder."""
    precision: str = "auto"
    """Of the model: `fp32` or `bf16`."""

    @property
    def classifier(self) -> ClassifierConfig:
        return ClassifierConfig(**self.model_dump(include={*ClassifierConfig.model_fields}))

    @property
    def reader(self) -> dict[str, Any]:
        return self.model_dump(include={"columns", "images", "encoding"}, exclude_defaults=True)


@dataclass(frozen=True)
class Classification(Result):
    path: Path | str
    """The CSV file, or "" if none was asked for."""
    chosen: str = field(repr=False)
    """What the classifier chose from the examples, in plain sentences."""
    _rows: list[dict[str, Any]] = field(repr=False)
    _scores: dict[str, Any] = field(repr=False)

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
        return _report_file(Path(self.path)) if self.path and self._scores else None

    @property
    def figures(self) -> dict[str, "Figure"]:
        return classification.figures(self._scores) if self._scores else {}

    def to_pandas(self) -> "DataFrame":
        """A row for each image, with the CSV file's columns."""
        from pandas import DataFrame

        return DataFrame(self._rows)

    def to_dict(self) -> dict[str, Any]:
        return {"images": len(self._rows), "errors": self._errors, **self._scores}

    @property
    def _errors(self) -> int:
        return sum(bool(row["error"]) for row in self._rows)

    def __str__(self) -> str:
        refused = self.labels.count(None) - self._errors
        line = (
            f"Labelled {len(self._rows) - self._errors - refused:,} of {len(self._rows):,} images."
        )
        line += f' For {refused:,} the answer is "none of these".' * bool(refused)
        line += f" {self._errors:,} could not be read: see the column error." * bool(self._errors)
        return f"{classification.text(self._scores)}\n{line}" if self._scores else line


@workflow
@freeing_models()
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
    config = validate(Classifying, values)
    if not isinstance(reject, bool):
        raise wrong_type("reject", reject, "True or False")
    table = None if out is None else Path(as_text("out", out))
    load, _ = find_model(model, values)
    with ExitStack() as stack:
        pairs = _read_examples(examples, config, stack)
        queries = list(_read_queries(images, {str(label) for _, label in pairs}, config, stack))
        if isinstance(model, Predictor) and are_pairs(examples):
            journal = Journal(table) if table else None
            classifier = classifier_for(model, pairs, config.classifier)
        else:
            checked, journal = Examples.check(pairs), Journal(table) if table else None
            classifier = Classifier(load(), checked, config.classifier)
        note(chosen := classifier.describe())
        outcomes = label_all(classifier, queries, journal)
        scores = classification.score(outcomes, classifier.examples, reject)
        rows = _as_rows(outcomes, classifier.examples.labels, reject)
        if table and journal:
            journal.write_table(csv_bytes([[*rows[0]], *(_as_cells(row) for row in rows)]))
            if scores:
                page = classification.page(scores, outcomes, classifier.examples, chosen)
                write_bytes(_report_file(table), page)
            elif journal.had_table:  # The page would be about another table.
                _report_file(table).unlink(missing_ok=True)
    return Classification(table or "", chosen, rows, scores)


def _report_file(table: Path) -> Path:
    return table.with_name(f"{table.name}.html")


def _read_examples(examples: Any, config: Classifying, stack: ExitStack) -> Pairs:
    if are_pairs(examples):
        return [(_as_image(image), label) for image, label in examples]
    path = stack.enter_context(as_path("examples", examples, config.reader))
    return read_examples(path, **config.reader)


def _as_image(given: Any) -> Any:
    return Path(given) if isinstance(given, str | os.PathLike) else given


def _read_queries(
    images: Any, labels: Collection[str], config: Classifying, stack: ExitStack
) -> Iterator[Query]:
    if isinstance(images, np.ndarray) and images.ndim == 4:
        images = list(images)
    items = [images] if isinstance(images, (str, os.PathLike, *_IMAGES)) else images
    if not isinstance(items, list | tuple) or any(isinstance(item, Mapping) for item in items):
        path = stack.enter_context(as_table("images", images, config.reader))
        for number, query in enumerate(read_queries(path, labels, config.reader)):
            made = query.name.startswith(str(path.parent))
            yield replace(query, name=f"row {number}") if made else query
        return
    if not items:
        raise UserError("There are no images to label.")
    for number, item in enumerate(items):
        paired = isinstance(item, tuple | list) and len(item) == 2
        image, truth = _as_image(item[0] if paired else item), str(item[1]) if paired else ""
        if isinstance(image, Path) and not paired:
            yield from read_queries(image, labels, config.reader)
        elif isinstance(image, (Path, *_IMAGES)):
            yield Query(str(image) if isinstance(image, Path) else f"number {number}", image, truth)
        else:
            raise wrong_type(f"images[{number}]", image, "a path, bytes, a PIL image or an array")


def _as_rows(
    outcomes: Sequence[Outcome], labels: Sequence[Any], reject: bool
) -> list[dict[str, Any]]:
    """The labels are the examples' own objects."""
    given, rows = {str(label): label for label in labels}, []
    known, labelled = set(given), any(outcome.query.truth for outcome in outcomes)
    for outcome in outcomes:
        query, answer = outcome.query, outcome.answer
        row = {"image": query.name} | dict.fromkeys(("label", "confidence", "familiarity"))
        row |= answer.columns(reject) if answer else {}
        row |= {"label": given.get(row["label"] or ""), "error": outcome.error}
        if labelled:
            right = answer and classification.is_right(answer, query.truth, known, reject)
            truth = given.get(query.truth, query.truth or None)
            row |= {"true_label": truth, "correct": right if query.truth else None}
        rows.append(row)
    return rows


def _as_cells(row: Mapping[str, Any]) -> list[Any]:
    return [str(v) if "label" in key and v is not None else v for key, v in row.items()]
