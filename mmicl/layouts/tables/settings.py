"""What a user may say about a table, which decides how its rows are read."""

import re
from typing import ClassVar

from pydantic import Field, field_validator

from mmicl.io.config import suggest
from mmicl.io.images.sources import DEFAULT_FRAMES
from mmicl.layouts.labelling import MayBeClasses
from mmicl.layouts.own_files import OwnFiles
from mmicl.layouts.rows import MAX_IMAGES
from mmicl.layouts.tables.answer_places import AnswerIs
from mmicl.layouts.tables.answers import AnswerForm
from mmicl.layouts.tables.columns import COLUMNS


class TableSettings(OwnFiles, MayBeClasses):
    holds_labels: ClassVar[bool] = False
    """Whether the layout itself says that its tables give images their labels or captions."""

    columns: dict[str, str] = {}
    """Our column names, to the table's where they differ: `columns.answer=label`."""
    frames: int = Field(DEFAULT_FRAMES, ge=1, le=MAX_IMAGES)
    """Frames taken from the clip in a `video` column."""
    answer_is: AnswerIs | None = None
    """Where a row has options and its answer is a number: the `option` itself, or its
    `place_from_0` or `place_from_1`. Default: the only one that fits the answers."""
    answer_form: AnswerForm | None = None
    """What every answer is: `text`, even if it looks like JSON; an `object`; or a `list`, so that
    a list is one answer and not several right ones. Default: what most answers are."""
    unlabelled: bool = False
    """Read rows without answers too, as `mmicl classify` and `predict` read their queries."""

    @field_validator("columns")
    @classmethod
    def _known_columns(cls, mapping: dict[str, str]) -> dict[str, str]:
        for name in mapping:
            if name not in COLUMNS and not re.fullmatch(r"image_(0|[1-9][0-9]?)", name):
                raise ValueError(f"unknown column '{name}'. {suggest(name, [*COLUMNS, 'image_0'])}")
        return mapping

    @property
    def expected(self) -> str:
        if self.unlabelled:
            return "a column image (columns.image=NAME maps another name)"
        names = ", ".join(self.columns.get(name, name) for name in ("image", "question", "answer"))
        return f"the columns {names} (columns.answer=NAME and the like map other names)"
