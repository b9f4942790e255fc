"""Arguments that several commands share."""

import json
from typing import Annotated

import typer

from mmicl.io.errors import UserError

Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", show_default=False)
]
Seed = Annotated[int | None, typer.Option(help="Short for seed=N.  [default: 0]")]
MODEL_HELP = "A run, an export, a Hugging Face model, or an OpenAI-compatible endpoint's URL."


def only_one(models: list[str] | None) -> str:
    """The one `--model`. Left to itself, the parser would keep the last in silence."""
    if models and len(models) > 1:
        raise UserError(
            f"--model is given {len(models)} times ({', '.join(models)}), and this command takes "
            "one. Run it for each; mmicl compare puts evaluations side by side."
        )
    return models[0] if models else ""


Model = Annotated[list[str], typer.Option(help=MODEL_HELP)]
OptionalModel = Annotated[list[str] | None, typer.Option(help=MODEL_HELP)]
Json = Annotated[bool, typer.Option("--json", help="Print JSON alone on standard output.")]


def show(result: object, record: object, as_json: bool) -> None:
    """Print a result as text, or its `record` as JSON."""
    print(json.dumps(record, indent=2) if as_json else result)


def settings(overrides: list[str] | None, **options: object) -> list[str]:
    """Options are short forms of settings."""
    given = [f"{key}={value}" for key, value in options.items() if value is not None]
    return [*(overrides or []), *given]
