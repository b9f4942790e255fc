"""Checking that another engine answers with an export as mmicl does."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mmicl.api.arguments import PathLike, Settings, as_text, gather, workflow
from mmicl.api.evaluate import evaluate
from mmicl.api.freeing import freeing_models
from mmicl.api.shared.load import load
from mmicl.api.shared.results import Result
from mmicl.io.errors import UserError, note
from mmicl.layouts.rows import Row
from mmicl.layouts.source import Source
from mmicl.models.checkpoint import EXPORT_INFO, INFO
from mmicl.outputs.owning import check_new_folder
from mmicl.predictors.base import Predictor
from mmicl.predictors.loading import is_endpoint
from mmicl_eval.benchmarks.scoring import read_predictions
from mmicl_eval.compare.agreement import LEAST_AGREEMENT, MOST_POINTS, Agreement, agreement
from mmicl_eval.running.runner import predictions_file

USUAL_LIMIT = 100
_REPLIES_SHOWN = 3
_FIXED = {
    "answer_by": "both sides write their replies",
    "answers": "saved answers would hide a change in the server",
    "model": "an export is asked in its own settings",
}


@dataclass(frozen=True)
class Verification(Result):
    _figures: Agreement = field(repr=False)

    @property
    def agrees(self) -> bool:
        """Whether rounding explains all that differs."""
        return not self._figures.problems

    def to_dict(self) -> dict[str, Any]:
        figures = self._figures
        first = next(map(asdict, figures.token_differences), None)
        return {
            "agrees": self.agrees,
            "problems": figures.problems,
            "n": figures.n,
            "agreement": figures.percent,
            "metric": figures.metric,
            "scores": {"mmicl": figures.ours, "served": figures.served},
            "prompts_counted": figures.counted,
            "first_token_difference": first,
        }

    def __str__(self) -> str:
        figures = self._figures
        lines = [f"Agreement: {figures.percent:.1f}% over {figures.n:,} answers"]
        if figures.ours is not None and figures.served is not None:
            scores = f"{figures.ours:.1f} in mmicl, {figures.served:.1f} served"
            lines.append(f"Score ({figures.metric}): {scores}")
        lines.append(self._token_line())
        for name, ours, served in figures.other_replies[:_REPLIES_SHOWN]:
            lines.append(f"  {name!r}: {ours!r:.200} in mmicl, {served!r:.200} served")
        if figures.problems:
            return "\n".join([*lines, f"They differ: {'; '.join(figures.problems)}."])
        rule = f"at least {LEAST_AGREEMENT}%, and {MOST_POINTS} points or one answer"
        return "\n".join([*lines, f"They agree, within rounding's share: {rule}."])

    def _token_line(self) -> str:
        for first in self._figures.token_differences:
            return (
                f"Tokens: the first prompt that differs is {first.id!r}, with {first.ours:,} in "
                f"mmicl and {first.served:,} served: {first.prompt!r:.300}"
            )
        if not self._figures.counted:
            return "Tokens: the server does not count them, so the prompts were not compared"
        return f"Tokens: the same count in all {self._figures.counted:,} prompts"


@workflow
@freeing_models
def verify(
    export: PathLike,
    against: str,
    data: PathLike,
    *,
    benchmark: str | None = None,
    name: str | None = None,
    out: PathLike | None = None,
    overrides: Sequence[str] = (),
    **settings: Any,
) -> Verification:
    """Ask an export in mmicl and at the URL `against`, and compare, as `mmicl verify` does.

    `settings` are the benchmark's, such as `limit` and `demonstrations`. `name` is the server's
    name for the export, if not the card's. `out` keeps both evaluations.
    """
    folder, url = Path(as_text("export", export)), as_text("against", against, "a URL")
    path = as_text("data", data)
    values: Settings = {"limit": USUAL_LIMIT} | gather(overrides, settings)
    if not any((folder / record).is_file() for record in (EXPORT_INFO, INFO)):
        raise UserError(f"{folder} is not an export. Give the folder that mmicl export wrote.")
    if not is_endpoint(url):
        raise UserError(f"--against takes a URL such as http://127.0.0.1:8000/v1, not {url!r}.")
    for key in _FIXED.keys() & values.keys():
        raise UserError(f"{key} cannot be set: {_FIXED[key]}. Leave it out.")
    with _results_folder(out) as results:
        from mmicl.release.served import ServedExport, find_served

        name = find_served(url, folder, name and as_text("name", name))
        device, precision = values.pop("device", "auto"), values.pop("precision", "fp32")
        own = load(folder, device=device, precision=precision)
        sides = {"mmicl": own, "served": ServedExport(url, name, folder, own)}
        benchmark = benchmark or _benchmark_for(own, path)
        values = _examples_for(own, path, values) | values | {"answer_by": "generation"}
        records = {
            side: evaluate(benchmark, model, path, results / side, **values).to_dict()
            for side, model in sides.items()
        }
        return Verification(_compared(records, results))


@contextmanager
def _results_folder(out: PathLike | None) -> Iterator[Path]:
    if out is None:
        with TemporaryDirectory() as scratch:
            yield Path(scratch)
    else:
        check_new_folder(folder := Path(as_text("out", out)))
        yield folder


def _benchmark_for(own: Predictor, data: str) -> str:
    """A model that was taught labels in context is asked classes as it was taught them."""
    if own.made_up_labels and not own.way:
        with suppress(UserError):  # The benchmark says what is wrong with the data.
            rows = (row for row in Source.resolve(data).reader().rows() if isinstance(row, Row))
            if next((row.task for row in rows), "") == "classification":
                return "fewshot"
    return "table"


def _examples_for(own: Predictor, data: str, values: Settings) -> Settings:
    """An export that was written without its examples takes those of a folder of data."""
    lacks_them = own.way and own.way.shots and not own.way.examples
    if not lacks_them or "demonstrations" in values or not Path(data).is_dir():
        return {}
    note(f"The export holds no examples, so they are taken from {data}.")
    return {"demonstrations": data}


def _compared(records: dict[str, dict[str, Any]], results: Path) -> Agreement:
    """All settings' answers count, and the scores are the last one's."""
    ours, served = (
        [
            prediction
            for trial in record["trials"]
            for prediction in read_predictions(predictions_file(results / side, trial["name"]))[1]
        ]
        for side, record in records.items()
    )
    metric = records["mmicl"]["metric"]
    scores = records["mmicl"]["metrics"].get(metric), records["served"]["metrics"].get(metric)
    return agreement(ours, served, metric, scores)
