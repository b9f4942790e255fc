"""Teach vision-language models to learn from interleaved image-and-text examples."""

import sys
from pathlib import Path
from typing import Any

from mmicl.errors import UserError
from mmicl.moved import Forwarder
from mmicl.predictors.base import Predictor

__all__ = ["Predictor", "UserError", "load"]
__version__ = "0.1.0"

sys.meta_path.append(Forwarder())


def load(
    path: str | Path, *, device: str = "auto", precision: str = "auto", **settings: Any
) -> Predictor:
    """Load a run, a checkpoint, an export, a Hugging Face model, or the URL of an endpoint.

    `precision` is `fp32`, `bf16`, or `auto`: bf16 on a GPU that has it, and otherwise fp32.
    `settings` change the model's own, as in `max_tokens=1024`.
    """
    from mmicl.predictors.loading import load_predictor

    return load_predictor(str(path), device, precision, settings)
