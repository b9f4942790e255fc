"""Clips, each shown as frames in time order: MSRVTT, its questions, and plain caption lists."""

from collections.abc import Iterator
from functools import partial
from typing import Any, ClassVar

from pydantic import Field

from mmicl.layouts.base import Layout, Rows, keyed_records, list_records, split_name
from mmicl.layouts.coco import Captioned
from mmicl.layouts.rows import DEFAULT_FRAMES, MAX_IMAGES, Picture, Row, convert, text_of


class Clips(Layout):
    takes_demonstrations: ClassVar[bool] = False
    frames: int = Field(DEFAULT_FRAMES, ge=1, le=MAX_IMAGES)
    """Frames taken from each clip."""

    def clip(self, name: str) -> tuple[Picture, ...]:
        folders = "", "TrainValVideo/", "TestVideo/", "videos/", "videos/all/", "video/"
        return self.picture(*(folder + name for folder in folders)).frames(self.frames)


class VideoCaptions(Clips, Captioned):
    """One JSON object, from each clip's file name to its captions."""

    def read(self) -> Rows:
        def rows(where: str, entry: Any) -> Iterator[Row]:
            name, captions = entry
            captions = [captions] if isinstance(captions, str) else captions
            return self.caption_rows(where, name, self.clip(name), captions)

        for path in self.files("*.json"):
            yield from convert(keyed_records(path), rows)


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
            yield from convert(list_records(path, "sentences"), remember)
            yield from convert(list_records(path, "videos"), rows)


class MsrvttQa(Clips):
    """`{split}_qa.json`, where `video_id` 7 stands for `video7.mp4`."""

    def read(self) -> Rows:
        for path, split in self.split_files("*_qa.json"):
            yield from convert(list_records(path), partial(self._rows, split))

    def _rows(self, split: str, where: str, record: Any) -> list[Row]:
        name, key = f"video{int(record['video_id'])}", f"{split}-{where.rsplit(' ', 1)[-1]}"
        texts = (text_of(record["answer"]),), text_of(record["question"])
        frames = self.clip(f"{name}.mp4")
        return [Row(where, key, "video_qa", frames, *texts, group=f"msrvtt:{name}", split=split)]
