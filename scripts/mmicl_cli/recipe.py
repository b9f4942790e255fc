"""Recipes: the whole flow as a chain of the commands that a user would type.

Each command knows its own finished work, so a recipe needs no state of its own.
"""

import json
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import Field

from mmicl.config import Section, load_config, merge, parse_overrides, resolve, validate
from mmicl.errors import UserError, note
from mmicl.files import Folder, to_json
from mmicl.layouts.class_folders import MIN_CLASSES_TO_HOLD_OUT, read_class_folders
from mmicl.models.checkpoint import RECIPE_FORMAT, RECIPE_INFO
from mmicl.models.hub import fetch_bases
from mmicl.processes import run_child
from mmicl.training.config import TrainConfig
from mmicl_data.inputs import load_data_config
from mmicl_data.scenes import ScenesConfig
from mmicl_eval.benchmarks.fewshot import FewShot

KIND = "recipe"
Settings = dict[str, Any]


class Recipe(Section):
    """Each section holds `key=value` settings for one command."""

    data: str | None = None
    """A folder of class folders. Default: generated scenes."""
    seed: int = 0
    model: str | Settings = "small"
    ranks: int = Field(1, ge=1)
    folders: Settings = {}
    """How the folder is read, for building and evaluation alike: `class_split`, `on_error`."""
    scenes: Settings = {}
    captions: Settings = {}
    """The build for Stage I."""
    episodes: Settings = {}
    """The build for Stage II."""
    stage1: Settings = {}
    """`config` names the training config; the other keys change it."""
    stage2: Settings = {}
    evaluate: Settings = {}
    shapes: Settings = {}
    """Changes to `evaluate`, for the table of other ways and shots."""
    audits: Settings = {}
    """Changes to `evaluate`, for the demonstration and information audits."""
    with_scenes: Settings | None = None
    """Changes to this recipe when no data is given."""


def run_recipe(name: str, overrides: Sequence[str], out: Path | None) -> None:
    recipe = load_config(Recipe, name, "recipes", overrides)
    if not recipe.data and recipe.with_scenes:
        values = merge(
            merge(resolve(name, "recipes"), recipe.with_scenes), parse_overrides(overrides)
        )
        recipe = validate(Recipe, values, name)
    out = out or Path("runs", f"{Path(recipe.data or 'scenes').absolute().name}-seed{recipe.seed}")
    folder = Folder(out)
    folder.check_owner(KIND)
    recipe = _fit_to_data(recipe)
    _check(recipe)
    with folder.claim(KIND, {}):
        folder.write(
            RECIPE_INFO, to_json({"format": RECIPE_FORMAT, "version": 1, "model": "stage2"})
        )
        for command in commands(recipe, out):
            note(f"\n$ mmicl {shlex.join(command)}")
            status = run_child([sys.executable, "-m", "mmicl_cli", *command])
            # With very few pictures these two cannot answer. They have said why.
            if status and not (status == 2 and command[1] in ("demos", "pid")):
                raise SystemExit(status)


def commands(recipe: Recipe, out: Path) -> Iterator[list[str]]:
    data = str(Path(recipe.data).absolute() if recipe.data else out / "scenes")
    seed = {"seed": recipe.seed}
    if not recipe.data:
        yield ["scenes", "--out", data, *_words(seed | recipe.scenes)]
    for name, settings in (("captions", recipe.captions), ("episodes", recipe.episodes)):
        yield ["build", data, "--out", str(out / name), *_words(_build(recipe, settings))]
    yield ["inspect", str(out / "episodes"), "--html", str(out / "preview.html")]
    for name, settings, given in (
        ("stage1", recipe.stage1, {"data": out / "captions", "model": recipe.model}),
        ("stage2", recipe.stage2, {"data": out / "episodes", "init": out / "stage1"}),
    ):
        config, changes = _stage(name, settings)
        words = _words(given | {"out": out / name} | seed | changes)
        yield ["train", "--config", config, "--ranks", str(recipe.ranks), *words]
    for name, (stage, settings) in _evaluations(recipe).items():
        places = ["--model", str(out / stage), "--data", data, "--out", str(out / name)]
        words = ["audit", name[6:]] if name.startswith("audit-") else ["eval"]
        yield [*words, "fewshot", *places, *_words(settings | {"answers": out / "answers"})]
    yield ["report", str(out)]


