"""The layout of images that a run trains with."""

from collections.abc import Iterator
from pathlib import Path

from mmicl.models.chat.layout import fitted_layout
from mmicl.models.checkpoint import read_info
from mmicl.models.config import ModelConfig
from mmicl.shards.reader import Dataset
from mmicl.training.config import TrainConfig
from mmicl.training.data.plan import BatchPlan

_SAMPLED = 200


def model_for(
    config: TrainConfig, dataset: Dataset, init: Path | None = None, resumed: Path | None = None
) -> ModelConfig:
    """The run's model settings, with the layout that it has had so far, or that fits its data."""
    if resumed:
        own = read_info(resumed).model
        names = ("tiling", "max_pixels", "processor", "blank_line")
        return config.model.model_copy(update={name: getattr(own, name) for name in names})
    if init and read_info(init).model.tiling is None:  # It was trained with the family's own.
        return config.model
    return fitted_layout(config.model, _image_sizes(config, dataset))


def _image_sizes(config: TrainConfig, dataset: Dataset) -> Iterator[tuple[int, int]]:
    plan = BatchPlan(dataset, 1, dataset.count("train"), config.seed, slots=1)
    for place in plan.sample(_SAMPLED):
        for image in dataset.episode(*place).query.images[:1]:
            yield dataset.image(image.hash).size
