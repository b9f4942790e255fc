"""Running a recipe's steps in turn, and reporting on them."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmicl.config import resolve
from mmicl.errors import note
from mmicl.io.files import Folder, to_json
from mmicl.models.checkpoint import RECIPE_FORMAT, RECIPE_INFO, read_recipe
from mmicl.models.hub import fetch_bases
from mmicl_workflows.arguments import PathLike, Settings, as_text, gather, workflow
from mmicl_workflows.recipes.base import Recipe
from mmicl_workflows.recipes.kinds import KINDS, kind_of
from mmicl_workflows.results import RecipeRun

KIND = "recipe"


@workflow
def run(
    recipe: PathLike, out: PathLike | None = None, *, overrides: Sequence[str] = (), **settings: Any
) -> RecipeRun:
    """Run a recipe, or carry on with it, as `mmicl run` does. Finished steps are skipped."""
    kind, chosen, path = _load(recipe, gather(overrides, settings), out)
    chosen.check_data()
    trainings = chosen.check(path).values()
    for model in {each.model.model_dump_json(): each.model for each in trainings}.values():
        fetch_bases(model)
    with (folder := Folder(path)).claim(KIND, {}):
        head = {"format": RECIPE_FORMAT, "version": 1, "kind": kind}
        folder.write(RECIPE_INFO, to_json(head | chosen.record()))
        for step in chosen.steps(path):
            if step.command:
                note(f"\n$ mmicl {shlex.join(step.command)}")
            step.run()
        note(f"\n$ mmicl {shlex.join(['report', str(path)])}")
        return report(path)


def report(out: Path) -> RecipeRun:
    """Write the summary and `report.html` from a recipe's finished steps."""
    return RecipeRun(out, KINDS[kind_of(read_recipe(out), out / RECIPE_INFO)].report(out))


def describe(name: str, overrides: Sequence[str], out: Path | None) -> str:
    """A dry run: the commands, and what each training needs."""
    _, recipe, out = _load(name, gather(overrides, {}), out)
    trainings = recipe.check(out)
    commands = [*(step.command for step in recipe.steps(out)), ["report", str(out)]]
    lines = [f"mmicl {shlex.join(command)}" for command in commands if command]

    from mmicl.training.dry_run import describe_job, job_text

    lines += [f"\n{key}: {job_text(describe_job(t, recipe.ranks))}" for key, t in trainings.items()]
    return "\n".join(lines)


def _load(given: PathLike, changes: Settings, out: PathLike | None) -> tuple[str, Recipe, Path]:
    name = as_text("recipe", given, "a preset's name or a YAML file")
    kind = kind_of(values := resolve(name, "recipes"), name)
    values.pop("kind", None)
    recipe = KINDS[kind].load(name, values, changes)
    usual = Path("runs", f"{recipe.title(name)}-seed{recipe.seed}")
    Folder(path := usual if out is None else Path(as_text("out", out))).check_owner(KIND)
    return kind, recipe, path
