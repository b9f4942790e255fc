"""Reading the labelled rows that `adapt` learns from, and settling what their answers are."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from mmicl.api.arguments import Settings
from mmicl.episodes.records import escape_mentions
from mmicl.io.errors import UserError
from mmicl.io.images.bank import ImageBank
from mmicl.io.progress import track
from mmicl.layouts.rows import Row, at_place, sound_rows
from mmicl.layouts.source import Source
from mmicl.ways.examples import ExampleSet, as_classes, folder_of


@dataclass(frozen=True)
class Labelled:
    examples: ExampleSet
    splits: list[str]
    """Each row's, as the source has it."""
    are_classes: bool
    """Whether each row is one image and one of a closed set of labels."""


def read_labelled(
    path: str, reader: Settings, question: str, problem: Callable[[str], None]
) -> Labelled:
    """`question` is asked of the rows that have none. `problem` hears of each bad row."""
    images = ImageBank()
    sound = list(sound_rows(Source.resolve(path, reader).questions().rows(), problem))
    rows = list(_readable(sound, images, problem))
    if not rows:
        raise UserError(f"{path} has no labelled rows.")
    for row in rows:
        if row.demonstrations is not None:
            raise UserError(
                f"{row.where}: it names its demonstrations, and adapt chooses them itself. Remove "
                "that column."
            )
        if not row.pictures:
            raise UserError(
                f"{row.where}: it has no image, and adapt retrieves examples by theirs."
            )
    classes = as_classes(rows)
    rows = classes or rows
    are_classes = bool(classes) and all(len(row.pictures) == len(row.answers) == 1 for row in rows)
    if question:
        if all(row.question for row in rows):
            raise UserError(f"question has no effect: every row of {path} has one. Leave it out.")
        rows = [row if row.question else _asked(row, question) for row in rows]
    examples = ExampleSet.of_rows(rows, folder_of(path), images)
    return Labelled(examples, [row.split for row in rows], are_classes)


def _readable(
    rows: Sequence[Row], images: ImageBank, problem: Callable[[str], None]
) -> Iterator[Row]:
    for row in track(rows, "Checking images", len(rows)):
        try:
            for picture in row.pictures:
                images.add(picture)
        except UserError as error:
            problem(at_place(row.where, error))
        else:
            yield row


def _asked(row: Row, question: str) -> Row:
    """A caption with a question is whatever text that asks for."""
    text = question if row.links == "none" else escape_mentions(question)
    return replace(row, question=text, task="long_text" if row.task == "caption" else row.task)
