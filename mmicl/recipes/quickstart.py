"""From class folders to a model that learns new classes from its context, with the proof."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from mmicl.api.arguments import Settings, words
from mmicl.io.config import merge, parse_overrides, validate
from mmicl.io.errors import UserError, note
from mmicl.io.images.bank import ImageBank
from mmicl.layouts.folders.class_folders import MIN_CLASSES_TO_HOLD_OUT, read_class_folders
from mmicl.layouts.splits import ClassSplit
from mmicl.recipes import steps
from mmicl.recipes.base import TwoStages, as_class_folders
from mmicl.recipes.steps import Step
from mmicl.recipes.summary import summarise
from mmicl.training.config import TrainConfig
from mmicl_data.build.inputs import load_data_config
from mmicl_data.generators.scenes import ScenesConfig
from mmicl_eval.benchmarks.fewshot import FewShot


class Quickstart(TwoStages):
    stage1: Settings = {}
    folders: Settings = {}
    """How the folder is read, for building and evaluation alike: `class_split`, `on_error`."""
    scenes: Settings = {}
    """For the scenes that are generated when no `data` is given."""
    shapes: Settings = {}
    """Changes to `evaluate`, for the table of other ways and shots."""
    audits: Settings = {}
    """Changes to `evaluate`, for the demonstration and information audits."""
    with_scenes: Settings | None = None
    """Changes to this recipe when no data is given."""

    @classmethod
    def load(cls, name: str, values: Settings, changes: Settings) -> Self:
        recipe = validate(cls, merge(values, changes), name)
        if recipe.data:
            for key in (key for key in ("scenes", "with_scenes") if changes.get(key)):
                raise UserError(f"With --data no scenes are generated. Leave out {key}.")
        elif recipe.with_scenes:
            recipe = validate(cls, merge(merge(values, recipe.with_scenes), changes), name)
        recipe = recipe.model_copy(update=_fit_to_data(recipe, changes))
        recipe._refuse_lowered_ways(changes)
        return recipe

    def _refuse_lowered_ways(self, asked: Settings) -> None:
        """The recipe's own ways are lowered to the classes that there are, but not the user's."""
        sections = {"evaluate": "eval", "shapes": "eval-shapes", "audits": "audit-demos"}
        for key, name in sections.items():
            if self.data and "ways" in (asked.get(key) or {}):
                values = parse_overrides(words(self._evaluations()[name][1])) | {"data": self.data}
                benchmark = validate(FewShot, values, key)
                drawn = max(trial.setting["ways"] for trial in benchmark.trials(ImageBank()))
                if drawn < max(benchmark.ways):
                    raise UserError(
                        f"{self.data} has only {drawn} classes to test on. Add classes, or set "
                        f"{key}.ways={drawn}."
                    )

    def title(self, name: str) -> str:
        return Path(self.data or "scenes").absolute().name

    @classmethod
    def report(cls, out: Path) -> str:
        return summarise(out)

    def record(self) -> Settings:
        return {"model": "stage2", "results": ["eval", "audit-shuffle", "audit-demos", "audit-pid"]}

    def steps(self, out: Path) -> Iterator[Step]:
        data = Path(self.data).absolute() if self.data else out / "scenes"
        if not self.data:
            yield steps.scenes(data, {"seed": self.seed} | self.scenes)
        for name, settings in (("captions", self.captions), ("episodes", self.episodes)):
            yield steps.build(data, out / name, self._build(settings))
        yield steps.preview(out / "episodes", out / "preview.html")
        first, second = out / "stage1", out / "stage2"
        given = {"data": out / "captions", "out": first}
        yield self.train("stage1", self.stage1, given)
        given = {"data": out / "episodes", "init": first, "out": second}
        yield self.train("stage2", self.stage2, given)
        for name, (stage, settings) in self._evaluations().items():
            same_questions = {"unseen_by": second} if stage == "stage1" else {}
            arguments = (
                "fewshot",
                out / stage,
                data,
                out / name,
                self.asking(out) | same_questions | settings,
            )
            if name.startswith("audit-"):
                kind = name.removeprefix("audit-")
                yield steps.audit(kind, *arguments, optional=kind != "shuffle")
            else:
                yield steps.evaluate(*arguments)

    def check(self, out: Path) -> dict[str, TrainConfig]:
        for settings in (self.captions, self.episodes):
            load_data_config(".", words(self._build(settings)))
        for _, settings in self._evaluations().values():
            validate(FewShot, parse_overrides(words(settings)) | {"data": ""}, "evaluate")
        sections = [self._build(self.captions), self._build(self.episodes)]
        sections += [settings for _, settings in self._evaluations().values()]
        splits = [validate(ClassSplit, each.get("class_split", {})) for each in sections]
        if any(split != splits[0] for split in splits):
            raise UserError(
                "The steps would hold out different classes, and so test on training classes. "
                "Give class_split once, as folders.class_split."
            )
        return {
            "stage1": self.training("stage1", self.stage1),
            "stage2": self.training("stage2", self.stage2, follows=True),
        }

    def _build(self, settings: Settings) -> Settings:
        return {"kind": "class_folders", "seed": self.seed} | self.folders | settings

    def _evaluations(self) -> dict[str, tuple[str, Settings]]:
        layout = as_class_folders(Path(self.data)) if self.data else {}
        settings = {"seed": self.seed} | layout | self.folders | self.evaluate
        return {
            "eval": ("stage2", settings),
            "eval-stage1": ("stage1", settings),
            "eval-shapes": ("stage2", settings | self.shapes),
            "audit-shuffle": ("stage2", settings),
            "audit-demos": ("stage2", settings | self.audits),
            "audit-pid": ("stage2", settings | self.audits),
        }


def _fit_to_data(recipe: Quickstart, asked: Settings) -> dict[str, Any]:
    """Refuse a folder that is too small. Returns changes that lower the recipe's own shots to what
    it allows. Those that the user `asked` for stay, or are refused."""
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
            f"The class '{smallest}' has 1 image, and needs 2: a demonstration and a query. "
            "Add some, or set folders.on_error=skip to leave it out."
        )
    most, changes = max(size - 1, 1), {}
    for key in ("episodes", "shapes", "evaluate", "audits"):
        settings = getattr(recipe, key)
        shots = validate(FewShot, {"data": "", "shots": settings.get("shots", 1)}, key).shots
        if max(shots) > most and "shots" in (asked.get(key) or {}):
            if settings.get("on_error", recipe.folders.get("on_error")) != "skip":
                raise UserError(
                    f"The class '{smallest}' has {size} images, and {max(shots)} shots need "
                    f"{max(shots) + 1}. Set {key}.shots={most}, or folders.on_error=skip to leave "
                    "small classes out."
                )
        elif max(shots) > most:
            note(f"The class '{smallest}' has only {size} images: lowering {key}.shots to {most}.")
            changes[key] = settings | {"shots": [min(count, most) for count in shots]}
    return changes
