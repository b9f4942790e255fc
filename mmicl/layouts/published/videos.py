"""Clips, each shown as frames in time order: MSRVTT, video questions, and caption lists."""

from collections.abc import Iterator
from functools import partial
from typing import Any, ClassVar

from pydantic import Field

from mmicl.io.images.sources import DEFAULT_FRAMES, ImageSource
from mmicl.io.text import text_of
from mmicl.layouts.base import Layout, Rows
from mmicl.layouts.hub.containers import numbered
from mmicl.layouts.published.choices import with_options
from mmicl.layouts.published.coco import Captioned
from mmicl.layouts.rows import MAX_IMAGES, Row, convert
from mmicl.layouts.splits import split_name


class Clips(Layout):
    takes_demonstrations: ClassVar[bool] = False
    frames: int = Field(DEFAULT_FRAMES, ge=1, le=MAX_IMAGES)
    """Frames taken from each clip."""

    def clip(self, name: str) -> tuple[ImageSource, ...]:
        folders: tuple[str, ...] = (
            "",
            "TrainValVideo/",
            "TestVideo/",
            "videos/",
            "videos/all/",
            "video/",
        )
        folders += "YouTubeClips/", "NExTVideo/"
        return self.picture(*(folder + name for folder in folders)).frames(self.frames)


class VideoCaptions(Clips, Captioned):
    """One JSON object, from each clip's file name to its captions."""

    def read(self) -> Rows:
        def rows(where: str, entry: Any) -> Iterator[Row]:
            name, captions = entry
            captions = [captions] if isinstance(captions, str) else captions
            return self.caption_rows(where, name, self.clip(name), captions)

        for path in self.files("*.json"):
            yield from convert(self.opener.keyed_records(path), rows)


class Msrvtt(Clips, Captioned):
    """`{train_val,test}_videodatainfo.json`."""

    def read(self) -> Rows:
        captions: dict[str, list[str]] = {}

        def remember(_where: str, sentence: Any) -> list[Row]:
            captions.setdefault(sentence["video_id"], []).append(sentence["caption"])
            return []

        def rows(where: str, video: Any) -> Iterator[Row]:
            name, split = video["video_id"], split_name(video["split"])
            frames, texts = self.clip(f"{name}.mp4"), captions.get(name, [])
            return self.caption_rows(
                where, name, frames, texts, group=f"msrvtt:{name}", split=split
            )

        for path in self.files("*_videodatainfo.json"):
            yield from convert(self.opener.list_records(path, "sentences"), remember)
            yield from convert(self.opener.list_records(path, "videos"), rows)


class MsrvttQa(Clips):
    """`{split}_qa.json`, where `video_id` 7 is `video7.mp4`. MSVD-QA adds `youtube_mapping.txt`."""

    def read(self) -> Rows:
        mapping = self.folder / "youtube_mapping.txt"
        lines = self.opener.cells(mapping, " ") if mapping.is_file() else ()
        files = {cells[-1]: f"{cells[0]}.avi" for _, cells in lines if cells}
        for path, split in self.split_files("*_qa.json"):
            yield from convert(
                numbered(self.opener.list_records(path)), partial(self._rows, files, split)
            )

    def _rows(self, files: dict[str, str], split: str, where: str, item: Any) -> list[Row]:
        place, record = item
        number, key = int(record["video_id"]), f"{split}-{place}"
        name = files[f"vid{number}"] if files else f"video{number}"
        texts = (text_of(record["answer"]),), text_of(record["question"])
        frames = self.clip(name if files else f"{name}.mp4")
        return [Row(where, key, "video_qa", frames, *texts, group=f"msrvtt:{name}", split=split)]


class NextQa(Clips):
    """`{split}.csv`, with `map_vid_vidorID.json`."""

    def read(self) -> Rows:
        files = self.split_files("*.csv")
        places = self.opener.json(self.folder / "map_vid_vidorID.json")
        for path, split in files:
            table = self.opener.table(path, {"video", "qid"}.issubset, "the columns video and qid")
            records = ((row.where, row.cells) for row in table)
            yield from convert(records, partial(self._rows, places, split))

    def _rows(self, places: Any, split: str, where: str, cells: Any) -> list[Row]:
        video, kind = cells["video"], cells["type"]
        frames, key = self.clip(f"{places[video]}.mp4"), f"{video}_{cells['qid']}"
        row = Row(where, key, "", frames, (), cells["question"], (), kind, f"nextqa:{video}", split)
        return [with_options(row, [cells[f"a{n}"] for n in range(5)], int(cells["answer"]))]
