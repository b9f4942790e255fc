"""The commands that release a model and try it."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

import mmicl
from mmicl.config import parse_overrides
from mmicl.errors import UserError, note
from mmicl_cli.options import Json, Model, Overrides, only_one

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


def ask(
    parts: Annotated[list[str], typer.Argument(help="Texts and image files, in order.")],
    model: Model,
    examples: Annotated[
        Path | None, typer.Option(help="Class folders or a table: then each image is classified.")
    ] = None,
    shots: Annotated[
        int | None, typer.Option(min=1, help="Examples taken from each class.  [default: all]")
    ] = None,
    choice: Annotated[list[str] | None, typer.Option(help="A candidate answer to score.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 32,
    as_json: Json = False,
) -> None:
    """Answer one prompt, or classify images from a few labelled ones."""
    from mmicl.classifier.core import Classifier
    from mmicl.classifier.examples import Examples, read_examples
    from mmicl.io.images import IMAGE_SUFFIXES, load_image
    from mmicl.predictors.base import probabilities

    def is_image_part(part: str) -> bool:
        named = Path(part).suffix.lower() in IMAGE_SUFFIXES
        like_a_path = " " not in part or "/" in part or "\\" in part
        return bool(examples) or (named and (like_a_path or Path(part[:255]).is_file()))

    if examples and choice:
        raise UserError("With --examples their classes are the choices. Remove --choice.")
    prompt = [load_image(Path(part)) if is_image_part(part) else part for part in parts]
    classes: dict[str, list[Any]] = {}
    for image, label in read_examples(examples) if examples else ():
        classes.setdefault(label, []).append(image)
    shown = [(image, name) for name, images in classes.items() for image in images[:shots]]
    checked = Examples.check(shown) if shown else None
    predictor = mmicl.load(only_one(model))
    found: Any
    if checked:
        note((classifier := Classifier(predictor, checked)).describe())
        found = [
            {"image": part, "label": each.label, "probabilities": each.probabilities}
            | {"confidence": each.confidence, "familiarity": each.familiarity}
            for part, each in zip(parts, classifier.predict([*map(Path, parts)]), strict=True)
        ]
        lines = [f"{f['image']}\t{f['label']}\t{f['confidence']:.2f}" for f in found]
    elif choice:
        found = dict(
            zip(choice, probabilities(predictor.score([prompt], [choice])[0]), strict=True)
        )
        lines = [f"{text}\t{share:.2f}" for text, share in found.items()]
    else:
        lines = predictor.generate([prompt], max_new_tokens=max_new_tokens)
        found = {"answer": lines[0]}
    print(json.dumps(found, indent=2) if as_json else "\n".join(lines))
