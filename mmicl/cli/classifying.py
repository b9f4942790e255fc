"""The commands that answer images from examples, in a shell and over HTTP."""

import os
import re
from pathlib import Path
from typing import Annotated

import typer

from mmicl.cli.options import Json, Model, OptionalModel, Seed, only_one, settings, show
from mmicl.io.errors import UserError, note

EXAMPLES_HELP = "Class folders, or a table of images and labels."
Inputs = Annotated[
    list[str],
    typer.Argument(metavar="INPUT... [KEY=VALUE]...", help="Image files, folders or a table."),
]
Reject = Annotated[bool, typer.Option("--reject", help='Allow "none of these": an empty label.')]


def _paths_and_settings(words: list[str]) -> tuple[list[str], list[str]]:
    given = [w for w in words if re.match(r"[\w.]+=", w) and not os.path.exists(w)]  # noqa: PTH110
    return [word for word in words if word not in given], given


def predict(
    words: Inputs,
    model: Model,
    out: Annotated[Path, typer.Option(help="A .jsonl or .csv file.")],
    examples: Annotated[
        Path | None, typer.Option(help="Images with their answers: a table, or class folders.")
    ] = None,
    shots: Annotated[
        int | None,
        typer.Option(help="Examples before each query.  [default: all up to 8, else 4 nearest]"),
    ] = None,
    schema: Annotated[
        str | None, typer.Option(help="A JSON Schema, or its file.  [default: the examples']")
    ] = None,
    seed: Seed = None,
    as_json: Json = False,
) -> None:
    """Answer images, or a table that has no answers.

    question=TEXT is asked of each image. The same command carries on after an interruption.
    """
    from mmicl.api.predict import predict

    inputs, overrides = _paths_and_settings(words)
    overrides = settings(overrides, shots=shots, seed=seed)
    result = predict(
        inputs, only_one(model), out, examples=examples, schema=schema, overrides=overrides
    )
    show(result, result.to_dict(), as_json)
    note(f"Answers: {out}")


def classify(
    words: Inputs,
    model: Model,
    examples: Annotated[Path, typer.Option(help=EXAMPLES_HELP)],
    out: Annotated[Path, typer.Option(help="A CSV file.")],
    reject: Reject = False,
    as_json: Json = False,
) -> None:
    """Label images from a few labelled ones.

    Given true labels, it reports how well that went.
    """
    from mmicl.api.classify import classify

    inputs, overrides = _paths_and_settings(words)
    result = classify(inputs, only_one(model), examples, out, reject=reject, overrides=overrides)
    show(result, result.to_dict(), as_json)
    note(f"Labels: {out}")
    if result.report:
        note(f"Report: {result.report}")


def serve(
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="[MODEL] [KEY=VALUE]...", help="MODEL is the same as --model."),
    ] = None,
    model: OptionalModel = None,
    examples: Annotated[Path | None, typer.Option(help=EXAMPLES_HELP)] = None,
    reject: Reject = False,
    host: Annotated[
        str, typer.Option(help="Any but a loopback address needs a key.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 7860,
    key: Annotated[
        str, typer.Option(envvar="MMICL_SERVE_KEY", help="Clients send it as a bearer token.")
    ] = "",
    queue: Annotated[int, typer.Option(min=1, help="The most requests in hand at once.")] = 32,
) -> None:
    """Serve the playground, OpenAI's chat protocol and a classifier.

    POST /v1/classify needs --examples.
    """
    from mmicl.serve.starting import serve

    names, overrides = _paths_and_settings(words or [])
    if not (name := only_one([*names, *(model or [])])):
        raise UserError("Give a model: mmicl serve --model RUN.")
    serve(
        name,
        examples=examples,
        reject=reject,
        host=host,
        port=port,
        key=key,
        queue=queue,
        overrides=overrides,
    )
