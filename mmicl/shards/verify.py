"""Checking a data set with the reader and renderer that training uses."""

from collections.abc import Callable
from functools import partial

from mmicl.episodes.prompt import render
from mmicl.io.errors import UserError
from mmicl.io.images.decoding import stored_form
from mmicl.io.progress import track
from mmicl.shards.format import StoredFile
from mmicl.shards.reader import Dataset
from mmicl.shards.writer import describe


def verify(dataset: Dataset) -> list[str]:
    """The first problem of each file that has one. Episodes are read once the files are whole."""
    manifest = dataset.manifest
    files = [partial(_check_bytes, dataset, file) for file in manifest.files()]
    contents = [partial(_check_media, dataset, shard) for shard in manifest.media]
    for shards in manifest.episodes.values():
        contents += [partial(_check_episodes, dataset, shard) for shard in shards]
    return _problems(files, "Checking files") or _problems(contents, "Reading shards")


def _problems(checks: list[partial[None]], title: str) -> list[str]:
    problems = []
    check: Callable[[], None]
    for check in track(checks, title, len(checks)):
        try:
            check()
        except UserError as error:
            problems.append(str(error))
    return problems


def _check_bytes(dataset: Dataset, file: StoredFile) -> None:
    if not dataset.folder.exists(file.name):
        raise dataset.damaged(file.name, "it is missing")
    actual = describe(dataset.folder, file.name, file.count)
    if actual.bytes != file.bytes:
        raise dataset.damaged(file.name, f"it has {actual.bytes} bytes, not {file.bytes}")
    if actual.sha256 != file.sha256:
        raise dataset.damaged(file.name, "its bytes were altered")


def _check_media(dataset: Dataset, shard: StoredFile) -> None:
    for name, _, data in dataset.members(shard):
        stored_form(data, f"{name} in {shard.name}")
        if dataset.image_bytes(name.split(".")[0]) != data:
            raise dataset.damaged(shard.name, f"{name} is not where the index says")


def _check_episodes(dataset: Dataset, shard: StoredFile) -> None:
    index = dataset.episode_index(shard.name)
    for entry, (name, offset, data) in zip(index, dataset.members(shard), strict=True):
        if (entry["offset"], entry["size"]) != (offset, len(data)):
            raise dataset.damaged(shard.name, f"{name} is not where the index says")
        try:
            images = render(dataset.parse(data, shard.name, name)).images
        except (ValueError, IndexError) as error:
            raise dataset.damaged(shard.name, f"{name} cannot be rendered ({error})") from None
        for digest in images:
            dataset.locate_image(digest)
