"""A suite runs several benchmarks, and prints tables with the published figures beside ours."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, Self

from pydantic import model_validator

from mmicl.io.config import Section, merge, suggest, validate
from mmicl.io.errors import UserError, note, one_line
from mmicl.io.files import to_json
from mmicl.io.images.sets import ImageSet
from mmicl.outputs import migrations
from mmicl.outputs.owning import OutputFolder
from mmicl.outputs.pages import render_page
from mmicl.outputs.results import RESULTS, read_results, results_head
from mmicl_eval.benchmarks import find_benchmark
from mmicl_eval.benchmarks.base import Benchmark, OwnEncoder
from mmicl_eval.benchmarks.leaks import WITHOUT_TRAINING_IMAGES
from mmicl_eval.benchmarks.table import Table as OwnQuestions
from mmicl_eval.reports import views
from mmicl_eval.running import runner
from mmicl_eval.running.runner import Loader

NEAREST_NEIGHBOUR = "nearest_neighbour"
_LOADING = {"model", "device", "precision", "ranks", "rank", "unseen_by"}


class Line(Section):
    run: str
    """The name of one of the suite's runs."""
    metric: str = "accuracy"
    """One of its benchmark's metrics, or `nearest_neighbour`."""
    shots: int | None = None
    """Default: the most that the run has."""
    category: str | None = None
    """Default: all the questions."""
    published: list[float | None] = []
    """A figure for each of the table's `models`."""


class Table(Section):
    models: list[str] = []
    """Whose published figures the lines give."""
    lines: dict[str, Line]
    """By the name that the table shows."""


class Suite(Section):
    runs: dict[str, dict[str, Any] | None]
    """Each run's settings. `benchmark` and `data`, a folder under --data, default to its name."""
    tables: dict[str, Table] = {}
    """By title. Without any, one table gives each run's first metric."""

    @model_validator(mode="after")
    def _lines_name_runs(self) -> Self:
        lines = (line for table in self.tables.values() for line in table.lines.values())
        for run in sorted({line.run for line in lines} - self.runs.keys()):
            raise ValueError(f"a table names the run '{run}'. {suggest(run, self.runs)}")
        folders: dict[str, str] = {}
        for run in self.runs:
            if (name := Path(run).name) in ("", ".."):
                raise ValueError(f"the run '{run}' needs a name that a folder can have")
            if (other := folders.setdefault(name, run)) != run:
                raise ValueError(f"the runs '{other}' and '{run}' would share a folder. Rename one")
        return self

    def settings(self, run: str, root: Path, changes: Mapping[str, Any]) -> dict[str, Any]:
        """All of one run's. `changes` are for every run, but for those under `runs`."""
        shared = {key: value for key, value in changes.items() if key != "runs"}
        own = merge({"benchmark": run, "data": run} | (self.runs[run] or {}), shared)
        own = merge(own, changes.get("runs", {}).get(run) or {})
        return own | {key: str(root / own[key]) for key in ("data", "images") if own.get(key)}

    def benchmarks(
        self, root: Path, changes: Mapping[str, Any]
    ) -> dict[str, tuple[str, Benchmark]]:
        """By run. `runs.NAME=null` takes one out."""
        each = changes.get("runs", {})
        if not isinstance(each, dict) or not all(
            isinstance(value, dict | None) for value in each.values()
        ):
            raise UserError("Change one run of a suite with runs.NAME.KEY=…, or runs.NAME=null.")
        for run in sorted(each.keys() - self.runs.keys()):
            raise UserError(f"The suite has no run '{run}'. {suggest(run, self.runs)}")
        chosen = {}
        for run, given in self.runs.items():
            if given is not None and each.get(run, {}) is not None:
                for key in sorted(_LOADING & {*given, *each.get(run, {})}):
                    raise UserError(f"{run}: all runs share one model, so give {key} for them all.")
                settings = self.settings(run, root, changes)
                name = settings.pop("benchmark")
                chosen[run] = name, validate(find_benchmark(name), settings, run)
        return chosen

    def present(self, root: Path, changes: Mapping[str, Any]) -> list[str]:
        """The runs that have their data. There must be one."""
        runs = self.benchmarks(root, changes).items()
        if not (present := [run for run, (_, benchmark) in runs if Path(benchmark.data).exists()]):
            raise UserError(f"{root} holds none of this suite's data. See mmicl eval --list.")
        return present


