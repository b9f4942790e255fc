"""The steps of `adapt`: divide the rows, make each way, choose on validation rows, and test."""

import math
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from mmicl.api.arguments import Settings
from mmicl.episodes.selection import SelectionConfig
from mmicl.io.config import MODEL_ORIGINS, as_list, merge, validate
from mmicl.io.errors import UserError, note
from mmicl.layouts.rows import refusal
from mmicl.layouts.source import nest_reader_settings
from mmicl.models.config import ModelConfig
from mmicl.models.embedding import own_encoder
from mmicl.recipes import steps
from mmicl.recipes.adapt import verdict
from mmicl.recipes.adapt.division import ALL, Division, Holdout, divide
from mmicl.recipes.adapt.labelled import Labelled, read_labelled
from mmicl.recipes.adapt.methods import METHODS, Name
from mmicl.recipes.base import Recipe
from mmicl.recipes.steps import Step
from mmicl.training.config import TrainConfig
from mmicl.ways.folder import write_way
from mmicl_eval.benchmarks.table import Table
from mmicl_eval.metrics.own_metric import metric_name

_SIZES_SEEN = 200
"""So many images decide how all are cut into tiles."""
_SET_BY_THE_RECIPE = {"shots", "selection", "demonstrations", "template", "split", "limit", "model"}


