"""A rank's share of each step, as model inputs."""

import math
from collections import Counter
from dataclasses import dataclass

from mmicl.errors import UserError
from mmicl.models.backbone import Inputs
from mmicl.models.features import FeatureStore
from mmicl.models.tokens import PromptTokenizer
from mmicl.prompt import Prompt, truncate
from mmicl.shards import Dataset
from mmicl.training.plan import BatchPlan


@dataclass(frozen=True)
class MicroBatch:
    inputs: Inputs
    targets: list[list[int]]
    weight: float
    """0 for a filler, which a rank with no episodes left runs to keep in step with the others."""


@dataclass(frozen=True)
class StepData:
    micro_batches: list[MicroBatch]
    counts: Counter[str]


@dataclass(frozen=True)
class Division:
    """How a batch is divided among ranks and accumulation steps. Any sizes will do."""

    batch_size: int
    micro_batch_size: int
    rank: int = 0
    world_size: int = 1

    @property
    def accumulation(self) -> int:
        return math.ceil(self.batch_size / (self.world_size * self.micro_batch_size))

    def slices(self) -> list[range]:
        mine = range(self.rank, self.batch_size, self.world_size)
        size = math.ceil(len(mine) / self.accumulation)
        return [mine[i * size : (i + 1) * size] for i in range(self.accumulation)]


@dataclass(frozen=True)
class Batches:
    dataset: Dataset
    plan: BatchPlan
    division: Division
    tokens: PromptTokenizer
    features: FeatureStore

    def load(self, step: int) -> StepData:
        locations, counts = self.plan.batch(step), Counter[str]()
        micro_batches = []
        for rows in self.division.slices():
            tally = counts if rows else Counter[str]()
            examples = [self._example(*locations[row], tally) for row in rows or [0]]
            prompts, targets = [prompt for prompt, _ in examples], [ids for _, ids in examples]
            inputs = self.features.inputs(prompts, self.tokens, self.dataset.image)
            tally["prompt_tokens"] += sum(map(len, inputs.prompts))
            tally["padded_tokens"] += max(map(len, inputs.prompts)) * len(prompts)
            micro_batches.append(MicroBatch(inputs, targets, float(bool(rows))))
        return StepData(micro_batches, counts)

    def _example(self, shard: str, position: int, counts: Counter[str]) -> tuple[Prompt, list[int]]:
        episode = self.dataset.episode(shard, position)
        where = f"{self.dataset.folder}/{shard}, episode {position}"
        try:
            fitted, prompt = truncate(episode, self.tokens.fits)
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
        if not prompt.target.strip():
            raise UserError(f"{where}: the query '{episode.query.id}' has no answer to learn.")
        target, limit = self.tokens.answer_ids(prompt.target), self.tokens.config.max_target_tokens
        counts["dropped_demonstrations"] += len(episode.demonstrations) - len(fitted.demonstrations)
        counts["cut_targets"] += len(target) > limit
        counts["target_tokens"] += min(len(target), limit)
        return prompt, target[:limit]
