"""Rows without interconnected images, for the paper's ablation."""

from dataclasses import replace

from mmicl.episodes.records import escape_mentions, mention
from mmicl.io.images.bank import whole_pixels
from mmicl.io.images.sources import ImageSource
from mmicl.layouts.rows import Row


def disconnect(row: Row) -> Row:
    """A crop becomes its name and box in words, and a clip its middle frame."""
    kept = [index for index, image in enumerate(row.pictures) if _stays(image)]
    if len(kept) == len(row.pictures):
        return row
    if row.links == "placed":
        return row  # A finished prompt has its images in its wording.

    def name(index: int) -> str:
        image = row.pictures[index]
        if image.box:
            return escape_mentions(f"the {image.name} at {list(whole_pixels(image.box))}")
        return mention(kept.index(index) if index in kept else 0)

    def rewrite(text: str) -> str:
        pieces = row.sample().pieces(text)
        return "".join(escape_mentions(p) if isinstance(p, str) else name(p) for p in pieces)

    tasks = {"region": "vqa", "video_qa": "vqa", "video_caption": "caption"}
    return replace(
        row,
        task=tasks.get(row.task, row.task),
        pictures=tuple(row.pictures[index] for index in kept),
        question=f"What is {name(1)}?" if row.task == "region" else rewrite(row.question),
        answers=tuple(map(rewrite, row.answers)),
        options=tuple(map(rewrite, row.options)),
        links="names",
    )


def _stays(image: ImageSource) -> bool:
    return not image.box and (not image.frame or image.frame[0] == image.frame[1] // 2)
