"""An image's frozen features, in named parts of unit length, and the ways to weigh the parts."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mmicl.classifier import pixels
from mmicl.classifier.config import ENCODER_VARIABLE, OWN_ENCODER, USUAL_ENCODER
from mmicl.io.errors import UserError
from mmicl.io.images.decoding import ImageLoader
from mmicl.models.hub import Base, fetch_base
from mmicl.predictors.base import Predictor

USUAL = "balanced"
MIXTURES: Mapping[str, Mapping[str, float]] = {
    USUAL: {"object": 0.6, "centre": 1.0, "colour": 0.25, "edges": 0.3},
    "colour": {"object": 0.6, "centre": 1.0, "colour": 1.2, "edges": 0.05},
    "shape": {"object": 0.6, "centre": 1.0, "colour": 0.02, "edges": 1.5},
    "whole-image": {"object": 1.0, "centre": 0.2, "colour": 0.02, "edges": 0.02},
}


@dataclass(frozen=True)
class Features:
    name: str
    """Where they come from, for the user."""
    fingerprint: str
    widths: Mapping[str, int]
    """Of each part, in order. The first serves nearest neighbour."""
    compute: Callable[[Sequence[str], ImageLoader], np.ndarray]
    familiar: tuple[float, float] = (0.0, 1.0)
    """The range in which the familiarity that "none of these" starts at must lie."""

    def __call__(self, hashes: Sequence[str], images: ImageLoader) -> np.ndarray:
        vectors = self.compute(hashes, images).astype(np.float64)
        parts = np.split(vectors, np.cumsum([*self.widths.values()])[:-1], axis=1)
        return np.hstack([p / np.maximum(np.linalg.norm(p, axis=1)[:, None], 1e-12) for p in parts])

    @property
    def are_learnt(self) -> bool:
        return "object" in self.widths

    def mixtures(self) -> dict[str, np.ndarray]:
        """For each mixture, what to multiply features by. They then have unit length."""
        factors = {}
        for name in MIXTURES if len(self.widths) > 1 else [USUAL]:
            weights = np.array([MIXTURES[name][part] for part in self.widths])
            factors[name] = np.sqrt(np.repeat(weights / weights.sum(), [*self.widths.values()]))
        return factors


def choose_features(
    encoder: str | None, predictor: Predictor, sample: str, images: ImageLoader
) -> Features:
    """The features that the setting names. `sample` is the hash of any of the images."""
    name = encoder or os.environ.get(ENCODER_VARIABLE)
    if name == OWN_ENCODER:
        return _own(predictor, sample, images)
    try:
        base = fetch_base(name or USUAL_ENCODER)
    except UserError as error:
        if name:
            raise
        raise UserError(
            f"{error} It gives the classifier's features. Set the environment variable "
            f"{ENCODER_VARIABLE} to a copy's folder, or {ENCODER_VARIABLE}={OWN_ENCODER} for the "
            "model's own features, which are less accurate."
        ) from None
    return _dinov2(name or USUAL_ENCODER, base, predictor.device_name)


def _dinov2(name: str, base: Base, device: str) -> Features:
    from mmicl.classifier import dinov2
    from mmicl.models.hardware import inference_hardware

    widths = dinov2.widths(base)
    store = dinov2.store(base, inference_hardware(device, "fp32")[0])

    def compute(hashes: Sequence[str], images: ImageLoader) -> np.ndarray:
        return np.stack([each.numpy() for each in store.get(hashes, images)])

    return Features(f"{name} with colours and edges", base.revision, widths, compute, (0.33, 0.75))


def _own(predictor: Predictor, sample: str, images: ImageLoader) -> Features:
    def describe(hashes: Sequence[str], images: ImageLoader) -> np.ndarray:
        return np.stack([pixels.describe(images(digest)) for digest in hashes])

    def compute(hashes: Sequence[str], images: ImageLoader) -> np.ndarray:
        return np.asarray(predictor.image_features(hashes, images))

    if (vectors := predictor.image_features([sample], images)) is None:
        return Features("colours and edges, as the model has none", "", pixels.WIDTHS, describe)
    return Features("the model's own", OWN_ENCODER, {"object": vectors.shape[1]}, compute)
