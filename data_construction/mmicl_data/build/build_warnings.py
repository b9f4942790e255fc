"""Hints for a source that is read rightly, but might have been meant otherwise."""

import re
from collections import Counter
from collections.abc import Iterator

from mmicl.io.errors import shorten
from mmicl.layouts import Layout, Row

MAX_CLASSES_COUNTED = 1000

_MARKER = re.compile(r"<\|?(?:image|img|video)[ _]?(?:[0-9]+|pad)?\|?>|(?<!\{)\{image_[0-9]+\}")


class BuildWarnings:
    """Looks at each row of one source as it is read."""

    def __init__(self, layout: Layout) -> None:
        self._marked_rows = 0
        self._first_marked: tuple[str, str] | None = None
        """A row's id and its marker."""
        could_be_classes = "classes" in type(layout).model_fields and not layout.by_class
        self._answers = Counter[str]() if could_be_classes else None
        """Counted for as long as they could be classes."""

    def add(self, row: Row) -> None:
        text = " ".join((row.question, *row.answers, *row.options))
        if row.links != "none":
            pieces = row.sample().pieces(text)
            text = "".join(piece for piece in pieces if isinstance(piece, str))
        marker = _MARKER.search(text) if "<" in text or "{" in text else None
        if marker and (row.links == "none" or marker[0].startswith("<")):
            self._marked_rows += 1
            self._first_marked = self._first_marked or (row.id, marker[0])
        if self._answers is not None:
            self._answers[row.answers[0]] += 1
            if row.question or len(row.pictures) != 1 or len(self._answers) > MAX_CLASSES_COUNTED:
                self._answers = None

    def likely_classes(self) -> list[str]:
        """The answers of a table that is not read as classes, if each comes at least twice."""
        answers = self._answers or Counter()
        return sorted(answers) if 2 <= len(answers) <= answers.total() / 2 else []

    def messages(self) -> Iterator[str]:
        if self._first_marked:
            name, marker = self._first_marked
            yield (
                f"{self._marked_rows:,} rows, such as {shorten(name)}, hold a marker like "
                f"{marker} that stands for no image. The model will read it as text."
            )
