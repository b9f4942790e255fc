"""Auditing whether a model uses the image, the text and the demonstrations."""

from collections.abc import Sequence
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any

from mmicl.api.arguments import (
    PathLike,
    as_integer,
    as_paths,
    as_text,
    gather,
    workflow,
    wrong_type,
)
from mmicl.api.evaluate import as_benchmark
from mmicl.api.freeing import freeing_models
from mmicl.api.in_memory import Data
from mmicl.api.shared.models import Model, find_model
from mmicl.api.shared.results import Audit, AuditSummary, PidValidation
from mmicl.io.config import suggest
from mmicl.io.errors import UserError
from mmicl.predictors.base import Predictor
from mmicl.ways.way import Way
from mmicl_eval.audits import runner
from mmicl_eval.benchmarks import find_benchmark


@workflow
@freeing_models
def audit(
    kind: str,
    benchmark: str,
    model: Model | Sequence[Model],
    data: Data,
    out: PathLike,
    *,
    layer: int = 0,
    overrides: Sequence[str] = (),
    **settings: Any,
) -> Audit:
    """Run the audit `shuffle`, `demos` or `pid`, or carry on with it, as `mmicl audit` does.

    In a shuffle audit, several models vote. `layer` is the one that `pid` gives its verdict for.
    """
    if as_text("kind", kind, f"one of {', '.join(runner.VERDICTS)}") not in runner.VERDICTS:
        raise UserError(f"Unknown audit '{kind}'. {suggest(kind, runner.VERDICTS)}")
    if (layer := as_integer("layer", layer)) and kind != "pid":
        raise UserError("layer goes with the audit pid.")
    folder, values = Path(as_text("out", out)), gather(overrides, settings)
    find_benchmark(as_text("benchmark", benchmark, "the name of a benchmark"))
    given: list[Any] = list(model) if isinstance(model, list | tuple) else [model]
    if not given:
        raise wrong_type("model", model, "a model, or a list of one or more")
    chosen_models = (find_model(each, values) for each in given)
    loaders, weights, trained, ways, encoders = zip(*chosen_models, strict=True)
    models, training_images = dict(zip(_names(given), loaders, strict=True)), reduce(or_, trained)
    way = _shared_way(ways)
    if way and kind == "demos":
        values = _demonstrations_of(way, benchmark) | values
    with as_benchmark(benchmark, data, values, way) as asked:
        chosen = asked.retrieving_by(encoders[0])
        results = runner.run_audit(
            kind, benchmark, chosen, models, folder, layer, weights, training_images
        )
    return Audit(folder, results, chosen)


@workflow
def audit_overview(audits: Sequence[PathLike], out: PathLike) -> AuditSummary:
    """Put finished shuffle audits side by side, as `mmicl audit overview` does."""
    folder = Path(as_text("out", out))
    if not (paths := as_paths("audits", audits, "shuffle audits")):
        raise wrong_type("audits", audits, "one or more shuffle audits")
    return AuditSummary(folder, runner.run_overview(paths, folder))


@workflow
def validate_pid(out: PathLike = "runs/pid-validation", *, seed: int = 0) -> PidValidation:
    """Decompose rules whose answer is known, as `mmicl audit pid --validate` does."""
    folder = Path(as_text("out", out))
    return PidValidation(folder, runner.run_validation(folder, as_integer("seed", seed)))


def _shared_way(ways: Sequence[Way | None]) -> Way | None:
    if len({way and way.fingerprint for way in ways}) > 1:
        raise UserError(
            "Models that vote are asked the same questions, and these answer in different ways. "
            "Audit each alone."
        )
    return ways[0]


def _demonstrations_of(way: Way, benchmark: str) -> dict[str, Any]:
    """A way that shows too few to audit is shown the audit's usual number of its examples."""
    if way.method == "classifier":
        raise UserError(
            "The classifier is fitted to its examples, and its prompt has no demonstrations to "
            "change. Audit a way that shows some."
        )
    return {"shots": [way.shots]} if benchmark == "table" and way.shots > 1 else {}


def _names(models: Sequence[Any]) -> list[str]:
    """The last part of each model's path, or the whole paths if two would then be the same."""
    whole = [
        f"model {number}" if isinstance(model, Predictor) else as_text("model", model)
        for number, model in enumerate(models, 1)
    ]
    short = [Path(name).name or name for name in whole]
    return short if len(set(short)) == len(short) else whole
