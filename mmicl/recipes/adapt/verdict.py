"""Which way `adapt` keeps, and its report, from the folders that its steps wrote."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mmicl.io.errors import note
from mmicl.io.files import Folder, link_or_copy, to_json
from mmicl.models.checkpoint import read_recipe
from mmicl.outputs.owning import OutputFolder, new_folder
from mmicl.outputs.pages import render_page
from mmicl.outputs.results import RESULTS, read_results
from mmicl.recipes.adapt.division import ALL
from mmicl.recipes.adapt.methods import METHODS, Name
from mmicl.recipes.summary import SUMMARY, read_steps
from mmicl_eval.compare.comparing import Cell, compare
from mmicl_eval.reports import plots
from mmicl_eval.reports.views import REPORT, aligned, audit_view, signed_figure
from mmicl_eval.running.runner import last_predictions

CHOSEN, AUDIT = "chosen", "audit-demos"
TEST = f"{ALL}/test"
_PAIRED, _PAIRED_FORMAT = "paired.json", "mmicl-paired"
AS_GOOD = 2.0
"""A way that is at most so many points behind is as good."""


def scores_folder(out: Path, rows: str, name: Name) -> Path:
    """Where a way's evaluation on some rows, such as `fold1/validation`, is."""
    return out / "scores" / rows / name


@dataclass(frozen=True)
class Choice:
    """What the validation rows say. No test row has a part in it."""

    metric: str
    figures: dict[Name, float]
    rows: int

    @classmethod
    def read(cls, out: Path) -> "Choice":
        record = read_recipe(out)
        results = {
            name: [
                read_results(scores_folder(out, f"{fold}/validation", name))
                for fold in record["folds"]
            ]
            for name in record["methods"]
        }
        first = next(iter(results.values()))
        metric = record["metric"] or first[0]["metric"]
        sizes = [each["trials"][-1]["n"] for each in first]
        figures = {
            name: float(np.average([each["metrics"][metric] for each in folds], weights=sizes))
            for name, folds in results.items()
        }
        return cls(metric, figures, sum(sizes))

    @property
    def best(self) -> Name:
        return max(self.figures, key=lambda name: round(self.figures[name], 6))

    @property
    def best_first(self) -> list[Name]:
        return list(dict.fromkeys([self.best, *self.figures]))


def keep_best(out: Path) -> None:
    """Copy the best way to the folder that the recipe's output stands for."""
    best = Choice.read(out).best
    note(f"Chosen: {best}")
    with new_folder(out / CHOSEN, replace=True) as folder:
        shutil.copytree(out / "ways" / ALL / best, folder, copy_function=_link, dirs_exist_ok=True)


def _link(source: str, target: str) -> None:
    link_or_copy(Path(source), Path(target))


@dataclass(frozen=True)
class TriedWay:
    name: Name
    validation: float
    test: Cell
    """With its paired difference from the chosen way."""
    trial: Mapping[str, Any]
    training: Sequence[Mapping[str, Any]]
    """Each step's figures, if it has weights of its own."""

    @property
    def title(self) -> str:
        return METHODS[self.name].title

    @property
    def cost(self) -> dict[str, float]:
        """The means over its answers. The nearest example and the classifier read no prompt."""
        return dict(self.trial.get("cost", {})) if METHODS[self.name].method == "model" else {}

    @property
    def price(self) -> tuple[float, bool]:
        """An answer costs more than training does, in the long run."""
        return self.cost.get("images", 0), bool(self.training)

    def record(self) -> dict[str, Any]:
        record = {"validation": self.validation, "test": self.test.value}
        more = {"interval": self.test.interval, "cost": self.cost, "steps": len(self.training)}
        if self.test.difference is None:
            return record | more
        paired = {"points": self.test.difference, "interval": self.test.difference_interval}
        return record | more | {"from_chosen": paired}


