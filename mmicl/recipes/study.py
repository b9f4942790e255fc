"""A recipe with arms: models trained in several ways, and evaluated by one suite."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, model_validator

from mmicl.api.arguments import Settings, words
from mmicl.io.config import (
    YAML_SUFFIXES,
    Section,
    as_list,
    load_config,
    merge,
    parse_overrides,
    preset_names,
    suggest,
    validate,
)
from mmicl.io.errors import UserError
from mmicl.io.files import OWNER_FILE, fingerprint
from mmicl.models.checkpoint import read_recipe
from mmicl.outputs.owning import OutputFolder
from mmicl.recipes import steps
from mmicl.recipes.base import TwoStages, split_config
from mmicl.recipes.steps import Step
from mmicl.training.config import TrainConfig
from mmicl_data.build.inputs import load_data_config
from mmicl_data.generators.writing import TasksConfig
from mmicl_eval.compare.arms import audits_of, report_arms
from mmicl_eval.running.suites import Suite

Names = Annotated[list[str], BeforeValidator(as_list)]


class Arm(Section):
    episodes: Settings = {}
    """Changes to the recipe's section of that name, as are the next two."""
    stage2: Settings | None = {}
    """`null` evaluates Stage I alone."""
    evaluate: Settings = {}
    """Changes to the recipe's `evaluate`."""
    seeds: int = Field(1, ge=1, le=100)
    """Trainings, each with its own episodes. They share Stage I and the test questions."""
    paper: Literal["lower", "higher"] | None = None
    """How the paper found it to score against the first arm."""


class _Run(NamedTuple):
    """One seed of an arm. Paths are relative to the recipe's folder."""

    name: str
    arm: Arm
    seed: int
    model: str
    evaluation: str


