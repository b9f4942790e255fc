"""The model of an evaluation or an audit: finding it, loading it late, and freeing it."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import mmicl
from mmicl.errors import UserError, note
from mmicl.identity import of_settings
from mmicl.models.checkpoint import read_info
from mmicl.predictors.base import Predictor
from mmicl.predictors.loading import check_local
from mmicl_eval.asking import has_only_flat_answers
from mmicl_eval.runner import Loader
from mmicl_workflows.arguments import PathLike, as_text

Model = PathLike | Predictor


def find_model(
    model: Model, values: Mapping[str, Any], out: Path | None = None
) -> tuple[Loader, str]:
    """A function that loads the model, and the digest of its weights if it is a checkpoint."""
    if isinstance(model, Predictor):
        for key in sorted(values.keys() & {"model", "device", "precision"}):
            raise UserError(f"The model is loaded already, so give its {key} to mmicl.load.")
        return lambda: model, ""
    name = as_text("model", model, "a path, a name, a URL, or a model from mmicl.load")
    checkpoint = check_local(name)
    hardware = {key: values[key] for key in ("device", "precision") if key in values}
    changes = values.get("model", {})
    if not isinstance(changes, dict):
        raise UserError("Name the model with --model, and change its settings with model.KEY=…")
    weights = of_settings(read_info(checkpoint)) if checkpoint else ""
    load = partial(mmicl.load, name, **hardware, **changes)

    def load_as_before() -> Predictor:
        """A folder that was begun in the `mic` format is finished in it."""
        if not (predictor := load()).format.turns or predictor.trained_weights:
            return predictor
        del predictor
        note(
            f"{out} holds answers in the mic format, so this run uses it too. For the model's own "
            "format, which usually scores higher, choose a new folder."
        )
        return load(format="mic")

    begun_flat = "format" not in changes and out and has_only_flat_answers(out)
    return load_as_before if begun_flat else load, weights


@contextmanager
def freeing_models() -> Iterator[None]:
    """Afterwards, return the memory of the models that the block loaded and dropped."""
    try:
        yield
    finally:
        if "torch" in sys.modules:
            import torch

            from mmicl.models.memory import give_back

            give_back()
            torch.cuda.empty_cache()
