"""Converting others' checkpoints to exports."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmicl.api.arguments import PathLike, as_text, gather, workflow
from mmicl.api.freeing import freeing_models
from mmicl.api.shared.results import Stored
from mmicl.io.errors import note


@dataclass(frozen=True)
class Imported(Stored):
    path: Path

    def __str__(self) -> str:
        return f"Imported to {self.path}."


@workflow
@freeing_models
def import_model(
    source: PathLike,
    out: PathLike,
    *,
    tokenizer: PathLike | None = None,
    overrides: Sequence[str] = (),
    **settings: Any,
) -> Imported:
    """Convert an original MMICL, InstructBLIP or BLIP-2 checkpoint, as `mmicl import` does.

    `tokenizer` names the model whose tokenizer and image settings `source` lacks.
    """
    name, folder = as_text("source", source, "a folder or a hub name"), Path(as_text("out", out))
    lender = None if tokenizer is None else as_text("tokenizer", tokenizer, "a path or name")
    values = gather(overrides, settings)
    from mmicl.release import importing  # Mistakes were reported before torch loads.

    importing.import_model(name, folder, lender, values)
    note(str(result := Imported(folder)))
    return result