def _build(recipe: Recipe, settings: Settings) -> Settings:
    return {"kind": "class_folders", "seed": recipe.seed} | recipe.folders | settings


def _stage(name: str, settings: Settings) -> tuple[str, Settings]:
    return str(settings.get("config", name)), {k: v for k, v in settings.items() if k != "config"}


def _evaluations(recipe: Recipe) -> dict[str, tuple[str, Settings]]:
    settings = {"seed": recipe.seed} | recipe.folders | recipe.evaluate
    return {
        "eval": ("stage2", settings),
        "eval-stage1": ("stage1", settings),
        "eval-shapes": ("stage2", settings | recipe.shapes),
        "audit-shuffle": ("stage2", settings),
        "audit-demos": ("stage2", settings | recipe.audits),
        "audit-pid": ("stage2", settings | recipe.audits),
    }


def _words(settings: Mapping[str, Any], prefix: str = "") -> list[str]:
    words = []
    for key, value in settings.items():
        if isinstance(value, dict):
            words += _words(value, f"{prefix}{key}.")
        elif isinstance(value, list) and value and all(isinstance(item, int) for item in value):
            words.append(f"{prefix}{key}={','.join(map(str, value))}")
        else:
            words.append(
                f"{prefix}{key}={value if isinstance(value, str | Path) else json.dumps(value)}"
            )
    return words


def _fit_to_data(recipe: Recipe) -> Recipe:
    """Refuse a folder that is too small, and ask for no more shots than its classes allow."""
    if recipe.data:
        sizes = {name: len(paths) for name, paths in read_class_folders(Path(recipe.data)).items()}
    else:
        scenes = validate(ScenesConfig, recipe.scenes, "scenes")
        sizes = {str(number): scenes.pictures for number in range(scenes.classes)}
    if len(sizes) < MIN_CLASSES_TO_HOLD_OUT:
        raise UserError(
            f"{recipe.data or 'scenes'} has {len(sizes)} classes. At least "
            f"{MIN_CLASSES_TO_HOLD_OUT} are needed: two to train on, and two to hold out."
        )
    smallest, size = min(sizes.items(), key=lambda item: item[1])
    if size < 2 and recipe.folders.get("on_error") != "skip":
        raise UserError(
            f"The class '{smallest}' has 1 picture, and needs 2: a demonstration and a query. "
            "Add some, or set folders.on_error=skip to leave it out."
        )
    most, changes = max(size - 1, 1), {}
    for key in ("episodes", "shapes"):
        settings = getattr(recipe, key)
        shots = validate(FewShot, {"data": "", "shots": settings.get("shots", 1)}, key).shots
        if max(shots) > most:
            note(
                f"The class '{smallest}' has only {size} pictures: lowering {key}.shots to {most}."
            )
            changes[key] = settings | {"shots": [min(count, most) for count in shots]}
    return recipe.model_copy(update=changes)


def _check(recipe: Recipe) -> None:
    """Find every mistake in the settings, and download the models, before any long work."""
    for settings in (recipe.captions, recipe.episodes):
        load_data_config(".", _words(_build(recipe, settings)))
    for _, settings in _evaluations(recipe).values():
        validate(FewShot, parse_overrides(_words(settings)) | {"data": ""}, "evaluate")
    for name, settings in (("stage1", recipe.stage1), ("stage2", recipe.stage2)):
        config, changes = _stage(name, settings)
        given = parse_overrides(_words({"data": "data", "out": "out", "model": recipe.model}))
        values = merge(merge(resolve(config, "train"), given), parse_overrides(_words(changes)))
        model = validate(TrainConfig, values, name).model
    fetch_bases(model)
