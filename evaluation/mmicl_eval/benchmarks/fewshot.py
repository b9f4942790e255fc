"""N-way K-shot classification on the held-out classes of a folder of class folders."""

import random
from collections import Counter
from dataclasses import replace
from itertools import product, zip_longest
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from mmicl.episodes.fewshot import (
    TERSE,
    Classes,
    Draw,
    Labels,
    Shots,
    Ways,
    draw_episode,
    lower_ways,
    made_up_labels,
)
from mmicl.episodes.records import Episode, ImageRef, Sample
from mmicl.episodes.selection import Guard
from mmicl.episodes.templates import builtin_templates
from mmicl.io.errors import UserError, note
from mmicl.io.files import derive_seed
from mmicl.io.images.bank import ImageBank
from mmicl.layouts.rows import BadRow, Row, at_place
from mmicl.layouts.source import Source, nest_reader_settings
from mmicl.layouts.splits import ClassSplit
from mmicl_eval.benchmarks.base import Benchmark
from mmicl_eval.benchmarks.leaks import report_left_out, was_trained_on
from mmicl_eval.metrics.questions import Question, Trial


class FewShot(Benchmark):
    """N-way K-shot classification."""

    needs: ClassVar[str] = "one folder of images for each class, or a table of labels"
    text_is_labels: ClassVar[bool] = True

    ways: Ways = [5]
    """Classes in an episode. Each value of a list is evaluated."""
    shots: Shots = [1]
    """For each class."""
    limit: int = Field(1000, ge=1)
    """Episodes."""
    labels: Labels = "made_up"
    """`made_up` gives the classes new words in each episode."""
    split: Literal["train", "validation", "test", "all"] | None = None
    """Which classes. `all` is for a folder that the model was not trained on. Default: `test`, or
    `validation` where the data has only that."""
    class_split: ClassSplit = ClassSplit()
    """Must be the build's."""
    layout: dict[str, Any] = {}
    """More settings of the reader, such as `layout.columns.answer=breed` or `layout.kind=…`."""
    block: int | None = Field(None, ge=1)
    """Queries that share one draw of classes and demonstrations, which is then read once."""

    @classmethod
    def expand(cls, values: Any) -> Any:
        return nest_reader_settings(values, cls.model_fields)

    def trials(self, images: ImageBank) -> list[Trial]:
        split, rows = self._rows()
        samples = self._open(rows, images)
        members = dict[str, list[int]]()
        trained = Counter[str]()
        for index, sample in enumerate(samples):
            if was_trained_on(sample, images, self._left_out):
                trained[sample.answers[0]] += 1
            else:
                members.setdefault(sample.answers[0], []).append(index)
        for name, own in list(members.items()):
            if len(own) < (needed := max(self.shots) + 1):
                if len(own) + trained[name] < needed:
                    self.problem(f"The class '{name}' has {len(own)} distinct images, not {needed}")
                del members[name]
        facts = report_left_out(self.data, trained.total(), enough_remain=len(members) > 1)
        trials, classes = [], Classes(members)
        for shape in dict.fromkeys(product(lower_ways(self.ways, len(members), split), self.shots)):
            draws = (self._draw(samples, classes, shape, repeat) for repeat in range(self.seeds))
            setting: dict[str, Any] = dict(zip(("ways", "shots"), shape, strict=True))
            name = "{ways}-way {shots}-shot".format_map(setting)
            questions = [question for draw in draws for question in draw]
            trials.append(Trial(name, setting | {"split": split} | facts, questions))
        return trials

    def class_names(self) -> set[str]:
        """Those of the split that is asked."""
        return {name for row in self._rows()[1] for name in row.answers}

    def _rows(self) -> tuple[str, list[Row]]:
        """The split that is asked, and its rows."""
        rows: list[Row] = []
        source = Source.resolve(self.data, {"encoding": self.encoding} | self.layout)
        for row in source.classes(class_split=self.class_split).rows():
            if not isinstance(row, BadRow):
                rows.append(row)
            elif row.fault:
                self.problem(f"{row.where}: {row.reason}")
        split = self.split or "test"
        if not self.split and {row.split for row in rows} - {"train"} == {"validation"}:
            note(f"{self.data} has no test split, so its validation split is asked.")
            split = "validation"
        asked = [row for row in rows if split in ("all", row.split)]
        trained = {row.answers for row in rows if row.split == "train" != split != "all"}
        if seen := trained & {row.answers for row in asked}:
            note(
                f"{len(seen)} of the {split} classes are training classes too, with other images. "
                "class_split.always=true, here and in the build, holds out whole classes."
            )
        return split, asked

    def _open(self, rows: list[Row], images: ImageBank) -> list[Sample]:
        """An image that is there twice counts once, so it is never its own demonstration."""
        firsts: dict[str, tuple[Row, str]] = {}
        disputed = set()
        for row in rows:
            try:
                row.check()
                digest = images.add(row.pictures[0])
                pixels = images.pixel_hash(digest)
            except UserError as error:
                self.problem(at_place(row.where, error))
                continue
            first, _ = firsts.setdefault(pixels, (row, digest))
            if first.answers[0] != row.answers[0]:
                disputed.add(pixels)
                self.problem(
                    f"{row.where} is of the class '{row.answers[0]}', and has the same image as "
                    f"{first.where}, of '{first.answers[0]}'"
                )
        kept = (pair for pixels, pair in firsts.items() if pixels not in disputed)
        return [row.sample([ImageRef(digest)]) for row, digest in kept]

    def _draw(
        self,
        samples: list[Sample],
        members: Classes,
        shape: tuple[int, int],
        repeat: int,
    ) -> list[Question]:
        rng = random.Random(derive_seed(self.seed + repeat, "fewshot", shape))
        words = "test" if self.split in ("all", None) else str(self.split)
        names = list(members)
        questions = []
        guard = _guard_of_groups(samples)
        size = self.block or 1
        for first in range(0, self.limit, size):
            name = names[first // size % len(names)]  # Every class is asked about equally often.
            index = rng.choice(members[name])
            draw = draw_episode(members, index, name, shape, rng, guard)
            labels = made_up_labels(draw.classes, words, rng) if self.labels == "made_up" else None
            template = TERSE if labels else builtin_templates()["classification"][0]
            shown = tuple(samples[row] for row in draw.demonstrations)
            count = min(size, self.limit - first)
            rows = self._block_of(samples, members, draw, count, rng) if self.block else [index]
            for number, row in enumerate(rows, first):
                query = replace(samples[row], id=f"{number}:{samples[row].id}")
                episode = Episode(query, shown, template, labels)
                shared = f"{repeat}:{first}" if self.block else ""
                questions.append(Question(episode, tuple(draw.classes), "", repeat, shared))
        return questions

    def _block_of(
        self, samples: list[Sample], members: Classes, draw: Draw, count: int, rng: random.Random
    ) -> list[int]:
        """Distinct queries, from the draw's classes in turn and in no demonstration's group."""
        shown = {samples[row].group or row for row in draw.demonstrations}
        left = [
            [row for row in members[name] if (samples[row].group or row) not in shown]
            for name in draw.classes
        ]
        turns = zip_longest(*(rng.sample(rows, len(rows)) for rows in left))
        rows = [row for turn in turns for row in turn if row is not None]
        if len(rows) < count:
            raise UserError(
                f"The classes {', '.join(draw.classes[:5])} have {len(rows)} images left to ask "
                f"about, and a block needs {count}. Lower block."
            )
        return rows[:count]


def _guard_of_groups(samples: list[Sample]) -> Guard | None:
    """Keeps the crops of one photograph, or the rows of one group, out of each other's episodes."""
    if not any(sample.group for sample in samples):
        return None
    keys = [derive_seed(sample.group or row) for row, sample in enumerate(samples)]
    return Guard(np.arange(len(samples) + 1), np.array(keys))
