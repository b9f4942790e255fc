"""Before the first step: how long each episode is, and which the model cannot take.

The ranks share the work and then all know every size, so that they divide each step alike without
a word. What was measured is cached, for a restart.
"""

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np

from mmicl.io.errors import UserError, note
from mmicl.io.files import cache_root, fingerprint, read_cache, write_cache
from mmicl.io.progress import Progress
from mmicl.shards.reader import Dataset
from mmicl.training.config import TrainConfig
from mmicl.training.data.examples import Example, ExampleMaker, TooLong, Unspellable
from mmicl.training.data.plan import Location

_CHUNK = 512
_NAMED = 3
_COLUMNS = ("verdict", "tokens", "target_tokens", "images", "dropped_demonstrations")
SIZE = np.dtype([(name, "<i4") for name in _COLUMNS])
Positions = Mapping[str, np.ndarray]
"""Some episodes, by shard."""


class Verdict(IntEnum):
    UNMEASURED = 0
    FITS = 1
    TOO_LONG = 2
    UNSPELLABLE = 3


@dataclass(frozen=True)
class Share:
    """One rank's part in the work. `gather` gives every rank's value."""

    rank: int = 0
    size: int = 1
    gather: Callable[[Any], list[Any]] = lambda value: [value]


@dataclass(frozen=True)
class Sizes:
    """The `SIZE` of episodes, by shard and position."""

    shards: dict[str, np.ndarray]

    def of(self, locations: Sequence[Location]) -> np.ndarray:
        return np.array([self.shards[shard][position] for shard, position in locations], SIZE)

    def having(self, verdict: Verdict) -> list[Location]:
        return [
            (shard, position)
            for shard, sizes in self.shards.items()
            for position in np.flatnonzero(sizes["verdict"] == verdict).tolist()
        ]

    @property
    def skipped(self) -> set[Location]:
        return {*self.having(Verdict.TOO_LONG), *self.having(Verdict.UNSPELLABLE)}

    @property
    def usable(self) -> np.ndarray:
        parts = [sizes[sizes["verdict"] == Verdict.FITS] for sizes in self.shards.values()]
        return np.concatenate(parts)


def size_of(example: Example) -> tuple[int, ...]:
    counts = example.tokens, example.target_tokens, len(example.keys)
    return Verdict.FITS, *counts, example.dropped_demonstrations


def sizes_folder() -> Path:
    return cache_root() / "sizes"


def describe(dataset: Dataset, location: Location) -> str:
    return f"{dataset.folder}/{location[0]}, episode {location[1]}"


