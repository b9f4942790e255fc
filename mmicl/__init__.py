"""Teach vision-language models to learn from interleaved image-and-text examples."""

from pathlib import Path

from mmicl.errors import UserError
from mmicl.predict import Predictor

__all__ = ["Predictor", "UserError", "load"]
__version__ = "0.1.0"


def load(path: str | Path, *, device: str = "auto", precision: str = "auto") -> Predictor:
    """Load a checkpoint, a run or a recipe's output folder.

    `precision` is `fp32`, `bf16`, or `auto`: bf16 on a GPU that has it, and otherwise fp32.
    """
    from mmicl.models.predictor import load_predictor  # Keeps torch out of `import mmicl`.

    return load_predictor(Path(path), device, precision)
