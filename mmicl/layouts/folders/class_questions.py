"""Ordinary questions about the images of class folders, which need no demonstrations."""

import random
from dataclasses import replace
from typing import ClassVar

from mmicl.episodes.fewshot import Classes
from mmicl.io.files import derive_seed
from mmicl.layouts.base import Rows
from mmicl.layouts.folders.class_folders import ClassFolders
from mmicl.layouts.rows import Row

OPTIONS = 4


class ClassQuestions(ClassFolders):
    """For each image, a choice of class names, and a statement that is true half of the time.

    The wrong names are of the image's own split, so training never reads a held-out name.
    """

    has_classes: ClassVar[bool] = False
    takes_demonstrations: ClassVar[bool] = False

    def read(self) -> Rows:
        rows = list(super().read())
        splits: dict[str, Classes] = {}
        for sound in (row for row in rows if isinstance(row, Row)):
            splits.setdefault(sound.split, Classes())[sound.answers[0]] = ()
        for row in rows:
            if not isinstance(row, Row):
                yield row
                continue
            name, classes = row.answers[0], splits[row.split]
            rng = random.Random(derive_seed("class questions", row.id))
            names = [name, *classes.others(name, min(OPTIONS, len(classes)) - 1, rng)]
            yield replace(
                row,
                id=f"{row.id}:choice",
                task="multiple_choice",
                question="What is this?",
                options=tuple(rng.sample(names, len(names))),
                category="choice",
            )
            stated = rng.choice(names[:2])
            yield replace(
                row,
                id=f"{row.id}:statement",
                task="statement",
                question=f"The image shows: {stated}.",
                answers=("yes" if stated == name else "no",),
                category="statement",
            )
