"""Writing tars whose bytes depend on their members alone."""

import hashlib
import tarfile
from collections.abc import Iterable, Iterator

import numpy as np

from mmicl.episodes.records import Episode
from mmicl.io.errors import note
from mmicl.io.files import Folder
from mmicl.shards import format as fmt

BLOCK = tarfile.BLOCKSIZE
_BLANK_HEADER = tarfile.TarInfo("").tobuf(tarfile.USTAR_FORMAT)
_BLANK_CHECKSUM = int(_BLANK_HEADER[148:154], 8)


def member_bytes(size: np.ndarray) -> np.ndarray:
    """The room that members of these sizes take in a tar, header and padding included."""
    return BLOCK + (size.astype(np.int64) + BLOCK - 1) // BLOCK * BLOCK


def data_offsets(sizes: np.ndarray) -> np.ndarray:
    """Where the data of each member starts, in a tar that `write_tar` wrote."""
    room = member_bytes(sizes)
    offsets: np.ndarray = np.cumsum(room) - room + BLOCK
    return offsets


def tar_blocks(members: Iterable[tuple[str, bytes]]) -> Iterator[bytes]:
    """The bytes of a tar, one member at a time."""
    for member, data in members:
        yield _header(member, len(data)) + data + bytes(-len(data) % BLOCK)
    yield bytes(2 * BLOCK)


def _header(name: str, size: int) -> bytes:
    """What `TarInfo.tobuf` gives for a name of up to 100 bytes, in a tenth of its time."""
    name_field, size_field = name.encode().ljust(100, b"\0"), b"%011o" % size
    header = bytearray(_BLANK_HEADER)
    header[:100], header[124:135] = name_field, size_field
    checksum = _BLANK_CHECKSUM + sum(name_field) + sum(size_field) - sum(_BLANK_HEADER[124:135])
    header[148:154] = b"%06o" % checksum
    return bytes(header)


def write_tar(folder: Folder, name: str, members: Iterable[tuple[str, bytes]]) -> None:
    with folder.create(name) as stream:
        for block in tar_blocks(members):
            stream.write(block)


def write_episodes(
    folder: Folder, name: str, episodes: Iterable[tuple[str, Episode]]
) -> list[fmt.StoredFile]:
    """Write a shard of keyed episodes, and then its index. Either is kept if it is right."""
    rows = []

    def members() -> Iterable[tuple[str, bytes]]:
        for key, episode in episodes:
            record = fmt.episode_record(episode)
            data = fmt.encode_record(record)
            rows.append((0, len(data), len(record["input_text"]), len(record["images"])))
            yield f"{key}.json", data

    tar = b"".join(tar_blocks(members()))
    index = np.array(rows, dtype=fmt.EPISODE_INDEX_TYPE)
    index["offset"] = data_offsets(index["size"])
    return [
        store(folder, name, tar, len(rows)),
        store(folder, fmt.index_name(name), fmt.encode_index(index), len(rows)),
    ]


def store(folder: Folder, name: str, data: bytes, count: int) -> fmt.StoredFile:
    """Write a file unless it already holds these bytes. Returns its entry in the manifest."""
    if not folder.exists(name):
        folder.write(name, data)
    elif folder.read(name) != data:
        note_rewriting(folder, name)
        folder.write(name, data)
    digest = hashlib.sha256(data).hexdigest()
    return fmt.StoredFile(name=name, count=count, bytes=len(data), sha256=digest)


def note_rewriting(folder: Folder, name: str) -> None:
    note(f"{folder}/{name} is damaged. Writing it again.")


def describe(folder: Folder, name: str, count: int) -> fmt.StoredFile:
    """A file's entry in the manifest, from its bytes as stored."""
    digest, size = hashlib.sha256(), 0
    with folder.open(name) as stream:
        while block := stream.read(1 << 22):
            digest.update(block)
            size += len(block)
    return fmt.StoredFile(name=name, count=count, bytes=size, sha256=digest.hexdigest())
