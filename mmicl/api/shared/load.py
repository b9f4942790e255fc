"""Loading a model."""

from pathlib import Path
from typing import Any

from mmicl.predictors import loading
from mmicl.predictors.base import Predictor


def load(
    path: str | Path, *, device: str = "auto", precision: str = "auto", **settings: Any
) -> Predictor:
    """Load a run, a checkpoint, an export, a Hugging Face model, or the URL of an endpoint.

    `precision` is `fp32`, `bf16`, or `auto`: bf16 on a GPU that has it, and otherwise fp32.
    `settings` change the model's own, as in `max_tokens=1024`.
    """
    return loading.load_predictor(str(path), device, precision, settings)
