"""The commands that evaluate and audit."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from mmicl.cli.options import MODEL_HELP, Json, Model, Overrides, Seed, only_one, settings, show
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
    """Evaluate a model on a benchmark, or on your own questions.

    It writes the predictions, results.json and report.html.
    """
    from mmicl.api.evaluate import evaluate

    given = settings(overrides, shots=shots, limit=limit, seed=seed)
    result = evaluate(benchmark, only_one(model), data, out, overrides=given)
    if result.finished:
        figures = {key: value for key, value in result.to_dict().items() if key != "examples"}
        show(result, figures, as_json)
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
    validate: Annotated[
        bool, typer.Option("--validate", help="For pid: run rules with a known answer.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Test whether a model uses image, text and demonstrations."""
    from mmicl.api.audit import audit, audit_overview, validate_pid
    from mmicl.api.shared.results import Audit, AuditSummary, PidValidation

    if kind != "pid" and (validate or layer):
        raise UserError("--validate and --layer go with the audit pid.")
    result: Audit | AuditSummary
    if validate:
        result = validate_pid(out, seed=seed or 0) if out else validate_pid(seed=seed or 0)
    elif words and out and kind == "overview":
        result = audit_overview(words, out)
    elif words and out and model and data:
        given = settings(words[1:], shots=shots, limit=limit, seed=seed)
        result = audit(kind.value, words[0], model, data, out, layer=layer, overrides=given)
    else:
        raise UserError("Give a benchmark, --model, --data and --out.")
    show(result, result.to_dict(), as_json)
    note(f"Report: {result.path / 'report.html'}")
    if isinstance(result, PidValidation) and not result.agrees:
        raise typer.Exit(1)
