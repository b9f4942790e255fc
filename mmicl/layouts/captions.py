"""Caption pairs: Karpathy splits, Flickr30K, DiffusionDB, and webdataset shards."""

import tarfile
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, ClassVar

import fsspec
from braceexpand import braceexpand
from pydantic import Field

from mmicl.errors import UserError
from mmicl.layouts.base import Layout, Records, Rows, keyed_records, list_records, split_name
from mmicl.layouts.coco import Captioned, coco_group, coco_picture
from mmicl.layouts.rows import LeftOut, Picture, Row, convert, text_of
from mmicl.media import IMAGE_SUFFIXES, MAX_IMAGE_BYTES
from mmicl.tables import delimited_lines, read_table, text_encoding


class Karpathy(Captioned):
    """`dataset_coco.json` or `dataset_flickr30k.json`."""

    def read(self) -> Rows:
        for path in self.files("dataset_*.json"):
            yield from self._read_karpathy(path)

    def _read_karpathy(self, path: Path) -> Rows:
        def rows(where: str, record: Any) -> Iterator[Row]:
            name, group = record["filename"], ""
            if "cocoid" in record:  # `imgid` is not the COCO id.
                picture = coco_picture(self, record["cocoid"], record.get("filepath", ""))
                group = coco_group(record["cocoid"])
            else:
                picture = self._flickr_picture(name)
            captions = [sentence["raw"] for sentence in record["sentences"]]
            split = split_name(record["split"])
            return self.caption_rows(where, name, (picture,), captions, group=group, split=split)

        return convert(list_records(path, "images"), rows)

    def _flickr_picture(self, name: str) -> Picture:
        folders = "flickr30k-images/", "flickr30k_images/", "images/", ""
        return self.picture(*(folder + name for folder in folders))


class Flickr30k(Karpathy):
    """The Karpathy file, which has the splits; or `results_20130124.token`; or `results.csv`."""

    licence: ClassVar[str] = "non-commercial research; photographs under their Flickr owners' terms"

    def read(self) -> Rows:
        for path in self.files("dataset_flickr30k.json", "results*.token", "results.csv"):
            if ".json" in path.suffixes:
                yield from self._read_karpathy(path)
            else:
                yield from convert(self._captions(path), self._rows)

    def _captions(self, path: Path) -> Records:
        is_csv = ".csv" in path.suffixes
        separator, width = ("|", 3) if is_csv else ("\t", 2)
        found: dict[str, tuple[int, list[str]]] = {}
        for number, cells in delimited_lines(path, separator, text_encoding(path), quoted=False):
            if len(cells) >= width and cells[0].lower() != "image_name":
                caption = separator.join(cells[width - 1 :])
                found.setdefault(cells[0].split("#")[0].strip(), (number, []))[1].append(caption)
            elif len(cells) < width and any(cells):
                yield f"{path}, row {number}", UserError(f"it has {len(cells)} cells, not {width}")
        for name, (number, captions) in found.items():
            yield f"{path}, row {number}", (name, captions)

    def _rows(self, where: str, record: Any) -> Iterator[Row]:
        name, captions = record
        return self.caption_rows(where, name, (self._flickr_picture(name),), captions)


class DiffusionDb(Layout):
    """`part-NNNNNN/` folders. With `metadata.parquet`, unsafe pictures are left out."""

    licence: ClassVar[str] = "CC0 1.0"
    max_nsfw: float = Field(0.5, ge=0)
    """Limit on the data set's own `image_nsfw` score."""

    def read(self) -> Rows:
        unsafe = set()
        for path in sorted(self.folder.glob("metadata*.parquet")):
            for row in read_table(path, bool, ""):
                if (row.cells.get("image_nsfw") or 0) > self.max_nsfw:
                    unsafe.add(row.cells.get("image_name"))
        for path in self.files("part-*/part-*.json", "images/part-*/part-*.json", "part-*.json"):

            def rows(where: str, entry: Any, folder: Path = path.parent) -> list[Row]:
                name, prompt = entry[0], text_of(entry[1]["p"])
                if name in unsafe or not prompt:
                    raise LeftOut("it is marked unsafe" if prompt else "its prompt is empty")
                return [Row(where, name, "image_prompt", (Picture.at(folder, name),), (prompt,))]

            yield from convert(keyed_records(path), rows)


class CaptionShards(Layout):
    """Tars of `key.jpg` beside `key.txt`: a folder of them, or a URL with `{000..011}` or `*`."""

    def read(self) -> Rows:
        for url in self._urls():
            yield from convert(_tar_samples(url), _shard_rows)

    def _urls(self) -> list[str]:
        if Path(self.path).is_dir():
            return [str(path) for path in self.files("*.tar")]
        try:
            files = [f for url in braceexpand(self.path) for f in fsspec.open_files(url)]
        except (ImportError, ValueError) as error:
            raise UserError(f"Cannot open {self.path}: {error}") from None
        return [file.full_name if "://" in self.path else file.path for file in files]


def _tar_samples(url: str) -> Records:
    def key(member: tarfile.TarInfo) -> str:
        folder, slash, name = member.name.rpartition("/")
        return folder + slash + name.split(".")[0]

    try:
        with fsspec.open(url) as stream, tarfile.open(None, "r|*", stream) as tar:
            files = (m for m in tar if m.isfile() and "." in m.name.rpartition("/")[2][1:])
            for name, members in groupby(files, key):
                fields = {}
                for member in members:  # Other fields, pickles among them, are never read.
                    suffix = Path(member.name).suffix.lower()
                    wanted = suffix in (".txt", *IMAGE_SUFFIXES) and member.size <= MAX_IMAGE_BYTES
                    if wanted and (content := tar.extractfile(member)):
                        fields["text" if suffix == ".txt" else "picture"] = content.read()
                yield f"{url}, key {name}", (f"{url.rsplit('/', 1)[-1]}/{name}", fields)
    except tarfile.TarError as error:
        raise UserError(f"{url} is damaged: {error}") from None


def _shard_rows(where: str, record: Any) -> list[Row]:
    name, fields = record
    if "picture" not in fields:
        raise UserError(f"it has no picture of at most {MAX_IMAGE_BYTES >> 20} MB")
    if not (caption := fields.get("text", b"").decode("utf-8-sig").strip()):
        raise LeftOut("it has no caption")
    return [Row(where, name, "caption", (Picture(data=fields["picture"]),), (caption,))]
