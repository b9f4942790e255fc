"""The quickstart's verdict, from the folders that its steps wrote."""

from pathlib import Path

from mmicl.errors import UserError
from mmicl.io.files import to_json, write_bytes
from mmicl.io.pages import render_page
from mmicl.io.results import RESULTS, read_results
from mmicl.training.damage import read_log
from mmicl.training.job import METRICS
from mmicl_eval.reports import plots
from mmicl_eval.reports.views import REPORT, audit_view, figure

SUMMARY = "summary.json"
AUDITS = ("shuffle", "demos", "pid")
_SUMMARY_LABELS = {
    "accuracy": "The model",
    "accuracy_shuffled_labels": "Labels shuffled",
    "accuracy_shuffled_images": "Query image shuffled",
    "accuracy_stage1": "Stage I alone",
    "accuracy_nearest_neighbour": "Nearest neighbour on frozen features",
}


def _losses(run: Path) -> list[float]:
    if not (steps := read_log(run / METRICS)):
        raise UserError(f"{run / METRICS} is missing or damaged. Delete {run} to train it again.")
    return [step["loss"] for step in steps]


def summarise(out: Path) -> str:
    """Write `summary.json` and `report.html`. Returns the summary as text."""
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
    losses = {"Stage I": _losses(out / "stage1"), "Stage II": _losses(out / "stage2")}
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
