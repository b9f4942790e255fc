"""Evaluating a model on a benchmark or a suite."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mmicl.api.arguments import PathLike, Settings, as_text, gather, workflow
from mmicl.api.freeing import freeing_models
from mmicl.api.in_memory import Data, as_path
from mmicl.api.shared.models import Model, find_model
from mmicl.api.shared.results import Evaluation, SuiteEvaluation
from mmicl.io.config import YAML_SUFFIXES, load_config, preset_names, validate
from mmicl.io.errors import UserError, note
from mmicl.io.images.bank import ImageBank
from mmicl.io.images.sets import ImageSet
from mmicl.outputs.results import read_results
from mmicl.ways.way import Way
from mmicl_eval.benchmarks import find_benchmark
from mmicl_eval.benchmarks.base import Benchmark
from mmicl_eval.benchmarks.table import Table
from mmicl_eval.running import runner, suites


@workflow
@freeing_models
def evaluate(
    benchmark: PathLike,
    model: Model,
    data: Data,
    out: PathLike,
    *,
    overrides: Sequence[str] = (),
    **settings: Any,
) -> Evaluation | SuiteEvaluation:
    """Evaluate a model on a benchmark or a suite, or carry on with it, as `mmicl eval` does."""
    name = as_text("benchmark", benchmark, "the name of a benchmark, or a suite's name or file")
    folder, values = Path(as_text("out", out)), _launcher_ranks() | gather(overrides, settings)
    load, weights, training_images, way, encoder = find_model(model, values)
    if _is_suite(name):
        _use_only_the_model(way, name)
        root = Path(as_text("data", data, "the path of the folder that holds the suite's data"))
        suite = load_config(suites.Suite, name, "suites")
        results = suites.run_suite(
            suite, root, values, load, folder, weights, training_images, encoder
        )
        return SuiteEvaluation(
            folder, results, _runs(suite.benchmarks(root, values), results, folder)
        )
    with as_benchmark(name, data, values, way) as given:
        chosen = given.retrieving_by(encoder)
        return Evaluation(
            folder, runner.evaluate(name, chosen, load, folder, weights, training_images), chosen
        )


def check_evaluation(
    benchmark: str, data: str, settings: Mapping[str, Any], trained: ImageSet = runner.NO_IMAGES
) -> None:
    """Refuse what `evaluate` would before it needs a model, one with these training images."""
    values = gather((), dict(settings))
    if _is_suite(benchmark):
        suite, root = load_config(suites.Suite, benchmark, "suites"), Path(data)
        runs = suite.benchmarks(root, values)
        chosen = [runs[run][1] for run in suite.present(root, values)]
    else:
        chosen = [validate(find_benchmark(benchmark), values | {"data": data})]
    for each in chosen:
        reasons = each.without_effect(runner.draw_trials(each, ImageBank(), trained))
        if len(chosen) == 1:
            runner.refuse_without_effect(reasons, reasons.keys() - each.changed_settings())


def _is_suite(name: str) -> bool:
    return name in preset_names("suites") or name.endswith(YAML_SUFFIXES)


def _runs(
    benchmarks: Mapping[str, tuple[str, Benchmark]], results: Mapping[str, Any] | None, out: Path
) -> dict[str, Evaluation]:
    """The runs of a finished suite."""
    folders = {run: out / Path(run).name for run in benchmarks}
    return {
        run: Evaluation(folder, read_results(folder), benchmarks[run][1])
        for run, folder in folders.items()
        if results and folder.name in results["runs"]
    }


@contextmanager
def as_benchmark(
    name: str, data: Data, values: Settings, way: Way | None = None
) -> Iterator[Benchmark]:
    """A benchmark with these settings, whose data is on disk for the length of the block."""
    checked = validate(find_benchmark(name), values | {"data": ""})
    if way and type(checked) is Table:
        checked = checked.answered_in(way, values)
    else:
        _use_only_the_model(way, name)
    reader = {"images": getattr(checked, "images", None)} | getattr(checked, "layout", {})
    with as_path("data", data, reader) as path:
        yield checked.model_copy(update={"data": path})


def _use_only_the_model(way: Way | None, name: str) -> None:
    if way and way.method != "model":
        raise UserError(f"The way {way.method} answers only the benchmark table, and not {name}.")
    if way:
        note(f"{name} has its own wording and demonstrations, so only the way's model is used.")


def _launcher_ranks() -> dict[str, str]:
    """Under torchrun, each process takes its own GPU and its share of the questions."""
    if int(os.environ.get("WORLD_SIZE", "1")) < 2:
        return {}
    import torch

    ranks = {"rank": os.environ["RANK"], "ranks": os.environ["WORLD_SIZE"]}
    gpu = f"cuda:{os.environ.get('LOCAL_RANK', '0')}"
    return ranks | ({"device": gpu} if torch.cuda.is_available() else {})
