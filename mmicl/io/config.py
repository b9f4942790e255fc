"""Typed settings: YAML files and presets, `extends`, and `key=value` overrides."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from mmicl.io.errors import UserError, shorten

MAX_CONFIG_BYTES = 1 << 20
MAX_CONFIG_VALUES = 20_000
MAX_CONFIG_DEPTH = 16
YAML_SUFFIXES = (".yaml", ".yml")
MODEL_ORIGINS = frozenset({"extends", "pretrained", "assemble"})
"""The keys that say which model is meant. The others change or add to one."""
_MAPPING = re.compile(r"""\{\s*["']?[\w.-]+["']?\s*:""")  # But not a template's `{question}:`.

_PACKAGE = Path(__file__).parents[1]
PRESETS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    names = sorted(known)
    nearest = difflib.get_close_matches(word, names, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Known: {', '.join(names)}."


class Section(BaseModel):
    """A group of settings, declared beside the code that uses it."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, values: Any) -> Any:
        values = cls.expand(values)
        if isinstance(values, dict):
            for key in values:
                if key not in cls.model_fields:
                    known = [*cls._homes(str(key))] or cls.model_fields
                    raise ValueError(f"unknown key '{key}'. {suggest(str(key), known)}")
        return values

    @classmethod
    def _homes(cls, key: str) -> Iterator[str]:
        """Where a section just below has this key."""
        for name, field in cls.model_fields.items():
            named = get_origin(field.annotation) is dict
            inner = get_args(field.annotation)[1] if named else field.annotation
            if key in getattr(inner, "model_fields", ()):
                yield f"{name}.NAME.{key}" if named else f"{name}.{key}"

    @classmethod
    def expand(cls, values: Any) -> Any:
        """Turn a short form of the section, such as a preset's name, into its keys."""
        return values


S = TypeVar("S", bound=Section)


def as_list(value: Any) -> Any:
    """Let a list setting be written as one value, or as `a,b,c`."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return [value] if isinstance(value, int | float) else value


def preset_names(kind: str) -> list[str]:
    return sorted(path.stem for path in (PRESETS / kind).glob("*.yaml"))


def find_config(source: str | Path, kind: str, beside: Path = Path()) -> Path:
    """A file of that name if there is one, and otherwise the preset of that name."""
    if (beside / source).is_file():
        return beside / source
    if str(source) in preset_names(kind):
        return PRESETS / kind / f"{source}.yaml"
    hint = suggest(str(source), preset_names(kind))
    raise UserError(f"'{source}' is neither a file nor one of the {kind} presets. {hint}")


class _Loader(yaml.SafeLoader):
    """Refuses a key that is given twice, where PyYAML would keep the last."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, lines = super().compose_mapping_node(anchor), dict[str, int]()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                line = key.start_mark.line + 1
                if key.value in lines:
                    places = f"lines {lines[key.value]} and {line}"
                    raise ValueError(
                        f"the key '{key.value}' is given twice, on {places}. Keep one."
                    )
                lines[key.value] = line
        return node


def parse_yaml(text: str | bytes, where: object) -> Any:
    try:
        value = yaml.load(text, _Loader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise UserError(f"{where} is not valid YAML: {' '.join(str(error).split())}") from None
    pending, seen = [(value, 0)], 0
    while pending:  # Aliases let a short file stand for a huge or endless value.
        item, depth = pending.pop()
        seen += 1
        if depth > MAX_CONFIG_DEPTH or seen > MAX_CONFIG_VALUES:
            limits = f"{MAX_CONFIG_DEPTH} levels or {MAX_CONFIG_VALUES} values"
            raise UserError(f"{where} has more than {limits}.")
        if isinstance(item, dict | list):
            pending += [(v, depth + 1) for v in (item.values() if isinstance(item, dict) else item)]
    return value


def read_yaml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise UserError(f"{path} is larger than the {MAX_CONFIG_BYTES} bytes a config may have.")
    values = parse_yaml(path.read_bytes(), path)
    if not isinstance(values, dict | None):
        raise UserError(f"{path} must hold `key: value` lines.")
    return values or {}


def merge(
    base: Mapping[str, Any], changes: Mapping[str, Any], *, once: bool = False
) -> dict[str, Any]:
    """Apply changes to nested settings. Changing a key under a preset's name extends the preset.

    With `once`, both are the user's own words, and a key that they give two values is refused.
    """
    if once:
        _refuse_repeats(base, changes)
    merged = dict(base)
    for key, value in changes.items():
        old = merged.get(key)
        if isinstance(value, dict) and isinstance(old, dict | str):
            value = merge({"extends": old} if isinstance(old, str) else old, value)
        elif isinstance(value, str) and isinstance(old, dict) and once:
            value = {"extends": value} | old
        elif isinstance(value, str) and isinstance(old, dict) and key == "model":
            value = value if MODEL_ORIGINS & old.keys() else {"extends": value} | old
        merged[key] = value
    return merged


def _refuse_repeats(base: Mapping[str, Any], changes: Mapping[str, Any], prefix: str = "") -> None:
    for key in (key for key in changes if key in base):
        old, new = base[key], changes[key]
        if isinstance(old, dict) or isinstance(new, dict):
            old, new = ({"extends": v} if isinstance(v, str) else v for v in (old, new))
        if isinstance(old, dict) and isinstance(new, dict):
            _refuse_repeats(old, new, f"{prefix}{key}.")
        elif old != new:
            raise UserError(
                f"{prefix}{key} is given twice: as {shorten(old)} and as {shorten(new)}. Keep one."
            )


def resolve(
    values: str | Path | Mapping[str, Any], kind: str, chain: tuple[Path, ...] = ()
) -> dict[str, Any]:
    """The keys of a file, a preset or a mapping, with whatever it `extends` merged in."""
    if isinstance(values, Mapping):
        own = dict(values)
        parent = own.pop("extends", None)
        return own if parent is None else merge(resolve(str(parent), kind, chain), own)
    path = find_config(values, kind, chain[-1].parent if chain else Path()).resolve()
    if path in chain:
        raise UserError(f"{path} extends itself.")
    return resolve(read_yaml(path), kind, (*chain, path))


def parse_overrides(overrides: Iterable[str] | Mapping[str, Any]) -> dict[str, Any]:
    """Nested settings from `a.b=value`. Values stay text until their field's type is known.

    Settings that are nested already stay as they are.
    """
    if isinstance(overrides, Mapping):
        return dict(overrides)
    values: dict[str, Any] = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not all(key.split(".")) or key.startswith("-"):
            raise UserError(f"Expected key=value, got {shorten(override)}.")
        structured = text == "null" or text.startswith("[") or _MAPPING.match(text)
        value: Any = parse_yaml(text, f"The value of {key}") if structured else text
        for part in reversed(key.split(".")):
            value = {part: value}
        values = merge(values, value, once=True)
    return values


def typed(value: Any) -> Any:
    """Another library's settings, whose types we do not know, with numbers and booleans read."""
    if isinstance(value, dict):
        return {key: typed(item) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    try:
        number = float(value)
    except ValueError:
        return yaml.SafeLoader.bool_values.get(value.lower(), value)
    return int(number) if number.is_integer() else number


def validate(section: type[S], values: Any, where: object = "settings") -> S:
    try:
        return section.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(str(part) for part in problem["loc"])
        cause = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "missing":
            cause = f"not set. Add {key}=…"
        elif problem["type"] != "value_error":
            cause += f", got {shorten(problem['input'])}"
        raise UserError(f"{where}: {key + ': ' if key else ''}{cause}") from None


def load_config(
    section: type[S],
    source: str | Path,
    kind: str,
    overrides: Iterable[str] = (),
    defaults: Mapping[str, Any] | None = None,
) -> S:
    values = merge({**(defaults or {}), **resolve(source, kind)}, parse_overrides(overrides))
    return validate(section, values, source)