class Study(TwoStages):
    tasks: Settings | None = None
    """For `mmicl tasks`, whose output is then the data. Without it, `data` is read as it is."""
    split: Literal["validation", "test"] = "test"
    """Which of the tasks' held-out questions are asked."""
    arms: dict[Annotated[str, Field(pattern=r"^\w[\w-]*$")], Arm] = Field(min_length=1)
    """By name. The others are compared with the first."""
    only: Names = []
    """Run just these arms."""
    audits: Names = []
    """Runs of the suite, for shuffle audits of the first arm."""

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        for name in sorted(set(self.only) - set(self.arms)):
            raise ValueError(f"only: there is no arm '{name}'. {suggest(name, self.arms)}")
        for name, arm in self.arms.items():
            if arm.stage2 is None and self.stage1 is None:
                raise ValueError(f"the arm '{name}' has no Stage II, and there is no Stage I")
            if arm.stage2 is None and (arm.seeds > 1 or arm.episodes):
                raise ValueError(f"the arm '{name}' has no Stage II, so no seeds or episodes")
        if self.tasks is None and self.split != "test":
            raise ValueError("split is of the tasks. For a suite's data, set evaluate.split")
        return self

    @classmethod
    def load(cls, name: str, values: Settings, changes: Settings) -> Self:
        recipe = super().load(name, values, changes)
        if recipe.stage1 is None and changes.get("captions"):
            raise UserError("captions is the build for Stage I, and this recipe has no stage1.")
        return recipe

    def record(self) -> Settings:
        arms: Settings = {}
        for run in (runs := self._runs()):
            arm = arms.setdefault(run.name, {"paper": run.arm.paper, "evaluations": []})
            arm["evaluations"].append(run.evaluation)
        first = Path(runs[0].evaluation)
        results = [first, *(audits_of(first) / name for name in self.audits)]
        return {"model": runs[0].model, "results": [*map(str, results)], "arms": arms}

    @classmethod
    def report(cls, out: Path) -> str:
        return report_arms(out, read_recipe(out)["arms"])

    def steps(self, out: Path) -> Iterator[Step]:
        start: Settings = {}
        if self.tasks is not None:
            yield steps.tasks(self._data, out / "tasks", {"seed": self.seed} | self.tasks)
        if self.stage1 is not None:
            source, changes = self._source(self.captions, self.seed, out)
            yield steps.build(source, out / "captions", changes)
            given: Settings = {"data": out / "captions", "out": out / "stage1"}
            yield self.train("stage1", self.stage1, given)
            start = {"init": out / "stage1"}
        built = set()
        for run in self._runs():
            if run.arm.stage2 is not None:
                source, changes = self._source(
                    merge(self.episodes, run.arm.episodes), run.seed, out
                )
                own = sorted(word for word in words(changes) if not word.startswith("root="))
                data = out / "episodes" / fingerprint([Path(source).name, own])[:12]
                if data not in built:
                    yield steps.build(source, data, changes)
                built.add(data)
                given = {"data": data, "out": out / run.model, "seed": run.seed}
                yield self.train("stage2", merge(self.stage2, run.arm.stage2), start | given)
            suite, settings = self._evaluation(run, out)
            root = self._root(out, self.split)
            places = out / run.model, root, out / run.evaluation
            yield steps.evaluate(suite, *places, settings)
        yield from self._audits(out)

    def check_data(self) -> None:
        if not self.data or not self._data.is_dir():
            raise UserError("Give --data, the folder that holds this recipe's data sets.")
        if self.tasks is None:
            suite, changes = self._suite(self._runs()[0], Path())
            present = suite.present(self._data, changes)
            for name in sorted(set(self.audits) & suite.runs.keys() - set(present)):
                raise UserError(f"audits names '{name}', whose data is not in {self._data}.")

    def check(self, out: Path) -> dict[str, TrainConfig]:
        validate(TasksConfig, parse_overrides(words(self.tasks or {})), "tasks")
        trainings, builds = {}, []
        if self.stage1 is not None:
            trainings["stage1"], builds = self.training("stage1", self.stage1), [self.captions]
        for run in self._runs():
            if run.arm.stage2 is not None:
                stage2, follows = merge(self.stage2, run.arm.stage2), self.stage1 is not None
                trainings[run.name] = self.training("stage2", stage2, follows=follows)
                builds.append(merge(self.episodes, run.arm.episodes))
            suite, changes = self._suite(run, out)
            known = suite.benchmarks(Path(), changes)
            for name in sorted(set(self.audits) - set(known)):
                raise UserError(f"audits: the suite has no run '{name}'. {suggest(name, known)}")
        for settings in builds:
            source, changes = self._source(settings, self.seed, out)
            load_data_config(source, words(changes))
        return trainings

    @property
    def _data(self) -> Path:
        return Path(self.data or "DATA").absolute()

    def _root(self, out: Path, split: str) -> Path:
        return self._data if self.tasks is None else out / "tasks" / split

    def _runs(self) -> list[_Run]:
        runs = []
        for name, arm in self.arms.items():
            if name in (self.only or self.arms):
                for seed in range(self.seed, self.seed + arm.seeds):
                    folder = f"arms/{name}-seed{seed}"
                    model = "stage1" if arm.stage2 is None else f"{folder}/stage2"
                    evaluation = f"{folder}/{'eval' if self.tasks is None else self.split}"
                    runs.append(_Run(name, arm, seed, model, evaluation))
        return runs

    def _source(self, settings: Settings, seed: int, out: Path) -> tuple[str, Settings]:
        """The arguments of a build."""
        config, changes = split_config(settings, "mic")
        root, changes = self._root(out, "train"), {"seed": seed} | changes
        if config in preset_names("data") or config.endswith(YAML_SUFFIXES):
            return config, {"root": root} | changes
        return str(root / config), {"kind": "table"} | changes

    def _evaluation(self, run: _Run, out: Path) -> tuple[str, Settings]:
        suite, changes = split_config(merge(self.evaluate, run.arm.evaluate), "paper")
        # A folder keeps the test questions that it began with, so that its arms can be compared.
        begun = next(out.glob(f"arms/*/*/*/{OWNER_FILE}"), None)
        seed = OutputFolder(begun.parent).identity().get("seed", 0) if begun else self.seed
        return suite, {"seed": seed} | self.asking(out) | changes

    def _suite(self, run: _Run, out: Path) -> tuple[Suite, Settings]:
        name, changes = self._evaluation(run, out)
        return load_config(Suite, name, "suites"), parse_overrides(words(changes))

    def _audits(self, out: Path) -> Iterator[Step]:
        suite, changes = self._suite(first := self._runs()[0], out)
        for name in self.audits:
            settings = suite.settings(name, self._root(out, self.split), changes)
            benchmark, data = settings.pop("benchmark"), settings.pop("data")
            folder = audits_of(out / first.evaluation) / name
            yield steps.audit("shuffle", benchmark, out / first.model, data, folder, settings)
