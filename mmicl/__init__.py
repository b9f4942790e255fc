"""Teach vision-language models to learn from interleaved image-and-text examples."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mmicl.io.errors import UserError
from mmicl.io.version import __version__ as __version__
from mmicl.predictors.base import Predictor

if TYPE_CHECKING:
    from mmicl.api.audit import audit
    from mmicl.api.build import build
    from mmicl.api.classify import classify
    from mmicl.api.evaluate import evaluate
    from mmicl.api.export import export
    from mmicl.api.load import load
    from mmicl.api.train import train
    from mmicl.recipes.running import run

__all__ = [
    "Predictor",
    "UserError",
    "audit",
    "build",
    "classify",
    "evaluate",
    "export",
    "load",
    "run",
    "train",
]


# The workflows stand above this package, so each is imported when it is first used.
_WORKFLOWS = {
    n: f"api.{n}" for n in ("audit", "build", "classify", "evaluate", "export", "load", "train")
}
_WORKFLOWS["run"] = "recipes.running"

if not TYPE_CHECKING:  # A type checker would take any name for valid.

    def __getattr__(name: str) -> Any:
        if name not in _WORKFLOWS:
            raise AttributeError(f"module 'mmicl' has no attribute '{name}'", name=name)
        return getattr(import_module(f"mmicl.{_WORKFLOWS[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
