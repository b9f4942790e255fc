"""Loading a model."""

from dataclasses import replace
from typing import Any

from mmicl.api.arguments import PathLike, as_text
from mmicl.classifier.predictor import ClassifierPredictor
from mmicl.io.config import merge
from mmicl.io.errors import UserError
from mmicl.predictors import loading
from mmicl.predictors.base import Predictor
from mmicl.predictors.nearest import NearestExample
from mmicl.ways.way import Way


def load(
    path: PathLike, *, device: str = "auto", precision: str = "auto", **settings: Any
) -> Predictor:
    """Load a run, a checkpoint, an export, a way of answering, a hub model, or an endpoint's URL.

    `precision` is `fp32`, `bf16`, `int8` on a CPU, or `auto`: bf16 where the hardware has it.
    `settings` change the model's own, as in `max_tokens=1024`.
    """
    name = as_text("path", path, "a path, a name or a URL")
    if not (way := loading.locate_way(name)):
        return loading.load_predictor(name, device, precision, settings)
    if way.method == "nearest_example":
        return nearest_example(way, {"device": device, "precision": precision, "model": settings})
    changes = merge(way.model_settings, settings)
    return answering_in(way, loading.load_predictor(way.model, device, precision, changes))


def nearest_example(way: Way, values: dict[str, Any]) -> Predictor:
    for name in ("device", "precision", "model"):
        if values.get(name) not in (None, "auto", {}):
            raise UserError(f"{name} has no effect on the nearest example, which runs no model.")
    return answering_in(way, NearestExample())


def answering_in(way: Way, model: Predictor) -> Predictor:
    """What answers in a way, given the model that it names."""
    predictor = ClassifierPredictor(model, way) if way.method == "classifier" else model
    predictor.way = replace(way, encoding=model.encoding or way.encoding)
    return predictor
