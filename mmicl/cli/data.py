"""The commands that make and show data sets."""

import json
from pathlib import Path
from typing import Annotated

import typer

import mmicl
from mmicl.cli.options import Json, OptionalModel, Overrides, Seed, only_one, settings
from mmicl.io.errors import UserError, note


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
    given = settings(overrides, shots=shots, seed=seed, workers=workers)
    mmicl.build(source, out, overrides=given)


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
    """Show a data set's counts, check it, preview it, or print it as a model reads it."""
    from mmicl.outputs.owning import OutputFile, publish_file
    from mmicl.shards import Dataset
    from mmicl.shards.verify import verify as find_problems
    from mmicl_data import inspection

    if html:
        if html.suffix.lower() not in (".html", ".htm"):
            raise UserError(f"--html needs a file name that ends in .html, not {html}.")
        OutputFile(html).check()
    dataset = Dataset(folder)
    counts = inspection.counts(dataset)
    if verify:
        counts["problems"] = find_problems(dataset)
    text = inspection.counts_text(counts)
    if model:
        from mmicl.cli.prompts import prompts_text, read_prompts

        counts["prompts"] = read_prompts(dataset, only_one(model), overrides or [])
        text += prompts_text(counts["prompts"])
    elif overrides:
        raise UserError(f"{overrides[0]} goes with --model.")
    print(json.dumps(counts, indent=2) if as_json else text)
    if counts.get("problems"):
        raise UserError("\n".join(counts["problems"]))
    if html:
        publish_file(html, inspection.preview(dataset))
        note(f"Preview: {html}")


def scenes(
    out: Annotated[Path, typer.Option()], overrides: Overrides = None, seed: Seed = None
) -> None:
    """Generate class folders of simple scenes."""
    from mmicl.io.config import parse_overrides, validate
    from mmicl_data.generators.scenes import ScenesConfig, write_scenes

    write_scenes(validate(ScenesConfig, parse_overrides(settings(overrides, seed=seed))), out)


def tasks(
    data: Annotated[Path, typer.Argument(help="Holds the folders that the settings name.")],
    out: Annotated[Path, typer.Option()],
    overrides: Overrides = None,
    seed: Seed = None,
) -> None:
    """Generate questions on references, relations and rules, with exact answers."""
    from mmicl.io.config import parse_overrides, validate
    from mmicl_data.generators.writing import TasksConfig, write_tasks

    write_tasks(validate(TasksConfig, parse_overrides(settings(overrides, seed=seed))), data, out)
