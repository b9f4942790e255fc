"""Teach vision-language models to learn from interleaved image-and-text examples."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mmicl.io.errors import UserError
from mmicl.io.version import __version__ as __version__
from mmicl.predictors.base import Predictor

__all__ = [
    "Predictor",
    "UserError",
    "ask",
    "audit",
    "audit_overview",
    "build",
    "cache",
    "classify",
    "compare",
    "doctor",
    "documents",
    "evaluate",
    "export",
    "export_data",
    "import_model",
    "inspect",
    "load",
    "predict",
    "report",
    "rules",
    "run",
    "scenes",
    "score",
    "serve",
    "tasks",
    "train",
    "validate_pid",
    "verify",
]

if TYPE_CHECKING:
    from mmicl.api.ask import ask
    from mmicl.api.audit import audit, audit_overview, validate_pid
    from mmicl.api.build import build
    from mmicl.api.cache import cache
    from mmicl.api.classify import classify
    from mmicl.api.compare import compare
    from mmicl.api.doctor import doctor
    from mmicl.api.evaluate import evaluate
    from mmicl.api.export import export
    from mmicl.api.export_data import export_data
    from mmicl.api.generate import documents, rules, scenes, tasks
    from mmicl.api.import_model import import_model
    from mmicl.api.inspect import inspect
    from mmicl.api.predict import predict
    from mmicl.api.score import score
    from mmicl.api.shared.load import load
    from mmicl.api.train import train
    from mmicl.api.verify import verify
    from mmicl.recipes.running import report, run
    from mmicl.serve.starting import serve
else:  # Hidden from a type checker, which would take any name for valid.
    _OTHER_MODULES = {
        "audit_overview": "api.audit",
        "validate_pid": "api.audit",
        "load": "api.shared.load",
        "documents": "api.generate",
        "rules": "api.generate",
        "scenes": "api.generate",
        "tasks": "api.generate",
        "report": "recipes.running",
        "run": "recipes.running",
        "serve": "serve.starting",
    }
    """The calls that are not in the module of their name in `api`."""

    def __getattr__(name: str) -> Any:
        """Each call is imported when it is first used, so that `import mmicl` is quick."""
        if name not in __all__:
            raise AttributeError(f"module 'mmicl' has no attribute '{name}'", name=name)
        module = _OTHER_MODULES.get(name, f"api.{name}")
        return getattr(import_module(f"mmicl.{module}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
