"""Caption pairs: Karpathy splits, Flickr30K, DiffusionDB, and webdataset shards."""

import tarfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import fsspec
from braceexpand import braceexpand
from pydantic import Field

from mmicl.io.errors import UserError
from mmicl.io.images.decoding import IMAGE_SUFFIXES, MAX_IMAGE_BYTES
from mmicl.io.images.sources import ImageSource
from mmicl.io.ledger import Ledger, is_junk
from mmicl.io.opener import Opener, Records
from mmicl.io.tars import by_key, content_of, field_of, open_tar
from mmicl.io.text import decode, text_of
from mmicl.layouts.base import Layout, Rows, lookup
from mmicl.layouts.hub.containers import Fields, Part, file_part
from mmicl.layouts.published.coco import ImageCaptions, coco_group, coco_image
from mmicl.layouts.rows import LeftOut, Row, convert
from mmicl.layouts.split_paths import shard_split
from mmicl.layouts.splits import folder_split, most_held_out


class Karpathy(ImageCaptions):
    """`dataset_coco.json` or `dataset_flickr30k.json`."""

    def file_parts(self) -> Iterator[Part]:
        return map(self._karpathy_part, self.files("dataset_*.json"))

    def _karpathy_part(self, path: Path) -> Part:
        return file_part(
            path, None, partial(self.opener.list_records, key="images"), self._karpathy_fields
        )

    def _karpathy_fields(self, record: Any) -> Fields:
        name, captions = record["filename"], [sentence["raw"] for sentence in record["sentences"]]
        fields = {"row_id": name, "image": name, "answer": captions, "split": record["split"]}
        if "cocoid" in record:  # `imgid` is not the COCO id.
            fields["image"] = coco_image(self, record["cocoid"], record.get("filepath", ""))
            fields["row_group"] = coco_group(record["cocoid"])
        yield fields

    def find_image(self, name: str) -> ImageSource:
        folders = "flickr30k-images/", "flickr30k_images/", "images/", ""
        return self.picture(*(folder + name for folder in folders))


class Flickr30k(Karpathy):
    """The Karpathy file, which has the splits; or `results_20130124.token`; or `results.csv`."""

    licence: ClassVar[str] = "non-commercial research; photographs under their Flickr owners' terms"
    karpathy: str | None = None
    """A `dataset_flickr30k.json` whose splits divide the hub form, which calls every image test."""

    def file_parts(self) -> Iterator[Part]:
        for path in self.files("dataset_flickr30k.json", "results*.token", "results.csv"):
            is_karpathy = ".json" in path.suffixes
            yield (
                self._karpathy_part(path)
                if is_karpathy
                else file_part(path, "train", partial(_captions, self.opener))
            )

    def all_parts(self) -> list[Part]:
        """In the hub form, Karpathy's file or a column `split` overrules the split's own name."""
        parts = super().all_parts()
        if not self.on_hub:
            if self.karpathy:
                raise UserError(f"karpathy= goes with the hub form, which {self.path} is not.")
            return parts
        splits = None
        if self.karpathy:
            splits = lookup(
                self.opener.list_records(Path(self.karpathy), "images"), "filename", "split"
            )
        return [replace(p, split=None, fields=partial(_divided, splits, p.split)) for p in parts]


def _divided(splits: dict[Any, Any] | None, named: str | None, record: Any) -> Fields:
    if splits is None:
        yield record | {"split": record.get("split") or named}
    elif record["filename"] in splits:
        yield record | {"split": splits[record["filename"]][0]}
    else:
        raise LeftOut("it is in none of Karpathy's splits")


def _captions(opener: Opener, path: Path) -> Records:
    """Each image of a file with one caption on a line, with all its captions."""
    is_csv = ".csv" in path.suffixes
    separator, width = ("|", 3) if is_csv else ("\t", 2)
    by_image: dict[str, tuple[int, list[str]]] = {}
    for number, cells in opener.cells(path, separator, quoted=False):
        if len(cells) >= width and cells[0].lower() != "image_name":
            caption = separator.join(cells[width - 1 :])
            by_image.setdefault(cells[0].split("#")[0].strip(), (number, []))[1].append(caption)
        elif len(cells) < width and any(cells):
            yield f"{path}, row {number}", UserError(f"it has {len(cells)} cells, not {width}")
    for name, (number, captions) in by_image.items():
        yield f"{path}, row {number}", {"row_id": name, "image": name, "answer": captions}


