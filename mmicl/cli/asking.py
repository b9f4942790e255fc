"""`mmicl ask`: one prompt, or a few images to classify."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from mmicl.cli.options import Json, Model, only_one, show
from mmicl.episodes.replies import REPLY_TOKENS
from mmicl.io.errors import UserError
from mmicl.io.images.decoding import IMAGE_SUFFIXES, load_image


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
    temperature: Annotated[
        float | None, typer.Option(help="Above 0, tokens are drawn.  [default: 0]")
    ] = None,
    top_p: Annotated[
        float | None, typer.Option(help="Draw from the likeliest tokens with this probability.")
    ] = None,
    top_k: Annotated[int | None, typer.Option(help="Draw from so many of the likeliest.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes the draws repeat.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="A text that ends the reply.")] = None,
    schema: Annotated[
        str | None, typer.Option(help="A JSON Schema for the reply to follow: a file, or its text.")
    ] = None,
    precision: Annotated[str, typer.Option(help="auto, fp32, bf16, or int8 on a CPU.")] = "auto",
    as_json: Json = False,
) -> None:
    """Answer one prompt, or label a few images from examples."""
    from mmicl.api.ask import ask

    for part in filter(_is_folder, parts):
        raise UserError(
            f"{part} is a folder. Name its images, as in {Path(part) / '*'}, or label them with "
            "mmicl classify."
        )
    answer = ask(
        parts if examples else [Path(part) if _is_file(part) else part for part in parts],
        only_one(model),
        choices=choice or (),
        examples=examples,
        shots=shots,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        seed=seed,
        stop=stop or None,
        schema=schema,
        precision=precision,
    )
    reply: dict[str, Any] = {"answer": answer.value}
    if answer.cut:
        reply["cut"] = True
    show(answer, answer.images or answer.probabilities or reply, as_json)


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
