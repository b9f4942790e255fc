"""Loss and few-shot accuracy on held-out episodes, during training."""

from collections.abc import Sequence

import numpy as np

from mmicl.training.batches import Batches
from mmicl.training.engine import Engine
from mmicl.training.fitting import Fitting
from mmicl.training.plan import Location
from mmicl.training.world import World


def choose_episodes(fitting: Fitting) -> list[Location]:
    """The first episodes of the validation split, without those that are skipped as too long."""
    left, positions = fitting.config.validation.episodes, {}
    for shard in fitting.dataset.shards("validation"):
        if count := min(left, shard.count):
            positions[shard.name], left = np.arange(count), left - count
    skipped = fitting.too_long("validation", positions)
    chosen = ((shard, position) for shard, some in positions.items() for position in some.tolist())
    return [location for location in chosen if location not in skipped]


def validate(
    chosen: Sequence[Location], size: int, batches: Batches, engine: Engine, world: World
) -> dict[str, float]:
    """Accuracy is over the episodes that have a choice of answers. A tie is wrong."""
    groups = (chosen[start : start + size] for start in range(0, len(chosen), size))
    loss = tokens = right = asked = 0.0
    for fetched in batches.stream(groups, rivals=True):
        tokens += fetched.counts["target_tokens"]
        for batch in batches.finish(fetched):
            for row, answers in zip(engine.score(batch).tolist(), batch.answers, strict=True):
                loss -= row[0] * batch.weight
                if rivals := row[1 : len(answers)]:
                    asked += batch.weight
                    right += batch.weight * (row[0] > max(rivals))
    loss, tokens, right, asked = world.total([loss, tokens, right, asked])
    found = {"validation_loss": loss / tokens}
    return found | ({"validation_accuracy": right / asked} if asked else {})