class Adapt(Recipe):
    layout: Settings = {}
    """Settings of the data's reader, such as `layout.columns.answer=text`."""
    question: str = ""
    """Asked of every image that has no question of its own."""
    on_error: Literal["stop", "skip"] = "stop"
    """`skip` leaves out bad rows, and names them."""
    holdout: Holdout = Holdout()
    methods: Annotated[list[Name], BeforeValidator(as_list), Field(min_length=2)] | None = None
    """The ways to try. Default: all; the classifier only for class labels."""
    shots: int = Field(2, ge=1)
    """Examples before each query, in the ways that show some."""
    selection: SelectionConfig = SelectionConfig(method="rices")
    """How examples are retrieved. Default `image_encoder`: the model itself; for class labels,
    DINOv2."""
    respell: float = Field(0.75, ge=0, le=1)
    """Training's setting of that name, for in-context tuning."""
    tuning: Settings = {}
    """For LoRA and in-context tuning alike: `config` names the training config, and the other
    keys change it. `batch_size` counts episodes; LoRA takes as many rows as those show."""
    epochs: float = Field(1, gt=0)
    """How often each training row is the query of an episode."""
    most_steps: int = Field(300, ge=1)
    """Neither training takes more, however many rows there are."""
    evaluate: Settings = {}
    """For every evaluation. With `metric=MODULE:FUNCTION`, that metric chooses the way."""
    audit: Settings | None = {}
    """The demonstration audit of the in-context tuned model, after the test, or `null`."""

    @classmethod
    def expand(cls, values: Any) -> Any:
        return nest_reader_settings(values, cls.model_fields)

    @model_validator(mode="after")
    def _check_effects(self) -> Self:
        for key in sorted(self.tuning.keys() & {"steps", "epochs", "init", "loss_on", "respell"}):
            raise ValueError(
                f"the recipe sets tuning.{key} itself. See epochs, most_steps and respell"
            )
        for key in sorted((self.evaluate | (self.audit or {})).keys() & _SET_BY_THE_RECIPE):
            raise ValueError(f"the recipe sets each evaluation's {key} itself. Leave it out")
        if not self.selection.encoders:
            raise ValueError("selection must retrieve: use rices or mmices")
        return self

    def title(self, name: str) -> str:
        return Path(self._data).stem

    @classmethod
    def report(cls, out: Path) -> str:
        return verdict.summarise(out)

    def record(self) -> Settings:
        return {
            "model": verdict.CHOSEN,
            "results": ["eval", *([verdict.AUDIT] if self._audits else [])],
            "methods": self._names,
            "folds": list(self._division.folds),
            "final": self._final,
            "metric": metric_name(self.evaluate.get("metric") or ""),
        }

    def check(self, out: Path) -> dict[str, TrainConfig]:
        validate(Table, self.evaluate | {"data": self._data}, "evaluate")
        fewest = min(len(fold.train) for fold in self._division.folds.values())
        if self.shots >= fewest:
            raise UserError(
                f"shots={self.shots} needs more training rows than the {fewest} that are left "
                "beside the held-out ones. Lower it."
            )
        trained = (name for name in self._names if METHODS[name].trains)
        return {name: self.training("lora", self._tuning(name, self._final)) for name in trained}

    def steps(self, out: Path) -> Iterator[Step]:
        data, folds = out / "data", self._division.folds
        yield Step([], partial(self._division.write, data), f"Divide the rows: {data}")
        for fold in folds:
            for name in self._names:
                yield from self._tune(name, fold, out)
                yield self._store(name, fold, fold, out)
                yield self._evaluate(f"ways/{fold}/{name}", f"{fold}/validation", out, name)
        for name in self._names:
            if self._final == ALL:
                yield from self._tune(name, ALL, out)
            yield self._store(name, ALL, self._final, out)
        choice = f"Choose by the validation rows: {out / verdict.CHOSEN}"
        yield Step([], partial(verdict.keep_best, out), choice)
        for name in self._names:
            yield self._evaluate(f"ways/{ALL}/{name}", verdict.TEST, out, name)
        given = self.asking(out) | self.evaluate  # Its answers are saved by now.
        yield steps.evaluate("table", out, data / verdict.TEST, out / "eval", given)
        pairing = partial(verdict.pair_tests, out, self.evaluate.get("metric"))
        yield Step([], pairing, "Pair the ways' answers to the test rows")
        if self._audits:
            yield self._audit(out)

    def _tune(self, name: Name, part: str, out: Path) -> Iterator[Step]:
        """Build from a part's training rows, and train, if the way has weights of its own."""
        if not METHODS[name].trains:
            return
        episodes = out / "episodes" / part / name
        settings = self._showing(name) | {"seed": self.seed}
        yield steps.build(out / "data" / part / "train", episodes, settings)
        places = {"data": episodes, "out": out / "train" / part / name}
        yield self.train("lora", self._tuning(name, part), places)

    def _store(self, name: Name, part: str, trained_on: str, out: Path) -> Step:
        """The way, with a part's training rows as its examples."""
        candidate, folder = METHODS[name], out / "ways" / part / name
        settings: Settings = {"method": candidate.method}
        if candidate.method == "nearest_example":
            settings["selection"] = self._retrieval
        elif candidate.trains:
            settings["model"] = out / "train" / trained_on / name
        else:
            settings |= {"model": self._model.pretrained, "model_settings": self._model_changes}
        if candidate.method == "model":
            settings |= self._showing(name) | {"seed": self.seed}
        write = partial(write_way, folder, examples=out / "data" / part / "train", **settings)
        return Step([], write, f"Store the way: {folder}")

    def _evaluate(self, way: str, rows: str, out: Path, name: Name) -> Step:
        settings = self.asking(out) | self.evaluate
        if METHODS[name].method != "model":
            settings = {key: settings[key] for key in settings.keys() & {"answers", "metric"}}
        folder = verdict.scores_folder(out, rows, name)
        return steps.evaluate("table", out / way, out / "data" / rows, folder, settings)

    def _audit(self, out: Path) -> Step:
        """It decides nothing, so it may use the test rows, which are usually the more."""
        shared = {key: value for key, value in self.evaluate.items() if key != "metric"}
        settings = merge(self.asking(out) | shared, self.audit or {})
        way, rows = out / "ways" / ALL / "in_context_tuned", out / "data" / verdict.TEST
        return steps.audit(
            "demos", "table", way, rows, out / verdict.AUDIT, settings, optional=True
        )

    def _showing(self, name: Name) -> Settings:
        """The examples that a way's model sees, in training and in answering alike."""
        if (examples := METHODS[name].examples) == "none":
            return {"shots": 0}
        selection = self._retrieval if examples == "retrieved" else "random"
        return {"shots": self.shots, "selection": selection}

    def _tuning(self, name: Name, part: str) -> Settings:
        """Both trainings take the same steps, and read and learn as many answers in each."""
        settings = merge(self.tuning, {"model": self._model_changes})
        episodes = self.training("lora", settings).batch_size
        folds = self._division.folds
        rows = len(folds[part].train if part in folds else self._division.known)
        settings["steps"] = min(math.ceil(self.epochs * rows / episodes), self.most_steps)
        if METHODS[name].examples == "none":
            return settings | {"batch_size": episodes * (self.shots + 1)}
        return settings | {"loss_on": "all", "respell": self.respell}

    @property
    def _data(self) -> str:
        if not self.data:
            raise UserError(
                "Give --data: a table of images and answers, a folder of train.* and test.*, or "
                "class folders."
            )
        return self.data

    @cached_property
    def _labelled(self) -> Labelled:
        def problem(text: str) -> None:
            if self.on_error == "stop":
                raise refusal(text)
            note(f"Left out {text}")

        return read_labelled(self._data, self.layout, self.question, problem)

    @cached_property
    def _division(self) -> Division:
        rows = self._labelled
        return divide(
            rows.examples, rows.splits, self.holdout, self._data, by_answer=rows.are_classes
        )

    @property
    def _final(self) -> str:
        """The part that the tested weights train on. Of several folds, each has too few rows."""
        first, *others = self._division.folds
        return ALL if others else first

    @property
    def _names(self) -> list[Name]:
        possible = [name for name in METHODS if name != "classifier" or self._labelled.are_classes]
        if self.methods and not set(self.methods) <= set(possible):
            raise UserError(
                f"The classifier needs class labels, and {self._data} has other answers. Leave it "
                "out of methods."
            )
        return [name for name in possible if name in (self.methods or possible)]

    @property
    def _audits(self) -> bool:
        return self.audit is not None and "in_context_tuned" in self._names

    @property
    def _retrieval(self) -> Settings:
        given = self.selection.model_dump(exclude_unset=True)
        if "image_encoder" in given or self._labelled.are_classes:
            return given
        return own_encoder(self._model) | given

    @cached_property
    def _model(self) -> ModelConfig:
        """With the one layout of images in which every way sees these rows."""
        from mmicl.models.chat.layout import fitted_layout

        examples, known = self._division.examples, self._division.known
        seen = known[:: math.ceil(len(known) / _SIZES_SEEN)]
        sizes = (examples.images(i.hash).size for row in seen for i in examples.samples[row].images)
        return fitted_layout(self.training("lora", self.tuning).model, sizes)

    @property
    def _model_changes(self) -> Settings:
        left_out = {"lora", *MODEL_ORIGINS}
        return self._model.model_dump(mode="json", exclude_unset=True, exclude=left_out)