@dataclass(frozen=True)
class Fitting:
    config: TrainConfig
    dataset: Dataset
    maker: ExampleMaker
    share: Share = Share()
    revisions: Sequence[str] | None = None
    """Of the model's bases. Nothing is cached without them."""

    def measure(self, purpose: str, positions: Positions) -> Sizes:
        """Raises if the model cannot take an episode, unless the user lets it be skipped."""
        chunks = [
            (shard, some[start : start + _CHUNK])
            for shard, some in positions.items()
            for start in range(0, len(some), _CHUNK)
        ]
        sizes = Sizes({shard: np.zeros(some.max() + 1, SIZE) for shard, some in positions.items()})
        count, share = sum(map(len, positions.values())), self.share
        quiet = share.rank > 0 or count <= _CHUNK
        with Progress("Measuring episodes", count, quiet=quiet) as progress:
            for start in range(0, len(chunks), share.size):  # No rank waits long for the others.
                for (shard, some), measured in self._one_each(chunks[start : start + share.size]):
                    sizes.shards[shard][some] = measured
                    progress.advance(len(some))
        self._judge(sizes, count, f"of {count:,} {purpose} episodes")
        return sizes

    def _one_each(self, chunks: Sequence[tuple[str, np.ndarray]]) -> Iterator[tuple[Any, Any]]:
        own: np.ndarray | UserError | None = None
        try:
            if self.share.rank < len(chunks):
                own = self._remembered(*chunks[self.share.rank])
        except UserError as error:  # Every rank then refuses alike.
            own = UserError(str(error))
        for chunk, measured in zip(chunks, self.share.gather(own), strict=False):
            if isinstance(measured, UserError):
                raise measured
            yield chunk, measured

    def _remembered(self, shard: str, positions: np.ndarray) -> np.ndarray:
        locations = [(shard, position) for position in positions.tolist()]
        if self.revisions is None:
            return self._measure(locations)
        maker, data = self.maker, self.dataset.manifest.fingerprint
        settings = maker.tokens.config.model_dump(mode="json", exclude={"lora"})
        options = [maker.loss_on, maker.keep_demonstrations, maker.respell, maker.rivals]
        # One is measured anew, so that a change in the code or its libraries is noticed too.
        witness = self._measure(locations[:1]).tolist()
        key = fingerprint([data, locations, [*self.revisions], settings, options, witness])
        path = sizes_folder() / f"{key}.npy"
        with suppress(ValueError, EOFError):
            return np.load(io.BytesIO(read_cache(path) or b"")).astype(SIZE)  # type: ignore[no-any-return]
        measured, stream = self._measure(locations), io.BytesIO()
        np.save(stream, measured)
        write_cache(path, stream.getvalue())
        return measured

    def _measure(self, locations: Sequence[Location]) -> np.ndarray:
        sizes = np.zeros(len(locations), SIZE)
        for row, made in enumerate(self._examples(locations)):
            if isinstance(made, Example):
                sizes[row] = size_of(made)
            else:
                too_long = isinstance(made, TooLong)
                sizes["verdict"][row] = Verdict.TOO_LONG if too_long else Verdict.UNSPELLABLE
        return sizes

    def _examples(self, locations: Sequence[Location]) -> Iterator[Example | UserError]:
        with ThreadPoolExecutor(self.config.readers) as readers:
            episodes = list(readers.map(lambda place: self.dataset.episode(*place), locations))
            shown = (digest for episode in episodes for digest in episode.image_hashes())
            self.maker.tokens.measure(shown, self.dataset.image, readers.map)
        for location, episode in zip(locations, episodes, strict=True):
            try:
                yield self.maker(episode)
            except (TooLong, Unspellable) as error:
                yield error
            except UserError as error:
                raise UserError(f"{describe(self.dataset, location)}: {error}") from None

    def _judge(self, sizes: Sizes, count: int, of_all: str) -> None:
        shorter = "Raise model.max_tokens or model.max_images, or build shorter episodes"
        other = "Choose a model that knows these characters"
        faults = (
            (Verdict.TOO_LONG, "too_long", f"are too long for the model{self._limits}", shorter),
            (
                Verdict.UNSPELLABLE,
                "unspellable",
                "have answers that the tokenizer cannot spell",
                other,
            ),
        )
        notes, none_left = [], len(sizes.skipped) == count
        for verdict, setting, fault, remedy in faults:
            if not (faulty := sizes.having(verdict)):
                continue
            named = zip(faulty, self._examples(faulty[:_NAMED]), strict=False)
            causes = "".join(f"\n  {describe(self.dataset, at)}: {error}" for at, error in named)
            problem = f"{len(faulty):,} {of_all} {fault}:{causes}"
            if none_left:
                raise UserError(f"{problem}\n{remedy}.")
            if getattr(self.config, setting) == "refuse":
                raise UserError(f"{problem}\n{remedy}, or set {setting}=skip.")
            notes.append(f"Skipping: {problem}")
        if shortened := np.count_nonzero(sizes.usable["dropped_demonstrations"]):
            notes.append(f"{shortened:,} {of_all} lose demonstrations to fit{self._limits}.")
        if notes and self.share.rank == 0:
            note("\n".join(notes))

    @property
    def _limits(self) -> str:
        model = self.maker.tokens.config
        tokens = f"{model.max_tokens:,} tokens and " if model.max_tokens else ""
        return f" ({tokens}{model.max_images:,} images)"
