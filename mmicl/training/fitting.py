"""Finding, before the first step, the episodes that do not fit the model's context."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from mmicl.episodes.prompt import Prompt, render
from mmicl.episodes.records import Episode
from mmicl.errors import UserError, note
from mmicl.io.progress import Progress
from mmicl.models.loading import build_skeleton
from mmicl.models.tokens import PromptTokenizer
from mmicl.shards import Dataset, open_dataset
from mmicl.training.config import TrainConfig
from mmicl.training.plan import BatchPlan, Location

_CHUNK = 256
_NAMED = 3
# Generous bounds, under which an episode is known to fit from the index alone.
_TOKENS_PER_CHARACTER = 4
_TEMPLATE_TOKENS = 512


@dataclass(frozen=True)
class Share:
    """One rank's part in the search. `total` sums each value over the ranks."""

    rank: int = 0
    size: int = 1
    total: Callable[[Sequence[float]], list[float]] = list

    def gather(self, numbers: list[int]) -> list[int]:
        """The numbers of all ranks, in order."""
        sizes = self.total([len(numbers) * (rank == self.rank) for rank in range(self.size)])
        before, after = int(sum(sizes[: self.rank])), int(sum(sizes[self.rank + 1 :]))
        padded = [*[0] * before, *numbers, *[0] * after]
        return sorted(map(int, self.total(padded))) if padded else []


def check_fit(config: TrainConfig) -> None:
    """Refuse a job as training would for episodes that are too long, without loading weights."""
    dataset, tokens = open_dataset(config.data), build_skeleton(config.model).tokens
    steps = config.total_steps(dataset.count("train"))
    plan = BatchPlan(dataset, config.batch_size, steps, config.seed, tokens.slots)
    Fitting(config, dataset, tokens, Share()).too_long("training", plan.episodes())


@dataclass(frozen=True)
class Fitting:
    config: TrainConfig
    dataset: Dataset
    tokens: PromptTokenizer
    share: Share

    def too_long(self, purpose: str, positions: Mapping[str, np.ndarray]) -> set[Location]:
        """Which of these episodes, given by shard, to skip. Raises unless the user allows that."""
        suspects = [
            (shard, position)
            for shard, some in positions.items()
            for position in some[self._may_overflow(shard, some)].tolist()
        ]
        mine = range(self.share.rank, len(suspects), self.share.size)
        long, shortened = [], 0
        for number, episode in zip(mine, self._read([suspects[n] for n in mine]), strict=True):
            if not self.tokens.fits(render(episode, self.tokens.config.prompt_format)):
                if self.tokens.fits(self._shortest(episode)):
                    shortened += 1
                else:
                    long.append(number)
        found = [suspects[number] for number in self.share.gather(long)]
        shortened, count = int(self.share.total([shortened])[0]), sum(map(len, positions.values()))
        of_all = f"of {count:,} {purpose} episodes"
        if found and (self.config.too_long == "refuse" or len(found) == count):
            skip = ", or set too_long=skip" * (len(found) < count)
            raise UserError(
                f"{len(found):,} {of_all} are too long for the model, {self._describe(found)}\n"
                f"Raise model.max_tokens or model.max_images, or build shorter episodes{skip}."
            )
        if found and self.share.rank == 0:
            note(f"Skipping {len(found):,} {of_all} that are too long, {self._describe(found)}")
        if shortened and self.share.rank == 0:
            note(f"{shortened:,} {of_all} lose demonstrations to fit {self._limits}.")
        return set(found)

    @property
    def _limits(self) -> str:
        model = self.tokens.config
        tokens = f"{model.max_tokens:,} tokens and " if model.max_tokens else ""
        return f"{tokens}{model.max_images:,} images"

    def _may_overflow(self, shard: str, positions: np.ndarray) -> np.ndarray:
        model, index = self.tokens.config, self.dataset.episode_index(shard)[positions]
        images, characters = (index[name].astype(float) for name in ("images", "characters"))
        characters += len(model.system + model.instruction)
        slots = np.where(images > 0, self.tokens.most_slots, 0) * images
        most = _TEMPLATE_TOKENS + _TOKENS_PER_CHARACTER * characters + slots
        return np.asarray((images > model.max_images) | (most > (model.max_tokens or np.inf)))

    def _read(self, locations: Sequence[Location]) -> Iterator[Episode]:
        title, quiet = "Measuring episodes", self.share.rank > 0 or len(locations) <= _CHUNK
        with (
            ThreadPoolExecutor(self.config.readers) as readers,
            Progress(title, len(locations), quiet=quiet) as progress,
        ):
            for start in range(0, len(locations), _CHUNK):
                some = locations[start : start + _CHUNK]
                episodes = list(readers.map(lambda place: self.dataset.episode(*place), some))
                shown = (digest for episode in episodes for digest in episode.image_hashes())
                self.tokens.measure(shown, self.dataset.image, readers.map)
                yield from episodes
                progress.advance(len(some))

    def _shortest(self, episode: Episode) -> Prompt:
        kept = episode.demonstrations if self.config.keep_demonstrations else ()
        return render(replace(episode, demonstrations=kept), self.tokens.config.prompt_format)

    def _describe(self, found: Sequence[Location]) -> str:
        lines = [f"which takes {self._limits}:"]
        for (shard, position), episode in zip(found, self._read(found[:_NAMED]), strict=False):
            prompt = self._shortest(episode)
            size = f"{len(self.tokens.prompt_ids(prompt)):,} tokens and {len(prompt.images)} images"
            alone = "" if self.config.keep_demonstrations else " without demonstrations"
            where = f"{self.dataset.folder}/{shard}, episode {position}"
            lines.append(f"  {where}: the query '{episode.query.id}' has {size}{alone}.")
        return "\n".join(lines)
