"""Writing the planned episodes and their images. A shard that is already whole is kept."""

import hashlib
import json
import math
import random
import tarfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import PurePath

import numpy as np

from mmicl.episodes.records import Episode, ImageRef, Sample
from mmicl.episodes.templates import Templates
from mmicl.io.errors import UserError
from mmicl.io.files import Folder, NewerFormatError, derive_seed
from mmicl.io.images.bank import ImageReader
from mmicl.io.images.decoding import content_hash
from mmicl.io.images.sets import ImageSet
from mmicl.io.images.sources import ImageSource
from mmicl.io.progress import track
from mmicl.io.tars import content_of
from mmicl.layouts.episode_shards import restore
from mmicl.shards import format as fmt
from mmicl.shards import writer
from mmicl.shards.format import StoredFile
from mmicl.shards.reader import Dataset
from mmicl_data.build.catalog import Catalog
from mmicl_data.build.executors import Executor
from mmicl_data.build.images import Findings
from mmicl_data.build.planning import Plan, Planner, pick_template

_Task = Callable[[], list[StoredFile]]


@dataclass(frozen=True)
class _Episodes:
    """All that a worker needs for one shard of episodes."""

    split: str
    first: int
    plans: list[Plan]
    rows: dict[int, tuple[str, bytes, list[str | ImageRef]]]
    templates: Templates
    declarations: bool
    in_context: bool

    def __iter__(self) -> Iterator[tuple[str, Episode]]:
        samples, whole = dict[int, Sample](), dict[int, Episode]()
        for row, (_, text, images) in self.rows.items():
            record = json.loads(text)
            references = tuple(ImageRef(i) if isinstance(i, str) else i for i in images)
            samples[row] = replace(Sample.from_dict(record), images=references)
            if episode := restore(record, (image.hash for image in references)):
                whole[row] = self._ablated(episode)
        for number, plan in enumerate(self.plans, self.first):
            episode = whole.get(plan.query) or self._planned(plan, samples)
            yield fmt.episode_key(self.split, number), episode

    def _planned(self, plan: Plan, samples: dict[int, Sample]) -> Episode:
        query, shown = samples[plan.query], tuple(samples[row] for row in plan.demonstrations)
        template, source = pick_template(plan, query, self.templates), self.rows[plan.query][0]
        episode = Episode(query, shown, template, plan.labels, self.declarations, source)
        return replace(episode, fixed=plan.fixed, schema=plan.schema)

    def _ablated(self, episode: Episode) -> Episode:
        """An episode that its source gave whole, after the build's ablations."""
        if not self.in_context:
            episode = replace(episode, demonstrations=(), labels=None)
        return replace(episode, declarations=episode.declarations and self.declarations)


def _store_episodes(
    folder: Folder, name: str, episodes: _Episodes, recorded: list[StoredFile]
) -> list[StoredFile]:
    """Keep a shard and its index if they are as `recorded`. Otherwise make them, and compare."""
    if len(recorded) == 2 and all(
        folder.exists(file.name) and writer.describe(folder, file.name, file.count) == file
        for file in recorded
    ):
        return recorded
    return writer.write_episodes(folder, name, episodes)


def _store_media(
    folder: Folder, name: str, images: list[tuple[ImageSource, str]]
) -> list[StoredFile]:
    """Keep a shard if it holds exactly these images. Otherwise write it."""
    if folder.exists(name):
        stored = writer.describe(folder, name, len(images))
        if stored.sha256 == _digest_if_whole(folder, name, [digest for _, digest in images]):
            return [stored]
        writer.note_rewriting(folder, name)
    reader = ImageReader()

    def members() -> Iterator[tuple[str, bytes]]:
        for image, digest in images:
            data, extension = reader.read_again(image, digest)
            yield f"{digest}.{extension}", data

    writer.write_tar(folder, name, members())
    return [writer.describe(folder, name, len(images))]


