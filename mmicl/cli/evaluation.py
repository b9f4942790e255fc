"""The commands that evaluate and audit."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import mmicl
from mmicl.cli.options import MODEL_HELP, Json, Model, Overrides, Seed, only_one, settings
from mmicl.io.config import preset_names
from mmicl.io.errors import UserError, note

Data = Annotated[str, typer.Option(help="The benchmark's folder or file, or its name on the hub.")]
Shots = Annotated[str | None, typer.Option(help="K, or a list such as 0,4.")]
Limit = Annotated[int | None, typer.Option(help="Ask a random subset of this size.")]


def _list_benchmarks(asked: bool) -> None:
    if asked:
        from mmicl_eval.benchmarks import listing

        print(f"{listing()}\nSuites: {', '.join(preset_names('suites'))}")
        raise typer.Exit


def evaluate(
    benchmark: Annotated[str, typer.Argument(help="A benchmark or a suite: see --list.")],
    model: Model,
    data: Data,
    out: Annotated[Path, typer.Option()],
    overrides: Overrides = None,
    shots: Shots = None,
    limit: Limit = None,
    seed: Seed = None,
    as_json: Json = False,
    _list: Annotated[
        bool, typer.Option("--list", callback=_list_benchmarks, is_eager=True, help="List them.")
    ] = False,
) -> None:
    """Evaluate a model: predictions, results.json and report.html."""
    given = settings(overrides, shots=shots, limit=limit, seed=seed)
    result = mmicl.evaluate(benchmark, only_one(model), data, out, overrides=given)
    if result.finished:
        figures = {key: value for key, value in result.to_dict().items() if key != "examples"}
        print(json.dumps(figures, indent=2) if as_json else result)
        note(f"Report: {out / 'report.html'}")


class AuditKind(StrEnum):
    shuffle = "shuffle"
    pid = "pid"
    demos = "demos"
    overview = "overview"


def audit(
    kind: AuditKind,
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="BENCHMARK [KEY=VALUE]...", help="For overview: shuffle audits."),
    ] = None,
    model: Annotated[list[str] | None, typer.Option(help=f"{MODEL_HELP} Several vote.")] = None,
    data: Data = "",
    out: Annotated[Path | None, typer.Option()] = None,
    shots: Shots = None,
    limit: Limit = None,
    seed: Seed = None,
    layer: Annotated[int, typer.Option(help="For pid: the layer of the verdict.")] = 0,
    known: Annotated[
        bool, typer.Option("--validate", help="For pid: run rules with a known answer.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Test whether a model uses the image, the text and the demonstrations."""
    from mmicl_eval.audits import runner
    from mmicl_eval.reports import views

    if kind != "pid" and (known or layer):
        raise UserError("--validate and --layer go with the audit pid.")
    if known:
        results = runner.run_validation(out := out or Path("runs/pid-validation"), seed or 0)
    elif words and out and kind == "overview":
        results = runner.run_overview([*map(Path, words)], out)
    elif words and out and model and data:
        given = settings(words[1:], shots=shots, limit=limit, seed=seed)
        audited = mmicl.audit(kind.value, words[0], model, data, out, layer=layer, overrides=given)
        results = audited.to_dict()
    else:
        raise UserError("Give a benchmark, --model, --data and --out.")
    print(json.dumps(results, indent=2) if as_json else views.audit_text(results))
    note(f"Report: {out / views.REPORT}")
    if known and not all(rule["agrees"] for rule in results["rules"].values()):
        raise typer.Exit(1)


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="[RECIPE KEY=VALUE...]", help="For steps that were run by hand."),
    ] = None,
) -> None:
    """Write the summary and report.html from a recipe's finished steps."""
    from mmicl.recipes import running

    print(f"{running.report(folder, words or [])}\nReport: {folder / 'report.html'}")
