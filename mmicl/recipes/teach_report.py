"""What teaching changed, from the folders that its steps wrote."""

from itertools import groupby
from pathlib import Path
from typing import Any

from mmicl.models.checkpoint import read_recipe
from mmicl.outputs.results import read_results
from mmicl.recipes.summary import Proof, as_share, read_steps
from mmicl_eval.compare.comparing import Row, compare
from mmicl_eval.reports import plots, teaching
from mmicl_eval.reports.views import figure


def summarise(out: Path) -> str:
    """Write `summary.json` and `report.html`. Returns the summary as text."""
    record, proof = read_recipe(out), Proof(out, "accuracy_before", out / "eval-before")
    logs = {name: read_steps(out / run) for name, run in record["phases"].items()}
    curves = {name: read_results(out / name)["trials"] for name in record["curves"]}
    retention = _retention(out)
    before, after = retention["row"].cells
    suite = _suite(out) if "suite" in record["results"] else []
    summary = {
        "retention_before": as_share(before.value),
        "retention_after": as_share(after.value),
        "retention_n": retention["row"].n,
        **({"suite": [_line_summary(row) for row in suite]} if suite else {}),
    }
    trial_by_name = {trial["name"]: trial for trials in curves.values() for trial in trials}
    values = {
        "training": plots.uri(teaching.phases(logs)),
        "curves": plots.uri(teaching.curves(curves)) if curves else "",
        "shapes": list(trial_by_name.values()),
        "retention": retention,
        "suite": suite,
    }
    lines = [f"Retention, {retention['row'].n:,} ordinary questions: {_change(retention['row'])}"]
    for title, rows in groupby(suite, key=lambda row: row.table):
        lines += [title, *(f"  {row.line}: {_change(row)}" for row in rows)]
    return "\n".join([proof.write("teach.html", summary, values), *lines])


def _suite(out: Path) -> list[Row]:
    """The lines that have a figure both before and after."""
    return [row for row in compare([out / "suite-before", out / "suite"]).rows if all(row.cells)]


def _line_summary(row: Row) -> dict[str, Any]:
    before, after = (as_share(cell.value) for cell in row.cells if cell)
    return {"table": row.table, "line": row.line, "n": row.n, "before": before, "after": after}


def _change(row: Row) -> str:
    before, after = (figure(cell.value, cell.interval) for cell in row.cells if cell)
    return f"{before} before, {after} after"


def _retention(out: Path) -> dict[str, Any]:
    """The paired comparison in the benchmark's first metric, and both runs' results."""
    folders = [out / "retention-before", out / "retention"]
    before, after = map(read_results, folders)
    row = compare(folders).rows[0]
    return {"row": row, "results": after, "trials": [before["trials"][-1], after["trials"][-1]]}
