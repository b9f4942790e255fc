"""Writing the planned episodes and their pictures. A shard that is already whole is kept."""

import json
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from mmicl.episode import Episode, ImageRef, Sample
from mmicl.errors import UserError
from mmicl.files import Folder, derive_seed
from mmicl.layouts.pictures import PictureReader
from mmicl.layouts.rows import Picture
from mmicl.media import content_hash
from mmicl.progress import track
from mmicl.shards import Dataset, writer
from mmicl.shards import format as fmt
from mmicl.shards.format import StoredFile
from mmicl.templates import Templates
from mmicl_data.catalog import Catalog
from mmicl_data.config import DataConfig
from mmicl_data.executors import Executor
from mmicl_data.pictures import Findings
from mmicl_data.planning import Plan, Planner, pick_template

_Task = Callable[[], list[StoredFile]]


@dataclass(frozen=True)
class _Shard:
    """Where a shard goes, and what an earlier manifest says of it."""

    folder: Folder
    counts: dict[str, int]
    expected: dict[str, StoredFile]

    def ensure(self, write: Callable[[], None]) -> list[StoredFile]:
        """Files get their names only when whole, so one that exists unaltered is kept."""
        if all(self.folder.exists(name) for name in self.counts):
            files = self._describe()
            if all(self.expected.get(file.name, file) == file for file in files):
                return files
        write()
        return self._describe()

    def _describe(self) -> list[StoredFile]:
        return [writer.describe(self.folder, name, count) for name, count in self.counts.items()]


@dataclass(frozen=True)
class _Episodes:
    """All that a worker needs for one shard of episodes."""

    split: str
    first: int
    plans: list[Plan]
    rows: dict[int, tuple[str, bytes, list[str | ImageRef]]]
    templates: Templates
    declarations: bool

    def __iter__(self) -> Iterator[tuple[str, Episode]]:
        samples = {
            row: replace(
                Sample.from_dict(json.loads(text)),
                images=tuple(ImageRef(i) if isinstance(i, str) else i for i in images),
            )
            for row, (_, text, images) in self.rows.items()
        }
        for number, plan in enumerate(self.plans, self.first):
            query, shown = samples[plan.query], tuple(samples[row] for row in plan.demonstrations)
            template, source = pick_template(plan, query, self.templates), self.rows[plan.query][0]
            episode = Episode(query, shown, template, plan.labels, self.declarations, source)
            yield fmt.episode_key(self.split, number), episode


def _write_media(folder: Folder, name: str, pictures: list[tuple[Picture, str]]) -> None:
    reader = PictureReader()

    def members() -> Iterator[tuple[str, bytes]]:
        for picture, digest in pictures:
            data, extension = reader.read(picture, check=False)
            if content_hash(data) != digest:
                raise UserError(f"{picture.path} changed during the build. Run it again.")
            yield f"{digest}.{extension}", data

    writer.write_tar(folder, name, members())


