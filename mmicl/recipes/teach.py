"""Teaching a chat model to learn from its context, and proving that it does."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from mmicl.api.arguments import Settings, words
from mmicl.io.config import load_config, merge, parse_overrides, preset_names, resolve, validate
from mmicl.io.errors import UserError
from mmicl.recipes import steps, sufficiency, teach_report
from mmicl.recipes.base import Recipe, as_class_folders, split_config
from mmicl.recipes.curriculum import GENERATED, Phase, by_name, locate
from mmicl.recipes.steps import Step
from mmicl.training.config import TrainConfig
from mmicl_data.build.config import DataConfig
from mmicl_eval.benchmarks import find_benchmark
from mmicl_eval.benchmarks.base import Benchmark
from mmicl_eval.running.suites import Suite

_SECTIONS = {"eval": "evaluate", "audit-shuffle": "controls"}


def _in_presets(section: str, name: str) -> list[Settings]:
    """What the presets give a source or a phase. A recipe inherits that, wanted or not."""
    presets = (resolve(preset, "recipes") for preset in preset_names("recipes"))
    return [preset.get(section, {}).get(name) or {} for preset in presets]


class Teach(Recipe):
    sources: dict[str, Settings] = Field(min_length=1)
    """What the phases draw on, as in a data config. `path` is under --data, and `kind` defaults to
    `class_folders`. `rules: TABLE` is a training table of the generated rule tasks, and
    `documents: train` that of the generated documents."""
    class_split: Settings = {}
    """Which classes are held out, for building and evaluation alike."""
    on_error: str = "stop"
    """`skip` leaves out bad images, and says so."""
    rules: Settings | None = None
    """For `mmicl rules`, if a source or the suite needs its tasks."""
    documents: Settings | None = None
    """For `mmicl documents`, likewise."""
    tuning: Settings = {}
    """For every phase: `config` names the training config, and the other keys change it."""
    phases: Annotated[dict[str, Phase], BeforeValidator(by_name), Field(min_length=1)]
    """The curriculum, in order: a list, or by name. `phases.NAME=null` takes one out."""
    test: str = "."
    """The class folders of the proof, under --data."""
    evaluate: Settings = {}
    """The `fewshot` evaluation before and after."""
    controls: Settings = {}
    """Changes to `evaluate` for the shuffle audit."""
    curves: dict[str, Settings | None] = {}
    """More evaluations of the taught model, each as changes to `evaluate`."""
    retention: Settings = {}
    """Ordinary questions, before and after. `benchmark` and `data` may name others."""
    suite: Settings | None = None
    """`config` names a suite to run on --data before and after; the other keys change it. Its
    data under `rules/` and `documents/` is what the recipe generates, if it does."""

    @field_validator("phases", "sources", "curves")
    @classmethod
    def _check_names(cls, named: Settings) -> Settings:
        """They name folders and settings."""
        for name in (name for name in named if not re.fullmatch(r"[\w-]+", name)):
            raise ValueError(f"in the name '{name}', use only letters, digits, - and _")
        return named

    @model_validator(mode="after")
    def _check_effects(self) -> Self:
        for settings in (self.tuning, *(phase.train for phase in self.phases.values())):
            for key in sorted(settings.keys() & {"steps", "epochs"}):
                raise ValueError(f"a training's {key} has no effect here. Set phases.NAME.steps")
            if "init" in settings:
                raise ValueError(
                    "each phase starts from the one before. To go on from a run, export it, and "
                    "give model.pretrained=EXPORT in place of init"
                )
        used = {name for phase in self.phases.values() for name in phase.data}
        for name, source in self.sources.items():
            if "weight" in source:
                raise ValueError(f"give a source's weight as phases.NAME.data.{name}")
            if name not in used and source not in _in_presets("sources", name):
                raise ValueError(
                    f"no phase draws on the source '{name}'. Add phases.NAME.data.{name}=WEIGHT"
                )
        return self

    @classmethod
    def load(cls, name: str, values: Settings, changes: Settings) -> Self:
        return super().load(name, values | {"phases": by_name(values.get("phases"))}, changes)

    @classmethod
    def report(cls, out: Path) -> str:
        return teach_report.summarise(out)

    def record(self) -> Settings:
        runs = {name: f"train/{name}" for name in self.phases}
        results = ["eval", "audit-shuffle", "retention"]
        if self.suite is not None:
            results.append("suite")
        curves = [f"eval-{name}" for name, given in self.curves.items() if given is not None]
        return {
            "model": list(runs.values())[-1],
            "results": results,
            "phases": runs,
            "curves": curves,
        }

    def steps(self, out: Path) -> Iterator[Step]:
        generators = {"rules": steps.rules, "documents": steps.documents}
        for folder, settings in self._generated.items():
            yield generators[folder](out / folder, {"seed": self.seed} | settings)
        for name in self.phases:
            yield steps.build("mixture", out / "episodes" / name, self._build(name, out))
        start: Settings = {}
        for name in self.phases:
            given = {"data": out / "episodes" / name, "out": (taught := out / "train" / name)}
            yield self.train("lora", self._tuning(name, out), start | given)
            start = {"init": taught}
        yield from self._proof(taught, out)

    def _proof(self, taught: Path, out: Path) -> Iterator[Step]:
        from mmicl.recipes import capacity

        last = self.training("lora", self._tuning(list(self.phases)[-1], out))
        # The model before teaching sees images as the taught one does, and shares their features.
        model = last.model.model_dump(
            mode="json", exclude_defaults=True, exclude={"pretrained", "lora"}
        )
        untuned = {"model": model}
        shared = self.asking(out) | {"precision": capacity.precision(last)}
        for name, (benchmark, data, given) in self._evaluations(out).items():
            settings = shared | given
            if name == "audit-shuffle":
                yield steps.audit("shuffle", benchmark, taught, data, out / name, settings)
                continue
            yield steps.evaluate(benchmark, taught, data, out / name, settings)
            if not name.startswith("eval-"):
                base, before = str(last.model.pretrained), out / f"{name}-before"
                settings = merge(untuned, settings) | {"unseen_by": taught}
                yield steps.evaluate(benchmark, base, data, before, settings)

    def check_data(self) -> None:
        if not self.data or not self._data.is_dir():
            given = f"{self.data} is not a folder. " if self.data else ""
            raise UserError(f"{given}Give --data: {self._wanted_data}.")

    def check(self, out: Path) -> dict[str, TrainConfig]:
        from mmicl.recipes import capacity

        benchmarks = self._benchmarks(out)
        shapes = {f"phases.{name}": phase.shapes for name, phase in self.phases.items()}
        for name, phase in self.phases.items():
            build = validate(DataConfig, self._build(name, out), f"phases.{name}")
            if self._has_data:
                sufficiency.check_phase(name, phase, build)
                sufficiency.check_held_out(build, benchmarks)
                sufficiency.check_unseen(build, benchmarks["evaluate"])
        if self._has_data:
            shapes |= sufficiency.check_proof(benchmarks)
        trainings = {name: self.training("lora", self._tuning(name, out)) for name in self.phases}
        last = list(trainings.values())[-1]
        for where, needed in shapes.items():
            capacity.check(trainings.get(where.removeprefix("phases."), last), needed, where)
        return trainings

    @property
    def _data(self) -> Path:
        return Path(self.data or "DATA").expanduser().absolute()

    @property
    def _generated(self) -> dict[str, Settings]:
        """The folders that it generates, and their settings."""
        given = {"rules": self.rules, "documents": self.documents}
        return {folder: settings for folder, settings in given.items() if settings is not None}

    @property
    def _has_data(self) -> bool:
        """A dry run may have none."""
        return self._data.is_dir()

    @property
    def _wanted_data(self) -> str:
        paths = {str(source.get("path", ".")) for source in self.sources.values()} | {self.test}
        if folders := sorted(paths - {"."}):
            return f"the folder that holds {', '.join(folders)}"
        return "a folder with one subfolder of images for each class"

    def _sources(self, name: str, out: Path) -> dict[str, Settings]:
        absent = GENERATED.keys() - self._generated.keys()
        for key in (key for key, weight in self.phases[name].data.items() if weight):
            for folder in absent & self.sources.get(key, {}).keys():
                raise UserError(
                    f"sources.{key} is generated, so the recipe needs `{folder}: {{}}`. To do "
                    f"without it, set phases.{name}.data.{key}=0."
                )
        places = self._data, out.absolute(), self.class_split
        return self.phases[name].sources({k: locate(v, *places) for k, v in self.sources.items()})

    def _build(self, name: str, out: Path) -> Settings:
        phase = self.phases[name]
        size = self.training("lora", merge(self.tuning, phase.train)).batch_size
        return {
            "sources": self._sources(name, out),
            "mix": "weight",
            "episodes": phase.steps * size,
            "on_error": self.on_error,
            "seed": self.seed,
        }

    def _tuning(self, name: str, out: Path) -> Settings:
        from mmicl.recipes import capacity

        phase = self.phases[name]
        settings = merge(self.tuning, phase.train) | {"steps": phase.steps}
        if phase.resolution:
            inherited = [each.get("resolution") for each in _in_presets("phases", name)]
            if pixels := capacity.pixels(self.training("lora", settings).model, phase.resolution):
                settings = merge(settings, {"model": {"max_pixels": pixels}})
            elif phase.resolution not in inherited:
                raise UserError(
                    f"phases.{name}.resolution={phase.resolution} has no effect: the model reads "
                    f"an image in no fewer tokens at it. Set phases.{name}.resolution=null."
                )
        build = validate(DataConfig, self._build(name, out))
        if self._has_data and not any(sufficiency.classes_of(build, "validation").values()):
            return merge(settings, {"validation": {"every": None}})
        return settings

    def _evaluations(self, out: Path) -> dict[str, tuple[str, Path, Settings]]:
        """Each one's benchmark, data and settings, by its folder's name."""
        data, shared = self._data / self.test, {"seed": self.seed, "on_error": self.on_error}
        held_out = shared | {"class_split": self.class_split}
        is_source = any(
            source.get("path") == self.test and "kind" not in source
            for source in self.sources.values()
        )
        layout = as_class_folders(data) if is_source else {}
        main = merge(held_out | layout, self.evaluate)
        evaluations = {"eval": ("fewshot", data, main)}
        evaluations["audit-shuffle"] = "fewshot", data, merge(main, self.controls)
        for name, changes in self.curves.items():
            if changes is not None:
                evaluations[f"eval-{name}"] = "fewshot", data, merge(main, changes)
        own = dict(self.retention)
        benchmark, place = own.pop("benchmark", "class_questions"), own.pop("data", None)
        given = held_out if benchmark == "class_questions" else shared
        if benchmark == "class_questions" and self.evaluate.get("split") == "validation":
            given = given | {"split": "validation"}
        evaluations["retention"] = (
            benchmark,
            Path(place).absolute() if place else data,
            merge(given, own),
        )
        if self.suite is not None:
            name, changes = split_config(self.suite, "in-context")
            runs = load_config(Suite, name, "suites").runs
            places = {run: str(own.get("data", "")) for run, own in runs.items() if own}
            generated = {
                run: {"data": out.absolute() / place}
                for run, place in places.items()
                if place.partition("/")[0] in self._generated
            }
            evaluations["suite"] = name, self._data, merge(shared | {"runs": generated}, changes)
        return evaluations

    def _benchmarks(self, out: Path) -> dict[str, Benchmark]:
        benchmarks: dict[str, Benchmark] = {}
        for name, (benchmark, data, settings) in self._evaluations(out).items():
            values = parse_overrides(words(settings))
            if name == "suite":
                runs = load_config(Suite, benchmark, "suites").benchmarks(data, values).items()
                benchmarks |= {f"suite.runs.{k}": b for k, (_, b) in runs if Path(b.data).exists()}
                continue
            where = _SECTIONS.get(name, name.replace("eval-", "curves."))
            benchmarks[where] = validate(
                find_benchmark(benchmark), values | {"data": str(data)}, where
            )
        return benchmarks
