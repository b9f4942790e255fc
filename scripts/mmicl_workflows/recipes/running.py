"""Running a recipe's commands in turn."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from mmicl.config import merge, parse_overrides, resolve, validate
from mmicl.errors import note
from mmicl.io.files import Folder, to_json
from mmicl.io.processes import run_child
from mmicl.io.results import RESULTS
from mmicl.models.checkpoint import RECIPE_FORMAT, RECIPE_INFO
from mmicl.models.hub import fetch_bases
from mmicl_workflows.recipes.base import Recipe
from mmicl_workflows.recipes.quickstart import load_quickstart
from mmicl_workflows.recipes.study import Study

KIND = "recipe"


def run_recipe(name: str, overrides: Sequence[str], out: Path | None, *, dry_run: bool) -> None:
    values, changes = resolve(name, "recipes"), parse_overrides(overrides)
    recipe: Recipe
    if "arms" in values:
        recipe, title = validate(Study, merge(values, changes), name), Path(name).stem
    else:
        recipe = load_quickstart(name, values, changes)
        title = Path(recipe.data or "scenes").absolute().name
    folder = Folder(out := out or Path("runs", f"{title}-seed{recipe.seed}"))
    folder.check_owner(KIND)
    if dry_run:
        _describe(recipe, out)
        return
    recipe.check_data()
    for model in {t.model.model_dump_json(): t.model for t in recipe.check(out).values()}.values():
        fetch_bases(model)
    with folder.claim(KIND, {}):
        folder.write(
            RECIPE_INFO, to_json({"format": RECIPE_FORMAT, "version": 1} | recipe.record())
        )
        for command in recipe.commands(out):
            note(f"\n$ mmicl {shlex.join(command)}")
            status = run_child([sys.executable, "-m", "mmicl_cli", *command])
            # With very few pictures these two cannot answer. They have said why.
            excused = status == 2 and command[1] in ("demos", "pid")
            if status and not (excused and not (out / f"audit-{command[1]}" / RESULTS).exists()):
                raise SystemExit(status)


def _describe(recipe: Recipe, out: Path) -> None:
    trainings = recipe.check(out)
    for command in recipe.commands(out):
        print(f"mmicl {shlex.join(command)}")

    from mmicl.training.dry_run import describe_job, job_text

    for name, training in trainings.items():
        print(f"\n{name}: {job_text(describe_job(training, recipe.ranks))}")