def _digest_if_whole(folder: Folder, name: str, hashes: list[str]) -> str | None:
    """The digest that a media shard should have, from its own members if those are the images."""

    def members(tar: tarfile.TarFile) -> Iterator[tuple[str, bytes]]:
        for member, expected in zip(tar, hashes, strict=True):
            data = content_of(tar, member)
            if content_hash(data) != expected:
                raise ValueError(member.name)
            yield f"{expected}{PurePath(member.name).suffix}", data

    digest = hashlib.sha256()
    try:
        with folder.open(name) as stream, tarfile.open(None, "r|", stream) as tar:
            for block in writer.tar_blocks(members(tar)):
                digest.update(block)
    except (tarfile.TarError, ValueError):
        return None
    return digest.hexdigest()


@dataclass(frozen=True)
class Storing:
    """The build's settings of these names."""

    shard_episodes: int
    shard_megabytes: float
    declarations: bool
    in_context: bool
    seed: int


class Store:
    def __init__(
        self,
        folder: Folder,
        config: Storing,
        catalog: Catalog,
        findings: Findings,
        executor: Executor,
    ) -> None:
        self._folder, self._config, self._executor = folder, config, executor
        self._catalog, self._findings = catalog, findings
        self._used = np.zeros(len(catalog), dtype=bool)
        self._trained = np.zeros(len(catalog), dtype=bool)
        self._earlier = _earlier_build(folder)
        files = self._earlier.manifest.files() if self._earlier else []
        self._expected = {file.name: file for file in files}
        self.indexes: list[StoredFile] = []

    def write(
        self, planner: Planner, queries: dict[str, np.ndarray], templates: Templates
    ) -> tuple[dict[str, list[StoredFile]], list[StoredFile]]:
        """The episode shards of each split, and the media shards. Both kinds share the workers."""
        size = self._config.shard_episodes
        owners = [split for split, rows in queries.items() for _ in range(0, len(rows), size)]

        if self._earlier and fmt.TRAINING_IMAGES not in self._expected:
            self._check_same_draws(self._earlier, planner, queries)

        def tasks() -> Iterator[_Task]:
            for split, rows in queries.items():
                yield from self._episode_tasks(planner, fmt.SPLITS.index(split), rows, templates)
            yield from self._media_tasks()

        results = self._executor.run(tasks())
        episodes = dict[str, list[StoredFile]]()
        for split in track(owners, "Writing episode shards", len(owners)):
            shard, index = next(results)
            episodes.setdefault(split, []).append(shard)
            self.indexes.append(index)
        numbers, groups = self._media_groups
        media = [shard for (shard,) in track(results, "Writing media shards", len(groups))]
        self._write_media_index(numbers, groups)
        self._write_training_images()
        return episodes, media

    def _plans(self, planner: Planner, split: int, queries: np.ndarray, shard: int) -> list[Plan]:
        size = self._config.shard_episodes
        rng = random.Random(derive_seed(self._config.seed, "episodes", split, shard))
        return planner.plan(queries[shard * size : (shard + 1) * size], split, rng)

    def _check_same_draws(
        self, earlier: Dataset, planner: Planner, queries: dict[str, np.ndarray]
    ) -> None:
        """A release that listed no training images may have drawn other demonstrations."""
        for name, shards in earlier.manifest.episodes.items():
            for number, shard in enumerate(shards):
                try:
                    stored = [e.demonstrations for e in earlier.episodes_in(shard)]
                except UserError:  # It is damaged, and will be written again.
                    continue
                plans = self._plans(planner, fmt.SPLITS.index(name), queries[name], number)
                for plan, shown in zip(plans, stored, strict=False):
                    drawn = [self._catalog.sample(row).id for row in plan.demonstrations]
                    if drawn and drawn != [sample.id for sample in shown]:
                        raise UserError(
                            f"{self._folder} holds an earlier release's draw of demonstrations. "
                            "Nothing was changed. Use it as it is, or choose another output folder."
                        )

    def _episode_tasks(
        self, planner: Planner, split: int, queries: np.ndarray, templates: Templates
    ) -> Iterator[_Task]:
        size, split_name = self._config.shard_episodes, fmt.SPLITS[split]
        starts = range(0, len(queries), size)
        switches = self._config.declarations, self._config.in_context

        def task(number: int, first: int) -> _Task:
            plans = self._plans(planner, split, queries, number)
            rows = sorted({row for plan in plans for row in (plan.query, *plan.demonstrations)})
            self._used[rows] = True
            self._trained[rows] |= split_name == "train"
            episodes = _Episodes(split_name, first, plans, self._rows(rows), templates, *switches)
            name = fmt.episode_shard_name(split_name, number)
            known = (self._expected.get(file) for file in (name, fmt.index_name(name)))
            return partial(_store_episodes, self._folder, name, episodes, [*filter(None, known)])

        return (task(number, first) for number, first in enumerate(starts))

    def _rows(self, rows: list[int]) -> dict[int, tuple[str, bytes, list[str | ImageRef]]]:
        catalog, records = self._catalog, {}
        for row, source in zip(rows, catalog.rows["source"][rows].tolist(), strict=True):
            images = [
                catalog.images.reference(n, self._findings.hash(n)) for n in catalog.images_of(row)
            ]
            records[row] = catalog.sources[source], catalog.texts[row], images
        return records

    @cached_property
    def _media_groups(self) -> tuple[np.ndarray, list[np.ndarray]]:
        """Each distinct image that some episode shows, and those of each shard. Plan first."""
        catalog, findings = self._catalog, self._findings
        numbers = np.unique(catalog.image_numbers[self._used[catalog.owners]])
        numbers = numbers[np.sort(np.unique(findings.hashes[numbers], return_index=True)[1])]
        room = writer.member_bytes(findings.sizes[numbers])
        bins = (np.cumsum(room) - room) // math.ceil(self._config.shard_megabytes * (1 << 20))
        groups = np.split(numbers, np.flatnonzero(np.diff(bins)) + 1) if len(numbers) else []
        return numbers, groups

    def _media_tasks(self) -> Iterator[_Task]:
        catalog, findings = self._catalog, self._findings

        def task(shard: int, group: np.ndarray) -> _Task:
            name = fmt.media_shard_name(shard)
            images = [(catalog.images[n], findings.hash(n)) for n in group.tolist()]
            return partial(_store_media, self._folder, name, images)

        return (task(shard, group) for shard, group in enumerate(self._media_groups[1]))

    def _write_media_index(self, numbers: np.ndarray, groups: list[np.ndarray]) -> None:
        index, start = np.zeros(len(numbers), fmt.MEDIA_INDEX_TYPE), 0
        index["hash"], index["size"] = self._findings.hashes[numbers], self._findings.sizes[numbers]
        for shard, group in enumerate(groups):
            part, start = index[start : start + len(group)], start + len(group)
            part["shard"], part["offset"] = shard, writer.data_offsets(part["size"])
        index = index[np.argsort(index["hash"])]
        data = fmt.encode_index(index)
        self.indexes.append(writer.store(self._folder, fmt.MEDIA_INDEX, data, len(index)))

    def _write_training_images(self) -> None:
        catalog, findings = self._catalog, self._findings
        numbers = np.unique(catalog.image_numbers[self._trained[catalog.owners]])
        images = ImageSet.of(chain(findings.hashes[numbers], findings.pixel_hashes[numbers]))
        data, count = images.to_bytes(), len(images.keys)
        self.indexes.append(writer.store(self._folder, fmt.TRAINING_IMAGES, data, count))


def _earlier_build(folder: Folder) -> Dataset | None:
    try:
        return Dataset(folder.url)
    except NewerFormatError:
        raise
    except UserError:
        return None
