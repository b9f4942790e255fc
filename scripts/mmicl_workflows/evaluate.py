"""Evaluating a model on a benchmark or a suite."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmicl.config import YAML_SUFFIXES, load_config, preset_names, validate
from mmicl_eval import runner, suites
from mmicl_eval.benchmarks import find_benchmark
from mmicl_workflows.arguments import PathLike, as_text, gather, workflow
from mmicl_workflows.models import Model, find_model, freeing_models
from mmicl_workflows.results import Evaluation, SuiteEvaluation


@workflow
@freeing_models()
def evaluate(
    benchmark: PathLike,
    model: Model,
    data: PathLike,
    out: PathLike,
    *,
    overrides: Sequence[str] = (),
    **settings: Any,
) -> Evaluation:
    """Evaluate a model on a benchmark or a suite, or carry on with it, as `mmicl eval` does."""
    name = as_text("benchmark", benchmark, "the name of a benchmark, or a suite's name or file")
    folder, values = Path(as_text("out", out)), _launcher_ranks() | gather(overrides, settings)
    load, weights = find_model(model, values, folder)
    if name in preset_names("suites") or name.endswith(YAML_SUFFIXES):
        root = Path(as_text("data", data, "the path of the folder that holds the suite's data"))
        suite = load_config(suites.Suite, name, "suites")
        return SuiteEvaluation(folder, suites.run_suite(suite, root, values, load, folder, weights))
    chosen = validate(find_benchmark(name), values | {"data": as_text("data", data)})
    return Evaluation(folder, runner.evaluate(name, chosen, load, folder, weights))


def _launcher_ranks() -> dict[str, str]:
    """Under torchrun, each process takes its own GPU and its share of the questions."""
    if int(os.environ.get("WORLD_SIZE", "1")) < 2:
        return {}
    import torch

    found = {"rank": os.environ["RANK"], "ranks": os.environ["WORLD_SIZE"]}
    gpu = f"cuda:{os.environ.get('LOCAL_RANK', '0')}"
    return found | ({"device": gpu} if torch.cuda.is_available() else {})
