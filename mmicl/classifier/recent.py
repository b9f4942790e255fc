"""Reusing a model's last classifier, so that a call with the same examples costs only its query."""

import weakref
from pathlib import Path
from typing import cast

import numpy as np
from PIL import Image

from mmicl.classifier.config import ClassifierConfig
from mmicl.classifier.core import Classifier
from mmicl.classifier.examples import Examples, Pairs
from mmicl.io.images.decoding import content_hash, read_image_file
from mmicl.predictors.base import Predictor


def classifier_for(predictor: Predictor, pairs: Pairs) -> Classifier:
    """A classifier of these examples. It lasts no longer than the caller keeps the model."""
    return classifier_of(predictor, examples_for(predictor, pairs), ClassifierConfig())


def examples_for(predictor: Predictor, pairs: Pairs) -> Examples:
    """The pairs, checked. If they are the model's last, they are not decoded again."""
    marks = [(_mark(image), repr(label)) for image, label in pairs]
    known, examples = vars(predictor).get("_last_examples", (None, None))
    if not examples or known != marks:
        examples = Examples.check(pairs)
        vars(predictor)["_last_examples"] = marks, examples
    return cast(Examples, examples)


def classifier_of(predictor: Predictor, examples: Examples, config: ClassifierConfig) -> Classifier:
    """The model's last classifier, if that is of these very examples and settings."""
    last: Classifier | None = vars(predictor).get("_last_classifier")
    if not last or last.examples is not examples or last.config != config:
        last = Classifier(cast(Predictor, weakref.proxy(predictor)), examples, config)
        vars(predictor)["_last_classifier"] = last
    return last


def _mark(image: object) -> object:
    """What tells that an image has changed, without decoding it."""
    if isinstance(image, Path):
        return image.absolute(), content_hash(read_image_file(image))
    if isinstance(image, np.ndarray):
        return image.shape, image.dtype, content_hash(image.tobytes())
    if isinstance(image, Image.Image):
        return image.size, image.mode, image.getpalette(), content_hash(image.tobytes())
    return content_hash(image) if isinstance(image, bytes) else object()
