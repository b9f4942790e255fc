"""Examples as mmicl stores them for a way of answering: a listing, and images named by hash."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from mmicl.episodes.records import Sample
from mmicl.io.errors import UserError
from mmicl.io.images.sources import ImageSource
from mmicl.layouts.base import Layout, Rows
from mmicl.layouts.rows import Row

LISTING = "mmicl-examples.jsonl"
_IMAGE_FILE = re.compile(r"(?P<hash>[0-9a-f]{64})\.(jpg|png|webp)")


class StoredExample(NamedTuple):
    where: str
    sample: Sample
    files: tuple[Path, ...]
    pixels: tuple[str, ...]
    """Each image's pixel hash. A photograph that had to be turned keeps its original's."""


def listing_record(sample: Sample, pixels: Mapping[str, str]) -> dict[str, Any]:
    """A line of the listing. `pixels` gives the pixel hash for a content hash."""
    return sample.to_dict() | {"pixels": [pixels[image.hash] for image in sample.images]}


def read_listing(folder: Path) -> Iterator[StoredExample]:
    """The listing gives no paths, so it can name no file outside its folder."""
    if not (path := folder / LISTING).is_file():
        raise UserError(f"{path} does not exist. Copy its folder again, whole.")
    matches = ((_IMAGE_FILE.fullmatch(file.name), file) for file in folder.iterdir())
    files = {match["hash"]: file for match, file in matches if match}
    samples = TypeAdapter(Sample)
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        where = f"{path}, line {number}"
        try:
            record = json.loads(line)
            sample = samples.validate_python(asdict(Sample.from_dict(record)))
            pixels = tuple(bytes.fromhex(digest).hex() for digest in record["pixels"])
            if len(pixels) != len(sample.images) or not all(pixels):
                raise ValueError("each image needs one pixel hash")
        except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
            raise UserError(f"{where} is damaged: {error!s:.100}") from None
        if not all(image.hash in files for image in sample.images):
            raise UserError(f"{where}: its image is missing. Copy its folder again, whole.")
        yield StoredExample(where, sample, tuple(files[i.hash] for i in sample.images), pixels)


def row_of(example: StoredExample) -> Row:
    sample = example.sample
    return Row(
        example.where,
        id=sample.id,
        task=sample.task,
        pictures=tuple(ImageSource(str(file)) for file in example.files),
        answers=sample.answers,
        question=sample.question,
        options=sample.options,
        category=sample.category,
        group=sample.group,
        links=sample.links,
        turns=sample.turns,
    )


class StoredExamples(Layout):
    """The examples of a way of answering, or one part of the rows of `mmicl run adapt`."""

    def read(self) -> Rows:
        return map(row_of, read_listing(self.folder))
