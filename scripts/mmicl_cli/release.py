"""The commands that release a model and try it."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

import mmicl
from mmicl.config import parse_overrides
from mmicl.errors import UserError, note
from mmicl_cli.options import Json, Model, OptionalModel, Overrides, only_one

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
    public: Annotated[bool, typer.Option("--public", help="Make a new repository public.")] = False,
) -> None:
    """Write a model that stock transformers loads, with its card."""
    mmicl.export(run, out, form=form.value, precision=precision, results=results or [])
    if push:
        from mmicl.release import export as release

        note(f"Pushed to {release.push(out, push, public=public)}")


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


def ask(
    parts: Annotated[list[str], typer.Argument(help="Texts and picture files, in order.")],
    model: Model,
    examples: Annotated[
        Path | None, typer.Option(help="Class folders or a table: then each image is classified.")
    ] = None,
    shots: Annotated[int, typer.Option(min=1, help="Examples taken from each class.")] = 2,
    choice: Annotated[list[str] | None, typer.Option(help="A candidate answer to score.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 32,
    as_json: Json = False,
) -> None:
    """Answer one prompt, or classify pictures from a few labelled ones."""
    from mmicl.io.images import IMAGE_SUFFIXES, load_image
    from mmicl.layouts.classes import labelled_images
    from mmicl.predictors.base import probabilities

    def is_picture(part: str) -> bool:
        named = Path(part).suffix.lower() in IMAGE_SUFFIXES
        like_a_path = " " not in part or "/" in part or "\\" in part
        return bool(examples) or (named and (like_a_path or Path(part[:255]).is_file()))

    if examples and choice:
        raise UserError("With --examples their classes are the choices. Remove --choice.")
    prompt = [load_image(Path(part)) if is_picture(part) else part for part in parts]
    classes: dict[str, list[Path | bytes]] = {}
    for image, label in labelled_images(examples) if examples else ():
        classes.setdefault(label, []).append(image)
    predictor = mmicl.load(only_one(model))
    found: Any
    if classes:
        shown = [(image, name) for name, images in classes.items() for image in images[:shots]]
        rows = [row for row, _ in predictor.label_probabilities([*map(Path, parts)], shown)]
        found = [
            {"image": part, "label": max(row, key=row.__getitem__), "probabilities": row}
            for part, row in zip(parts, rows, strict=True)
        ]
        lines = [
            f"{f['image']}\t{f['label']}\t{max(f['probabilities'].values()):.2f}" for f in found
        ]
    elif choice:
        found = dict(
            zip(choice, probabilities(predictor.score([prompt], [choice])[0]), strict=True)
        )
        lines = [f"{text}\t{share:.2f}" for text, share in found.items()]
    else:
        lines = predictor.generate([prompt], max_new_tokens=max_new_tokens)
        found = {"answer": lines[0]}
    print(json.dumps(found, indent=2) if as_json else "\n".join(lines))


def serve(
    run: Annotated[str, typer.Argument(metavar="[MODEL]", help="The same as --model.")] = "",
    model: OptionalModel = None,
    port: Annotated[int, typer.Option(min=1, max=65535)] = 7860,
) -> None:
    """Try a model in a browser, on this machine alone."""
    from importlib.util import find_spec

    if not run and not model:
        raise UserError("Give a model: mmicl serve --model RUN.")
    if not find_spec("gradio"):
        raise UserError("The playground needs mmicl's extra [serve].")
    from mmicl_cli.web import playground

    playground.serve(mmicl.load(only_one([*filter(None, [run]), *(model or [])])), port)
