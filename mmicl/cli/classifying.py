"""The commands that label images from examples, in a shell and over HTTP."""

import json
import os
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

import mmicl
from mmicl.cli.options import Json, Model, OptionalModel, only_one
from mmicl.io.config import merge, parse_overrides
from mmicl.io.errors import UserError, note

EXAMPLES_HELP = "Class folders, or a table of images and labels."
Reject = Annotated[bool, typer.Option("--reject", help='Allow "none of these": an empty label.')]
_ENDPOINT_PATIENCE = {"model": {"timeout": 30, "retries": 1}}
"""Someone is waiting for each answer."""


def _apart(words: list[str]) -> tuple[list[str], list[str]]:
    """The paths among some words, and the settings."""
    settings = [w for w in words if re.match(r"[\w.]+=", w) and not os.path.exists(w)]  # noqa: PTH110
    return [word for word in words if word not in settings], settings


def classify(
    words: Annotated[
        list[str],
        typer.Argument(metavar="INPUT... [KEY=VALUE]...", help="Image files, folders or a table."),
    ],
    model: Model,
    examples: Annotated[Path, typer.Option(help=EXAMPLES_HELP)],
    out: Annotated[Path, typer.Option(help="A CSV file.")],
    reject: Reject = False,
    as_json: Json = False,
) -> None:
    """Label images from a few labelled ones. Given true labels, report how well that went."""
    inputs, overrides = _apart(words)
    result = mmicl.classify(
        inputs, only_one(model), examples, out, reject=reject, overrides=overrides
    )
    print(json.dumps(result.to_dict(), indent=2) if as_json else result)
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
    """Serve the playground, and with --examples, POST /v1/classify."""
    names, overrides = _apart(words or [])
    if not (name := only_one([*names, *(model or [])])):
        raise UserError("Give a model: mmicl serve --model RUN.")
    if not all(map(find_spec, ("fastapi", "uvicorn", "python_multipart"))):
        raise UserError("mmicl serve needs mmicl's extra [serve].")
    from mmicl.api.classify import read_settings
    from mmicl.api.models import find_model
    from mmicl.classifier.core import Classifier
    from mmicl.classifier.examples import Examples, read_examples
    from mmicl.classifier.queries import check_reader
    from mmicl.predictors.loading import is_endpoint
    from mmicl.serve import server
    from mmicl.serve.guard import Access
    from mmicl.serve.service import Service

    values = merge(_ENDPOINT_PATIENCE if is_endpoint(name) else {}, parse_overrides(overrides))
    config, access = read_settings(values, always_asks=True), Access(host, key, queue)
    if not examples and (unused := ["--reject"] if reject else sorted(config.reader)):
        raise UserError(f"{unused[0]} goes with --examples.")
    with server.reserve(host, port) as socket:
        checked = Examples.check(read_examples(examples, **config.reader)) if examples else None
        check_reader(config.reader, [examples] if examples else [])
        predictor = find_model(name, values).load()
        classifier = Classifier(predictor, checked, config.classifier) if checked else None
        if classifier:
            note(classifier.describe())
        server.run(Service(predictor, config.classifier, classifier, reject), access, socket)