class DiffusionDb(Layout):
    """`part-NNNNNN/` folders. With `metadata.parquet`, unsafe images are left out."""

    licence: ClassVar[str] = "CC0 1.0"
    max_nsfw: float = Field(0.5, ge=0)
    """Limit on the data set's own `image_nsfw` score."""

    def read(self) -> Rows:
        unsafe = set()
        for path in sorted(self.folder.glob("metadata*.parquet")):
            for row in self.opener.table(path, bool, ""):
                if (row.cells.get("image_nsfw") or 0) > self.max_nsfw:
                    unsafe.add(row.cells.get("image_name"))
        for path in self.files("part-*/part-*.json", "images/part-*/part-*.json", "part-*.json"):

            def rows(where: str, entry: Any, folder: Path = path.parent) -> list[Row]:
                name, prompt = entry[0], text_of(entry[1]["p"])
                if name in unsafe or not prompt:
                    raise LeftOut("it is marked unsafe" if prompt else "its prompt is empty")
                return [
                    Row(where, name, "image_prompt", (ImageSource.at(folder, name),), (prompt,))
                ]

            yield from convert(self.opener.keyed_records(path), rows)


class CaptionShards(Layout):
    """Tars of `key.jpg` beside `key.txt`: a folder of them, or a URL with `{000..011}` or `*`."""

    def read(self) -> Rows:
        urls = self._urls()
        names_repeat = len({Path(url).name for url in urls}) < len(urls)
        for url in urls:
            prefix = f"{Path(url).parent.name}/" if names_repeat else ""
            yield from convert(
                _tar_samples(url, self.opener.ledger), partial(self._rows, shard_split(url), prefix)
            )

    def _rows(self, split: str, prefix: str, where: str, record: Any) -> list[Row]:
        name, fields = record
        if "picture" not in fields:
            raise UserError(f"it has no image of at most {MAX_IMAGE_BYTES >> 20} MB")
        if not (caption := decode(fields.get("text", b""), "its caption", self.encoding).strip()):
            raise LeftOut("it has no caption")
        split = most_held_out([split, *map(folder_split, name.split("/")[1:-1])])
        images = (ImageSource(data=fields["picture"]),)
        return [Row(where, prefix + name, "caption", images, (caption,), split=split)]

    def _urls(self) -> list[str]:
        if Path(self.path).is_dir():
            return [str(path) for path in self.files("*.tar", "*/*.tar")]
        try:
            files = [f for url in braceexpand(self.path) for f in fsspec.open_files(url)]
        except (ImportError, ValueError) as error:
            raise UserError(f"Cannot open {self.path}: {error}") from None
        return [file.full_name if "://" in self.path else file.path for file in files]


def _tar_samples(url: str, ledger: Ledger) -> Records:
    with fsspec.open(url) as stream, open_tar(stream, url, may_be_compressed=True) as tar:
        for key, members in by_key(member for member in tar if _is_field(ledger, member)):
            contents, taken = dict[str, bytes](), dict[str, str]()
            for member in members:  # Other fields, pickles among them, are never read.
                suffix = Path(member.name).suffix.lower()
                if suffix not in (".txt", *IMAGE_SUFFIXES) or member.size > MAX_IMAGE_BYTES:
                    ledger.leave_unread(f"the members named *.{field_of(member)}")
                    continue
                role = "text" if suffix == ".txt" else "picture"
                if role in taken:  # Of two images or two texts, the last one counts.
                    ledger.leave_unread(f"the members named *.{taken[role]}")
                contents[role], taken[role] = content_of(tar, member), field_of(member)
            yield f"{url}, key {key}", (f"{url.rsplit('/', 1)[-1]}/{key}", contents)


def _is_field(ledger: Ledger, member: tarfile.TarInfo) -> bool:
    """Whether a member is a file named `key.field`. Any other is named as unread, or is junk."""
    if field_of(member):
        return True
    if not member.isdir() and not is_junk(member.name.rpartition("/")[2]):
        ledger.leave_unread(
            "the members without a suffix" if member.isfile() else "the links in a tar"
        )
    return False