def run_suite(
    suite: Suite,
    root: Path,
    changes: Mapping[str, Any],
    load: Loader,
    out: Path,
    weights: str = "",
    trained: ImageSet = runner.NO_IMAGES,
    encoder: OwnEncoder = dict,
) -> dict[str, Any] | None:
    """Runs whose data is absent are passed over, and shown as not run."""
    chosen, present = {}, suite.present(root, changes)
    for run, (name, benchmark) in suite.benchmarks(root, changes).items():
        if run in present:
            chosen[run] = runner.check(
                name, benchmark.retrieving_by(encoder), out / Path(run).name, trained
            )
        else:
            note(f"Not run: {run}, as {benchmark.data} is absent.")
    _check_lines(suite, chosen, changes)
    load = cache(load)
    excused = _check_with_model(chosen, load)
    shared = any(checked.benchmark.share[1] > 1 for checked in chosen.values())
    with (folder := OutputFolder(out)).claim("suite", {}, shared=shared):
        finished = {
            run: runner.run(checked, load, weights, excused) for run, checked in chosen.items()
        }
        # The other ranks may have finished meanwhile.
        finished = {
            run: finished[run] or runner.run(chosen[run], load, weights, excused)
            for run in finished
        }
        if not all(finished.values()):
            return None
        tables = {
            title: {
                "models": table.models,
                "lines": [
                    {"name": name} | _line(line, finished.get(line.run))
                    for name, line in table.lines.items()
                ],
            }
            for title, table in suite.tables.items()
        }
        results = results_head("suite") | {"tables": tables or _headlines(finished)}
        results["runs"] = [checked.out.name for checked in chosen.values()]
        results["metrics"] = {
            f"{run}/{name}": value
            for run, result in finished.items()
            for name, value in (result["metrics"] if result else {}).items()
        }
        folder.publish(views.REPORT, suite_page(results))
        folder.publish(RESULTS, to_json(results))
    return results


def _check_lines(
    suite: Suite, runs: Mapping[str, runner.Checked], changes: Mapping[str, Any]
) -> None:
    """Refuse a line on the user's own questions that names nothing, as the suite is written."""
    for name, line in (pair for table in suite.tables.values() for pair in table.lines.items()):
        if not (checked := runs.get(line.run)) or not isinstance(checked.benchmark, OwnQuestions):
            continue
        if {*changes, *changes.get("runs", {}).get(line.run, ())} - _LOADING - {"runs"}:
            continue
        abstaining = ["coverage", "accuracy_answered"] if checked.benchmark.abstain else []
        known = {
            "metric": [*(checked.metric_names() or ["accuracy"]), *abstaining],
            "shots": [str(trial.setting["shots"]) for trial in checked.trials],
            "category": {q.episode.query.category for q in checked.trials[0].questions},
        }
        for key, names in known.items():
            if (value := getattr(line, key)) is not None and str(value) not in names:
                raise UserError(
                    f"The line '{name}' has {key}: {value}, which the run '{line.run}' lacks. "
                    f"{suggest(str(value), names)}"
                )


def _check_with_model(runs: Mapping[str, runner.Checked], load: Loader) -> set[str]:
    """Refuse a run that the model cannot be asked, or a setting that has effect in no run.

    Returns the names of the changed settings: each may then have none in some of the runs.
    """
    changed = {name for checked in runs.values() for name in checked.benchmark.changed_settings()}
    reasons: dict[str, str] = {}
    used: set[str] = set()
    for run, checked in runs.items():
        unused = checked.without_effect()
        if not (checked.out / RESULTS).is_file():  # A finished run may need no model.
            predictor = load()
            try:
                unused = checked.without_effect(*runner.prepare(checked, predictor, changed))
            except UserError as error:
                raise UserError(f"{run}: {error}") from None
        reasons |= unused
        used |= checked.benchmark.changed_settings() - unused.keys()
    runner.refuse_without_effect(reasons, used)
    return changed


