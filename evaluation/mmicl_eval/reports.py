"""Reports, made from saved results alone."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmicl.errors import UserError
from mmicl.files import Folder, to_json, write_bytes
from mmicl.pages import render_page
from mmicl.training.job import METRICS
from mmicl_eval import plots

RESULTS = "results.json"
RESULTS_FORMAT = "mmicl-results"
REPORT = "report.html"
SUMMARY = "summary.json"
LABELS = {
    "standard": "The model",
    "shuffled_labels": "Labels shuffled",
    "shuffled_images": "Query image shuffled",
    "stage1": "Stage I alone",
    "nearest_neighbour": "Nearest neighbour on frozen features",
}
_STAGES = {"Stage I": "stage1", "Stage II": "stage2"}


def _view(trial: Mapping[str, Any]) -> dict[str, Any]:
    rows = [
        (label, trial["conditions"][key])
        for key, label in LABELS.items()
        if key in trial["conditions"]
    ]
    return {
        **trial,
        "rows": rows,
        "plot": plots.accuracy_bars(rows, trial["chance"]),
        "verdict": verdict(trial),
    }


def verdict(trial: Mapping[str, Any]) -> str | None:
    """What the controls show, judged by whether the intervals are apart."""
    conditions = trial["conditions"]
    if "shuffled_labels" not in conditions:
        return None
    rivals = [conditions[name]["interval"][1] for name in ("shuffled_labels", "shuffled_images")]
    if conditions["standard"]["interval"][0] > max(trial["chance"], *rivals):
        return (
            "The model learns from its demonstrations: it clearly beats chance and both controls."
        )
    return "No evidence that the model learns from its demonstrations."


def _page(title: str, results: Mapping[str, Any], main: Mapping[str, Any], **more: Any) -> bytes:
    values: dict[str, Any] = {
        "title": title,
        "results": results,
        "main": _view(main),
        "losses": None,
        "others": [],
    }
    return render_page("mmicl_eval", "report.html", values | more)


def evaluation_page(results: Mapping[str, Any]) -> bytes:
    trials = results["trials"]
    others = trials if len(trials) > 1 else []
    return _page(f"Evaluation: {results['benchmark']}", results, trials[-1], others=others)


def _results(folder: Path) -> dict[str, Any]:
    if not (folder / RESULTS).is_file():
        raise UserError(f"{folder / RESULTS} does not exist. Let mmicl run finish first.")
    return Folder(folder).read_record(RESULTS, RESULTS_FORMAT)


def report_recipe(out: Path) -> dict[str, Any]:
    """Write a recipe's `summary.json` and `report.html`. Returns its main trial."""
    results = _results(out / "eval")
    main = results["trials"][-1]
    main["conditions"]["stage1"] = _results(out / "eval-stage1")["trials"][-1]["conditions"][
        "standard"
    ]
    losses = {
        title: [
            json.loads(line)["loss"] for line in (out / name / METRICS).read_text().splitlines()
        ]
        for title, name in _STAGES.items()
    }
    others = _results(out / "eval-shapes")["trials"]
    keys = {
        name: "accuracy" if name == "standard" else f"accuracy_{name}"
        for name in main["conditions"]
    }
    summary = {
        "format": "mmicl-summary",
        "version": 1,
        **{key: main[key] for key in ("n", "ways", "shots", "classes")},
        "split": results["settings"]["split"],
        "chance": round(main["chance"] / 100, 8),
        **{keys[name]: round(c["accuracy"] / 100, 8) for name, c in main["conditions"].items()},
        "intervals": {
            keys[name]: [round(v / 100, 8) for v in c["interval"]]
            for name, c in main["conditions"].items()
        },
    }
    page = _page(
        "Did the model learn from its context?",
        results,
        main,
        losses=plots.loss_curves(losses),
        others=others,
    )
    write_bytes(out / REPORT, page)
    write_bytes(out / SUMMARY, to_json(summary))
    return dict(main)


def trial_text(trial: Mapping[str, Any]) -> str:
    """A trial as a few lines for the terminal."""
    lines = [f"{trial['name']}, {trial['n']:,} episodes, chance {trial['chance']:.1f}%"]
    for key, label in LABELS.items():
        if found := trial["conditions"].get(key):
            low, high = found["interval"]
            lines.append(f"  {label:<38}{found['accuracy']:5.1f}%  ({low:.1f} to {high:.1f})")
    return "\n".join(filter(None, [*lines, verdict(trial)]))
