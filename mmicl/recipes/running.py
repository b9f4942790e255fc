"""Running a recipe's steps in turn, and reporting on them."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmicl.api.arguments import PathLike, Settings, as_text, gather, workflow
from mmicl.api.shared.results import RecipeRun
from mmicl.io.config import resolve
from mmicl.io.errors import UserError, note
from mmicl.io.files import to_json
from mmicl.models.checkpoint import RECIPE_FORMAT, RECIPE_INFO, read_recipe
from mmicl.models.hub import fetch_bases
from mmicl.outputs.owning import OutputFolder
from mmicl.recipes.base import Recipe
from mmicl.recipes.kinds import KINDS, kind_of

KIND = "recipe"


@workflow
def run(
    recipe: PathLike, out: PathLike | None = None, *, overrides: Sequence[str] = (), **settings: Any
) -> RecipeRun:
    """Run a recipe, or carry on with it, as `mmicl run` does. Finished steps are skipped."""
    kind, chosen, path = _load(recipe, gather(overrides, settings), out)
    OutputFolder(path).check_owner(KIND)
    chosen.check_data()
    trainings = chosen.check(path).values()
    planned = list(chosen.steps(path))
    for model in {each.model.model_dump_json(): each.model for each in trainings}.values():
        fetch_bases(model)
    with OutputFolder(path).claim(KIND, {}):
        _write_record(kind, chosen, path)
        for step in planned:
            note(f"\n$ {step}")
            step.run()
        note(f"\n$ mmicl {shlex.join(['report', str(path)])}")
        return report(path)


@workflow
def report(
    folder: PathLike,
    recipe: PathLike | None = None,
    *,
    overrides: Sequence[str] = (),
    **settings: Any,
) -> RecipeRun:
    """Write the summary and `report.html` from a recipe's finished steps, as `mmicl report` does.

    Steps that were run by hand left no record of their `recipe`, so give it, with its settings.
    """
    out, changes = Path(as_text("folder", folder)), gather(overrides, settings)
    if changes and recipe is None:
        raise UserError("Settings go with the recipe that they change. Name it too.")
    if recipe is not None and not (out / RECIPE_INFO).exists():
        kind, chosen, _ = _load(recipe, changes, out)
        if not (model := out / chosen.record()["model"]).is_dir():
            raise UserError(f"{model} is missing. Run the recipe's steps first.")
        _write_record(kind, chosen, out)
    return RecipeRun(out, KINDS[kind_of(read_recipe(out), out / RECIPE_INFO)].report(out))


def describe(
    name: str, overrides: Sequence[str], out: Path | None, gpu_gb: float | None = None
) -> str:
    """A dry run: the commands, and what each training needs, here or on GPUs of `gpu_gb`."""
    _, recipe, out = _load(name, gather(overrides, {}), out)
    OutputFolder(out).check_owner(KIND)
    trainings = recipe.check(out)
    lines = [str(step) for step in recipe.steps(out)]
    lines.append(f"mmicl {shlex.join(['report', str(out), name, *overrides])}")

    from mmicl.training.dry_run import describe_job, job_text
    from mmicl.training.ranks.launch import usual_ranks

    ranks = recipe.ranks or usual_ranks()
    for key, training in trainings.items():
        lines.append(f"\n{key}: {job_text(describe_job(training, ranks, gpu_gb))}")
    return "\n".join(lines)


def _write_record(kind: str, recipe: Recipe, out: Path) -> None:
    head = {"format": RECIPE_FORMAT, "version": 1, "kind": kind}
    OutputFolder(out).publish(RECIPE_INFO, to_json(head | recipe.record()))


def _load(given: PathLike, changes: Settings, out: PathLike | None) -> tuple[str, Recipe, Path]:
    name = as_text("recipe", given, "a preset's name or a YAML file")
    kind = kind_of(values := resolve(name, "recipes"), name)
    values.pop("kind", None)
    recipe = KINDS[kind].load(name, values, changes)
    usual = Path("runs", f"{recipe.title(name)}-seed{recipe.seed}")
    return kind, recipe, usual if out is None else Path(as_text("out", out))