def suite_page(results: Mapping[str, Any], audits: Mapping[str, Any] | None = None) -> bytes:
    values = {"title": "Evaluation suite", "audits": audits, **results}
    return render_page("mmicl_eval", "suite.html", values)


def _headlines(runs: Mapping[str, Mapping[str, Any] | None]) -> dict[str, Any]:
    """The table of a suite that has none: the first metric of each run."""
    lines = [
        {"name": run} | _line(Line(run=run, metric=next(iter(results["metrics"]))), results)
        for run, results in runs.items()
        if results and results["metrics"]
    ]
    return {"Runs": {"models": [], "lines": lines}}


def scored_lines(folder: Path) -> dict[tuple[str, str, str], Mapping[str, Any]]:
    """A finished suite's lines that have a figure, by table, name and metric."""
    results, lines = read_results(folder, "suite"), {}
    runs = {run: read_results(folder / run, "evaluation") for run in results["runs"]}
    for title, table in (results["tables"] or _headlines(runs)).items():
        for line in table["lines"]:
            if line["ours"]:
                metric = _metric_of(line, runs[line["run"]])
                lines[title, line["name"], metric] = line
    return lines


def _metric_of(line: Mapping[str, Any], results: Mapping[str, Any]) -> str:
    trials = (trial for trial in results["trials"] if trial["name"] == line["trial"])
    figures = (pair for trial in trials for pair in _figures(trial, line["category"]).items())
    if metric := migrations.suite_metric(line, figures):
        return metric
    raise UserError(f"The run '{line['run']}' has changed since its suite ran. Run that again.")


def _figures(trial: Mapping[str, Any], category: str | None) -> dict[str, list[Any]]:
    """Each metric's value and interval."""
    scored = trial.get("categories", {}).get(category, {}) if category else trial
    metrics = {
        name: [v, scored["intervals"][name]] for name, v in scored.get("metrics", {}).items()
    }
    baseline = scored.get(NEAREST_NEIGHBOUR)
    return metrics | ({NEAREST_NEIGHBOUR: list(baseline)} if baseline else {})


def _line(line: Line, results: Mapping[str, Any] | None) -> dict[str, Any]:
    """Our figure with its interval, and which questions it is of."""
    trials = [t for t in (results["trials"] if results else []) if line.shots in (None, t["shots"])]
    trial = trials[-1] if trials else {}
    scored = _figures(trial, line.category).get(line.metric)
    if results and not scored:
        note(f"No figure for {line.model_dump(exclude={'published'}, exclude_none=True)}.")
    unseen = _figures(trial.get(WITHOUT_TRAINING_IMAGES, {}), None).get(line.metric)
    return ({WITHOUT_TRAINING_IMAGES: unseen} if unseen and not line.category else {}) | {
        "ours": scored,
        "metric": line.metric,
        "published": line.published,
        "run": Path(line.run).name,
        "trial": trial.get("name"),
        "category": line.category,
    }


def suite_text(results: Mapping[str, Any]) -> str:
    names = (line["name"] for table in results["tables"].values() for line in table["lines"])
    lines, width = [], 2 + max(map(len, [*names, *results["tables"]]), default=0)
    for title, table in results["tables"].items():
        heads = [f"{name} (published)" for name in table["models"]]
        lines += ["", f"{one_line(title):<{width + 2}}{'This model':<30}{'  '.join(heads)}"]
        for line in table["lines"]:
            ours = views.figure(*line["ours"]) if line["ours"] else "not run"
            cells = zip(heads, line["published"], strict=False)
            theirs = "  ".join(f"{'' if v is None else v:<{len(head)}}" for head, v in cells)
            lines.append(f"  {one_line(line['name']):<{width}}{ours:<30}{theirs}".rstrip())
            if unseen := line.get(WITHOUT_TRAINING_IMAGES):
                lines.append(f"  {'':<{width}}{views.figure(*unseen)} without training images")
    return "\n".join(lines).strip()
