"""A suite runs several benchmarks, and prints tables with the published figures beside ours."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from mmicl.config import Section, merge, validate
from mmicl.errors import UserError, note
from mmicl.files import Folder, to_json, write_bytes
from mmicl.layouts.pictures import PictureBank
from mmicl.pages import render_page
from mmicl_eval import reports
from mmicl_eval.benchmarks import find_benchmark
from mmicl_eval.runner import Loader, evaluate


class Line(Section):
    run: str
    metric: str = "accuracy"
    shots: int | None = None
    category: str | None = None
    published: list[float | None] = []


class Table(Section):
    models: list[str] = []
    """Whose published figures the lines give."""
    lines: dict[str, Line]


class Suite(Section):
    runs: dict[str, dict[str, Any] | None]
    """Each run's settings. `benchmark` and `data`, a folder under --data, default to its name."""
    tables: dict[str, Table] = {}


def run_suite(
    suite: Suite, root: Path, changes: Mapping[str, Any], load: Loader, out: Path
) -> dict[str, Any]:
    """Runs whose data is absent are passed over, and shown as not run."""
    chosen = {}
    for run, given in suite.runs.items():
        settings = merge({"benchmark": run, "data": run} | (given or {}), changes)
        paths = {key: str(root / settings[key]) for key in ("data", "images") if key in settings}
        if given is not None and Path(paths["data"]).exists():
            name = settings.pop("benchmark")
            chosen[run] = name, validate(find_benchmark(name), settings | paths, run)
        else:
            note(f"Not run: {run}, as {paths['data']} is absent.")
    if not chosen:
        raise UserError(f"{root} holds none of this suite's data. See mmicl eval --list.")
    for _, benchmark in chosen.values():
        benchmark.trials(PictureBank())
    load = cache(load)
    with Folder(out).claim("suite", {}):
        found = {run: evaluate(*pair, load, out / Path(run).name) for run, pair in chosen.items()}
        tables = {
            title: {
                "models": table.models,
                "lines": [
                    {"name": name, "ours": _figure(line, found.get(line.run))}
                    | {"published": line.published}
                    for name, line in table.lines.items()
                ],
            }
            for title, table in suite.tables.items()
        }
        results = {
            "format": reports.RESULTS_FORMAT,
            "version": 1,
            "kind": "suite",
            "tables": tables,
        }
        results["metrics"] = {
            f"{run}/{name}": value
            for run, result in found.items()
            for name, value in (result["metrics"] if result else {}).items()
        }
        write_bytes(out / reports.RESULTS, to_json(results))
        page = render_page("mmicl_eval", "suite.html", {"title": "Evaluation suite"} | results)
        write_bytes(out / reports.REPORT, page)
    return results


def _figure(line: Line, results: Mapping[str, Any] | None) -> list[Any] | None:
    trials = [t for t in (results["trials"] if results else []) if line.shots in (None, t["shots"])]
    found = trials[-1] if trials else {}
    found = found.get("categories", {}).get(line.category, {}) if line.category else found
    if line.metric not in found.get("metrics", {}):
        return None
    return [found["metrics"][line.metric], found["intervals"][line.metric]]


def suite_text(results: Mapping[str, Any]) -> str:
    lines = []
    for title, table in results["tables"].items():
        heads = [f"{name} (published)" for name in table["models"]]
        lines += ["", f"{title:<34}{'This model':<30}{'  '.join(heads)}"]
        for line in table["lines"]:
            ours = reports.figure(*line["ours"]) if line["ours"] else "not run"
            cells = zip(heads, line["published"], strict=False)
            theirs = "  ".join(f"{'' if v is None else v:<{len(head)}}" for head, v in cells)
            lines.append(f"  {line['name']:<32}{ours:<30}{theirs}".rstrip())
    return "\n".join(lines).strip()
