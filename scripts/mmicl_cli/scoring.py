"""The commands that score saved predictions and compare them."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from mmicl.config import parse_overrides, validate
from mmicl.errors import UserError
from mmicl_cli.options import Json, Overrides


class TableFormat(StrEnum):
    text = "text"
    csv = "csv"
    latex = "latex"
    markdown = "markdown"


def score(
    benchmark: str,
    predictions: Annotated[Path, typer.Option(help="Ours, or in the official format.")],
    overrides: Overrides = None,
    data: Annotated[str, typer.Option(help="The annotations, for an official format.")] = "",
    column: Annotated[str, typer.Option(help="The column that holds the replies.")] = "",
    as_json: Json = False,
) -> None:
    """Compute metrics from saved predictions."""
    from mmicl.io.text import assuming
    from mmicl_eval import scoring, submissions
    from mmicl_eval.benchmarks import find_benchmark
    from mmicl_eval.comparisons import comparing
    from mmicl_eval.reports import views

    chosen = validate(find_benchmark(benchmark), parse_overrides(overrides or []) | {"data": data})
    if scoring.is_ours(path := comparing.predictions_in(predictions)):
        if column:
            raise UserError(f"{path} is a predictions file of mmicl eval. Leave out --column.")
        name, found = scoring.read_predictions(path)
        if name != benchmark:
            raise UserError(f"{path} holds predictions for {name}, not {benchmark}.")
    else:
        with assuming(getattr(chosen, "encoding", None)):
            found = submissions.read_with_column(chosen.read_submission, path, column)
    results = {"benchmark": benchmark, "rule": chosen.rule} | scoring.summarise(chosen, found)
    print(json.dumps(results, indent=2) if as_json else views.trial_text(results))


def compare(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="A B [C]...", help="Evaluations' folders or predictions files; or suites'."
        ),
    ],
    form: Annotated[TableFormat, typer.Option("--format")] = TableFormat.text,
    as_json: Json = False,
) -> None:
    """Compare evaluations or suites of the same questions, each paired with the first."""
    from mmicl_eval.comparisons import comparing, tabulating

    if as_json and form != TableFormat.text:
        raise UserError("Give --json or --format, not both.")
    found = comparing.compare(paths)
    print(json.dumps(found.to_dict(), indent=2) if as_json else tabulating.WRITERS[form](found))
