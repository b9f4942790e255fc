"""Winoground: two images, and two captions of the same words in another order."""

from collections.abc import Iterator

from mmicl.episodes.records import escape_mentions, mention
from mmicl.io.images.sources import ImageSource
from mmicl.io.text import text_of
from mmicl.layouts.hub.containers import DataSet, Part, Record, file_part
from mmicl.layouts.rows import Row


class Winoground(DataSet):
    """`examples.jsonl` and `images/`. A row's question is its two captions, one on each line."""

    def file_parts(self) -> Iterator[Part]:
        for path in self.files("examples.jsonl", "data/examples.jsonl"):
            yield file_part(path, "test", self.opener.line_records)

    def find_image(self, name: str) -> ImageSource:
        return self.picture(f"images/{name}.png", f"data/images/{name}.png")

    def rows_of(self, record: Record) -> Iterator[Row]:
        captions = (" ".join(text_of(record[f"caption_{n}"]).split()) for n in (0, 1))
        yield record.row(
            record["id"],
            "vqa",
            (self.image(record, f"image_{n}") for n in (0, 1)),
            answers=(f"{mention(0)}, then {mention(1)}",),
            question=escape_mentions("\n".join(captions)),
            category=record.text("collapsed_tag"),
            links="names",
        )
