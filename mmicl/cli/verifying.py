"""The command that checks a served export."""

from pathlib import Path
from typing import Annotated

import typer

from mmicl.cli.options import Json, Overrides, Seed, settings, show


def verify(
    export: Annotated[Path, typer.Argument(help="The folder that mmicl export wrote.")],
    against: Annotated[str, typer.Option(help="The server, as in http://127.0.0.1:8000/v1.")],
    data: Annotated[str, typer.Option(help="Your questions: a table or a folder.")],
    overrides: Overrides = None,
    examples: Annotated[
        str | None, typer.Option(help="Labelled rows to show. Short for demonstrations=PATH.")
    ] = None,
    shots: Annotated[int | None, typer.Option(help="Examples before each question.")] = None,
    limit: Annotated[int | None, typer.Option(help="Questions to ask.  [default: 100]")] = None,
    seed: Seed = None,
    benchmark: Annotated[
        str | None,
        typer.Option(help="Default: table, or fewshot for classes and a model taught on labels."),
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="The server's name for the export, if not the card's.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="A new folder, for both evaluations.")] = None,
    as_json: Json = False,
) -> None:
    """Check that a server answers with an export as mmicl does.

    The status is 1 if a prompt has another count of tokens, if the answers agree in less than 90%,
    or if the scores are apart by more than 3 points and more than one answer.
    """
    from mmicl.api.verify import verify

    given = settings(overrides, demonstrations=examples, shots=shots, limit=limit, seed=seed)
    result = verify(export, against, data, benchmark=benchmark, name=name, out=out, overrides=given)
    show(result, result.to_dict(), as_json)
    if not result.agrees:
        raise typer.Exit(1)
