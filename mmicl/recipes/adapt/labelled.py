"""Reading the labelled rows that `adapt` learns from, and settling what their answers are."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mmicl.api.arguments import Settings
from mmicl.episodes.records import escape_mentions
from mmicl.io.errors import UserError
from mmicl.layouts.labelling import usual_spellings
from mmicl.layouts.rows import Row, sound_rows
from mmicl.layouts.source import Source
from mmicl.ways.examples import ExampleSet, closed_labels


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
    rows = list(sound_rows(Source.resolve(path, reader).questions().rows(), problem))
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
    if are_classes := _are_classes(rows):
        spelt = usual_spellings(Counter(answer for row in rows for answer in row.answers))
        rows = [
            replace(row, task="classification", answers=tuple(spelt[a] for a in row.answers))
            for row in rows
        ]
    if question:
        if all(row.question for row in rows):
            raise UserError(f"question has no effect: every row of {path} has one. Leave it out.")
        rows = [row if row.question else _asked(row, question) for row in rows]
    folder = Path(path) if Path(path).is_dir() else Path(path).parent
    return Labelled(ExampleSet.of_rows(rows, folder), [row.split for row in rows], are_classes)


def _are_classes(rows: Sequence[Row]) -> bool:
    """Short answers that recur are labels, whatever their column is called."""
    are_plain = all(
        row.task in ("classification", "caption") and len(row.pictures) == len(row.answers) == 1
        for row in rows
    )
    return are_plain and bool(closed_labels([row.answers for row in rows]))


def _asked(row: Row, question: str) -> Row:
    """A caption with a question is whatever text that asks for."""
    text = question if row.links == "none" else escape_mentions(question)
    return replace(row, question=text, task="long_text" if row.task == "caption" else row.task)
