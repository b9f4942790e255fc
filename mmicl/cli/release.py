"""The commands that release a model."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from mmicl.cli.options import Overrides

Out = Annotated[Path, typer.Option(help="A new folder.")]


class Form(StrEnum):
    full = "full"
    small = "small"
    adapter = "adapter"
    gguf = "gguf"


def export(
    run: Annotated[
        Path, typer.Argument(help="A run, a checkpoint, a recipe's output or a peft adapter.")
    ],
    out: Out,
    form: Annotated[
        Form,
        typer.Option(
            help="full: all weights, with LoRA merged. small: only the trained weights. "
            "adapter: the small form, and a peft adapter. gguf: the full form, and "
            "llama.cpp's files."
        ),
    ] = Form.full,
    precision: Annotated[
        str, typer.Option(help="auto, fp32 or bf16. For gguf also q8_0; auto is then 16 bits.")
    ] = "auto",
    results: Annotated[
        list[Path] | None, typer.Option(help="An evaluation or audit, for the card.")
    ] = None,
    push: Annotated[str | None, typer.Option(help="Upload to this hub repository.")] = None,
    public: Annotated[
        bool, typer.Option("--public", help="Publish it: push to a public repository.")
    ] = False,
    tiling: Annotated[
        bool | None,
        typer.Option(help="For a model with model.tiling=auto: cut every image, or none."),
    ] = None,
    llama_cpp: Annotated[
        Path | None, typer.Option(help="For gguf: a checkout of llama.cpp, with its converter.")
    ] = None,
    with_examples: Annotated[
        bool,
        typer.Option("--with-examples", help="For an adapted folder: put your examples in too."),
    ] = False,
) -> None:
    """Write a model that transformers loads, with its card."""
    from mmicl.api.export import export

    export(
        run,
        out,
        form=form.value,
        precision=precision,
        results=results or [],
        push=push,
        public=public,
        tiling=tiling,
        llama_cpp=llama_cpp,
        with_examples=with_examples,
    )


def import_model(
    source: Annotated[str, typer.Argument(help="A folder or a hub name.")],
    out: Out,
    overrides: Overrides = None,
    tokenizer: Annotated[
        str | None, typer.Option(help="The model to take tokenizer and image settings from.")
    ] = None,
) -> None:
    """Convert an MMICL, InstructBLIP or BLIP-2 checkpoint.

    The result is an export.
    """
    from mmicl.api.import_model import import_model

    import_model(source, out, tokenizer=tokenizer or None, overrides=overrides or [])
