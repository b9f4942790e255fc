"""`mmicl ask`: one prompt, or a few images to classify."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer

import mmicl
from mmicl.cli.options import Json, Model, only_one
from mmicl.episodes.replies import REPLY_TOKENS, CutReply
from mmicl.io.errors import UserError, note
from mmicl.io.images.decoding import IMAGE_SUFFIXES, load_image
from mmicl.predictors.base import probabilities

Said = tuple[Any, list[str]]
"""An answer as JSON, and as lines of text."""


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
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, help=f"The reply's limit.  [default: {REPLY_TOKENS}]")
    ] = None,
    as_json: Json = False,
) -> None:
    """Answer one prompt, or classify images from a few labelled ones."""
    if examples and choice:
        raise UserError("With --examples their classes are the choices. Remove --choice.")
    if shots and not examples:
        raise UserError("--shots goes with --examples.")
    if max_new_tokens and (examples or choice):
        raise UserError("With --examples or --choice no reply is written. Remove --max-new-tokens.")
    for part in filter(_is_folder, parts):
        raise UserError(
            f"{part} is a folder. Name its images, as in {Path(part) / '*'}, or label them with "
            "mmicl classify."
        )
    prompt = [load_image(Path(part)) if examples or _is_file(part) else part for part in parts]
    if examples:
        record, lines = _classify(only_one(model), parts, examples, shots)
    elif choice:
        record, lines = _choose(only_one(model), prompt, list(dict.fromkeys(choice)))
    else:
        record, lines = _reply(only_one(model), prompt, max_new_tokens)
    print(json.dumps(record, indent=2) if as_json else "\n".join(lines))


def _is_folder(part: str) -> bool:
    """A word that is also the name of a folder without images is a word, and so is a full stop."""
    path = Path(part)
    if not part.strip("./") or not os.path.isdir(part):  # noqa: PTH112
        return False
    return "/" in part or any(each.suffix.lower() in IMAGE_SUFFIXES for each in path.rglob("*"))


def _is_file(part: str) -> bool:
    """Whether a part is meant as a file. One that is missing or no image is then refused."""
    path = Path(part)
    has_folder = "/" in part or "\\" in part
    if path.suffix.lower() in IMAGE_SUFFIXES and (has_folder or " " not in part):
        return True
    if not os.path.isfile(part):  # noqa: PTH113
        return False
    if path.suffix or has_folder:
        return True
    try:
        load_image(path)
    except UserError:
        return False
    return True


def _classify(model: str, names: list[str], examples: Path, shots: int | None) -> Said:
    from mmicl.classifier.core import Classifier
    from mmicl.classifier.examples import Examples, read_examples

    classes: dict[str, list[Any]] = {}
    for image, label in read_examples(examples):
        classes.setdefault(label, []).append(image)
    shown = [(image, label) for label, images in classes.items() for image in images[:shots]]
    checked = Examples.check(shown)
    note((classifier := Classifier(mmicl.load(model), checked)).describe())
    answers = [
        {"image": name, "label": each.label, "probabilities": each.probabilities}
        | {"confidence": each.confidence, "familiarity": each.familiarity}
        for name, each in zip(names, classifier.predict([*map(Path, names)]), strict=True)
    ]
    return answers, [f"{a['image']}\t{a['label']}\t{a['confidence']:.2f}" for a in answers]


def _choose(model: str, prompt: list[Any], choices: list[str]) -> Said:
    scores = mmicl.load(model).score([prompt], [choices])[0]
    shares = dict(zip(choices, probabilities(scores), strict=True))
    return shares, [f"{text}\t{share:.2f}" for text, share in shares.items()]


def _reply(model: str, prompt: list[Any], limit: int | None) -> Said:
    predictor = mmicl.load(model)
    limit = limit or max(REPLY_TOKENS, predictor.least_new_tokens)
    (reply,) = predictor.generate([prompt], max_new_tokens=limit)
    if not isinstance(reply, CutReply):
        return {"answer": reply}, [reply]
    note(f"The reply was cut at its limit of {limit:,} tokens. --max-new-tokens raises it.")
    return {"answer": reply, "cut": True}, [f"{reply} [cut at {limit:,} tokens]"]
