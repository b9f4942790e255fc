"""Reusing a model's last classifier, so that a call with the same examples costs only its query."""

import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import numpy as np
from PIL import Image

from mmicl.classifier.config import ClassifierConfig
from mmicl.classifier.core import Classifier
from mmicl.classifier.examples import Examples, Pairs
from mmicl.io.images import content_hash, read_image_file
from mmicl.predictors.base import Predictor


def classifier_for(
    predictor: Predictor,
    pairs: Pairs,
    config: ClassifierConfig | None = None,
    names: Sequence[str] = (),
) -> Classifier:
    """A classifier of these examples. It lasts no longer than the caller keeps the model."""
    key = [(_mark(image), repr(label)) for image, label in pairs], config, list(names)
    known, classifier = vars(predictor).get("_last_classifier", (None, None))
    if not classifier or known != key:
        model = cast(Predictor, weakref.proxy(predictor))
        classifier = Classifier(model, Examples.check(pairs, names), config)
        vars(predictor)["_last_classifier"] = key, classifier
    return cast(Classifier, classifier)


def _mark(image: object) -> object:
    """What tells that an image has changed, without decoding it."""
    if isinstance(image, Path):
        return image.absolute(), content_hash(read_image_file(image))
    if isinstance(image, np.ndarray):
        return image.shape, image.dtype, content_hash(image.tobytes())
    if isinstance(image, Image.Image):
        return image.size, image.mode, image.getpalette(), content_hash(image.tobytes())
    return content_hash(image) if isinstance(image, bytes) else object()
