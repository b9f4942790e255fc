"""What teaching changed, from the folders that its steps wrote."""

from pathlib import Path
from typing import Any

from mmicl.models.checkpoint import read_recipe
from mmicl.outputs.results import read_results
from mmicl.recipes.summary import Proof, as_share, read_steps
from mmicl_eval.compare.comparing import compare
from mmicl_eval.reports import plots, teaching
from mmicl_eval.reports.views import figure


def summarise(out: Path) -> str:
    """Write `summary.json` and `report.html`. Returns the summary as text."""
    record, proof = read_recipe(out), Proof(out, "accuracy_before", out / "eval-before")
    logs = {name: read_steps(out / run) for name, run in record["phases"].items()}
    curves = {name: read_results(out / name)["trials"] for name in record["curves"]}
    retention = _retention(out)
    before, after = retention["row"].cells
    summary = {
        "retention_before": as_share(before.value),
        "retention_after": as_share(after.value),
        "retention_n": retention["row"].n,
    }
    trial_by_name = {trial["name"]: trial for trials in curves.values() for trial in trials}
    has_suite = "suite" in record["results"]
    values = {
        "training": plots.uri(teaching.phases(logs)),
        "curves": plots.uri(teaching.curves(curves)) if curves else "",
        "shapes": list(trial_by_name.values()),
        "retention": retention,
        "suite": compare([out / "suite-before", out / "suite"]).rows if has_suite else [],
    }
    line = (
        f"Retention, {retention['row'].n:,} ordinary questions: "
        f"{figure(before.value, before.interval)} before, "
        f"{figure(after.value, after.interval)} after"
    )
    return f"{proof.write('teach.html', summary, values)}\n{line}"


def _retention(out: Path) -> dict[str, Any]:
    """The paired comparison in the benchmark's first metric, and both runs' results."""
    folders = [out / "retention-before", out / "retention"]
    before, after = map(read_results, folders)
    row = compare(folders).rows[0]
    return {"row": row, "results": after, "trials": [before["trials"][-1], after["trials"][-1]]}
