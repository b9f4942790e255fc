"""Checking the arguments of a Python call, and turning its keywords into settings."""

import functools
import inspect
import json
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from difflib import get_close_matches
from numbers import Integral, Real
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from mmicl.io.config import merge, parse_overrides
from mmicl.io.errors import PATH_ERRORS, UserError, shorten
from mmicl.io.files import Folder
from mmicl.io.jsonfiles import parse_json, read_json

P = ParamSpec("P")
R = TypeVar("R")
PathLike = str | os.PathLike[str]
Settings = dict[str, Any]


def workflow(function: Callable[P, R]) -> Callable[P, R]:
    """Make a function raise `UserError` for a wrong call or path, as its command would."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise UserError(_wrong_call(function, error, kwargs)) from None
        try:
            return function(*args, **kwargs)
        except UserError as error:  # A notebook would bury the message under our frames.
            raise error.with_traceback(None) from None
        except PATH_ERRORS as error:
            raise UserError(str(error)) from None

    return checked


def _wrong_call(function: Callable[..., Any], error: TypeError, keywords: Iterable[str]) -> str:
    own = inspect.signature(function).parameters
    for word in (word for word in keywords if word not in own):
        for nearest in get_close_matches(word, own.keys() - set(keywords), n=1):
            return f"{function.__name__}: unknown keyword '{word}'. Did you mean '{nearest}'?"
    return f"{function.__name__}: {error}. It takes {', '.join(own)}."


def wrong_type(name: str, value: object, accepted: str) -> UserError:
    """The error that says what was given and what is accepted."""
    shown = f" {shorten(value, 40)}" if isinstance(value, str | bytes | Real) else ""
    given = "None" if value is None else f"{type(value).__name__}{shown}"
    if isinstance(value, list | tuple) and value:
        given += f" of {' and '.join(sorted({type(item).__name__ for item in value}))}"
    return UserError(f"{name} must be {accepted}, but got {given}.")


def as_text(name: str, value: object, accepted: str = "a path") -> str:
    """A name or a path as text."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text:
        raise wrong_type(name, value, accepted)
    return text


def as_integer(name: str, value: object, least: int | None = None) -> int:
    accepted = "a whole number" if least is None else f"a whole number of {least} or more"
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise wrong_type(name, value, accepted)
    if least is not None and int(value) < least:
        raise wrong_type(name, value, accepted)
    return int(value)


def as_number(name: str, value: object) -> float | None:
    """`None` stays, for an argument that was left out."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real):
        raise wrong_type(name, value, "a number")
    return float(value)


def as_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise wrong_type(name, value, "True or False")
    return value


def as_choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        *others, last = choices
        raise wrong_type(name, value, f"{', '.join(others)} or {last}")
    return value


def as_schema(value: object) -> Mapping[str, Any] | None:
    """A JSON Schema, from a mapping, its text or its file. `None` stays."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = parse_json(value, "schema")
    elif isinstance(value, str | os.PathLike):
        if not os.path.isfile(value):  # noqa: PTH113 - Path.is_file raises for a long name
            raise UserError(f"schema: {value} does not exist. Give a JSON Schema, or its file.")
        value = read_json(Path(value))
    if value is not None and not isinstance(value, Mapping):
        raise wrong_type("schema", value, "a JSON Schema: an object, its text or its file")
    return value


def as_paths(name: str, value: object, accepted: str) -> list[Path]:
    """From one path or a list of them."""
    listed = value if isinstance(value, list | tuple) else [value]
    return [Path(as_text(name, each, accepted)) for each in listed]


def as_location(url: str) -> Path | str:
    """How a result names its folder: a path, or else its URL."""
    folder = Folder(url)
    return Path(url) if folder.is_local and "://" not in url else folder.url


def as_words(overrides: object) -> list[str]:
    words = [overrides] if isinstance(overrides, str) else overrides
    if not isinstance(words, Sequence) or not all(isinstance(word, str) for word in words):
        raise wrong_type("overrides", overrides, "a list of key=value texts")
    return list(words)


def gather(overrides: Sequence[str], keywords: Mapping[str, Any]) -> Settings:
    """Nested settings, from `key=value` words and then from keywords, which may be dotted.

    Single values become text, as on a command line, so that both store the same settings.
    """
    values = parse_overrides(as_words(overrides))
    for key, given in keywords.items():
        value = _numbers_as_text(plain(key, given))
        for part in reversed(key.split(".")):
            value = {part: value}
        values = merge(values, value, once=True)
    return values


def plain(key: str, value: Any) -> Any:
    """A setting's value in JSON's types."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {str(name): plain(f"{key}.{name}", item) for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain(key, item) for item in value]
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return plain(key, value.tolist())
    if value is None or isinstance(value, str | int | float):
        return value
    raise wrong_type(key, value, "text, a number, a path, None, or a list or dict of these")


def _numbers_as_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _numbers_as_text(item) for key, item in value.items()}
    return json.dumps(value) if isinstance(value, int | float) else value


def words(settings: Mapping[str, Any], prefix: str = "") -> list[str]:
    """Settings as the `key=value` words of a command."""
    spelt = []
    for key, given in settings.items():
        value = plain(f"{prefix}{key}", given)
        if isinstance(value, dict):
            spelt += words(value, f"{prefix}{key}.")
        elif isinstance(value, list) and value and all(isinstance(item, int) for item in value):
            spelt.append(f"{prefix}{key}={','.join(map(str, value))}")
        else:
            spelt.append(f"{prefix}{key}={value if isinstance(value, str) else json.dumps(value)}")
    return spelt
