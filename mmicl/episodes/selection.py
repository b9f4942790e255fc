"""Choosing demonstrations, for building and for evaluation alike."""

import random
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any, Protocol

import numpy as np
from pydantic import Field, TypeAdapter, field_validator, model_validator

from mmicl.io.config import Section, suggest
from mmicl.io.errors import UserError
from mmicl.io.files import derive_seed
from mmicl.io.hooks import HookName

METHODS = ("random", "balanced", "rices", "mmices")
FAISS_FROM = 50_000
"""Pools of this size or more are searched with faiss."""
_QUERY_BLOCK = 256
_RANDOM_TRIES = 32
_MOST_WHITENING_ROWS = 2000
_COMMON = 64
"""A key is common if one in so many of a pool's members has it."""


class SelectionConfig(Section):
    method: str = "random"
    """`random`; `balanced`, which spreads them over the answers; `rices`, the most similar images;
    `mmices`, of `shortlist` similar images the most similar questions; or your own selector, as
    `module:name`."""
    image_encoder: str = "facebook/dinov2-small"
    """A DINOv2, ViT, CLIP or SigLIP model, by hub name or folder. Or a chat model, whose features
    hold an image's text too: that finds like documents far more often."""
    image_settings: dict[str, Any] = {}
    """For a chat model as `image_encoder`: its `tiling` and `max_pixels`. With those of the model
    that answers, each image is encoded once for both."""
    text_encoder: str = "sentence-transformers/all-MiniLM-L6-v2"
    """For `mmices`: a sentence encoder, by hub name or folder."""
    shortlist: int = Field(200, ge=1)
    """For `mmices`: how many similar images are ranked by their questions."""

    @classmethod
    def expand(cls, values: object) -> object:
        if isinstance(values, dict) and "extends" in values:  # `selection=rices selection.x=…`
            return {("method" if key == "extends" else key): value for key, value in values.items()}
        return {"method": values} if isinstance(values, str) else values

    @field_validator("method")
    @classmethod
    def _known_or_own(cls, method: str) -> str:
        if ":" in method:
            return TypeAdapter(HookName).validate_python(method)
        if method not in METHODS:
            raise ValueError(
                f"expected {', '.join(METHODS)} or module:name. {suggest(method, METHODS)}"
            )
        return method

    @model_validator(mode="after")
    def _all_have_an_effect(self) -> "SelectionConfig":
        users = {
            "image_encoder": ("rices", "mmices"),
            "image_settings": ("rices", "mmices"),
            "text_encoder": ("mmices",),
            "shortlist": ("mmices",),
        }
        for name, methods in users.items():
            changed = getattr(self, name) != type(self).model_fields[name].default
            if changed and self.method not in methods:
                raise ValueError(
                    f"{name} has no effect on {self.method}. Set selection.method={methods[0]}"
                )
        return self

    @property
    def is_own(self) -> bool:
        """Whether it names the user's own code."""
        return self.method not in METHODS

    @property
    def compares_samples(self) -> bool:
        """Whether the choice depends on the query."""
        return self.method not in ("random", "balanced")

    @property
    def encoders(self) -> list[str]:
        """The models that the method needs."""
        needed = {"rices": [self.image_encoder], "mmices": [self.image_encoder, self.text_encoder]}
        return needed.get(self.method, [])


@dataclass(frozen=True)
class Guard:
    """Keeps a sample from being shown with itself, or with any that shares an image or group.

    Sample `i` has the integer keys `keys[starts[i]:starts[i + 1]]`.
    """

    starts: np.ndarray
    keys: np.ndarray

    def keys_of(self, sample: int) -> list[int]:
        keys: list[int] = self.keys[self.starts[sample] : self.starts[sample + 1]].tolist()
        return keys

    def filter(self, query: int, candidates: Iterator[int]) -> Iterator[int]:
        """The candidates that may be shown with a query, each once."""
        banned = set(self.keys_of(query))
        for candidate in _distinct(candidates):
            if candidate != query and banned.isdisjoint(self.keys_of(candidate)):
                yield candidate


