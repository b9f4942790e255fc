"""Self-contained webdataset shards of whole episodes, as `mmicl export-data` writes them."""

import hashlib
import json
import tarfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any, ClassVar, NamedTuple

import fsspec
from braceexpand import braceexpand
from pydantic import TypeAdapter, ValidationError

from mmicl.episodes.formats import TURNS
from mmicl.episodes.prompt import render
from mmicl.episodes.records import Episode, ImageRef, Sample
from mmicl.io.errors import UserError, first_line, shorten
from mmicl.io.files import OWNER_FILE, Folder, check_format
from mmicl.io.images.decoding import IMAGE_SUFFIXES, MAX_IMAGE_BYTES, content_hash
from mmicl.io.images.sources import ImageSource
from mmicl.io.jsonfiles import parse_json
from mmicl.io.ledger import NO_LEDGER, Ledger
from mmicl.io.opener import Records
from mmicl.io.tars import by_key, content_of, field_of, open_tar
from mmicl.layouts.base import Layout, Rows
from mmicl.layouts.rows import Row, convert
from mmicl.layouts.splits import split_in_name

EPISODE_FORMAT = "mmicl-episode"
RECORD = "json"
"""The field of a webdataset sample that holds the episode."""
LISTING = "shards.json"
LISTING_FORMAT = "mmicl-webdataset"
MAX_SAMPLE_BYTES = 1 << 31
_DERIVED = {"format", "version", "input_text", "output_text", "images", "input_image", "chat"}
_KNOWN = _DERIVED | {field.name for field in fields(Episode)}
_EPISODE = TypeAdapter(Episode)


class TarSample(NamedTuple):
    """The neighbouring members that share a key, and the bytes of the tar that they span."""

    key: str
    fields: dict[str, bytes]
    start: int
    stop: int


def tar_samples(stream: IO[bytes], where: object) -> Iterator[TarSample]:
    """The samples of an uncompressed tar. None is decoded."""
    with open_tar(stream, where) as tar:
        for key, members in by_key(tar):
            contents = dict[str, bytes]()
            start = 0
            stop = 0
            for member in members:
                start = start if contents else member.offset
                stop = member.offset_data + member.size + -member.size % tarfile.BLOCKSIZE
                if member.size > MAX_IMAGE_BYTES or stop - start > MAX_SAMPLE_BYTES:
                    limits = f"{MAX_IMAGE_BYTES >> 20} MB in a file, or 2 GB in all"
                    raise UserError(f"{where}, key {shorten(key)} has more than {limits}.")
                contents[field_of(member).lower()] = content_of(tar, member)
            yield TarSample(key, contents, start, stop)


def is_image(field: str) -> bool:
    return f".{field.rpartition('.')[2]}" in IMAGE_SUFFIXES


def episode_images(episode: Episode) -> list[str]:
    """The hash of every image of an episode, the query's first."""
    samples = (episode.query, *episode.demonstrations)
    return [image.hash for sample in samples for image in sample.images]


def read_sample(
    sample: Mapping[str, Any], ledger: Ledger = NO_LEDGER
) -> tuple[Episode, dict[str, bytes]]:
    """A webdataset sample's episode, and its images by their hashes. Raises `UserError`."""
    if RECORD not in sample:
        raise UserError(f"it has no .{RECORD} file")
    try:
        record = check_format(parse_json(sample[RECORD].decode(), "it"), EPISODE_FORMAT, 1, "it")
        episode = Episode.from_dict(record)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"it holds no episode ({type(error).__name__}: {error!s:.80})") from None
    hashes = {field: content_hash(data) for field, data in sample.items() if is_image(field)}
    images = {digest: sample[field] for field, digest in hashes.items()}
    for digest in episode_images(episode):
        if not isinstance(digest, str) or digest not in images:
            raise UserError(f"its image {digest!s:.64} is missing, or was altered")
    if ledger is not NO_LEDGER:
        for name in sorted(record.keys() - _KNOWN):
            ledger.leave_unread(f"the field {shorten(name)}")
        used = set(episode_images(episode))
        for field in (f for f in sample if f != RECORD and hashes.get(f) not in used):
            ledger.leave_unread(f"the samples' .{field:.60} files")
    return episode, images


