"""The model of an evaluation or an audit: finding it, and loading it late."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from pydantic import Field

from mmicl.api.arguments import PathLike, as_text
from mmicl.api.shared.load import answering_in, nearest_example
from mmicl.io.config import Section, merge
from mmicl.io.errors import UserError
from mmicl.io.files import fingerprint
from mmicl.io.images.sets import ImageSet
from mmicl.models.checkpoint import read_info
from mmicl.models.embedding import Encoding, own_encoder
from mmicl.outputs.identity import of_settings
from mmicl.predictors.base import Predictor
from mmicl.predictors.copies import load_copies
from mmicl.predictors.loading import (
    chat_encoder,
    check_local,
    is_endpoint,
    known_training_images,
    locate_way,
    training_images_of,
)
from mmicl.ways.way import Way
from mmicl_eval.benchmarks.base import OwnEncoder
from mmicl_eval.running.runner import Loader

Model = PathLike | Predictor


class ModelSettings(Section):
    """How `classify`, `serve` and `predict` run their model."""

    model: dict[str, Any] = {}
    """Changes to the model's settings, such as `model.max_tokens=1024`."""
    device: str = "auto"
    """`cpu`, `cuda` or `cuda:N`, for the model and the classifier's encoder."""
    precision: str = "auto"
    """Of the model: `fp32`, `bf16`, `int8` on a CPU, or `auto`: bf16 where the hardware has it."""
    ranks: int | None = Field(None, ge=1)
    """Copies of the model that share the work. Default: one for each visible GPU."""


class ChosenModel(NamedTuple):
    """What is known of a model before it is loaded."""

    load: Loader
    weights: str
    """The digest of its weights, if it is a checkpoint."""
    training_images: ImageSet
    way: Way | None = None
    encoder: OwnEncoder = dict


def images_unseen_by(run: object) -> ImageSet:
    """The training images of the run that the setting `unseen_by` names, if it is given."""
    if not run:
        return ImageSet()
    if not (images := training_images_of(str(run))) and not check_local(str(run)):
        raise UserError(
            f"unseen_by has no effect: no training images of {run} are known. Give a training run."
        )
    return images


def find_model(model: Model, values: Mapping[str, Any]) -> ChosenModel:
    unseen = images_unseen_by(values.get("unseen_by"))
    if isinstance(model, Predictor):
        for key in sorted(values.keys() & {"model", "device", "precision"}):
            raise UserError(f"The model is loaded already, so give its {key} to mmicl.load.")
        if "ranks" in values and "rank" not in values:
            raise UserError(
                "The model is loaded already, on one device. Give its name in place of it, or "
                "leave out ranks."
            )
        trained = model.training_images
        if not trained and model.checkpoint:
            trained = known_training_images(model.checkpoint)
        trained |= unseen | _learnt(model.way)
        vision = model.encoding and model.encoding.vision
        encoder = partial(own_encoder, vision.tokens.config) if vision else dict
        return ChosenModel(lambda: model, "", trained, model.way, encoder)
    name = as_text("model", model, "a path, a name, a URL, or a model from mmicl.load")
    if not isinstance(values.get("model", {}), dict):
        raise UserError("Name the model with --model, and change its settings with model.KEY=…")
    way = locate_way(name)
    chosen = _of_way(way, values) if way else _by_name(name, values)
    return chosen._replace(training_images=chosen.training_images | unseen)


def _of_way(way: Way, values: Mapping[str, Any]) -> ChosenModel:
    if way.method == "nearest_example":
        predictor = nearest_example(way, {} if "rank" in values else dict(values))
        return ChosenModel(lambda: predictor, "", ImageSet(), way)
    device, precision = (str(values.get(name, "auto")) for name in ("device", "precision"))
    way = replace(way, encoding=Encoding(device, precision))
    plain = _by_name(way.model, merge({"model": dict(way.model_settings)}, values))
    is_known = plain.weights and way.method == "model"
    return ChosenModel(
        lambda: answering_in(way, plain.load()),
        fingerprint([plain.weights, way.model_settings]) if is_known else "",
        plain.training_images | _learnt(way),
        way,
        plain.encoder,
    )


def _learnt(way: Way | None) -> ImageSet:
    """The classifier is fitted to all its examples, so they count as training images."""
    return way.examples.image_set() if way and way.method == "classifier" else ImageSet()


def _by_name(name: str, values: Mapping[str, Any]) -> ChosenModel:
    checkpoint, changes = check_local(name), values.get("model", {})
    if is_endpoint(name) and "device" in values and "rank" not in values:
        raise UserError("device has no effect on an endpoint: its server decides. Leave it out.")
    weights = of_settings(read_info(checkpoint)) if checkpoint else ""
    trained = training_images_of(str(checkpoint or changes.get("pretrained") or name))
    return ChosenModel(
        partial(load_copies, name, values),
        weights,
        trained,
        None,
        partial(chat_encoder, name, changes),
    )
