"""Labels as classes: which spellings are one class, and which split each class goes to."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from mmicl.io.errors import shorten
from mmicl.io.ledger import note_once
from mmicl.io.text import one_form
from mmicl.layouts.base import Layout, Rows
from mmicl.layouts.rows import BadRow, Row
from mmicl.layouts.splits import ClassSplit


def _caseless(label: str) -> str:
    """A single letter keeps its case, since `a` and `A` are two classes of handwriting."""
    return label.casefold() if len(label) > 1 else label


def usual_spellings(counts: Mapping[str, int]) -> dict[str, str]:
    """Each label's commonest spelling, among those that differ from it only in letter case."""
    usual: dict[str, str] = {}
    for label in sorted(counts, key=lambda label: (counts[label], label), reverse=True):
        if (commoner := usual.setdefault(_caseless(label), label)) != label:
            note_once(f"The label {shorten(label)} is read as {shorten(commoner)}.")
    return {label: usual[_caseless(label)] for label in counts}


def label_matcher(labels: Iterable[str]) -> Callable[[str], str]:
    """A function that gives a label as `labels` spell it, or unchanged if it is none of them.

    One source may write `Sea horse` and `1.0` where another's folders are `sea_horse` and `1`.
    """

    def loose(label: str) -> str:
        words = re.sub(r"[\s_]+", " ", _caseless(one_form(label)))
        return re.sub(r"^(-?[0-9]+)\.0$", r"\1", words)

    exact, alike = set(labels), dict[str, list[str]]()
    for label in exact:
        alike.setdefault(loose(label), []).append(label)

    def match(label: str) -> str:
        candidates = [] if label in exact else alike.get(loose(label), [])
        return candidates[0] if len(candidates) == 1 else label

    return match


def placed(row: Row, split: str | None) -> Row | BadRow:
    """The row in the split that `ClassSplit.place` gave it."""
    if split is None:
        reason = f"it is in the source's {row.split} split, and its class is a training class"
        return BadRow(row.where, reason, fault=False)
    return row if split == row.split else replace(row, split=split)


class MayBeClasses(Layout):
    """A layout whose answers are classes if the settings say so."""

    classes: bool = False
    """The answers are classes, and the rows make N-way episodes. Setting `ways`, `labels` or
    `class_split` says so too."""
    class_split: ClassSplit = ClassSplit()

    @property
    def by_class(self) -> bool:
        return self.classes

    def _all_rows(self) -> Rows:
        """Classes are divided once all are known, so such a source is read twice."""
        if not self.classes:
            yield from self.read()
            return
        whole = self.model_copy(update={"splits": None})
        counts, pairs = Counter[str](), set[tuple[str, str]]()
        for row in whole.read():
            if isinstance(row, Row) and row.answers:
                counts[row.answers[0]] += 1
                pairs.add((row.answers[0], row.split))
        spelt = usual_spellings(counts)
        places = self.class_split.place({(spelt[label], split) for label, split in pairs})
        for row in whole.read():
            if isinstance(row, Row) and row.answers:
                label = spelt[row.answers[0]]
                row = row if label == row.answers[0] else replace(row, answers=(label,))
                row = placed(row, places[label, row.split])
            yield row
