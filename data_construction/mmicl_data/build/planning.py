"""Choosing each episode's query, demonstrations, template and labels."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np

from mmicl.episodes.fewshot import TERSE, Classes, draw_episode, lower_ways, made_up_labels
from mmicl.episodes.kinds import OPEN_TASKS
from mmicl.episodes.prompt import fallback_for, suits
from mmicl.episodes.records import ImageRef, Sample, Template
from mmicl.episodes.schemas import ROWS_FOR_SCHEMA, Schema, schema_of
from mmicl.episodes.selection import Guard, Selector
from mmicl.episodes.templates import Templates
from mmicl.io.errors import UserError
from mmicl.io.files import derive_seed
from mmicl.io.images.bank import ImageReader
from mmicl.io.images.decoding import load_image
from mmicl.models.retrieval import NumberedSamples, make_selector
from mmicl.shards.format import SPLITS
from mmicl_data.build.catalog import Catalog
from mmicl_data.build.config import SettledSource
from mmicl_data.build.images import Findings
from mmicl_data.build.mixing import MixMethod, draw_queries, share_episodes

MIN_POOL_PER_SHOT = 8
TRIED_QUERIES = 200


class Plan(NamedTuple):
    """An episode by row numbers. Its template is drawn from `choice` once the query is read."""

    query: int
    demonstrations: list[int]
    choice: int
    labels: dict[str, str] | None = None
    fixed: bool = False
    """Whether the query names its demonstrations."""
    schema: Schema | None = None


@dataclass(frozen=True)
class _Classes:
    members: Classes
    names: dict[int, str]
    shapes: list[tuple[int, int]]


class Planner:
    def __init__(
        self,
        sources: Sequence[SettledSource],
        catalog: Catalog,
        findings: Findings,
        guard: Guard,
        splits: np.ndarray,
        fixed: dict[int, list[int]],
    ) -> None:
        """`splits` holds each row's split number, or -1 for a row that is not used."""
        self._sources, self._catalog, self._findings = sources, catalog, findings
        self._guard, self._splits, self._fixed = guard, splits, fixed
        self._selector = cache(self._make_selector)
        self._schema = cache(self._find_schema)
        self._classes = cache(self._find_classes)

    def rows(self, source: int, split: int) -> np.ndarray:
        return np.flatnonzero((self._catalog.rows["source"] == source) & (self._splits == split))

    def queries(self, split: int, mix: MixMethod, episodes: int | None, seed: int) -> np.ndarray:
        """A split's queries in their stored order. A held-out row is a query once."""
        sources = self._sources
        rows = [self.rows(source, split) for source in range(len(sources))]
        counts = [len(own) for own in rows]
        if SPLITS[split] == "train":
            weights, quotas = [s.own.weight for s in sources], [s.own.quota for s in sources]
            counts = share_episodes(mix, counts, weights, quotas, episodes)
        rng = np.random.default_rng(derive_seed(seed, "queries", split))
        drawn = []
        for source, own, count in zip(sources, rows, counts, strict=True):
            if count and not len(own):
                raise UserError(f"The source '{source.name}' has a quota but no training rows.")
            drawn.append(draw_queries(own, count, rng))
        return rng.permutation(np.concatenate(drawn))

    def check(self, queries: dict[str, np.ndarray]) -> None:
        """Try each source and split: too few rows or classes stop a build before it writes."""
        if not any(map(len, queries.values())):
            raise UserError("These settings make no episodes. Check the quotas and weights.")
        for split, rows in enumerate(queries.values()):
            owners = self._catalog.rows["source"][rows]
            for source in np.unique(owners):
                self.plan(rows[owners == source][:TRIED_QUERIES], split, random.Random(0))

    def plan(self, queries: np.ndarray, split: int, rng: random.Random) -> list[Plan]:
        """Queries of one source and task share a pool, and are served together."""
        kinds: dict[tuple[int, int], list[int]] = {}
        for position, kind in enumerate(self._catalog.rows[["source", "task"]][queries].tolist()):
            kinds.setdefault(kind, []).append(position)
        plans: dict[int, Plan] = {}
        for (source, task), positions in kinds.items():
            rows = queries[positions].tolist()
            if self._sources[source].own.is_n_way:
                made = [self._n_way(source, split, row, rng) for row in rows]
            else:
                made = self._from_pool(source, task, rows, rng)
            plans.update(zip(positions, made, strict=True))
        return [plans[position] for position in range(len(queries))]

    def _from_pool(self, source: int, task: int, rows: list[int], rng: random.Random) -> list[Plan]:
        choices, exact = self._sources[source].shots, self._sources[source].exact
        fixed = self._catalog.rows["fixed"]
        shots = [0 if fixed[row] else rng.choice(choices) for row in rows]
        chosen = self._selector(source, task).choose(rows, shots, rng) if any(shots) else None
        plans = []
        for row, wanted, drawn in zip(rows, shots, chosen or [[]] * len(rows), strict=True):
            if exact and len(drawn) < wanted:
                advice = "Lower the shots."
                if not (self._splits == 0).any():
                    advice = (
                        "All rows are held out: set shots=0, or as_split=train to train on them."
                    )
                raise UserError(
                    f"{self._catalog.where(row)}: {wanted} demonstrations were asked for, but only "
                    f"{len(drawn)} training rows share no image or group with it. " + advice
                )
            shown = self._fixed.get(row, drawn)
            is_fixed = row in self._fixed
            schema = self._schema_among(shown) if is_fixed else self._schema(source, task)
            plans.append(Plan(row, shown, rng.getrandbits(32), fixed=is_fixed, schema=schema))
        return plans

    def _find_schema(self, source: int, task: int) -> Schema | None:
        """That of the source's training rows, or of all its rows if none is for training."""
        rows = self._catalog.rows
        alike = (rows["source"] == source) & (rows["task"] == task) & (self._splits >= 0)
        training = alike & (self._splits == 0)
        chosen = np.flatnonzero(training if training.any() else alike)
        return self._schema_among(chosen[:ROWS_FOR_SCHEMA].tolist())

    def _schema_among(self, rows: list[int]) -> Schema | None:
        catalog = self._catalog
        if not rows or catalog.tasks[catalog.rows["task"][rows[0]]] not in OPEN_TASKS:
            return None
        return schema_of(catalog.sample(row).answers[0] for row in rows)

    def _make_selector(self, source: int, task: int) -> Selector:
        """Demonstrations are training rows in every split: held-out rows are only ever asked."""
        rows, pool = self._catalog.rows, self.rows(source, 0)
        if not len(pool):  # As for test.csv, with train.csv as another source.
            alike = (rows["task"] == task) & (rows["fixed"] == 0)
            pool = np.flatnonzero(alike & (self._splits == 0))
        same_task = pool[rows["task"][pool] == task]
        # A table's few rows of another kind, such as those with options, borrow from the rest.
        needed = MIN_POOL_PER_SHOT * max(self._sources[source].shots)
        pool = same_task if len(same_task) > needed else pool
        queries = np.flatnonzero((rows["source"] == source) & (self._splits >= 0))
        numbered = _numbered(self._catalog, self._findings, np.union1d(queries, pool))
        return make_selector(self._sources[source].selection, numbered, pool, self._guard)

    def _find_classes(self, number: int, split: int) -> _Classes:
        source, labels = self._sources[number], self._catalog.rows["label"]
        by_label: dict[int, list[int]] = {}
        for row in self.rows(number, split).tolist():
            by_label.setdefault(int(labels[row]), []).append(row)
        names = {
            label: self._catalog.sample(rows[0]).answers[0] for label, rows in by_label.items()
        }
        asked = source.own.ways if "ways" in source.own.model_fields_set else []
        if SPLITS[split] == "train" and len(asked) == 1 and 2 <= len(names) < asked[0]:
            raise UserError(
                f"The source '{source.name}' has {len(names)} training classes, too few for "
                f"{asked[0]} ways. Set its ways={len(names)}."
            )
        ways, shots = lower_ways(source.own.ways, len(names), SPLITS[split]), source.shots
        limit = source.own.max_demonstrations
        shapes = [(n, k) for n in ways for k in shots if limit is None or n * k <= limit]
        if not shapes:
            raise UserError(f"No pair of ways and shots is within max_demonstrations={limit}.")
        members = Classes({names[label]: rows for label, rows in by_label.items()})
        return _Classes(members, names, shapes)

    def _n_way(self, number: int, split: int, query: int, rng: random.Random) -> Plan:
        classes = self._classes(number, split)
        name = classes.names[int(self._catalog.rows["label"][query])]
        draw = draw_episode(
            classes.members, query, name, rng.choice(classes.shapes), rng, self._guard
        )
        # Without demonstrations nothing could reveal a made-up label, so the name stays.
        made_up = self._sources[number].own.labels == "made_up" and draw.demonstrations
        labels = made_up_labels(draw.classes, SPLITS[split], rng) if made_up else None
        return Plan(query, draw.demonstrations, rng.getrandbits(32), labels)


def _numbered(catalog: Catalog, findings: Findings, members: np.ndarray) -> NumberedSamples:
    numbers, reader = dict[str, int](), ImageReader()

    def sample(row: int) -> Sample:
        own = [(findings.hash(number), number) for number in catalog.images_of(row)]
        numbers.update(own)
        return replace(catalog.sample(row), images=tuple(ImageRef(digest) for digest, _ in own))

    return NumberedSamples(
        members,
        catalog.rows["label"],
        sample,
        lambda digest: load_image(reader.read(catalog.images[numbers[digest]], check=False)[0]),
        lambda digest: findings.pixel_hashes[findings.originals[numbers[digest]]].decode(),
    )


def pick_template(plan: Plan, query: Sample, templates: Templates) -> Template:
    if plan.labels:
        return TERSE
    suitable = [template for template in templates[query.task] if suits(template, query)]
    return suitable[plan.choice % len(suitable)] if suitable else fallback_for(query)
