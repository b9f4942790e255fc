"""Evaluations or suites side by side, each with its paired difference from the first."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mmicl.io.errors import UserError, note
from mmicl.outputs.results import RESULTS, read_results
from mmicl_eval.benchmarks import find_benchmark
from mmicl_eval.benchmarks.base import Benchmark
from mmicl_eval.benchmarks.scoring import groups_of, read_predictions, scores_of
from mmicl_eval.compare.pairing import pair
from mmicl_eval.metrics.questions import Item, as_items
from mmicl_eval.metrics.scores import Scores
from mmicl_eval.metrics.statistics import count_draws, difference, estimate, p_value
from mmicl_eval.reports import views
from mmicl_eval.running import suites
from mmicl_eval.running.runner import last_predictions, predictions_file


@dataclass(frozen=True)
class Cell:
    """One run's figure, and how it differs from the first run's."""

    value: float
    interval: Sequence[float]
    difference: float | None = None
    difference_interval: Sequence[float] | None = None
    p: float | None = None
    """Two-sided. Only a metric that is the mean of the questions' credits has one."""


@dataclass(frozen=True)
class Row:
    table: str
    line: str
    metric: str
    n: int
    cells: Sequence[Cell | None]
    """One for each run, unless it has no such figure."""


@dataclass(frozen=True)
class Comparison:
    names: Sequence[str]
    rows: Sequence[Row]
    p: float | None = None
    """Of two evaluations: the two-sided paired test of the questions' credits."""

    def to_dict(self) -> dict[str, Any]:
        record = {"names": self.names, "rows": [asdict(row) for row in self.rows]}
        if self.p is None:
            return record
        metrics = {
            row.metric: {"first": first.value, "second": second.value}
            | {"difference": second.difference, "interval": second.difference_interval}
            for row in self.rows
            for first, second in [row.cells]
            if first and second
        }
        return {"n": self.rows[0].n, "metrics": metrics, "p": self.p} | record


class _Run:
    """Scored predictions: a whole file's, or one category's."""

    def __init__(self, path: Path, category: str | None = None, metric: str | None = None) -> None:
        self.path, (self.name, predictions) = path, read_predictions(path)
        if not all(prediction.truths for prediction in predictions):
            raise UserError(f"{path} is of a split without published answers, so has no scores.")
        self.benchmark: Benchmark = find_benchmark(self.name)(data="", metric=metric)
        self.items, self._category = as_items(predictions), category
        scores, asked = scores_of(self.benchmark, self.items), self._asked(self.items)
        figures = estimate(scores.measure, groups_of(self.items), scores.shares, asked)
        self.n: int = figures["n"]
        self.cells = {
            name: Cell(value, figures["intervals"][name])
            for name, value in figures["metrics"].items()
        }

    def _asked(self, items: Sequence[Item]) -> np.ndarray:
        return np.array([self._category in (None, item[0].category) for item in items])

    def against(self, first: "_Run") -> tuple[dict[str, Cell], float]:
        """Its cells with their differences from another run's, and the paired test."""
        if self.name != first.name:
            raise UserError(f"{first.path} is of {first.name}, and {self.path} of {self.name}.")
        sides = pair(
            self.benchmark.text_is_labels, [(str(run.path), run.items) for run in (first, self)]
        )
        if ((asked := self._asked(sides[0])) != first._asked(sides[0])).any():
            raise UserError(f"A line is of other categories in {self.path} than in {first.path}.")
        before, after = (scores_of(self.benchmark, side) for side in sides)
        groups, gains = groups_of(*sides), (after.values - before.values)[asked]
        if warning := views.few_draws(count_draws(groups[asked])):
            note(f"{self.path}: {warning}")
        change = difference(
            before.measure, after.measure, groups, after.shares, asked, alike=not gains.any()
        )
        gains = gains * (1 if after.counts is None else after.counts[asked])
        p = min(1.0, 2 * min(p_value(sign * gains, groups[asked]) for sign in (1, -1)))
        tested = _mean_credit(before, asked) & _mean_credit(after, asked)
        return {
            name: replace(
                self.cells[name],
                difference=value,
                difference_interval=change["intervals"][name],
                p=p if name in tested else None,
            )
            for name, value in change["metrics"].items()
        }, p


