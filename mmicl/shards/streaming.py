"""Reading self-contained shards through the `webdataset` library, as a `Dataset`.

Each sample is streamed from its own range of bytes. So a rank fetches only its share of a step,
and a batch stays a function of the seed and the step.
"""

import io
import tarfile
import threading
import zlib
from collections import OrderedDict
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import numpy as np

from mmicl.episodes.records import Episode
from mmicl.io.errors import UserError
from mmicl.io.files import OWNER_FILE, Folder
from mmicl.io.progress import track
from mmicl.layouts.episode_shards import (
    LISTING,
    LISTING_FORMAT,
    RECORD,
    find_tars,
    read_sample,
    tar_samples,
)
from mmicl.layouts.splits import split_in_name
from mmicl.shards import format as fmt
from mmicl.shards import listing
from mmicl.shards.reader import INDEXES_KEPT, Dataset, read_manifest

SAMPLES_KEPT = 16
PLACES_KEPT = 200_000
"""An image can be asked for until this many others have been met since its episode was read."""

_Sample = tuple[Episode, dict[str, bytes]]


def open_dataset(url: str | Path) -> Dataset:
    """A built data set, or self-contained shards: their folder, or a URL with `{0..9}` or `*`."""
    folder = Folder(url)
    if folder.exists(fmt.MANIFEST):
        return Dataset(url)
    if folder.exists(LISTING):
        return StreamedDataset.listed(folder)
    # An output folder of ours with neither file is unfinished, which `Dataset` says.
    names = [] if folder.exists(OWNER_FILE) else find_tars(str(url))
    if tars := [name for name in names if name.endswith(".tar")]:
        return StreamedDataset.scanned(tars)
    return Dataset(url)


class StreamedDataset(Dataset):
    """Fields are never decoded by the library, which would unpickle some."""

    def __init__(
        self, folder: Folder, manifest: listing.Listing, indexes: dict[str, np.ndarray]
    ) -> None:
        """An index that is not among `indexes` is in the folder."""
        self.folder, self.manifest, self._indexes = folder, manifest, indexes
        self.episode_index = lru_cache(INDEXES_KEPT)(self._episode_index)
        self._sample = lru_cache(SAMPLES_KEPT)(self._fetch)
        self._places: OrderedDict[str, tuple[str, int]] = OrderedDict()
        self._lock = threading.Lock()

    @classmethod
    def listed(cls, folder: Folder) -> "StreamedDataset":
        """The shards of an export, which must be those of its list."""
        manifest = read_manifest(folder, LISTING, LISTING_FORMAT, listing.Listing)
        dataset = cls(folder, manifest, {})
        entries = folder.fs.ls(folder.path, detail=True)
        sizes = {entry["name"].rsplit("/", 1)[-1]: entry["size"] for entry in entries}
        for file in (shard for shards in manifest.episodes.values() for shard in shards):
            if (size := sizes.pop(file.name, None)) != file.bytes:
                cut = f"it has {size} bytes, not {file.bytes}"
                raise dataset.damaged(file.name, "it is missing" if size is None else cut)
        for name in sorted(n for n in sizes if n.endswith(".tar") and not n.startswith(".")):
            raise UserError(
                f"{folder}/{name} is not in {LISTING}. To read every tar there, "
                f"give '{folder}/*.tar'."
            )
        return dataset

    @classmethod
    def scanned(cls, urls: list[str]) -> "StreamedDataset":
        """Shards without a list, such as some of an export's. A file's name gives its split."""
        parents, names = zip(*(url.rpartition("/")[::2] for url in urls), strict=True)
        if len(set(parents)) > 1:
            raise UserError(f"The shards must be in one folder, not {len(set(parents))}.")
        folder, scans = Folder(parents[0] or "."), dict[str, list[listing.Scan]]()
        for name in track(names, "Indexing shards", len(names)):
            if not folder.exists(name):
                raise UserError(f"{folder}/{name} does not exist.")
            if (scan := listing.cached_scan(folder, name)).file.count:
                scans.setdefault(split_in_name(name), []).append(scan)
        scans = {split: scans[split] for split in fmt.SPLITS if split in scans}
        indexes = {scan.file.name: scan.entries for shards in scans.values() for scan in shards}
        return cls(folder, listing.of_scans(scans), indexes)

    def episode(self, shard: str, position: int) -> Episode:
        episode, images = self._sample(shard, position)
        with self._lock:
            for digest in images:
                self._places[digest] = shard, position
                self._places.move_to_end(digest)
            while len(self._places) > PLACES_KEPT:
                self._places.popitem(last=False)
        return episode

    def episodes_in(self, shard: fmt.StoredFile) -> Iterator[Episode]:
        return (self.episode(shard.name, position) for position in range(shard.count))

    def image_bytes(self, digest: str) -> bytes:
        """An image of an episode that was read lately."""
        return self._sample(*self._places[digest])[1][digest]

    def damaged(self, name: str, cause: str) -> UserError:
        advice = "" if self._indexes else " The same mmicl export-data repairs it."
        return UserError(f"{self.folder}/{name} is damaged: {cause.rstrip('.')}.{advice}")

    def _episode_index(self, shard: str) -> np.ndarray:
        if self._indexes:
            return self._indexes[shard]
        return self._load_index(fmt.index_name(shard), fmt.SAMPLE_INDEX_TYPE, mapped=False)

    def _fetch(self, shard: str, position: int) -> _Sample:
        entry = self.episode_index(shard)[position]
        data = self._read(shard, int(entry["offset"]), int(entry["size"]))
        try:
            whole_tar = io.BytesIO(data + bytes(2 * tarfile.BLOCKSIZE))
            (sample,) = tar_samples(whole_tar, "it")
            if zlib.crc32(sample.fields.get(RECORD, b"")) != entry["crc32"]:
                raise UserError("its record was altered")
            return read_sample(sample.fields)
        except (UserError, ValueError) as error:
            raise self.damaged(shard, f"episode {position}: {error!s:.200}") from None