class Store:
    def __init__(
        self,
        folder: Folder,
        config: DataConfig,
        catalog: Catalog,
        findings: Findings,
        executor: Executor,
    ) -> None:
        self._folder, self._config, self._executor = folder, config, executor
        self._catalog, self._findings = catalog, findings
        self._used = np.zeros(len(catalog), dtype=bool)
        self._expected = _earlier_files(folder)
        self.indexes: list[StoredFile] = []

    def _shard(self, count: int, *names: str) -> _Shard:
        expected = {name: self._expected[name] for name in names if name in self._expected}
        return _Shard(self._folder, dict.fromkeys(names, count), expected)

    def write(
        self, planner: Planner, queries: dict[str, np.ndarray], templates: Templates
    ) -> tuple[dict[str, list[StoredFile]], list[StoredFile]]:
        """The episode shards of each split, and the media shards. Both kinds share the workers."""
        size = self._config.shard_episodes
        owners = [split for split, rows in queries.items() for _ in range(0, len(rows), size)]

        def tasks() -> Iterator[_Task]:
            for split, rows in queries.items():
                yield from self._episode_tasks(planner, fmt.SPLITS.index(split), rows, templates)
            yield from self._media_tasks()

        results, episodes = self._executor.run(tasks()), dict[str, list[StoredFile]]()
        for split in track(owners, "Writing episode shards", len(owners)):
            shard, index = next(results)
            episodes.setdefault(split, []).append(shard)
            self.indexes.append(index)
        numbers, groups = self._media_groups
        media = [shard for (shard,) in track(results, "Writing media shards", len(groups))]
        self._write_media_index(numbers, groups)
        return episodes, media

    def _episode_tasks(
        self, planner: Planner, split: int, queries: np.ndarray, templates: Templates
    ) -> Iterator[_Task]:
        size, split_name = self._config.shard_episodes, fmt.SPLITS[split]
        starts = range(0, len(queries), size)

        def task(number: int, first: int) -> _Task:
            rng = random.Random(derive_seed(self._config.seed, "episodes", split, number))
            plans = planner.plan(queries[first : first + size], split, rng)
            rows = sorted({row for plan in plans for row in (plan.query, *plan.demonstrations)})
            self._used[rows] = True
            episodes = _Episodes(
                split_name, first, plans, self._rows(rows), templates, self._config.declarations
            )
            name = fmt.episode_shard_name(split_name, number)
            write = partial(writer.write_episodes, self._folder, name, episodes)
            return partial(self._shard(len(plans), name, fmt.index_name(name)).ensure, write)

        return (task(number, first) for number, first in enumerate(starts))

    def _rows(self, rows: list[int]) -> dict[int, tuple[str, bytes, list[str | ImageRef]]]:
        catalog, found = self._catalog, {}
        for row, source in zip(rows, catalog.rows["source"][rows].tolist(), strict=True):
            images = [
                catalog.pictures.reference(n, self._findings.hash(n))
                for n in catalog.pictures_of(row)
            ]
            found[row] = catalog.sources[source], catalog.texts[row], images
        return found

    @cached_property
    def _media_groups(self) -> tuple[np.ndarray, list[np.ndarray]]:
        """Each distinct picture that some episode shows, and those of each shard. Plan first."""
        catalog, findings = self._catalog, self._findings
        numbers = np.unique(catalog.picture_numbers[self._used[catalog.owners]])
        numbers = numbers[np.sort(np.unique(findings.hashes[numbers], return_index=True)[1])]
        room = writer.member_bytes(findings.sizes[numbers])
        bins = (np.cumsum(room) - room) // math.ceil(self._config.shard_megabytes * (1 << 20))
        groups = np.split(numbers, np.flatnonzero(np.diff(bins)) + 1) if len(numbers) else []
        return numbers, groups

    def _media_tasks(self) -> Iterator[_Task]:
        catalog, findings = self._catalog, self._findings

        def task(shard: int, group: np.ndarray) -> _Task:
            name = fmt.media_shard_name(shard)
            pictures = [(catalog.pictures[n], findings.hash(n)) for n in group.tolist()]
            return partial(
                self._shard(len(group), name).ensure,
                partial(_write_media, self._folder, name, pictures),
            )

        return (task(shard, group) for shard, group in enumerate(self._media_groups[1]))

    def _write_media_index(self, numbers: np.ndarray, groups: list[np.ndarray]) -> None:
        index, start = np.zeros(len(numbers), fmt.MEDIA_INDEX_TYPE), 0
        index["hash"], index["size"] = self._findings.hashes[numbers], self._findings.sizes[numbers]
        for shard, group in enumerate(groups):
            part, start = index[start : start + len(group)], start + len(group)
            part["shard"], part["offset"] = shard, writer.data_offsets(part["size"])
        index = index[np.argsort(index["hash"])]
        write = partial(self._folder.write, fmt.MEDIA_INDEX, fmt.encode_index(index))
        self.indexes += self._shard(len(index), fmt.MEDIA_INDEX).ensure(write)


def _earlier_files(folder: Folder) -> dict[str, StoredFile]:
    try:
        return {file.name: file for file in Dataset(folder.url).manifest.files()}
    except UserError:
        return {}
