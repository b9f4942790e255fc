"""One audit from start to end: `results.json`, plots and `report.html`."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from mmicl.errors import UserError
from mmicl.io.files import Folder, to_json, write_bytes
from mmicl.io.pages import render_page
from mmicl.io.results import RESULTS, read_results, results_head, subject
from mmicl.predictors.base import Predictor
from mmicl_eval.audits import demos, information, shuffle
from mmicl_eval.audits.conditions import Audit
from mmicl_eval.benchmarks.base import Benchmark
from mmicl_eval.pid.validation import validate
from mmicl_eval.receipts import write_receipt
from mmicl_eval.reports import plots, views
from mmicl_eval.runner import Loader, header

VERDICTS = {"shuffle": shuffle.VERDICTS, "demos": demos.VERDICTS, "pid": information.VERDICTS}
_ANALYSIS = 3
"""Results of an earlier analysis are worked out again, from the saved answers and states."""
_TITLES = {
    "shuffle": "Shuffle audit",
    "demos": "Demonstration audit",
    "pid": "Information audit",
    "pid_validation": "The decomposition on rules with a known answer",
    "overview": "Shuffle audits across benchmarks",
}


def run_audit(
    kind: str,
    name: str,
    benchmark: Benchmark,
    models: Mapping[str, Loader],
    out: Path,
    layer: int = 0,
    weights: Sequence[str] = (),
) -> dict[str, Any]:
    if kind != "shuffle" and len(models) > 1:
        raise UserError("Only the shuffle audit takes several models.")
    audit, trained = Audit.prepare(kind, name, benchmark, out), {}
    if saved := audit.finished(work := audit.work(weights, list(models), layer, _ANALYSIS)):
        return saved

    def noted(model: str, load: Loader) -> Predictor:
        trained[model] = (predictor := load()).trained_weights
        return predictor

    models = {name: partial(noted, name, load) for name, load in models.items()}
    load = next(iter(models.values()))
    with audit.claim():
        if kind == "shuffle":
            found = shuffle.run(audit, models)
        else:
            found = (
                demos.run(audit, load) if kind == "demos" else information.run(audit, load, layer)
            )
        said = {"trial": audit.trial.name, "verdict_text": VERDICTS[kind][found["verdict"]]}
        done = {"trained_weights": [*trained.values()], "work": work}
        return _write(header(name, benchmark, kind) | found | said | done, out)


def run_validation(out: Path, seed: int) -> dict[str, Any]:
    with Folder(out).claim("PID validation", {"seed": seed}):
        return _write(results_head("pid_validation") | {"rules": validate(seed)}, out)


def run_overview(folders: Sequence[Path], out: Path) -> dict[str, Any]:
    """Finished shuffle audits side by side."""
    names = views.distinct_names(folders)
    found = {name: read_results(path, "shuffle") for name, path in zip(names, folders, strict=True)}
    keys = ("benchmark", "n", "metrics", "intervals", "chance", "verdict")
    with Folder(out).claim("overview", {}):
        audits = {name: {key: audit[key] for key in keys} for name, audit in found.items()}
        return _write(results_head("overview") | {"audits": audits}, out)


def _write(results: dict[str, Any], out: Path) -> dict[str, Any]:
    figures = plots.audit_figures(results)
    for name, figure in figures.items():
        plots.save(figure, out, name)
    title = ": ".join(filter(None, (_TITLES[results["kind"]], subject(results))))
    values = {"title": title, "audits": [views.audit_view(results, figures)]}
    write_bytes(out / views.REPORT, render_page("mmicl_eval", "audit.html", values))
    write_bytes(out / RESULTS, to_json(results))  # It marks the audit as finished.
    write_receipt(out)
    return results
