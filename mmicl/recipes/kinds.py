"""The kinds of recipe, by the name that a recipe's key `kind` gives."""

from collections.abc import Mapping
from typing import Any

from mmicl.io.config import suggest
from mmicl.io.errors import UserError
from mmicl.outputs import migrations
from mmicl.recipes.adapt.recipe import Adapt
from mmicl.recipes.base import Recipe
from mmicl.recipes.quickstart import Quickstart
from mmicl.recipes.study import Study
from mmicl.recipes.teach import Teach

KINDS: dict[str, type[Recipe]] = {
    "adapt": Adapt,
    "quickstart": Quickstart,
    "study": Study,
    "teach": Teach,
}


def kind_of(values: Mapping[str, Any], where: object) -> str:
    """The kind of a recipe or of its folder's record."""
    kind = migrations.recipe_kind(values)
    if kind not in KINDS:
        raise UserError(f"{where}: unknown kind '{kind}'. {suggest(kind, KINDS)}")
    return kind
