"""Winoground: two pictures, and two captions of the same words in another order."""

from typing import Any

from mmicl.episode import escape_mentions, mention
from mmicl.layouts.base import Layout, Rows, line_records
from mmicl.layouts.rows import Picture, Row, convert, text_of


class Winoground(Layout):
    """`examples.jsonl` and `images/`. A row's question is its two captions, one on each line."""

    def read(self) -> Rows:
        for path in self.files("examples.jsonl", "data/examples.jsonl"):
            yield from convert(line_records(path), self._rows)

    def _rows(self, where: str, record: Any) -> list[Row]:
        names = (f"images/{record[f'image_{n}']}.png" for n in (0, 1))
        return [self.row(where, tuple(self.picture(n, f"data/{n}") for n in names), record)]

    @staticmethod
    def row(where: str, pictures: tuple[Picture, ...], record: Any) -> Row:
        captions = (" ".join(text_of(record[f"caption_{n}"]).split()) for n in (0, 1))
        texts = (f"{mention(0)}, then {mention(1)}",), escape_mentions("\n".join(captions))
        key, tag = text_of(record["id"]), text_of(record.get("collapsed_tag"))
        return Row(where, key, "vqa", pictures, *texts, category=tag, split="test", links="names")
