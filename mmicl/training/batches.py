"""A rank's share of each step, as model inputs. The coming steps are read while one computes."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from mmicl.episodes.prompt import Prompt, render_answers, truncate
from mmicl.episodes.records import Episode
from mmicl.errors import UserError
from mmicl.models.backbone import Backbone, Inputs
from mmicl.models.config import LossOn
from mmicl.models.features import FeatureStore, Partial, distinct_images
from mmicl.models.language import Answers
from mmicl.models.packing import rows_for
from mmicl.models.tokens import ImageLayout
from mmicl.shards import Dataset
from mmicl.training.plan import Location

STEPS_AHEAD = 2
Locations = Sequence[Location]


@dataclass(frozen=True)
class MicroBatch:
    inputs: Inputs
    answers: Answers
    """The target first; in validation, then its rivals."""
    weight: float
    """0 for a filler, which a rank with no episodes left runs to keep in step with the others."""


@dataclass(frozen=True)
class Division:
    """How a batch is divided among ranks and accumulation steps. Any sizes will do."""

    micro_batch_size: int
    rank: int = 0
    world_size: int = 1

    def accumulation(self, batch_size: int) -> int:
        return math.ceil(batch_size / (self.world_size * self.micro_batch_size))

    def slices(self, batch_size: int) -> list[range]:
        mine, count = range(self.rank, batch_size, self.world_size), self.accumulation(batch_size)
        size = math.ceil(len(mine) / count)
        return [mine[i * size : (i + 1) * size] for i in range(count)]


@dataclass(frozen=True)
class _Example:
    prompt: Prompt
    ids: list[int]
    answers: list[list[int]]
    supervised: list[int]
    """The places in `ids` that carry loss too."""
    keys: list[str]
    layouts: list[ImageLayout]


@dataclass(frozen=True)
class Fetched:
    """All of a step that needs no model."""

    parts: list[tuple[list[_Example], list[list[int]] | None, float]]
    """Each micro-batch's examples, its packed rows and its weight."""
    images: dict[str, Partial]
    counts: Counter[str]


class Batches:
    def __init__(
        self,
        dataset: Dataset,
        backbone: Backbone,
        features: FeatureStore,
        division: Division,
        *,
        packed: bool = True,
        readers: int = 1,
        loss_on: LossOn = "last",
    ) -> None:
        self._dataset, self._features, self._division = dataset, features, division
        self._tokens, self._language = backbone.tokens, backbone.language_model.config
        self._packed, self._causal = packed, not self._language.is_encoder_decoder
        self._loss_on, self._format = loss_on, backbone.config.prompt_format
        self._readers = ThreadPoolExecutor(readers)
        self._loader = ThreadPoolExecutor(1)  # Tokenizers must stay on one thread.

    def close(self) -> None:
        for pool in (self._loader, self._readers):
            pool.shutdown(cancel_futures=True)

    def stream(self, batches: Iterator[Locations], *, rivals: bool = False) -> Iterator[Fetched]:
        """An error in a batch is raised when its turn comes, so the steps before it are made."""
        waiting: list[Future[Fetched]] = []
        for locations in batches:
            waiting.append(self._loader.submit(self._fetch, locations, rivals))
            if len(waiting) > STEPS_AHEAD:
                yield waiting.pop(0).result()
        while waiting:
            yield waiting.pop(0).result()

    def finish(self, fetched: Fetched) -> list[MicroBatch]:
        """Encode the images that are new, each once for all the step's micro-batches."""
        features, batches = self._features.finish(fetched.images), []
        for examples, rows, weight in fetched.parts:
            keys, order = distinct_images(example.keys for example in examples)
            inputs = Inputs(
                prompts=[example.ids for example in examples],
                texts=[example.prompt.words for example in examples],
                features=[features[key] for key in keys],
                order=order,
                layouts=[example.layouts for example in examples],
                rows=rows,
                supervised=[example.supervised for example in examples],
            )
            batches.append(MicroBatch(inputs, [example.answers for example in examples], weight))
        return batches

    def _fetch(self, locations: Locations, rivals: bool) -> Fetched:
        slices, counts, parts = self._division.slices(len(locations)), Counter[str](), []
        mine = sorted({row for rows in slices for row in rows or [0]})
        read = self._readers.map(lambda row: self._dataset.episode(*locations[row]), mine)
        episodes = dict(zip(mine, read, strict=True))
        shown = (digest for episode in episodes.values() for digest in episode.image_hashes())
        self._tokens.measure(shown, self._dataset.image, self._readers.map)
        for rows in slices:
            tally = counts if rows else Counter[str]()
            examples = [
                self._example(episodes[r], locations[r], tally, rivals) for r in rows or [0]
            ]
            parts.append((examples, self._arrange(examples, tally), float(bool(rows))))
        keys = (key for examples, *_ in parts for example in examples for key in example.keys)
        images = self._features.fetch(keys, self._dataset.image, self._readers.map)
        return Fetched(parts, images, counts)

    def _arrange(self, examples: list[_Example], counts: Counter[str]) -> list[list[int]] | None:
        lengths = [len(e.ids) + self._causal * (len(e.answers[0]) - 1) for e in examples]
        rows = rows_for(self._language, lengths) if self._packed else None
        filled = [sum(lengths[index] for index in row) for row in rows] if rows else lengths
        counts.update(tokens=sum(filled), padded_tokens=max(filled) * len(filled))
        return rows

    def _example(
        self, episode: Episode, location: Location, counts: Counter[str], rivals: bool
    ) -> _Example:
        tokens, limit = self._tokens, self._tokens.config.max_target_tokens
        where = f"{self._dataset.folder}/{location[0]}, episode {location[1]}"
        try:
            fitted, prompt = truncate(episode, tokens.fits, self._format)
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
        if not prompt.target.strip():
            raise UserError(f"{where}: the query '{episode.query.id}' has no answer to learn.")
        others = render_answers(fitted, _rivals(episode), self._format) if rivals else []
        answers = [tokens.answer_ids(text) for text in (prompt.target, *others)]
        counts["dropped_demonstrations"] += len(episode.demonstrations) - len(fitted.demonstrations)
        counts["cut_targets"] += len(answers[0]) > limit
        supervised = [] if rivals else tokens.answer_places(prompt, self._loss_on)
        counts["target_tokens"] += min(len(answers[0]), limit) + len(supervised)
        ids, cut = tokens.prompt_ids(prompt), [answer[:limit] for answer in answers]
        keys, layouts = tokens.feature_keys(prompt), tokens.layouts(prompt)
        return _Example(prompt, ids, cut, supervised, keys, layouts)


def _rivals(episode: Episode) -> list[str]:
    """The wrong answers of an episode that has a choice: other options, or other classes."""
    query, shown = episode.query, [sample.answers[0] for sample in episode.demonstrations]
    choices = {"classification": shown, "statement": ["yes", "no"]}.get(query.task, query.options)
    return [answer for answer in dict.fromkeys(choices) if answer not in query.answers]
