"""The commands that score saved predictions and compare them."""

import json
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mmicl.cli.options import Json, Overrides
from mmicl.io.config import parse_overrides, validate
from mmicl.io.errors import UserError

if TYPE_CHECKING:
    from mmicl_eval.benchmarks import Benchmark

_OF_ASKING = {
    *("answer_by", "max_new_tokens", "calibrate", "declarations", "template", "after_image"),
    *("instruction", "selection", "block", "seeds", "training_images"),
    *("model", "device", "precision", "answers", "ranks", "rank"),
}
_OF_CHOOSING = {
    *("limit", "split", "categories", "pictured", "layout", "letters", "show_options"),
    *("shots", "ways", "labels", "demonstrations", "pool", "seed"),
}
"""The settings that choose the questions, which our own predictions files hold."""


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
    numbered_from: Annotated[
        int | None,
        typer.Option(min=0, max=1, help="The replies are options' places, counted from this."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Compute metrics from saved predictions."""
    from mmicl_eval.benchmarks import find_benchmark, scoring, submissions
    from mmicl_eval.compare import comparing
    from mmicl_eval.reports import views

    chosen = validate(find_benchmark(benchmark), parse_overrides(overrides or []) | {"data": data})
    if scoring.is_ours(path := comparing.predictions_in(predictions)):
        for flag, value in (("--column", column or None), ("--numbered-from", numbered_from)):
            if value is not None:
                raise UserError(f"{path} is a predictions file of mmicl eval. Leave out {flag}.")
        _refuse_unused(chosen, _OF_ASKING | _OF_CHOOSING, f"{path} holds its own questions")
        name, answered = scoring.read_predictions(path)
        if name != benchmark:
            raise UserError(f"{path} holds predictions for {name}, not {benchmark}.")
    else:
        _refuse_unused(chosen, _OF_ASKING, "mmicl score asks no model")
        file = submissions.ReplyFile(path, chosen.encoding, column, numbered_from)
        answered = file.checked(chosen.read_submission(file))
    results = {"benchmark": benchmark, "rule": chosen.rule} | scoring.summarise(chosen, answered)
    print(json.dumps(results, indent=2) if as_json else views.trial_text(results))


def _refuse_unused(benchmark: "Benchmark", names: set[str], reason: str) -> None:
    for name in sorted(names & benchmark.changed_settings()):
        raise UserError(f"{name} has no effect: {reason}. Leave it out.")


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
    from mmicl_eval.compare import comparing, tabulating

    if as_json and form != TableFormat.text:
        raise UserError("Give --json or --format, not both.")
    comparison = comparing.compare(paths)
    print(
        json.dumps(comparison.to_dict(), indent=2)
        if as_json
        else tabulating.WRITERS[form](comparison)
    )
