"""A recipe's verdict on its model, from the folders that its steps wrote."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmicl.io.errors import UserError
from mmicl.io.files import to_json
from mmicl.outputs.owning import OutputFolder
from mmicl.outputs.pages import render_page
from mmicl.outputs.results import RESULTS, read_results
from mmicl.training.damage import read_log
from mmicl.training.job import METRICS
from mmicl_eval.reports import plots
from mmicl_eval.reports.views import REPORT, audit_view, figure

SUMMARY = "summary.json"
AUDITS = ("shuffle", "demos", "pid")
_LABELS = {
    "accuracy": "The model",
    "accuracy_shuffled_labels": "Labels shuffled",
    "accuracy_shuffled_images": "Query image shuffled",
    "accuracy_stage1": "Stage I alone",
    "accuracy_before": "Before teaching",
    "accuracy_nearest_neighbour": "Nearest neighbour on frozen features",
}


def as_share(percent: float) -> float:
    """A summary's figures run from 0 to 1."""
    return round(percent / 100, 8)


def read_steps(run: Path) -> list[dict[str, Any]]:
    if not (steps := read_log(run / METRICS)):
        raise UserError(f"{run / METRICS} is missing or damaged. Delete {run} to train it again.")
    return steps


def _check_same(key: str, step: Mapping[str, Any], main: Mapping[str, Any], folder: Path) -> None:
    """Figures of other weights or other questions must not stand side by side."""
    if key in step and key in main and step[key] != main[key]:
        raise UserError(
            f"{folder} and {folder.with_name('eval')} differ in {key}, so they cannot be reported "
            "together. Delete both, and run the recipe again."
        )


class Proof:
    """A model's accuracy beside both controls, an earlier model's, and nearest neighbour's."""

    def __init__(self, out: Path, key: str, earlier: Path) -> None:
        """`earlier` is the earlier model's evaluation, and `key` its name in the summary."""
        self.out, self.results = out, read_results(out / "eval")
        self.main = self.results["trials"][-1]
        self.audits = {
            kind: read_results(out / f"audit-{kind}")
            for kind in AUDITS
            if (out / f"audit-{kind}" / RESULTS).exists()
        }
        controls = read_results(out / "audit-shuffle")
        for kind, audit in self.audits.items():
            _check_same("trained_weights", audit, self.results, out / f"audit-{kind}")
        _check_same("n", read_results(earlier)["trials"][-1], self.main, earlier)
        sources = {
            "accuracy": (self.main, "accuracy"),
            "accuracy_shuffled_labels": (controls, "image_only"),
            "accuracy_shuffled_images": (controls, "text_only"),
            key: (read_results(earlier), "accuracy"),
        }
        self.figures = {
            name: (source["metrics"][metric], source["intervals"][metric])
            for name, (source, metric) in sources.items()
        } | {"accuracy_nearest_neighbour": self.main["nearest_neighbour"]}
        self.chance = self.main["baselines"]["chance"]["accuracy"]

    @property
    def verdict(self) -> str:
        intervals = {name: interval for name, (_, interval) in self.figures.items()}
        lowest, _ = intervals["accuracy"]
        _, shuffled_labels = intervals["accuracy_shuffled_labels"]
        _, shuffled_images = intervals["accuracy_shuffled_images"]
        if lowest <= max(self.chance, shuffled_labels, shuffled_images):
            return "No evidence that the model learns from its demonstrations."
        return (
            "The model learns from its demonstrations: it clearly beats chance and both controls."
        )

    def write(self, page: str, more: Mapping[str, Any], values: Mapping[str, Any]) -> str:
        """Write the summary with `more`, and the page with `values`. Returns the summary's text."""
        main, figures = self.main, self.figures
        summary = {
            "format": "mmicl-summary",
            "version": 1,
            **{key: main[key] for key in ("n", "ways", "shots", "classes")},
            "split": self.results["settings"]["split"],
            "chance": as_share(self.chance),
            **{key: as_share(value) for key, (value, _) in figures.items()},
            **more,
            "intervals": {
                key: [as_share(low), as_share(high)] for key, (_, (low, high)) in figures.items()
            },
            "verdicts": {kind: audit["verdict"] for kind, audit in self.audits.items()},
        }
        rows = {_LABELS[key]: pair for key, pair in figures.items()}
        shown = {
            "title": "Did the model learn from its context?",
            "verdict": self.verdict,
            "results": self.results,
            "main": main,
            "rows": rows,
            "plot": plots.uri(plots.bars(rows, self.chance)),
            "audits": [audit_view(audit) for audit in self.audits.values()],
        }
        folder = OutputFolder(self.out)
        folder.publish(REPORT, render_page("mmicl_eval", page, {**shown, **values}))
        folder.publish(SUMMARY, to_json(summary))
        head = f"{main['name']}, {main['n']:,} episodes, chance {self.chance:.1f}%"
        lines = [f"  {name:<38}{figure(*pair)}" for name, pair in rows.items()]
        return "\n".join([head, *lines, self.verdict])


def summarise(out: Path) -> str:
    """Write the quickstart's `summary.json` and `report.html`. Returns the summary as text."""
    proof = Proof(out, "accuracy_stage1", out / "eval-stage1")
    stages = {"Stage I": "stage1", "Stage II": "stage2"}
    losses = {name: [s["loss"] for s in read_steps(out / run)] for name, run in stages.items()}
    values = {
        "training": plots.uri(plots.loss_curves(losses)),
        "shapes": read_results(out / "eval-shapes")["trials"],
    }
    return proof.write("recipe.html", {}, values)
