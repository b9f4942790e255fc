"""Writing the planned episodes and their pictures. A shard that is already whole is kept."""

import json
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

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

    def episodes(
        self, planner: Planner, split: int, queries: np.ndarray, templates: Templates
    ) -> list[StoredFile]:
        size, split_name = self._config.shard_episodes, fmt.SPLITS[split]
        starts = range(0, len(queries), size)

        def task(number: int, first: int) -> Callable[[], list[StoredFile]]:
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

        results = self._executor.run(task(number, first) for number, first in enumerate(starts))
        written = list(track(results, f"Writing {split_name} shards", len(starts)))
        self.indexes += [index for _, index in written]
        return [shard for shard, _ in written]

    def _rows(self, rows: list[int]) -> dict[int, tuple[str, bytes, list[str | ImageRef]]]:
        catalog, found = self._catalog, {}
        for row, source in zip(rows, catalog.rows["source"][rows].tolist(), strict=True):
            images = [
                catalog.pictures.reference(n, self._findings.hash(n))
                for n in catalog.pictures_of(row)
            ]
            found[row] = catalog.sources[source], catalog.texts[row], images
        return found

    def media(self) -> list[StoredFile]:
        """Each distinct picture that some episode shows, once. Call it after `episodes`."""
        catalog, findings = self._catalog, self._findings
        numbers = np.unique(catalog.picture_numbers[self._used[catalog.owners]])
        numbers = numbers[np.sort(np.unique(findings.hashes[numbers], return_index=True)[1])]
        room = writer.member_bytes(findings.sizes[numbers])
        bins = (np.cumsum(room) - room) // math.ceil(self._config.shard_megabytes * (1 << 20))
        groups = np.split(numbers, np.flatnonzero(np.diff(bins)) + 1) if len(numbers) else []

        def task(shard: int, group: np.ndarray) -> Callable[[], list[StoredFile]]:
            name = fmt.media_shard_name(shard)
            pictures = [(catalog.pictures[n], findings.hash(n)) for n in group.tolist()]
            return partial(
                self._shard(len(group), name).ensure,
                partial(_write_media, self._folder, name, pictures),
            )

        results = self._executor.run(task(shard, group) for shard, group in enumerate(groups))
        shards = [shard for (shard,) in track(results, "Writing media shards", len(groups))]
        self._write_media_index(numbers, groups)
        return shards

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
