"""Models that were trained in different ways, compared on the same questions of one suite."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mmicl.io.errors import UserError
from mmicl.io.files import to_json
from mmicl.outputs.owning import OutputFolder
from mmicl.outputs.pages import markdown_text, render_page
from mmicl.outputs.results import RESULTS, read_results, results_head
from mmicl_eval.benchmarks import find_benchmark
from mmicl_eval.benchmarks.scoring import groups_of, read_predictions
from mmicl_eval.compare.pairing import pair
from mmicl_eval.metrics.questions import as_items
from mmicl_eval.metrics.statistics import gain, mean_percent
from mmicl_eval.reports import plots, views
from mmicl_eval.running import suites
from mmicl_eval.running.runner import predictions_file

ALL = "All"


@dataclass(frozen=True)
class _Credit:
    """Of one arm on some tasks."""

    values: np.ndarray
    """[seeds, questions]"""
    groups: np.ndarray
    """[questions, 1 + seeds]: each one's image, and its draw of demonstrations."""
    weights: np.ndarray
    """Each task counts the same, whatever its number of questions. Their mean is 1."""
    chance: float | None


class _Task(NamedTuple):
    """The questions that a line of a table is of."""

    run: str
    trial: str
    category: str | None


def _tasks(lines: Sequence[Mapping[str, Any]]) -> dict[str, _Task]:
    """By name. Lines that differ only in their metric are one task."""
    names = defaultdict(list)
    for line in lines:
        if line["ours"] and line.get("metric") != suites.NEAREST_NEIGHBOUR:
            names[_Task(*(line[key] for key in _Task._fields))].append(line["name"])
    return {" / ".join(parts): task for task, parts in names.items()}


def _credits(arms: Mapping[str, Sequence[Path]], task: _Task) -> dict[str, _Credit]:
    """Each arm's, from its folder for each seed. All must have been asked the same questions."""
    runs = []
    for folder in (folder for folders in arms.values() for folder in folders):
        name, predictions = read_predictions(predictions_file(folder / task.run, task.trial))
        items = [i for i in as_items(predictions) if task.category in (None, i[0].category)]
        runs.append((str(folder / task.run), items))
    benchmark, by_arm = find_benchmark(name)(data=""), {}
    paired = iter(pair(benchmark.text_is_labels, runs))
    for arm, folders in arms.items():
        seeds = [next(paired) for _ in folders]
        scores = [benchmark.score(seed) for seed in seeds]
        chance = None if scores[0].chances is None else 100 * float(scores[0].chances.mean())
        groups = groups_of(*seeds).reshape(len(seeds[0]), -1)
        groups = np.pad(groups, ((0, 0), (0, 1 + len(seeds) - groups.shape[1])), constant_values="")
        groups = np.where(groups == "", "", np.char.add(f"{task.run} ", groups))
        counts = np.ones(len(groups)) if scores[0].counts is None else scores[0].counts
        values = np.stack([seed.values for seed in scores])
        by_arm[arm] = _Credit(values, groups, counts / counts.mean(), chance)
    return by_arm


def _pooled(tasks: Sequence[_Credit]) -> _Credit:
    weights = np.concatenate([task.weights / len(task.weights) for task in tasks])
    chances = [task.chance for task in tasks if task.chance is not None]
    return _Credit(
        np.concatenate([task.values for task in tasks], axis=1),
        np.concatenate([task.groups for task in tasks]),
        weights / weights.mean(),
        float(np.mean(chances)) if len(chances) == len(tasks) else None,
    )


def _against_first(arms: Mapping[str, _Credit]) -> dict[str, Any]:
    """Seeds are averaged first, so the intervals are over questions, not over trainings."""
    first, by_arm = next(iter(arms.values())), {}
    for name, arm in arms.items():
        values = arm.values.mean(0)
        score, interval = mean_percent(values, arm.groups, arm.weights)
        groups = np.hstack([first.groups, arm.groups[:, 1:]])
        difference = gain(values, first.values.mean(0), groups, arm.weights)
        by_arm[name] = {
            "score": score,
            "interval": interval,
            "seeds": [round(100 * float(v), 6) for v in (arm.values * arm.weights).mean(1)],
            "difference": None if arm is first else asdict(difference),
        }
    return {"chance": first.chance, "n": len(first.groups), "arms": by_arm}


def _direction(difference: Mapping[str, Any] | None) -> str:
    if not difference:
        return ""
    low, high = difference["interval"]
    if high < 0:
        return "lower"
    return "higher" if low > 0 else "unclear"


def compare_arms(out: Path, arms: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Each arm has `evaluations`, a suite's folder for each seed, and `paper`, its direction."""
    folders = {name: [out / path for path in arm["evaluations"]] for name, arm in arms.items()}
    tables = read_results(next(iter(folders.values()))[0], "suite")["tables"]
    tasks: dict[str, Any] = {}
    pooled: dict[str, dict[str, _Credit]] = {}
    for title, table in tables.items():
        lines = {name: _credits(folders, task) for name, task in _tasks(table["lines"]).items()}
        title = f"{title} (table)" if title == ALL else title
        if lines:
            tasks[title] = {name: _against_first(line) for name, line in lines.items()}
            pooled[title] = {arm: _pooled([line[arm] for line in lines.values()]) for arm in arms}
    if not pooled:
        raise UserError(
            "The suite has no table with a scored line, so the arms cannot be compared."
        )
    pooled[ALL] = {arm: _pooled([table[arm] for table in pooled.values()]) for arm in arms}
    means = {title: _against_first(table) for title, table in pooled.items()}
    overall = means[ALL]["arms"]
    return results_head("arms") | {
        "metrics": {name: arm["score"] for name, arm in overall.items()},
        "means": means,
        "tasks": tasks,
        "directions": {
            name: {"ours": _direction(overall[name]["difference"]), "paper": arm["paper"] or ""}
            for name, arm in arms.items()
        },
    }


def _cell(arm: Mapping[str, Any]) -> str:
    if not (difference := arm["difference"]):
        return f"{arm['score']:.1f}"
    return views.signed_figure(difference["points"], difference["interval"])


def arms_text(results: Mapping[str, Any]) -> str:
    """A Markdown table: the first arm's scores, and how the others differ from them."""
    means = results["means"]
    rows = [["Arm", *map(markdown_text, means), "Each seed", "Here", "In the paper"]]
    for name, direction in results["directions"].items():
        seeds = ", ".join(f"{value:.1f}" for value in means[ALL]["arms"][name]["seeds"])
        cells = (_cell(table["arms"][name]) for table in means.values())
        rows.append([markdown_text(name), *cells, seeds, direction["ours"], direction["paper"]])
    return views.markdown_table(rows, len(rows[0]))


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
    OutputFolder(out).publish(views.REPORT, page)
    OutputFolder(out).publish(RESULTS, to_json(results))
    return text
