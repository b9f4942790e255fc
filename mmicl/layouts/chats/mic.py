"""The original MIC JSON Lines, whose records are finished prompts."""

import base64
import binascii
import re
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from mmicl.episodes.prompt import SLOT_TEXT, image_name
from mmicl.episodes.records import escape_mentions, mention
from mmicl.io.errors import UserError
from mmicl.io.images.sources import ImageSource
from mmicl.io.text import text_of
from mmicl.layouts.base import Layout, Rows, convert_numbered
from mmicl.layouts.rows import MAX_IMAGES, Row

_VIDEO_SUFFIXES = (".mp4", ".avi", ".webm", ".mkv", ".mov")
_LONGEST_PATH = 4096
_TOKEN = re.compile(
    rf"(?P<slot>(?:<image(?P<proxy>\d{{1,6}})>\s?)?{SLOT_TEXT})"
    r"|\b(?P<word>[Ii]mage )(?P<name>\d{1,6})\b(?P<declares>(?=(?: is|:)? ?<image\d{1,6}>))?"
    r"|<image(?P<bare>\d{1,6})>"
)


class Mic(Layout):
    """`input_text` with one `图` for each image, `input_image` and `output_text`."""

    takes_demonstrations: ClassVar[bool] = False

    def read(self) -> Rows:
        for path, split in self.split_files("*.jsonl", "*.json"):
            yield from convert_numbered(
                self.opener.numbered_records(path),
                partial(self._rows, path.name.split(".")[0], split),
            )

    def _rows(self, file: str, split: str, where: str, number: int, record: Any) -> list[Row]:
        text, given = record["input_text"], record["input_image"] or []
        given = [given] if isinstance(given, str) else given
        slots = text.count(SLOT_TEXT)
        if slots > MAX_IMAGES:
            raise UserError(f"it has more than {MAX_IMAGES} images")
        clips = sum(name.lower().endswith(_VIDEO_SUFFIXES) for name in given)
        frames = (slots - len(given)) // clips + 1 if clips else 0
        images = tuple(image for name in given for image in self._sources_of(name, frames))
        if len(images) != slots or (clips and frames < 1):
            raise UserError(f"it has {slots} {SLOT_TEXT} for {len(given)} files")
        numbering = _Numbering()
        question = numbering.rewrite(text, slots=True)
        answer = numbering.rewrite(text_of(record["output_text"]), slots=False)
        key = f"{file}-{number}"
        row = Row(where, key, "verbatim", images, (answer,), question, split=split)
        return [replace(row, links="placed", demonstrations=())]

    def _sources_of(self, name: str, frames: int) -> tuple[ImageSource, ...]:
        if len(name) > _LONGEST_PATH or (len(name) > 64 and "." not in name):
            try:
                return (ImageSource(data=base64.b64decode(name.rpartition(",")[2])),)
            except binascii.Error:
                raise UserError("an image is neither a path nor base64") from None
        # Two slips in the released paths.
        name = re.sub(r"^\.data/", "data/", name).replace("2014_/", "2014_").removeprefix("./")
        image = self.picture(name, name.removeprefix("data/"))
        return image.frames(frames) if name.lower().endswith(_VIDEO_SUFFIXES) else (image,)


class _Numbering:
    """Images bind by order, and released records repeat numbers. A name means its latest image."""

    def __init__(self) -> None:
        self._placed = 0
        self._meaning: dict[int, int] = {}

    def rewrite(self, text: str, *, slots: bool) -> str:
        return _TOKEN.sub(partial(self._replace, slots), escape_mentions(text))

    def _replace(self, slots: bool, match: re.Match[str]) -> str:
        if match["slot"] and not slots:
            return match[0]
        if match["slot"]:
            self._meaning[int(match["proxy"] or self._placed)] = self._placed
            self._placed += 1
            return mention(self._placed - 1)
        number = int(match["name"] or match["bare"])
        if match["declares"] is not None and slots:
            return f"{match['word']}{self._placed}"
        if number not in self._meaning or (self._meaning[number] == number and match["name"]):
            return match[0]
        return (
            f"{match['word']}{self._meaning[number]}"
            if match["name"]
            else image_name(self._meaning[number])
        )
