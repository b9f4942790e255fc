"""Episodes as self-contained webdataset shards: each one's images lie beside its record."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from mmicl.episodes.prompt import render
from mmicl.episodes.records import Episode
from mmicl.io.files import Folder, to_json
from mmicl.io.images.decoding import stored_form
from mmicl.io.progress import track
from mmicl.layouts.episode_shards import EPISODE_FORMAT, LISTING, RECORD, episode_images
from mmicl.shards import format as fmt
from mmicl.shards import listing, writer
from mmicl.shards.reader import Dataset
from mmicl_data.exports.chats import as_messages

Members = list[tuple[str, bytes]]


def write_shards(dataset: Dataset, folder: Folder, megabytes: float) -> dict[str, int]:
    """Write `SPLIT-N.tar`, their indexes and their list. Returns each split's number of episodes.

    A shard ends where the data set's does, or sooner, once it has reached `megabytes`.
    """
    if folder.exists(LISTING):  # It marks the export as finished.
        folder.fs.rm_file(folder.locate(LISTING))
    indexes: list[fmt.StoredFile] = []
    scans: dict[str, list[listing.Scan]] = {}
    for split in dataset.manifest.episodes:
        episodes = track(dataset.episodes(split), split, dataset.count(split))
        samples = (_members(dataset, fmt.episode_key(split, n), e) for n, e in enumerate(episodes))
        shards = scans[split] = []
        for source in dataset.shards(split):
            part = (sample for _, sample in zip(range(source.count), samples, strict=False))
            for first in part:
                name = f"{split}-{len(shards):06}.tar"
                writer.write_tar(folder, name, _fill(chain([first], part), megabytes * (1 << 20)))
                scan = listing.scan(folder, name)
                shards.append(scan)
                index = fmt.encode_index(scan.entries)
                indexes.append(writer.store(folder, fmt.index_name(name), index, len(scan.entries)))
        next(samples, None)  # Reading to the end checks the last shard's count.
    trained = dataset.training_images()
    indexes.append(writer.store(folder, fmt.TRAINING_IMAGES, trained.to_bytes(), len(trained.keys)))
    source_facts = {"sources", "settings", "classes", "made_up_labels"}
    facts = dataset.manifest.model_dump(include=source_facts) | {
        "images": dataset.manifest.pictures,
        "indexes": [file.model_dump() for file in indexes],
    }
    folder.write(LISTING, to_json(listing.of_scans(scans).model_dump() | facts))
    return {split: dataset.count(split) for split in scans}


def _fill(samples: Iterator[Members], room: float) -> Iterator[tuple[str, bytes]]:
    """The members of as many samples as it takes to use up the room."""
    for members in samples:
        yield from members
        room -= writer.member_bytes(np.array([len(data) for _, data in members])).sum()
        if room <= 0:
            return


def _members(dataset: Dataset, key: str, episode: Episode) -> Members:
    """The record, and then each distinct image as `0.jpg`, `1.png` and so on."""
    shown = render(episode).images
    images = {d: dataset.image_bytes(d) for d in dict.fromkeys([*shown, *episode_images(episode)])}
    fields = {
        digest: f"{number}.{stored_form(data, digest, check=False)[1]}"
        for number, (digest, data) in enumerate(images.items())
    }
    record = {"format": EPISODE_FORMAT, "version": 1} | fmt.episode_record(episode)
    record["input_image"] = [fields[digest] for digest in shown]
    record["chat"] = as_messages(episode, fields.__getitem__)
    files = [(f"{key}.{fields[digest]}", data) for digest, data in images.items()]
    return [(f"{key}.{RECORD}", fmt.encode_record(record)), *files]