def check_episode(episode: Episode) -> None:
    """Raise `UserError` unless an episode from outside is of the right types, and renders."""
    try:
        _EPISODE.validate_json(_EPISODE.dump_json(episode, warnings=False), strict=True)
        for sample in (episode.query, *episode.demonstrations):
            images = (ImageSource(),) * len(sample.images)
            texts = sample.answers, sample.question, sample.options
            Row("", sample.id, sample.task, images, *texts, links=sample.links).check()
        render(episode), render(episode, TURNS)
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(f"its {'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
    except (ValueError, IndexError) as error:
        raise UserError(f"it cannot be written out ({first_line(error):.100})") from None


def find_tars(path: str) -> list[str]:
    """The tars in a folder or at a URL, or those that `{000..011}` or `*` stands for."""
    try:
        system, folder = fsspec.core.url_to_fs(path)
        if system.isdir(folder):
            names = sorted(name.rsplit("/", 1)[-1] for name in system.ls(folder, detail=False))
            return [f"{path.rstrip('/')}/{name}" for name in names if _is_tar(name)]
        if system.isfile(folder):
            return [path]
        files = [file for url in braceexpand(path) for file in fsspec.open_files(url)]
    except (ImportError, ValueError) as error:
        raise UserError(f"Cannot open {path}: {error}") from None
    return [file.full_name if "://" in path else file.path for file in files]


def _is_tar(name: str) -> bool:
    return name.endswith(".tar") and not name.startswith(".")


def tar_kind(path: str) -> str:
    """The layout of the tars there, by the first sample: `episodes`, or captions (`webdataset`)."""
    with suppress(UserError, OSError, ValueError, RecursionError):  # The reader names the fault.
        for url in find_tars(path)[:1]:
            with fsspec.open(url) as stream:
                for sample in islice(tar_samples(stream, url), 1):
                    record = json.loads(sample.fields.get(RECORD, b"0"))
                    if isinstance(record, dict) and record.get("format") == EPISODE_FORMAT:
                        return "episodes"
    return (
        "episodes"
        if Path(path, LISTING).is_file() and Path(path, OWNER_FILE).is_file()
        else "webdataset"
    )


@dataclass(frozen=True, slots=True)
class _Whole(Sample):
    """A query that brings its episode with it, under the key `episode` of its record."""

    episode: Episode | None = None

    def to_dict(self) -> dict[str, Any]:
        return Sample.to_dict(self) | {"episode": self.episode and self.episode.to_dict()}


@dataclass(frozen=True, slots=True)
class _EpisodeRow(Row):
    """Its images are those of `episode_images`, so a build checks and screens them all."""

    episode: Episode | None = None

    def sample(self, images: Iterable[ImageRef] = ()) -> Sample:
        plain = Row.sample(self, images)
        values = {field.name: getattr(plain, field.name) for field in fields(plain)}
        return _Whole(**values, episode=self.episode)

    def check(self) -> None:
        """Each of its samples was checked as it was read."""


def restore(record: Mapping[str, Any], hashes: Iterable[str]) -> Episode | None:
    """The whole episode that a row's record brings, if any, with its images' stored hashes."""
    if "episode" not in record:
        return None
    episode, stored = Episode.from_dict(record["episode"]), iter(hashes)
    query, *shown = (
        replace(sample, images=tuple(replace(i, hash=next(stored)) for i in sample.images))
        for sample in (episode.query, *episode.demonstrations)
    )
    return replace(episode, query=query, demonstrations=tuple(shown))


class EpisodeShards(Layout):
    """Tars from `mmicl export-data --format webdataset`. Each episode is kept as it is."""

    takes_demonstrations: ClassVar[bool] = False

    def read(self) -> Rows:
        if self.task:
            raise UserError("Whole episodes keep their own wording. Remove task=…")
        if not (urls := find_tars(self.path)):
            raise UserError(f"{self.path} does not have the expected layout: no *.tar.")
        self._check_listing()
        for url in urls:
            self.opener.ledger.use(url)
            split = split_in_name(Path(url).name)
            if self.wants(split):
                yield from convert(
                    self._samples(url), partial(_rows, self.opener.ledger, Path(url).stem, split)
                )

    def _check_listing(self) -> None:
        """An export must be finished, and have every shard that it lists."""
        folder, advice = Folder(self.path), "The same mmicl export-data repairs it."
        if not folder.exists(LISTING):
            if folder.exists(OWNER_FILE):
                raise UserError(f"{folder} is unfinished: it has no {LISTING}. {advice}")
            return
        self.opener.ledger.use(folder.locate(LISTING))
        self.opener.ledger.use(folder.locate("index/training-images.npy"))
        try:
            splits = folder.read_record(LISTING, LISTING_FORMAT)["episodes"].values()
            digests = {str(s["name"]): s.get("sha256") for shards in splits for s in shards}
        except (KeyError, TypeError, AttributeError):
            raise UserError(f"{folder}/{LISTING} is damaged. {advice}") from None
        for name, digest in digests.items():
            if not folder.exists(name):
                raise UserError(f"{folder}/{name} is missing. {advice}")
            with folder.open(name) as stream:
                readable: Any = stream
                if digest and hashlib.file_digest(readable, "sha256").hexdigest() != digest:
                    raise UserError(f"{folder}/{name} is damaged, or was altered. {advice}")
            self.opener.ledger.use(folder.locate(f"index/{Path(name).stem}.npy"))

    def _samples(self, url: str) -> Records:
        with fsspec.open(url) as stream:
            for sample in tar_samples(stream, url):
                yield f"{url}, key {sample.key}", sample


def _rows(ledger: Ledger, shard: str, split: str, where: str, sample: TarSample) -> list[Row]:
    episode, images = read_sample(sample.fields, ledger)
    check_episode(episode)
    sources = tuple(ImageSource(data=images[digest]) for digest in episode_images(episode))
    query, key = episode.query, f"{shard}/{sample.key}"
    row = _EpisodeRow(where, key, "verbatim", sources, query.answers, query.question, query.options)
    own = replace(row, group=query.group, links=query.links, split=split)
    return [replace(own, demonstrations=(), episode=episode)]
