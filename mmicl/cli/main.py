"""The `mmicl` command. Each subcommand imports what it needs, so that `--help` is quick."""

import io
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from mmicl.cli import (
    asking,
    classifying,
    data,
    evaluation,
    machine,
    release,
    scoring,
    training,
    verifying,
)
from mmicl.io.errors import exit_on_error, plain_output
from mmicl.io.processes import follow_supervisors
from mmicl.io.startup import skip_last_collection
from mmicl.io.version import __version__

JOBS: dict[str, dict[str, Any]] = {
    "Build data": {
        "build": data.build,
        "inspect": data.inspect,
        "export-data": data.export_data,
        "scenes": data.scenes,
        "tasks": data.tasks,
        "rules": data.rules,
        "documents": data.documents,
    },
    "Train": {"run": training.run, "train": training.train, "report": training.report},
    "Evaluate": {"eval": evaluation.evaluate, "score": scoring.score, "compare": scoring.compare},
    "Audit": {"audit": evaluation.audit},
    "Release": {
        "export": release.export,
        "import": release.import_model,
        "verify": verifying.verify,
    },
    "Answer": {
        "ask": asking.ask,
        "predict": classifying.predict,
        "classify": classifying.classify,
        "serve": classifying.serve,
    },
    "This machine": {
        "doctor": machine.doctor,
        "cache": machine.cache,
        "settings": machine.settings,
    },
}
"""The commands, under the headings of `--help`. A docstring's first line is the summary there."""


class _GroupedByJob(TyperGroup):
    """typer groups commands only in the help that rich draws, which is slow to import."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for job, names in JOBS.items():
            rows = [(name.ljust(width), _summary(self.commands[name].help)) for name in names]
            with formatter.section(job):
                formatter.write_dl(rows)


def _summary(text: str | None) -> str:
    return (text or "").partition("\n")[0]


app = typer.Typer(
    cls=_GroupedByJob,
    help="Teach vision-language models to learn from their context, and show whether they did.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for commands in JOBS.values():
    for command_name, function in commands.items():
        app.command(command_name)(function)


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    pass


def main() -> None:
    follow_supervisors()
    skip_last_collection()
    if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal's encoding may lack a character.
        sys.stdout.reconfigure(errors="backslashreplace")
    with exit_on_error(), plain_output():
        app(prog_name="mmicl")
