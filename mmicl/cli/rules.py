"""The command that generates the rule tasks."""

from pathlib import Path
from typing import Annotated

import typer

from mmicl.cli.options import Overrides, Seed, settings


def rules(
    out: Annotated[Path, typer.Option()], overrides: Overrides = None, seed: Seed = None
) -> None:
    """Generate tasks whose rule only the demonstrations reveal."""
    from mmicl.io.config import parse_overrides, validate
    from mmicl_data.generators.rules.writing import RulesConfig, write_rules

    write_rules(validate(RulesConfig, parse_overrides(settings(overrides, seed=seed))), out)
