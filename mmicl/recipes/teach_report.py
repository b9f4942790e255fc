"""What teaching changed, from the folders that its steps wrote."""

from pathlib import Path
from typing import Any

from mmicl.models.checkpoint import read_recipe
from mmicl.outputs.results import read_results
from mmicl.recipes.summary import Proof, read_steps
from mmicl_eval.compare.comparing import compare
from mmicl_eval.reports import plots, teaching
from mmicl_eval.reports.views import figure


def summarise(out: Path) -> str:
    """Write `summary.json` and `report.html`. Returns the summary as text."""
    record, proof = read_recipe(out), Proof(out, "accuracy_before", out / "eval-before")
    logs = {name: read_steps(out / run) for name, run in record["phases"].items()}
    curves = {name: read_results(out / name)["trials"] for name in record["curves"]}
    kept = _retention(out)
    before, after = kept["row"].cells
    summary = {
        "retention_before": round(before.value / 100, 8),
        "retention_after": round(after.value / 100, 8),
        "retention_n": kept["row"].n,
    }
    values = {
        "training": plots.uri(teaching.phases(logs)),
        "curves": plots.uri(teaching.curves(curves)) if curves else "",
        "shapes": [*{t["name"]: t for trials in curves.values() for t in trials}.values()],
        "retention": kept,
        "suite": compare([out / "suite-before", out / "suite"]).rows
        if "suite" in record["results"]
        else [],
    }
    line = (
        f"Retention, {kept['row'].n:,} ordinary questions: {figure(before.value, before.interval)} "
        f"before, {figure(after.value, after.interval)} after"
    )
    return f"{proof.write('teach.html', summary, values)}\n{line}"


def _retention(out: Path) -> dict[str, Any]:
    """The paired comparison in the benchmark's first metric, and both runs' results."""
    folders = [out / "retention-before", out / "retention"]
    before, after = map(read_results, folders)
    row = compare(folders).rows[0]
    return {"row": row, "results": after, "trials": [before["trials"][-1], after["trials"][-1]]}
