"""A rank's share of each step, as model inputs. The coming steps are read while one computes."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from mmicl.episodes.records import Episode
from mmicl.io.errors import TrainingError
from mmicl.models.backbone import Inputs
from mmicl.models.features import FeatureStore, Partial, distinct_images
from mmicl.models.running.language import Answers
from mmicl.shards.reader import Dataset
from mmicl.training.data.division import Division
from mmicl.training.data.examples import Example, ExampleMaker
from mmicl.training.data.fitting import Sizes, describe, size_of, sizes_folder
from mmicl.training.data.plan import Location

STEPS_AHEAD = 2
Locations = Sequence[Location]


@dataclass(frozen=True)
class MicroBatch:
    inputs: Inputs
    answers: Answers
    """The target first; in validation, then its rivals."""
    episodes: Sequence[Episode]
    weight: float
    """0 for a stand-in, which a rank with no episodes left runs to keep in step with the others."""


@dataclass(frozen=True)
class Fetched:
    """All of a step that needs no model."""

    parts: list[tuple[list[Example], float]]
    """Each of this rank's micro-batches, with its weight."""
    images: dict[str, Partial]
    sizes: np.ndarray
    """Of the episodes of all ranks."""
    padding: int
    """Tokens, on all ranks."""


class Batches:
    def __init__(
        self,
        dataset: Dataset,
        features: FeatureStore,
        division: Division,
        rank: int = 0,
        *,
        packed: bool = True,
        readers: int = 1,
    ) -> None:
        self._dataset, self._features, self._division = dataset, features, division
        self._rank, self._packed = rank, packed
        self._readers = ThreadPoolExecutor(readers)
        self._loader = ThreadPoolExecutor(1)  # Tokenizers must stay on one thread.

    def close(self) -> None:
        for pool in (self._loader, self._readers):
            pool.shutdown(cancel_futures=True)
        self._features.flush()

    def stream(
        self, batches: Iterator[Locations], maker: ExampleMaker, sizes: Sizes
    ) -> Iterator[Fetched]:
        """An error in a batch is raised when its turn comes, so the steps before it are made."""
        waiting: list[Future[Fetched]] = []
        for locations in batches:
            waiting.append(self._loader.submit(self._fetch, locations, maker, sizes.of(locations)))
            if len(waiting) > STEPS_AHEAD:
                yield waiting.pop(0).result()
        while waiting:
            yield waiting.pop(0).result()

    def finish(self, fetched: Fetched) -> list[MicroBatch]:
        """Encode the images that are new, each once for all the step's micro-batches."""
        features, batches = self._features.finish(fetched.images), []
        for examples, weight in fetched.parts:
            keys, order = distinct_images(example.keys for example in examples)
            inputs = Inputs(
                prompts=[example.ids for example in examples],
                texts=[example.prompt.words for example in examples],
                features=[features[key] for key in keys],
                order=order,
                layouts=[example.layouts for example in examples],
                rows=[list(range(len(examples)))] if self._packed else None,
                supervised=[example.supervised for example in examples],
            )
            answers = [example.answers for example in examples]
            batches.append(MicroBatch(inputs, answers, [e.episode for e in examples], weight))
        return batches

    def _fetch(self, locations: Locations, maker: ExampleMaker, sizes: np.ndarray) -> Fetched:
        lengths = sizes["tokens"].tolist()
        divided = self._division.divide(lengths)
        stand_in = [lengths.index(min(lengths))]
        rows = sorted({row for batch in divided[self._rank] for row in batch or stand_in})
        episodes = list(self._readers.map(lambda row: self._dataset.episode(*locations[row]), rows))
        shown = (digest for episode in episodes for digest in episode.image_hashes())
        maker.tokens.measure(shown, self._dataset.image, self._readers.map)
        examples = dict(zip(rows, map(maker, episodes), strict=True))
        for row, example in examples.items():
            if size_of(example) != sizes[row].item():  # The loss would be scaled wrongly.
                raise TrainingError(
                    f"{describe(self._dataset, locations[row])} is not of the size that was "
                    f"cached for it. Delete {sizes_folder()}, and give the same command again."
                )
        parts = [
            ([examples[row] for row in batch or stand_in], 1.0 if batch else 0.0)
            for batch in divided[self._rank]
        ]
        keys = (key for example in examples.values() for key in example.keys)
        images = self._features.fetch(keys, self._dataset.image, self._readers.map)
        every = ([lengths[row] for row in batch] for batches in divided for batch in batches)
        padding = 0 if self._packed else sum(map(self._division.cost, every)) - sum(lengths)
        return Fetched(parts, images, sizes, padding)