def pair_tests(out: Path, own_metric: str | None) -> None:
    """Store each way's test figure beside the chosen one's. A report then runs no user's code."""
    choice = Choice.read(out)
    names = choice.best_first
    files = [last_predictions(scores_folder(out, TEST, name)) for name in names]
    (row,) = (row for row in compare(files, own_metric).rows if row.metric == choice.metric)
    cells = {name: asdict(cell) for name, cell in zip(names, row.cells, strict=True) if cell}
    head = {"format": _PAIRED_FORMAT, "version": 1}
    OutputFolder(out).publish(_PAIRED, to_json(head | {"methods": cells}))


def _tried_ways(out: Path, choice: Choice) -> list[TriedWay]:
    """Every way, the chosen one first."""
    cells = Folder(out).read_record(_PAIRED, _PAIRED_FORMAT)["methods"]
    runs = out / "train" / read_recipe(out)["final"]
    return [
        TriedWay(
            name,
            choice.figures[name],
            Cell(**cells[name]),
            read_results(scores_folder(out, TEST, name))["trials"][-1],
            read_steps(runs / name) if METHODS[name].trains else [],
        )
        for name in choice.best_first
    ]


def conclusions(chosen: TriedWay, others: Sequence[TriedWay]) -> list[str]:
    """What the test rows say of the choice, in plain sentences."""
    lines = []
    for other in sorted(others, key=lambda way: way.price):
        points, interval = other.test.difference or 0.0, other.test.difference_interval or (0, 0)
        change = f"{signed_figure(points, interval)} points"
        if interval[0] > 0:
            lines.append(f"{other.title} did better on the test rows: {change}.")
        elif other.price >= chosen.price:
            continue
        elif points >= -AS_GOOD:
            lines.append(f"{other.title} is cheaper, and as good: {change}.")
        elif interval[1] >= 0:
            lines.append(
                f"{other.title} is cheaper, and may be as good: {change}. More rows would tell."
            )
    if lines:
        return lines
    if any(other.price < chosen.price for other in others):
        return ["Every cheaper way is clearly worse."]
    return ["No other way is cheaper, or clearly better."]


def summarise(out: Path) -> str:
    """Write `summary.json` and `report.html`. Returns the summary as text."""
    choice, folds = Choice.read(out), len(read_recipe(out)["folds"])
    chosen, *others = ways = _tried_ways(out, choice)
    said = conclusions(chosen, others)
    audit = read_results(out / AUDIT) if (out / AUDIT / RESULTS).exists() else None
    summary = {
        "format": "mmicl-summary",
        "version": 1,
        "metric": choice.metric,
        "chosen": chosen.name,
        "methods": {way.name: way.record() for way in ways},
        "rows": {"validation": choice.rows, "test": chosen.trial["n"]},
        "folds": folds,
        "conclusions": said,
        "verdicts": {"demos": audit["verdict"]} if audit else {},
    }
    bars = {way.title: (way.test.value, way.test.interval) for way in ways}
    losses = {way.title: [step["loss"] for step in way.training] for way in ways if way.training}
    values = {
        "title": "Which way of answering is best?",
        "summary": summary,
        "ways": ways,
        "plot": plots.uri(plots.bars(bars, None)),
        "training": plots.uri(plots.loss_curves(losses)) if losses else "",
        "examples": read_results(out / "eval")["examples"],
        "audit": audit and audit_view(audit),
    }
    folder = OutputFolder(out)
    folder.publish(REPORT, render_page("mmicl_eval", "adapt.html", values))
    folder.publish(SUMMARY, to_json(summary))
    return "\n".join([*_table(choice, ways), f"Chosen: {chosen.title}.", *said])


def _table(choice: Choice, ways: Sequence[TriedWay]) -> list[str]:
    grid = [[f"{choice.metric}, %", "validation", "test", "from the chosen, paired"]]
    for way in ways:
        cell = way.test
        change = cell.difference_interval and signed_figure(
            cell.difference or 0.0, cell.difference_interval
        )
        grid.append([way.name, f"{way.validation:.1f}", f"{cell.value:.1f}", change or ""])
    return ["  ".join(row).rstrip() for row in aligned(grid, 1)]
