"""`mmicl inspect --model`: a data set's prompts exactly as a model reads them."""

from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from mmicl.io.config import Section, merge, validate
from mmicl.io.errors import UserError, printable
from mmicl.io.files import Folder
from mmicl.models.checkpoint import RUN_FORMAT, RUN_INFO
from mmicl.models.config import LossOn
from mmicl.predictors.loading import is_endpoint, locate, locate_way, model_config
from mmicl.shards.reader import Dataset


class PromptSettings(Section):
    """The settings of `mmicl inspect --model`."""

    model: dict[str, Any] = {}
    """Changes to the model's settings, such as `model.format=mic`."""
    loss_on: LossOn | None = None
    """As in training. Default: that of the model's run, or `last`."""
    split: Literal["train", "validation", "test"] = "train"
    """Where the episodes come from."""
    episodes: int = Field(3, ge=1, le=1000)
    """How many are printed."""


def read_prompts(dataset: Dataset, model: str, values: Mapping[str, Any]) -> list[dict[str, Any]]:
    settings = validate(PromptSettings, dict(values))
    if is_endpoint(model):
        raise UserError(
            "An endpoint applies its template out of our sight. Name its model instead."
        )
    changes = settings.model
    if way := locate_way(model):
        if not way.model:
            raise UserError("The nearest example reads no prompt. Name a model.")
        model, changes = way.model, merge(way.model_settings, changes)
    checkpoint = locate(model)
    config = model_config(model, checkpoint, changes)
    episodes = list(islice(dataset.episodes(settings.split), settings.episodes))

    from mmicl.training.data.preview import read_as

    return read_as(
        config, episodes, dataset.image, loss_on=settings.loss_on or _trained_with(checkpoint)
    )


def _trained_with(checkpoint: Path | None) -> LossOn:
    if not checkpoint or not (run := Folder(checkpoint.resolve().parent.parent)).exists(RUN_INFO):
        return "last"
    loss_on: LossOn = run.read_record(RUN_INFO, RUN_FORMAT)["config"].get("loss_on", "last")
    return loss_on


def prompts_text(prompts: Sequence[Mapping[str, Any]]) -> str:
    text = "\n\nAs the model reads them. What stands in ⟦ ⟧ carries loss."
    for prompt in prompts:
        count = prompt["dropped_demonstrations"]
        dropped = f", after dropping {count} demonstrations to fit" if count else ""
        size = f"{prompt['tokens']:,} tokens, {prompt['images']} images"
        text += f"\n\n── {prompt['id']}: {size}{dropped}\n{prompt['text']}"
    return printable(text)
