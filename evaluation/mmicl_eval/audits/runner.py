"""One audit from start to end: `results.json`, plots and `report.html`."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from mmicl.io.errors import UserError
from mmicl.io.files import to_json
from mmicl.io.images.sets import ImageSet
from mmicl.outputs.owning import OutputFolder
from mmicl.outputs.pages import render_page
from mmicl.outputs.results import RESULTS, read_results, results_head, subject
from mmicl.predictors.base import Predictor
from mmicl_eval.audits import demos, information, shuffle
from mmicl_eval.audits.conditions import Audit
from mmicl_eval.benchmarks.base import Benchmark
from mmicl_eval.benchmarks.leaks import LEFT_OUT, WITHOUT_TRAINING_IMAGES, leaked_questions
from mmicl_eval.pid.validation import validate
from mmicl_eval.reports import plots, views
from mmicl_eval.running.runner import NO_IMAGES, Loader

VERDICTS = {"shuffle": shuffle.VERDICTS, "demos": demos.VERDICTS, "pid": information.VERDICTS}
_ANALYSIS = 3
"""Results of an earlier analysis are worked out again, from the saved answers and states."""
_OF_EACH_MODEL = ("settings", "model_settings")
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
    trained: ImageSet = NO_IMAGES,
) -> dict[str, Any]:
    if kind != "shuffle" and len(models) > 1:
        raise UserError("Only the shuffle audit takes several models.")
    audit, digests = Audit.prepare(kind, name, benchmark, out, trained), {}
    work = audit.work(weights, list(models), layer, _ANALYSIS)
    if saved := audit.finished(work):
        return saved

    def noted(model: str, load: Loader) -> Predictor:
        digests[model] = (predictor := load()).trained_weights
        return predictor

    models = {name: partial(noted, name, load) for name, load in models.items()}
    load = next(iter(models.values()))
    with audit.claim():
        if kind == "shuffle":
            figures = shuffle.run(audit, models)
        elif kind == "demos":
            figures = demos.run(audit, load)
        else:
            figures = information.run(audit, load, layer)
        said = {"trial": audit.trial.name, "verdict_text": VERDICTS[kind][figures["verdict"]]}
        done = {"trained_weights": [*digests.values()], "work": work}
        if len(models) > 1:
            for model, header in zip(models, audit.headers, strict=False):
                figures["models"][model] |= {key: header[key] for key in _OF_EACH_MODEL}
        return _write(
            audit.headers[0] | figures | _counts(audit, figures["notes"]) | said | done, out
        )


def _counts(audit: Audit, notes: Sequence[str]) -> dict[str, Any]:
    """What the results say of cut prompts and replies, and of training images."""
    counts, notes = dict[str, Any](), list(notes)
    if left_out := audit.trial.setting.get(LEFT_OUT):
        counts[LEFT_OUT] = left_out
    leaked = leaked_questions(audit.trial, audit.images, audit.trained)
    if asked := len(leaked.get(WITHOUT_TRAINING_IMAGES, ())):
        counts["on_training_images"] = asked
        notes.append(f"{asked:,} of the questions are on images that were trained on.")
    if shortened := len(audit.shortened):
        counts["truncated"] = shortened
        notes.append(f"{shortened:,} prompts were too long, and lost demonstrations.")
    if cut := audit.cut_replies.total():
        counts["cut_replies"] = dict(audit.cut_replies)
        notes.append(views.cut_replies(cut, of_json=bool(audit.trial.questions[0].episode.schema)))
    return counts | {"notes": notes}


def run_validation(out: Path, seed: int) -> dict[str, Any]:
    with OutputFolder(out).claim("PID validation", {"seed": seed}):
        return _write(results_head("pid_validation") | {"rules": validate(seed)}, out)


def run_overview(folders: Sequence[Path], out: Path) -> dict[str, Any]:
    """Finished shuffle audits side by side."""
    names = views.distinct_names(folders)
    saved = {name: read_results(path, "shuffle") for name, path in zip(names, folders, strict=True)}
    keys = ("benchmark", "n", "metrics", "intervals", "chance", "verdict")
    with OutputFolder(out).claim("overview", {}):
        audits = {name: {key: audit[key] for key in keys} for name, audit in saved.items()}
        return _write(results_head("overview") | {"audits": audits}, out)


def _write(results: dict[str, Any], out: Path) -> dict[str, Any]:
    figures = plots.audit_figures(results)
    for name, figure in figures.items():
        plots.save(figure, out, name)
    title = ": ".join(filter(None, (_TITLES[results["kind"]], subject(results))))
    values = {"title": title, "audits": [views.audit_view(results, figures)]}
    OutputFolder(out).publish(views.REPORT, render_page("mmicl_eval", "audit.html", values))
    OutputFolder(out).publish(RESULTS, to_json(results))  # It marks the audit as finished.
    return results
