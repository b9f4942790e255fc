"""The commands that score saved predictions and compare them."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from mmicl.cli.options import Json, Overrides, show
from mmicl.io.errors import UserError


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
    from mmicl.api.score import score

    result = score(
        benchmark,
        predictions,
        data or None,
        column=column or None,
        numbered_from=numbered_from,
        overrides=overrides or [],
    )
    show(result, result.to_dict(), as_json)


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
    """Compare evaluations or suites of the same questions.

    Each is paired with the first.
    """
    from mmicl.api.compare import compare

    if as_json and form != TableFormat.text:
        raise UserError("Give --json or --format, not both.")
    comparison = compare(*paths)
    show(comparison.table(form.value), comparison.to_dict(), as_json)