def guard_of(keys: Sequence[Collection[str]]) -> Guard:
    """From each sample's keys as texts."""
    starts = np.cumsum([0, *map(len, keys)])
    return Guard(starts, np.array([derive_seed(key) for row in keys for key in row]))


class Selector(Protocol):
    def choose(
        self, queries: Sequence[int], shots: Sequence[int], rng: random.Random
    ) -> list[list[int]]:
        """Demonstrations for each query, in prompt order. Fewer only if the pool has no more."""


def _distinct(items: Iterator[int]) -> Iterator[int]:
    seen = set()
    for item in items:
        if item not in seen:
            seen.add(item)
            yield item


def _take(candidates: Iterator[int], count: int) -> list[int]:
    return list(islice(candidates, count))


def _in_random_order(
    members: np.ndarray,
    rng: random.Random,
    expected: int,
    wanted: Callable[[], np.ndarray] | None = None,
) -> Iterator[int]:
    """Cheap random draws first. If they do not suffice, the `wanted` ones or else all, shuffled."""
    for _ in range(_RANDOM_TRIES + 4 * expected if len(members) else 0):
        yield int(members[rng.randrange(len(members))])
    yield from _shuffled(wanted() if wanted else members, random.Random(rng.getrandbits(64)))


def _shuffled(members: np.ndarray, rng: random.Random) -> Iterator[int]:
    """A Fisher-Yates shuffle that costs only as much as is taken from it."""
    swapped: dict[int, int] = {}
    for first in range(len(members)):
        drawn = rng.randrange(first, len(members))
        yield int(members[swapped.get(drawn, drawn)])
        swapped[drawn] = swapped.get(first, first)


