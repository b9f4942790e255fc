"""What the frozen image features can do without the language model."""

from collections.abc import Sequence

import numpy as np

from mmicl.episodes.records import Episode
from mmicl.io.images.decoding import ImageLoader
from mmicl.predictors.base import Predictor


def nearest_neighbour(
    predictor: Predictor, episodes: Sequence[Episode], images: ImageLoader
) -> list[bool] | None:
    """Whether the demonstration whose image is nearest, by cosine, has the query's answer."""
    samples = [sample for e in episodes for sample in (e.query, *e.demonstrations)]
    if not all(e.demonstrations for e in episodes) or any(len(s.images) != 1 for s in samples):
        return None
    hashes = list(dict.fromkeys(sample.images[0].hash for sample in samples))
    if (features := predictor.image_features(hashes, images)) is None:
        return None
    unit = features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-12)
    vectors = dict(zip(hashes, unit, strict=True))

    def hit(episode: Episode) -> bool:
        query = vectors[episode.query.images[0].hash]
        nearest = max(
            episode.demonstrations, key=lambda s: float(vectors[s.images[0].hash] @ query)
        )
        return nearest.answers[0] in episode.query.answers

    return [hit(episode) for episode in episodes]
