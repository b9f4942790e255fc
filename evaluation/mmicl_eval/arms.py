"""Models that were trained in different ways, compared on the same questions of one suite."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mmicl.errors import UserError
from mmicl.files import to_json, write_bytes
from mmicl.pages import render_page
from mmicl.results import RESULTS, read_results, results_head
from mmicl_eval import plots, reports, suites
from mmicl_eval.benchmarks import find_benchmark
from mmicl_eval.questions import as_items
from mmicl_eval.runner import predictions_file
from mmicl_eval.scoring import groups_of, read_predictions
from mmicl_eval.statistics import gain, mean_percent


@dataclass(frozen=True)
class _Credit:
    """Of one arm on some tasks."""

    values: np.ndarray
    """[seeds, questions]"""
    groups: np.ndarray
    weights: np.ndarray
    """Each task counts the same, whatever its number of questions. Their mean is 1."""
    chance: float | None
    ids: list[str]


class _Task(NamedTuple):
    """The questions that a line of a table is of."""

    run: str
    trial: str
    category: str | None


def _tasks(lines: Sequence[Mapping[str, Any]]) -> dict[str, _Task]:
    """By name. Lines that differ only in their metric are one task."""
    names = defaultdict(list)
    for line in lines:
        if line["ours"]:
            names[_Task(*(line[key] for key in _Task._fields))].append(line["name"])
    return {" / ".join(found): task for task, found in names.items()}


def _credit(folders: Sequence[Path], task: _Task) -> _Credit:
    values = []
    for folder in folders:
        name, predictions = read_predictions(predictions_file(folder / task.run, task.trial))
        items = [i for i in as_items(predictions) if task.category in (None, i[0].category)]
        values.append((scores := find_benchmark(name)(data="").score(items)).values)
    chance = None if scores.chances is None else 100 * float(scores.chances.mean())
    groups, ids = np.char.add(f"{task.run} ", groups_of(items)), [item[0].id for item in items]
    return _Credit(np.stack(values), groups, np.ones(len(items)), chance, ids)


def _pooled(tasks: Sequence[_Credit]) -> _Credit:
    weights = np.concatenate([task.weights / len(task.weights) for task in tasks])
    chances = [task.chance for task in tasks if task.chance is not None]
    return _Credit(
        np.concatenate([task.values for task in tasks], axis=1),
        np.concatenate([task.groups for task in tasks]),
        weights / weights.mean(),
        float(np.mean(chances)) if len(chances) == len(tasks) else None,
        [name for task in tasks for name in task.ids],
    )


def _against_first(arms: Mapping[str, _Credit]) -> dict[str, Any]:
    """Seeds are averaged first, so the intervals are over questions, not over trainings."""
    first, found = next(iter(arms.values())), {}
    for name, arm in arms.items():
        if arm.ids != first.ids:
            raise UserError(f"The arm '{name}' was asked other questions than the first.")
        values = arm.values.mean(0)
        score, interval = mean_percent(values, arm.groups, arm.weights)
        difference = gain(values * arm.weights, first.values.mean(0) * arm.weights, arm.groups)
        found[name] = {
            "score": score,
            "interval": interval,
            "seeds": [round(100 * float(v), 6) for v in (arm.values * arm.weights).mean(1)],
            "difference": None if arm is first else asdict(difference),
        }
    return {"chance": first.chance, "n": len(first.ids), "arms": found}


def _direction(difference: Mapping[str, Any] | None) -> str:
    if not difference:
        return ""
    low, high = difference["interval"]
    return "lower" if high < 0 else "higher" if low > 0 else "unclear"


def compare_arms(out: Path, arms: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Each arm has `evaluations`, a suite's folder for each seed, and `paper`, its direction."""
    folders = {name: [out / path for path in arm["evaluations"]] for name, arm in arms.items()}
    tables = read_results(next(iter(folders.values()))[0], "suite")["tables"]
    tasks: dict[str, Any] = {}
    pooled: dict[str, dict[str, _Credit]] = {}
    for title, table in tables.items():
        lines = {
            name: {arm: _credit(found, task) for arm, found in folders.items()}
            for name, task in _tasks(table["lines"]).items()
        }
        if lines:
            tasks[title] = {name: _against_first(line) for name, line in lines.items()}
            pooled[title] = {arm: _pooled([line[arm] for line in lines.values()]) for arm in arms}
    if not pooled:
        raise UserError(
            "The suite has no table with a scored line, so the arms cannot be compared."
        )
    pooled["All"] = {arm: _pooled([table[arm] for table in pooled.values()]) for arm in arms}
    means = {title: _against_first(table) for title, table in pooled.items()}
    overall = means["All"]["arms"]
    return results_head("arms") | {
        "metrics": {name: found["score"] for name, found in overall.items()},
        "means": means,
        "tasks": tasks,
        "directions": {
            name: {"ours": _direction(overall[name]["difference"]), "paper": arm["paper"] or ""}
            for name, arm in arms.items()
        },
    }


def _cell(found: Mapping[str, Any]) -> str:
    if not (difference := found["difference"]):
        return f"{found['score']:.1f}"
    return "{:+.1f} ({:+.1f} to {:+.1f})".format(difference["points"], *difference["interval"])


def arms_text(results: Mapping[str, Any]) -> str:
    """A Markdown table: the first arm's scores, and how the others differ from them."""
    means = results["means"]
    rows = [["Arm", *means, "Each seed", "Here", "In the paper"]]
    for name, direction in results["directions"].items():
        seeds = ", ".join(f"{value:.1f}" for value in means["All"]["arms"][name]["seeds"])
        cells = (_cell(table["arms"][name]) for table in means.values())
        rows.append([name, *cells, seeds, direction["ours"], direction["paper"]])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def audits_of(evaluation: Path) -> Path:
    """The folder for the audits that go with an arm's evaluation."""
    return evaluation.with_name(f"{evaluation.name}-audits")


def report_arms(out: Path, arms: Mapping[str, Mapping[str, Any]]) -> str:
    """Write `results.json` and `report.html`. One model alone gets its suite's own tables."""
    evaluations = [path for arm in arms.values() for path in arm["evaluations"]]
    audits = {
        path.parent.name: read_results(path.parent, "shuffle")
        for path in sorted(audits_of(out / evaluations[0]).glob(f"*/{RESULTS}"))
    }
    if len(evaluations) == 1:
        results = read_results(out / evaluations[0], "suite")
        page, text = suites.suite_page(results, audits), suites.suite_text(results)
    else:
        results = compare_arms(out, arms)
        figure, text = plots.arms(results["means"]), arms_text(results)
        plots.save(figure, out, "arms")
        values = {"title": "Which parts of the method matter?", "plot": plots.uri(figure)}
        page = render_page("mmicl_eval", "arms.html", values | results | {"audits": audits})
    write_bytes(out / RESULTS, to_json(results))
    write_bytes(out / reports.REPORT, page)
    return text