class Pool:
    """Samples to draw from. A group that fills much of it is passed over whole, not one by one."""

    def __init__(self, members: np.ndarray, guard: Guard) -> None:
        self.members, self._guard = members, guard
        self.without = lru_cache(_COMMON)(self._without)

    def allowed(self, query: int, expected: int, rng: random.Random) -> Iterator[int]:
        """The members that may be shown with a query, in random order."""
        drawn = _in_random_order(
            self.members, rng, expected, lambda: self.without(self.common_keys(query))
        )
        return self._guard.filter(query, drawn)

    def common_keys(self, query: int) -> tuple[int, ...]:
        """The query's keys that many members have, the commonest first."""
        keys = {key for key in self._guard.keys_of(query) if key in self._holders}
        return tuple(sorted(keys, key=lambda key: (-len(self._holders[key]), key)))

    def _without(self, keys: tuple[int, ...]) -> np.ndarray:
        """The members that have none of these common keys. Queries share the first steps."""
        if not keys:
            return self.members
        members, holders = self.without(keys[:-1]), self._holders[keys[-1]]
        nearest = np.minimum(np.searchsorted(holders, members), len(holders) - 1)
        others: np.ndarray = members[holders[nearest] != members]
        return others

    @cached_property
    def _holders(self) -> dict[int, np.ndarray]:
        """The members that have each common key, sorted."""
        holders: dict[int, list[int]] = {}
        for member in self.members.tolist():
            for key in self._guard.keys_of(member):
                holders.setdefault(key, []).append(member)
        least = max(len(self.members) // _COMMON, 2)
        return {key: np.sort(some) for key, some in holders.items() if len(some) >= least}


class RandomSelector:
    def __init__(self, pool: np.ndarray, guard: Guard) -> None:
        self._pool = Pool(pool, guard)

    def choose(
        self, queries: Sequence[int], shots: Sequence[int], rng: random.Random
    ) -> list[list[int]]:
        return [
            _take(self._pool.allowed(query, count, rng), count)
            for query, count in zip(queries, shots, strict=True)
        ]


class BalancedSelector:
    """Takes one of each label in turn. The labels' order is random, and ignores the query's own."""

    def __init__(self, pool: np.ndarray, guard: Guard, labels: np.ndarray) -> None:
        members = pool[np.argsort(labels[pool], kind="stable")]
        _, starts = np.unique(labels[members], return_index=True)
        self._guard = guard
        self._members = members
        self._bounds = np.append(starts, len(pool))
        self._large: dict[int, Pool] = {}
        self._labels, self._label_numbers = labels, np.arange(len(starts))
        self._label_codes, self._pool = labels[members[starts]], Pool(pool, guard)
        self._labels_without = lru_cache(_COMMON)(self._find_labels_without)

    def choose(
        self, queries: Sequence[int], shots: Sequence[int], rng: random.Random
    ) -> list[list[int]]:
        return [self._one(query, count, rng) for query, count in zip(queries, shots, strict=True)]

    def _one(self, query: int, count: int, rng: random.Random) -> list[int]:
        chosen = _take(self._in_turns(query, count, rng), count)
        rng.shuffle(chosen)
        return chosen

    def _in_turns(self, query: int, count: int, rng: random.Random) -> Iterator[int]:
        def members(label: int) -> Iterator[int]:
            pool = self._members[self._bounds[label] : self._bounds[label + 1]]
            if len(pool) <= _RANDOM_TRIES:
                return self._guard.filter(query, _in_random_order(pool, rng, count))
            if label not in self._large:
                self._large[label] = Pool(pool, self._guard)
            return self._large[label].allowed(query, count, rng)

        def open_labels() -> np.ndarray:
            return self._labels_without(self._pool.common_keys(query))

        labels = _distinct(_in_random_order(self._label_numbers, rng, count, open_labels))
        turn: Iterator[Iterator[int]] = map(members, labels)
        while True:
            alive = []
            for stream in turn:
                if (member := next(stream, None)) is not None:
                    alive.append(stream)
                    yield member
            if not alive:
                return
            turn = iter(alive)

    def _find_labels_without(self, keys: tuple[int, ...]) -> np.ndarray:
        """The numbers of the labels that have a member with none of these common keys."""
        return np.searchsorted(self._label_codes, np.unique(self._labels[self._pool.without(keys)]))


class Vectors(Protocol):
    def __getitem__(self, samples: np.ndarray, /) -> np.ndarray:
        """Unit vectors, one row for each sample."""


@dataclass(frozen=True)
class MeanVectors:
    """A sample's vector is the mean of its items'. One with none is as far from all as from any."""

    vectors: np.ndarray
    items: Mapping[int, Sequence[int]]

    def __getitem__(self, samples: np.ndarray, /) -> np.ndarray:
        means = np.zeros((len(samples), self.vectors.shape[1]), dtype=np.float32)
        for position, sample in enumerate(samples.tolist()):
            means[position] = self.vectors[list(self.items[sample])].sum(axis=0, dtype=np.float32)
        return unit_vectors(means)


class WhitenedVectors:
    """Vectors without their pool's mean, in which its commonest ways of varying count for less."""

    def __init__(self, vectors: Vectors, pool: np.ndarray) -> None:
        some = vectors[pool[:: 1 + len(pool) // _MOST_WHITENING_ROWS]]
        self._vectors, self._mean = vectors, some.mean(0)
        _, spreads, self._axes = np.linalg.svd(some - self._mean, full_matrices=False)
        usual = np.mean(spreads**2) + 1e-12
        self._removed = 1 - np.sqrt(usual / (spreads**2 + usual))

    def __getitem__(self, samples: np.ndarray, /) -> np.ndarray:
        centred = self._vectors[samples] - self._mean
        return unit_vectors(centred - (centred @ self._axes.T * self._removed) @ self._axes)


def unit_vectors(vectors: np.ndarray) -> np.ndarray:
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12))


class SimilarSelector:
    """RICES; with `texts`, MMICES. The most similar demonstration comes last.

    `shown` gives each sample's images. None is shown twice, unless the pool has too few others.
    """

    def __init__(
        self,
        pool: np.ndarray,
        guard: Guard,
        images: Vectors,
        texts: Vectors | None = None,
        shortlist: int = 200,
        shown: Mapping[int, Sequence[int]] | None = None,
    ) -> None:
        self._pool = Pool(pool, guard)
        self._guard = guard
        self._shown = shown or {}
        self._images, self._texts = images, texts
        self._shortlist = shortlist if texts is not None else 0
        self._index = NearestNeighbours(images[pool])

    def choose(
        self, queries: Sequence[int], shots: Sequence[int], rng: random.Random
    ) -> list[list[int]]:
        chosen = []
        for start in range(0, len(queries), _QUERY_BLOCK):
            block = queries[start : start + _QUERY_BLOCK]
            counts = shots[start : start + _QUERY_BLOCK]
            vectors = self._images[np.asarray(block)]
            nearest = self._index.search(vectors, max(*counts, self._shortlist) + _RANDOM_TRIES)
            for query, count, vector, first in zip(block, counts, vectors, nearest, strict=True):
                allowed = self._guard.filter(query, self._ranked(query, vector, first))
                best = _take(self._new_images_first(self._by_question(query, allowed)), count)
                chosen.append(best[::-1])
        return chosen

    def _by_question(self, query: int, ranked: Iterator[int]) -> Iterator[int]:
        """The shortlist with the most similar questions first, and then the rest as they were."""
        shortlist = _take(ranked, self._shortlist)
        if self._texts is not None and shortlist:
            similarity = self._texts[np.asarray(shortlist)] @ self._texts[np.asarray([query])][0]
            yield from (shortlist[i] for i in np.argsort(-similarity, kind="stable"))
        yield from ranked

    def _new_images_first(self, ranked: Iterator[int]) -> Iterator[int]:
        """Samples that repeat an earlier one's image are put off to the end."""
        seen, repeats = set[int](), []
        for sample in ranked:
            images = self._shown.get(sample, ())
            if seen.isdisjoint(images):
                seen.update(images)
                yield sample
            else:
                repeats.append(sample)
        yield from repeats

    def _ranked(self, query: int, vector: np.ndarray, nearest: np.ndarray) -> Iterator[int]:
        """The pool by similarity. The search widens when the guard turns many away."""
        members = self._pool.members
        yield from members[nearest].tolist()
        possible = self._pool.without(self._pool.common_keys(query))
        while len(nearest) < len(members) and len(possible):
            nearest = self._index.search(vector[None], 8 * len(nearest))[0]
            ranked = members[nearest]
            yield from ranked[np.isin(ranked, possible, kind="table")].tolist()


class NearestNeighbours:
    """Exact search by inner product. faiss does the same without the whole matrix of scores."""

    def __init__(self, vectors: np.ndarray) -> None:
        self._vectors, self._faiss = np.ascontiguousarray(vectors, dtype=np.float32), None
        if len(vectors) >= FAISS_FROM:
            try:
                import faiss
            except ImportError:
                raise UserError(
                    f"Searching {len(vectors):,} samples needs mmicl's extra [faiss]."
                ) from None
            self._faiss = faiss

    def search(self, queries: np.ndarray, count: int) -> np.ndarray:
        """[queries, count] positions, the nearest first."""
        count = min(count, len(self._vectors))
        queries = np.ascontiguousarray(queries, np.float32)
        if self._faiss:
            metric = self._faiss.METRIC_INNER_PRODUCT
            scores, nearest = self._faiss.knn(queries, self._vectors, count, metric=metric)
        elif count:
            everything = queries @ self._vectors.T
            nearest = np.argpartition(-everything, count - 1, axis=1)[:, :count]
            scores = np.take_along_axis(everything, nearest, axis=1)
        else:
            return np.zeros((len(queries), 0), dtype=np.int64)
        return np.take_along_axis(nearest, np.lexsort((nearest, -scores)), axis=1)
