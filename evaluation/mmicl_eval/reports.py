"""Reports and summaries, made from saved results alone."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from mmicl.files import to_json, write_bytes
from mmicl.pages import render_page
from mmicl.results import RESULTS, read_results
from mmicl.training.job import METRICS
from mmicl_eval import plots

REPORT = "report.html"
SUMMARY = "summary.json"
AUDITS = ("shuffle", "demos", "pid")
Results = Mapping[str, Any]
_SUMMARY_LABELS = {
    "accuracy": "The model",
    "accuracy_shuffled_labels": "Labels shuffled",
    "accuracy_shuffled_images": "Query image shuffled",
    "accuracy_stage1": "Stage I alone",
    "accuracy_nearest_neighbour": "Nearest neighbour on frozen features",
}


def figure(value: float, interval: Sequence[float]) -> str:
    return f"{value:.2f} ({interval[0]:.2f} to {interval[1]:.2f})"


def metrics_text(found: Results) -> list[str]:
    """Each metric on a line, with its interval and baselines where it has them."""
    lines = []
    for name, value in found["metrics"].items():
        interval, baselines = found["intervals"].get(name), found.get("baselines", {})
        beside = "".join(f"  {kind} {b[name]:.2f}" for kind, b in baselines.items() if name in b)
        lines.append(
            f"  {name:<24}{figure(value, interval) if interval else f'{value:.2f}'}{beside}"
        )
    return lines


def trial_text(trial: Results) -> str:
    lines = [f"{trial.get('name', 'Scored')}: {trial['n']:,} questions", *metrics_text(trial)]
    if not trial["metrics"]:
        lines.append("  The answers are not published. See the submission folder.")
    if trial.get("unparsable"):
        lines.append(f"  {trial['unparsable']:.1f}% of the answers were unparsable or tied.")
    if trial["truncated"]:
        lines.append(f"  {trial['truncated']} prompts were too long, and lost demonstrations.")
    return "\n".join(lines)


def audit_text(results: Results) -> str:
    if results["kind"] == "pid_validation":
        return "\n".join(
            f"{name:<13}share of X2 {found['share2']:.2f}  {found['verdict']:<14}"
            f"{'agrees with theory' if found['agrees'] else 'DISAGREES with theory'}"
            for name, found in results["rules"].items()
        )
    rows = results.get("audits") or results.get("categories", {})
    verdicts = [f"  {name:<24}{found['verdict']}" for name, found in rows.items()]
    if results["kind"] == "overview":
        return "\n".join(verdicts)
    lines = [f"{results['trial']}: {results['n']:,} questions", *metrics_text(results)]
    return "\n".join([*lines, results["verdict_text"], *verdicts, *results.get("notes", ())])


def audit_view(results: Results, figures: Mapping[str, Figure] | None = None) -> dict[str, Any]:
    drawn = figures or plots.audit_figures(results)
    return {**results, "plots": {name: plots.uri(found) for name, found in drawn.items()}}


def _evaluation_view(results: Results) -> dict[str, Any]:
    trials, drawn = results["trials"], {}
    if len({trial["shots"] for trial in trials}) > 1 and results["metrics"]:
        drawn["shots"] = plots.uri(plots.shot_curves(trials, next(iter(results["metrics"]))))
    if "coverage_curve" in trials[-1]:
        drawn["coverage"] = plots.uri(plots.coverage_curve(trials[-1]))
    return {**results, "plots": drawn}


def evaluation_page(results: Results) -> bytes:
    values = {"title": f"Evaluation: {results['benchmark']}", "results": _evaluation_view(results)}
    return render_page("mmicl_eval", "evaluation.html", values)


def report_recipe(out: Path) -> str:
    """Write a recipe's `summary.json` and `report.html`. Returns the summary as text."""
    results = read_results(out / "eval")
    main, first = results["trials"][-1], read_results(out / "eval-stage1")
    audits = {
        kind: read_results(out / f"audit-{kind}")
        for kind in AUDITS
        if (out / f"audit-{kind}" / RESULTS).exists()
    }
    controls = read_results(out / "audit-shuffle")
    sources = [
        (main, "accuracy"),
        (controls, "image_only"),
        (controls, "text_only"),
        (first, "accuracy"),
    ]
    found = [(source["metrics"][key], source["intervals"][key]) for source, key in sources]
    figures = dict(zip(_SUMMARY_LABELS, [*found, main["nearest_neighbour"]], strict=True))
    chance = main["baselines"]["chance"]["accuracy"]
    summary = {
        "format": "mmicl-summary",
        "version": 1,
        **{key: main[key] for key in ("n", "ways", "shots", "classes")},
        "split": results["settings"]["split"],
        "chance": round(chance / 100, 8),
        **{key: round(value / 100, 8) for key, (value, _) in figures.items()},
        "intervals": {key: [round(v / 100, 8) for v in pair[1]] for key, pair in figures.items()},
        "verdicts": {kind: audit["verdict"] for kind, audit in audits.items()},
    }
    learns = found[0][1][0] > max(chance, found[1][1][1], found[2][1][1])
    verdict = "No evidence that the model learns from its demonstrations."
    if learns:
        verdict = (
            "The model learns from its demonstrations: it clearly beats chance and both controls."
        )
    rows = {_SUMMARY_LABELS[key]: pair for key, pair in figures.items()}
    losses = {
        title: [
            json.loads(line)["loss"] for line in (out / name / METRICS).read_text().splitlines()
        ]
        for title, name in (("Stage I", "stage1"), ("Stage II", "stage2"))
    }
    values = {
        "title": "Did the model learn from its context?",
        "verdict": verdict,
        "results": results,
        "main": main,
        "rows": rows,
        "plot": plots.uri(plots.bars(rows, chance)),
        "losses": plots.uri(plots.loss_curves(losses)),
        "shapes": read_results(out / "eval-shapes")["trials"],
        "audits": [audit_view(audit) for audit in audits.values()],
    }
    write_bytes(out / REPORT, render_page("mmicl_eval", "recipe.html", values))
    write_bytes(out / SUMMARY, to_json(summary))
    lines = [f"  {name:<38}{figure(*pair)}" for name, pair in rows.items()]
    return "\n".join(
        [f"{main['name']}, {main['n']:,} episodes, chance {chance:.1f}%", *lines, verdict]
    )
