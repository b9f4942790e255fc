"""The `mmicl` command. Each subcommand imports what it needs, so that `--help` is quick."""

import io
import sys
from typing import Annotated

import typer

import mmicl
from mmicl.cli import (
    asking,
    cache,
    classifying,
    data,
    evaluation,
    export_data,
    information,
    release,
    rules,
    scoring,
    training,
)
from mmicl.io.errors import exit_on_error, plain_output
from mmicl.io.processes import follow_supervisors

app = typer.Typer(
    help="Teach vision-language models to learn from their context, and show whether they did.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

app.command()(training.run)
app.command()(data.build)
app.command()(data.inspect)
app.command()(training.train)
app.command("eval")(evaluation.evaluate)
app.command()(scoring.score)
app.command()(scoring.compare)
app.command()(evaluation.audit)
app.command()(evaluation.report)
app.command()(release.export)
app.command("import")(release.import_model)
app.command()(asking.ask)
app.command()(classifying.classify)
app.command()(classifying.serve)
app.command()(information.doctor)
app.command()(information.settings)
app.command()(cache.cache)
app.command()(data.scenes)
app.command()(data.tasks)
app.command()(rules.rules)
app.command()(export_data.export_data)


def _print_version(asked: bool) -> None:
    if asked:
        print(mmicl.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


def main() -> None:
    follow_supervisors()
    if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal's encoding may lack a character.
        sys.stdout.reconfigure(errors="backslashreplace")
    with exit_on_error(), plain_output():
        app(prog_name="mmicl")
