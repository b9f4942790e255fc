"""What the JSON Lines exports share: one file for each split, and a folder of images."""

import json
from collections.abc import Callable
from typing import Any

from mmicl.episodes.records import Episode
from mmicl.io.errors import UserError, note, shorten
from mmicl.io.files import Folder
from mmicl.io.images.decoding import content_hash, stored_form
from mmicl.io.progress import track
from mmicl.outputs.owning import OutputFolder
from mmicl.shards.reader import Dataset

MAX_NAMED = 10
"""Episodes that are left out are named up to this number, and then only counted."""


class Inexpressible(Exception):
    """An episode that a format cannot hold, with the reason."""


class ImageFiles:
    """Writes each image once, to `images/`. One that is already there is kept if it is whole."""

    def __init__(self, dataset: Dataset, folder: Folder) -> None:
        self._dataset, self._folder = dataset, folder
        self._extensions: dict[str, str] = {}

    def path(self, digest: str) -> str:
        """Write an image, and return its path from the export's folder."""
        stem = f"images/{digest[:2]}/{digest}"
        if digest not in self._extensions:
            data = self._dataset.image_bytes(digest)
            self._extensions[digest] = stored_form(data, digest, check=False)[1]
            name = f"{stem}.{self._extensions[digest]}"
            if not self._folder.exists(name) or content_hash(self._folder.read(name)) != digest:
                self._folder.write(name, data)
        return f"{stem}.{self._extensions[digest]}"


def write_splits(
    dataset: Dataset, folder: OutputFolder, record: Callable[[Episode], Any], *, skip: bool
) -> dict[str, int]:
    """Write `SPLIT.jsonl`. Returns each split's number of records."""
    counts, left_out = dict.fromkeys(dataset.manifest.episodes, 0), 0
    for split in counts:
        with folder.publishing(f"{split}.jsonl") as stream:
            for episode in track(dataset.episodes(split), split, dataset.count(split)):
                try:
                    line = json.dumps(record(episode), ensure_ascii=False)
                except Inexpressible as reason:
                    problem = f"The {split} episode {shorten(episode.query.id)}: {reason}."
                    if not skip:
                        advice = "Use --skip to leave such episodes out."
                        raise UserError(f"{problem} {advice}") from None
                    if (left_out := left_out + 1) <= MAX_NAMED:
                        note(f"{problem} Left out.")
                    continue
                stream.write(line.encode() + b"\n")
                counts[split] += 1
    if left_out > MAX_NAMED:
        note(f"{left_out:,} episodes were left out in all.")
    return counts
