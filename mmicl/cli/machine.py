"""The commands that describe this machine, its cache and the settings."""

import json
from pathlib import Path
from typing import Annotated

import typer

from mmicl.cli.options import Json, show


def doctor(as_json: Json = False) -> None:
    """Say what this machine has, and what it lacks."""
    from mmicl.api.doctor import doctor

    machine = doctor()
    print(json.dumps([check._asdict() for check in machine.checks]) if as_json else machine)


def cache(
    max_gb: Annotated[
        float | None, typer.Option(help="Set the budget, and prune down to it.")
    ] = None,
    prune: Annotated[
        bool, typer.Option("--prune", help="Prune down to the budget, the longest unused first.")
    ] = False,
    unused_days: Annotated[
        float | None, typer.Option(help="Delete what was not used for so long. 0 deletes all.")
    ] = None,
    folder: Annotated[
        Path | None,
        typer.Option(exists=True, file_okay=False, help="[default: features under MMICL_CACHE]"),
    ] = None,
    as_json: Json = False,
) -> None:
    """Show the cached image features, or prune them."""
    from mmicl.api.cache import cache

    contents = cache(max_gb=max_gb, prune=prune, unused_days=unused_days, folder=folder)
    show(contents, contents.to_dict(), as_json)


def settings() -> None:
    """Print every setting, with its default and meaning."""
    from mmicl.cli.reference import reference

    print(reference())
