"""Loss and few-shot accuracy on held-out episodes, during training."""

from dataclasses import replace

import numpy as np

from mmicl.training.data.batches import Batches
from mmicl.training.data.fitting import Fitting, Verdict
from mmicl.training.engine import Engine
from mmicl.training.ranks.world import World


class Validation:
    """On the first episodes of the validation split, without those that are skipped."""

    def __init__(self, fitting: Fitting) -> None:
        left, positions = fitting.config.validation.episodes, {}
        for shard in fitting.dataset.shards("validation"):
            if count := min(left, shard.count):
                positions[shard.name], left = np.arange(count), left - count
        self._maker, self._size = (
            replace(fitting.maker, respell=0, rivals=True),
            fitting.config.batch_size,
        )
        self._sizes = replace(fitting, maker=self._maker).measure("validation", positions)

    def run(self, batches: Batches, engine: Engine, world: World) -> dict[str, float]:
        """Accuracy is over the episodes that have a choice of answers. A tie is wrong."""
        chosen, size = self._sizes.having(Verdict.FITS), self._size
        groups = (chosen[start : start + size] for start in range(0, len(chosen), size))
        loss = right = asked = 0.0
        for fetched in batches.stream(groups, self._maker, self._sizes):
            for batch in batches.finish(fetched):
                for row, answers in zip(engine.score(batch).tolist(), batch.answers, strict=True):
                    loss -= row[0] * batch.weight
                    if (rivals := row[1 : len(answers)]) and batch.weight:
                        asked += 1
                        right += int(row[0] > max(rivals))
        loss, right, asked = world.total([loss, right, asked])
        metrics = {"validation_loss": loss / int(self._sizes.usable["target_tokens"].sum())}
        return metrics | ({"validation_accuracy": right / asked} if asked else {})
