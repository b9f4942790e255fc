"""Loss and few-shot accuracy on held-out episodes, during training."""

from itertools import islice

from mmicl.training.batches import Batches
from mmicl.training.engine import Engine
from mmicl.training.job import Job
from mmicl.training.world import World


def validate(job: Job, batches: Batches, engine: Engine, world: World) -> dict[str, float]:
    """Accuracy is over the episodes that have a choice of answers. A tie is wrong."""
    shards, size = job.dataset.shards("validation"), job.config.batch_size
    everything = ((shard.name, position) for shard in shards for position in range(shard.count))
    chosen = list(islice(everything, job.config.validation.episodes))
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
