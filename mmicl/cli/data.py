"""The commands that make and show data sets."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from mmicl.cli.options import Json, OptionalModel, Overrides, Seed, only_one, settings, show


def build(
    source: Annotated[
        str, typer.Argument(metavar="INPUT", help="A config, a preset, a folder or a table.")
    ],
    out: Annotated[str, typer.Option(help="A folder or an fsspec URL.")],
    overrides: Overrides = None,
    shots: Annotated[
        str | None, typer.Option(help="Demonstrations: K, or a list such as 0,2,4.")
    ] = None,
    seed: Seed = None,
    workers: Annotated[int | None, typer.Option(help="[default: all cores]")] = None,
) -> None:
    """Turn raw data into episodes in webdataset shards."""
    from mmicl.api.build import build

    given = settings(overrides, shots=shots, seed=seed, workers=workers)
    build(source, out, overrides=given)


def inspect(
    folder: Annotated[str, typer.Argument(metavar="DIR")],
    overrides: Overrides = None,
    model: OptionalModel = None,
    as_json: Json = False,
    verify: Annotated[bool, typer.Option("--verify", help="Read and check every shard.")] = False,
    html: Annotated[
        Path | None, typer.Option(help="Write a page of episodes with their images.")
    ] = None,
) -> None:
    """Count, check or preview a data set, or print its prompts."""
    from mmicl.api.inspect import DamagedData, inspect

    name = only_one(model) or None
    try:
        result = inspect(folder, verify=verify, model=name, html=html, overrides=overrides or [])
    except DamagedData as error:
        show(error.inspection, error.inspection.to_dict(), as_json)
        raise
    show(result, result.to_dict(), as_json)


def scenes(
    out: Annotated[Path, typer.Option()], overrides: Overrides = None, seed: Seed = None
) -> None:
    """Generate class folders of simple scenes."""
    from mmicl.api.generate import scenes

    scenes(out, overrides=settings(overrides, seed=seed))


def tasks(
    data: Annotated[Path, typer.Argument(help="Holds the folders that the settings name.")],
    out: Annotated[Path, typer.Option()],
    overrides: Overrides = None,
    seed: Seed = None,
) -> None:
    """Generate questions on references, relations and rules."""
    from mmicl.api.generate import tasks

    tasks(data, out, overrides=settings(overrides, seed=seed))


def rules(
    out: Annotated[Path, typer.Option()], overrides: Overrides = None, seed: Seed = None
) -> None:
    """Generate tasks whose rule only the demonstrations reveal."""
    from mmicl.api.generate import rules

    rules(out, overrides=settings(overrides, seed=seed))


def documents(
    out: Annotated[Path, typer.Option()], overrides: Overrides = None, seed: Seed = None
) -> None:
    """Generate documents to read as the demonstrations do."""
    from mmicl.api.generate import documents

    documents(out, overrides=settings(overrides, seed=seed))


class DataFormat(StrEnum):
    messages = "messages"
    sharegpt = "sharegpt"
    webdataset = "webdataset"
    mic = "mic"


def export_data(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="A data set from mmicl build.")],
    form: Annotated[
        DataFormat,
        typer.Option("--format", help="For TRL, LLaMA-Factory, streaming, or the original MIC."),
    ],
    out: Annotated[str, typer.Option(help="A folder or an fsspec URL.")],
    skip: Annotated[
        bool, typer.Option("--skip", help="Leave out what the format cannot express.")
    ] = False,
    base64: Annotated[
        bool, typer.Option("--base64", help="For mic: put the images in the records.")
    ] = False,
    shard_megabytes: Annotated[
        float | None, typer.Option(help="For webdataset: a shard's size.  [default: 256]")
    ] = None,
) -> None:
    """Write a data set's episodes for other trainers."""
    from mmicl.api.export_data import export_data

    export_data(
        folder, out, format=form.value, skip=skip, base64=base64, shard_megabytes=shard_megabytes
    )