def _mean_credit(scores: Scores, asked: np.ndarray) -> set[str]:
    """The metrics that are the mean of the items' credits, under uneven weights too."""
    weights = asked * np.sqrt(np.arange(1, len(asked) + 1))
    counts = 1 if scores.counts is None else scores.counts
    mean = 100 * np.average(scores.values, weights=weights * counts)
    return {name for name, value in scores.measure(weights).items() if abs(value - mean) < 1e-9}


def predictions_in(path: Path) -> Path:
    """An evaluation's folder stands for the predictions of its last setting."""
    if (path / RESULTS).is_file():
        note(f"Reading {(path := last_predictions(path))}")
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    return path


def compare(paths: Sequence[Path], metric: str | None = None) -> Comparison:
    """Each path is a predictions file or an evaluation's folder, or else each is a suite's.

    Evaluations are also compared by the user's own `metric`, as `module:name`.
    """
    if len(paths) < 2:
        raise UserError("Give two or more evaluations, or two or more suites.")
    kinds = {read_results(path)["kind"] if path.is_dir() else "": path for path in paths}
    names = views.distinct_names(paths)
    if "suite" not in kinds:
        return _compare_evaluations(
            names, [_Run(predictions_in(path), metric=metric) for path in paths]
        )
    if others := [path for kind, path in kinds.items() if kind != "suite"]:
        raise UserError(
            f"{kinds['suite']} is a suite, and {others[0]} is not. Each run of a suite is an "
            "evaluation, in a folder of its own."
        )
    return Comparison(names, _SuiteRows(paths).rows())


def _compare_evaluations(names: Sequence[str], runs: Sequence[_Run]) -> Comparison:
    first, *others = runs
    columns, tests = zip(*(run.against(first) for run in others), strict=True)
    count = max(run.n for run in runs)
    rows = [
        Row("", "", metric, count, [cell, *(column.get(metric) for column in columns)])
        for metric, cell in first.cells.items()
    ]
    return Comparison(names, rows, tests[0] if len(others) == 1 else None)


class _SuiteRows:
    """The lines of suites' tables, matched by their table, name and metric."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self._folders = folders
        self._lines = [suites.scored_lines(folder) for folder in folders]
        self._runs: dict[tuple[Path, str | None], _Run] = {}
        self._cells: dict[tuple[_Run, _Run], dict[str, Cell]] = {}

    def rows(self) -> list[Row]:
        keys = list(dict.fromkeys(key for lines in self._lines for key in lines))
        if not any(key in lines for key in self._lines[0] for lines in self._lines[1:]):
            raise UserError(f"No other suite has a scored line of {self._folders[0]}.")
        tables = [table for table, *_ in keys]
        return [self._row(key) for key in sorted(keys, key=lambda key: tables.index(key[0]))]

    def _row(self, key: tuple[str, str, str]) -> Row:
        lines = [of_suite.get(key) for of_suite in self._lines]
        cells = list[Cell | None]()
        runs = [
            self._run(folder, line) if line else None
            for folder, line in zip(self._folders, lines, strict=True)
        ]
        for number, (line, run) in enumerate(zip(lines, runs, strict=True)):
            if not line or not run:
                cells.append(None)
                continue
            of_run = self._against(run, runs[0]) if number and runs[0] else run.cells
            # Some figures, such as nearest neighbour's, cannot be had from the predictions.
            cells.append(of_run.get(key[2]) or Cell(*line["ours"]))
        return Row(*key, max(run.n for run in runs if run), cells)

    def _run(self, folder: Path, line: Mapping[str, Any]) -> _Run:
        key = predictions_file(folder / line["run"], line["trial"]), line["category"]
        if key not in self._runs:
            self._runs[key] = _Run(*key)
        return self._runs[key]

    def _against(self, run: _Run, first: _Run) -> dict[str, Cell]:
        if (run, first) not in self._cells:
            self._cells[run, first] = run.against(first)[0]
        return self._cells[run, first]
