"""The user's own code, named in a config as `module:name`. A name in stored data is never run."""

import pkgutil
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator

from mmicl.io.errors import TrainingError, UserError


class HookError(TrainingError):
    """An error in the user's own code. Its message holds the traceback."""


def _check_spelling(spec: str) -> str:
    module, colon, name = spec.partition(":")
    if not colon or not all(part.isidentifier() for part in f"{module}.{name}".split(".")):
        raise ValueError(f"expected module:name, such as my_code:my_function, but got '{spec}'")
    return spec


HookName = Annotated[str, AfterValidator(_check_spelling)]
"""The type of a setting that names a hook."""


def load_hook(setting: str, spec: str) -> Any:
    """The callable that `spec` names. Its module is installed, or lies in the working folder."""
    if (folder := str(Path.cwd())) not in sys.path:
        sys.path.append(folder)
    module, _, name = spec.partition(":")
    with running_hook(setting, spec):
        try:
            loaded = pkgutil.resolve_name(f"{module}:")
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):  # One of its own imports failed.
                raise
            loaded = None
    if loaded is None:
        raise UserError(f"{setting}={spec}: no module '{module}' is installed or in {folder}.")
    try:
        hook = pkgutil.resolve_name(spec)
    except AttributeError:
        raise UserError(f"{setting}={spec}: {loaded.__file__} has no '{name}'.") from None
    if not callable(hook):
        raise UserError(f"{setting}={spec}: '{name}' is neither a function nor a class.")
    return hook


@contextmanager
def running_hook(setting: str, spec: str) -> Iterator[None]:
    """An error within this is reported as the hook's, with its traceback."""
    try:
        yield
    except Exception as error:
        if type(error).__name__ == "OutOfMemoryError":  # torch's, which has a remedy of its own.
            raise
        trace = "".join(traceback.format_exception(error)).rstrip()
        raise HookError(f"{setting}={spec} raised an error:\n{trace}") from error
