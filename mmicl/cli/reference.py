"""The page of `mmicl settings`, made from the classes that check the settings."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, get_args, get_origin

from pydantic.fields import FieldInfo
from pydantic_core import PydanticUndefined

from mmicl.api.classify import Classifying
from mmicl.api.predict import Predicting
from mmicl.api.shared.prompts import PromptSettings
from mmicl.io.config import Section
from mmicl.layouts import BUILT_IN as LAYOUTS
from mmicl.layouts import Layout
from mmicl.predictors.endpoint import EndpointConfig
from mmicl.predictors.loading import Trust
from mmicl.recipes.base import Recipe
from mmicl.recipes.kinds import KINDS
from mmicl.training.config import TrainConfig
from mmicl_data.build.config import DataConfig, SourceConfig
from mmicl_data.generators.documents.writing import DocumentsConfig
from mmicl_data.generators.rules.writing import RulesConfig
from mmicl_data.generators.scenes import ScenesConfig
from mmicl_data.generators.writing import TasksConfig
from mmicl_eval.benchmarks import BUILT_IN as BENCHMARKS
from mmicl_eval.benchmarks.base import Benchmark
from mmicl_eval.benchmarks.published import Published

_INTRODUCTION = (
    "Give any as `key=value`. Recipes, builds, training and suites also take them in a YAML "
    "file. `mmicl settings` writes this page."
)
_OF_SOURCES = ("sources", "exclude")
"""Their sections have a table of their own."""
_DEFAULT_IN_WORDS = re.compile(r" ?Default: .*?\.(?= [A-Z]|$)")


def reference() -> str:
    lines = ["# Settings", "", _INTRODUCTION]
    for title, rows in _tables().items():
        lines += ["", f"## {title}", "", "| Key | Default | Meaning |", "|---|---|---|", *rows]
    return "\n".join(lines)


def _tables() -> dict[str, list[str]]:
    recipes = {
        f"A recipe with `kind: {name}`": _rows(kind, listed=Recipe) for name, kind in KINDS.items()
    }
    *others, last = (name for name, kind in BENCHMARKS.items() if not issubclass(kind, Published))
    return {
        "mmicl run": _rows(Recipe),
        **recipes,
        "mmicl build": _rows(DataConfig),
        "Each source": _rows(SourceConfig) + _rows(Layout),
        "Some layouts": _rows_with_owners(LAYOUTS, Layout),
        "mmicl inspect --model": _rows(PromptSettings),
        "mmicl train": _rows(TrainConfig),
        "mmicl eval, score and audit": _rows(Benchmark),
        f"Benchmarks other than {', '.join(others)} and {last}": _rows(Published, listed=Benchmark),
        "Some benchmarks": _rows_with_owners(BENCHMARKS, Published, Benchmark),
        "Evaluating a Hugging Face model": _rows(Trust, "model."),
        "An endpoint": _rows(EndpointConfig, "model."),
        "mmicl predict": _rows(Predicting),
        "mmicl classify and serve": _rows(Classifying),
        "mmicl scenes": _rows(ScenesConfig),
        "mmicl tasks": _rows(TasksConfig),
        "mmicl rules": _rows(RulesConfig),
        "mmicl documents": _rows(DocumentsConfig),
    }


def _rows_with_owners(kinds: Mapping[str, type[Section]], *listed: type[Section]) -> list[str]:
    """What the kinds add to the first `listed` class that they extend. Equal rows are merged."""
    owners: dict[str, list[str]] = {}
    for name, kind in kinds.items():
        parent = next(each for each in listed if issubclass(kind, each))
        for row in _rows(kind, listed=parent):
            owners.setdefault(row, []).append(name)
    return [f"{row.removesuffix('|')}({', '.join(names)}) |" for row, names in owners.items()]


def _rows(section: type[Section], prefix: str = "", listed: type[Section] = Section) -> list[str]:
    """A row for each setting, but for those that the table of `listed` has in the same words."""
    shown = set(_all_rows(listed, prefix))
    return [row for row in _all_rows(section, prefix) if row not in shown]


def _all_rows(section: type[Section], prefix: str, defaults: Any = None) -> Iterator[str]:
    """`defaults` is the section as the one that holds it fills it in, if that does."""
    for name, field in section.model_fields.items():
        default = getattr(defaults, name) if isinstance(defaults, section) else field.default
        inner = next(_sections(field.annotation), None)
        if inner and not get_origin(field.annotation):
            if not getattr(inner, "__abstractmethods__", None):
                yield from _all_rows(inner, f"{prefix}{name}.", default)
            continue
        written = "required" if default is PydanticUndefined else f"`{json.dumps(default)}`"
        yield f"| `{prefix}{name}` | {written} | {_meaning(section, name, default)} |"
        if inner and name not in _OF_SOURCES:
            key = "NAME." if get_origin(field.annotation) is dict else ""
            yield from _all_rows(inner, f"{prefix}{name}.{key}")


def _sections(annotation: Any) -> Iterator[type[Section]]:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        yield annotation
    for inner in get_args(annotation):
        yield from _sections(inner)


def _meaning(section: type[Section], name: str, default: Any) -> str:
    """A section that only changes a default keeps its parent's words, but for that default."""
    declared = (getattr(parent, "model_fields", {}).get(name) for parent in section.__mro__)
    described: FieldInfo | None = next((f for f in declared if f and f.description), None)
    text = " ".join((described.description or "").split()) if described else ""
    if described and described.default != default:
        text = _DEFAULT_IN_WORDS.sub("", text)
    annotation = section.model_fields[name].annotation
    choices = ", ".join(f"`{word}`" for word in get_args(annotation) if isinstance(word, str))
    return f"{choices}. {text}".strip() if choices else text
