"""The commands that release a model."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import mmicl
from mmicl.cli.options import Overrides
from mmicl.io.config import parse_overrides
from mmicl.io.errors import UserError, note

Out = Annotated[Path, typer.Option(help="A new folder.")]


class Form(StrEnum):
    full = "full"
    small = "small"
    adapter = "adapter"


def export(
    run: Annotated[Path, typer.Argument(help="A run, a checkpoint or a recipe's output.")],
    out: Out,
    form: Annotated[
        Form,
        typer.Option(
            help="full: all weights, with LoRA merged. small: only the trained weights. "
            "adapter: the small form, and a peft adapter."
        ),
    ] = Form.full,
    precision: Annotated[str, typer.Option(help="auto, fp32 or bf16.")] = "auto",
    results: Annotated[
        list[Path] | None, typer.Option(help="An evaluation or audit, for the card.")
    ] = None,
    push: Annotated[str | None, typer.Option(help="Upload to this hub repository.")] = None,
    public: Annotated[
        bool, typer.Option("--public", help="Publish it: push to a public repository.")
    ] = False,
) -> None:
    """Write a model that stock transformers loads, with its card."""
    if public and not push:
        raise UserError("--public goes with --push USER/NAME.")
    if not push:
        mmicl.export(run, out, form=form.value, precision=precision, results=results or [])
        return
    from mmicl.release import pushing

    pushing.check_repository(push, public=public)
    if run.resolve() != out.resolve():
        mmicl.export(run, out, form=form.value, precision=precision, results=results or [])
    elif results or form != Form.full or precision != "auto":
        raise UserError(f"{out} is pushed as it is. Leave out --form, --precision and --results.")
    else:
        pushing.check_export(out)
    note(f"Pushed to {pushing.push(out, push, public=public)}")


def import_model(
    source: Annotated[str, typer.Argument(help="A folder or a hub name.")],
    out: Out,
    overrides: Overrides = None,
    tokenizer: Annotated[
        str | None, typer.Option(help="The model to take tokenizer and image settings from.")
    ] = None,
) -> None:
    """Convert an original MMICL, InstructBLIP or BLIP-2 checkpoint to an export."""
    from mmicl.release import importing

    importing.import_model(source, out, tokenizer, parse_overrides(overrides or []))
    note(f"Imported to {out}.")
