"""Dividing labelled rows into those to learn from, to choose by, and to test on."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from pydantic import Field

from mmicl.episodes.records import Sample
from mmicl.episodes.selection import guard_of
from mmicl.io.config import Section
from mmicl.io.errors import UserError, note
from mmicl.io.files import derive_seed
from mmicl.outputs.owning import OutputFolder, new_folder
from mmicl.ways.choosing import guarded_keys
from mmicl.ways.examples import ExampleSet
from mmicl_data.build.mixing import linked_groups

KIND = "division of rows"
PARTS = 5
"""One row in so many is held out."""
LEAST_GROUPS = 2 * PARTS
"""Beside the test rows: two for each fold."""
ALL = "all"

Numbers = list[int]
"""Rows, by their places among the examples."""


class Holdout(Section):
    """A fifth of the rows is held out, where the data has no such split of its own."""

    least_validation: int = Field(16, ge=1)
    """Where a fifth is fewer rows than this, further folds are held out in turn, up to five."""
    most_validation: int = Field(200, ge=2)
    """Of many rows, only about so many are held out to choose by."""
    most_test: int = Field(400, ge=2)
    """The same, for the test."""
    seed: int = 0
    """Apart from the recipe's seed, so that every run on the same data tests the same rows."""


class Fold(NamedTuple):
    train: Numbers
    validation: Numbers


@dataclass(frozen=True)
class Division:
    examples: ExampleSet
    folds: dict[str, Fold]
    """By their names."""
    known: Numbers
    """The training and validation rows."""
    test: Numbers

    def write(self, out: Path) -> None:
        """Each part as a source: `FOLD/train`, `FOLD/validation`, `all/train` and `all/test`."""
        parts = {f"{ALL}/train": self.known, f"{ALL}/test": self.test}
        for name, fold in self.folds.items():
            parts |= {f"{name}/train": fold.train, f"{name}/validation": fold.validation}
        identity = {name: self._part(numbers).digest for name, numbers in parts.items()}
        examples = self.examples
        with OutputFolder(out).claim(KIND, identity):
            for name, numbers in parts.items():
                if not (out / name).exists():
                    with new_folder(out / name) as folder:
                        replace(self._part(numbers), files=examples.files).write(folder)
                if name == f"{ALL}/train":  # The folds link to these images.
                    examples = ExampleSet.read(out / name)

    def _part(self, numbers: Numbers) -> ExampleSet:
        return replace(self.examples, samples=[self.examples.samples[n] for n in numbers])


def divide(
    examples: ExampleSet, splits: Sequence[str], holdout: Holdout, where: str, *, by_answer: bool
) -> Division:
    """`splits` are the source's own. `by_answer` spreads each label evenly over the parts.

    Rows that share an image or a group are never parted.
    """
    keys = [guarded_keys(sample, examples.images) for sample in examples.samples]
    own = _apart(splits, keys, where)
    train, validation, test = own["train"], own["validation"], own["test"]
    groups = _groups(train, keys, holdout.seed)
    if by_answer:
        groups.sort(key=lambda group: _label_order(examples.samples[group[0]], holdout.seed))
    _check_enough(len(groups), len(train), where, has_test=bool(test))
    if not test:
        test = _rows(_deal(groups, holdout.most_test)[0])
        groups = [group for group in groups if group[0] not in test]
        train = _rows(groups)
    folds = [Fold(train, validation)] if validation else _folds(groups, holdout)
    named = {f"fold{number}": fold for number, fold in enumerate(folds, 1)}
    return Division(examples, named, sorted([*train, *validation]), test)


def _apart(splits: Sequence[str], keys: Sequence[set[str]], where: str) -> dict[str, Numbers]:
    """Each split's rows, without those that share an image or group with a later split's."""
    kept, held_out = dict[str, Numbers](), set[str]()
    for split in ("test", "validation", "train"):
        rows = [row for row, own in enumerate(splits) if own == split]
        kept[split] = [row for row in rows if held_out.isdisjoint(keys[row])]
        held_out.update(*(keys[row] for row in rows))
        if left_out := len(rows) - len(kept[split]):
            note(
                f"{where}: {left_out:,} {split} rows share an image or a group with held-out "
                "rows, and are left out."
            )
    return kept


def _groups(rows: Numbers, keys: Sequence[set[str]], seed: int) -> list[Numbers]:
    """The sets of rows that must stay together, in random order."""
    guard = guard_of([keys[row] for row in rows])
    groups: dict[int, Numbers] = {}
    for row, group in zip(rows, linked_groups(guard, {}), strict=True):
        groups.setdefault(group, []).append(row)
    return random.Random(derive_seed(seed, "division")).sample([*groups.values()], len(groups))


def _label_order(sample: Sample, seed: int) -> int:
    return derive_seed(seed, sample.answers[0])


def _check_enough(groups: int, rows: int, where: str, *, has_test: bool) -> None:
    needed = LEAST_GROUPS if has_test else math.ceil(LEAST_GROUPS * PARTS / (PARTS - 1))
    if groups >= needed:
        return
    counted = f"{rows:,} training rows"
    if groups < rows:
        counted += f", which shared images or groups join into {groups:,}"
    purpose = "to choose by" if has_test else "to choose by and to test on"
    raise UserError(
        f"{where} has {counted}: too few {purpose}. At least {needed} are needed, so label "
        f"{needed - groups} more. With fewer, give them to mmicl predict as --examples."
    )


def _deal(groups: Sequence[Numbers], most_rows: int) -> list[Sequence[Numbers]]:
    """Five parts, or as many more as keep each to about `most_rows`."""
    count = min(max(PARTS, math.ceil(sum(map(len, groups)) / most_rows)), len(groups))
    return [groups[first::count] for first in range(count)]


def _folds(groups: Sequence[Numbers], holdout: Holdout) -> list[Fold]:
    everything, folds = set(_rows(groups)), list[Fold]()
    for part in _deal(groups, holdout.most_validation)[:PARTS]:
        if sum(len(fold.validation) for fold in folds) < holdout.least_validation:
            held_out = _rows(part)
            folds.append(Fold(sorted(everything.difference(held_out)), held_out))
    return folds


def _rows(groups: Sequence[Numbers]) -> Numbers:
    return sorted(row for group in groups for row in group)
