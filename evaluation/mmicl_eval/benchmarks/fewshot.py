"""N-way K-shot classification on the held-out classes of a folder of class folders."""

import random
from dataclasses import replace
from itertools import product, zip_longest
from typing import Any, ClassVar, Literal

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
from mmicl.episodes.templates import builtin_templates
from mmicl.errors import UserError, note
from mmicl.io.bank import ImageBank
from mmicl.io.files import derive_seed
from mmicl.layouts.classes import class_source
from mmicl.layouts.rows import BadRow, Row, at_place
from mmicl.layouts.splits import ClassSplit
from mmicl_eval.benchmarks.base import Benchmark
from mmicl_eval.questions import Question, Trial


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
    split: Literal["train", "validation", "test", "all"] = "test"
    """Which classes. `all` is for a folder that the model was not trained on."""
    class_split: ClassSplit = ClassSplit()
    """Must be the build's."""
    layout: dict[str, Any] = {}
    """More settings of the reader, such as `layout.columns.answer=breed` or `layout.kind=…`."""
    encoding: str | None = None
    """Of its tables, such as `cp1250`, where that is not plain from them."""
    block: int | None = Field(None, ge=1)
    """Queries that share one draw of classes and demonstrations, which is then read once."""

    def trials(self, images: ImageBank) -> list[Trial]:
        samples = self._read(images)
        members: dict[str, list[int]] = {}
        for index, sample in enumerate(samples):
            members.setdefault(sample.answers[0], []).append(index)
        for name, found in list(members.items()):
            if len(found) < (needed := max(self.shots) + 1):
                self.problem(f"The class '{name}' has {len(found)} distinct images, not {needed}")
                del members[name]
        trials, classes = [], Classes(members)
        for shape in dict.fromkeys(
            product(lower_ways(self.ways, len(members), self.split), self.shots)
        ):
            draws = (self._draw(samples, classes, shape, repeat) for repeat in range(self.seeds))
            setting = dict(zip(("ways", "shots"), shape, strict=True))
            name = "{ways}-way {shots}-shot".format_map(setting)
            trials.append(Trial(name, setting, [question for draw in draws for question in draw]))
        return trials

    def _read(self, images: ImageBank) -> list[Sample]:
        """An image that is there twice counts once, so it is never its own demonstration."""
        rows: list[Row] = []
        given: dict[str, Any] = {"class_split": self.class_split, "encoding": self.encoding}
        for row in class_source(self.data, given | self.layout).rows():
            if not isinstance(row, BadRow):
                rows.append(row)
            elif row.fault:
                self.problem(f"{row.where}: {row.reason}")
        split, present = self.split, {row.split for row in rows}
        if "split" not in self.model_fields_set and present - {"train"} == {"validation"}:
            note(f"{self.data} has no test split, so its validation split is asked.")
            split = "validation"
        asked = [row for row in rows if split in ("all", row.split)]
        trained = {row.answers for row in rows if row.split == "train" != split != "all"}
        if seen := trained & {row.answers for row in asked}:
            note(
                f"{len(seen)} of the {split} classes are training classes too, with other images. "
                "class_split.always=true, here and in the build, holds out whole classes."
            )
        samples: dict[str, Sample] = {}
        for row in asked:
            try:
                row.check()
                digest = images.add(row.pictures[0])
            except UserError as error:
                self.problem(at_place(row.where, error))
            else:
                samples.setdefault(digest, row.sample([ImageRef(digest)]))
        return list(samples.values())

    def _draw(
        self,
        samples: list[Sample],
        members: Classes,
        shape: tuple[int, int],
        repeat: int,
    ) -> list[Question]:
        rng = random.Random(derive_seed(self.seed + repeat, "fewshot", shape))
        words = "test" if self.split == "all" else self.split
        names, questions = list(members), []
        for first in range(0, self.limit, size := self.block or 1):
            name = names[first // size % len(names)]  # Every class is asked about equally often.
            index = rng.choice(members[name])
            draw = draw_episode(members, index, name, shape, rng)
            labels = made_up_labels(draw.classes, words, rng) if self.labels == "made_up" else None
            template = TERSE if labels else builtin_templates()["classification"][0]
            shown = tuple(samples[row] for row in draw.demonstrations)
            count = min(size, self.limit - first)
            rows = self._block_of(members, draw, count, rng) if self.block else [index]
            for number, row in enumerate(rows, first):
                query = replace(samples[row], id=f"{number}:{samples[row].id}")
                episode, shared = Episode(query, shown, template, labels), f"{repeat}:{first}"
                questions.append(
                    Question(episode, tuple(draw.classes), "", repeat, shared * bool(self.block))
                )
        return questions

    def _block_of(self, members: Classes, draw: Draw, count: int, rng: random.Random) -> list[int]:
        """Distinct queries, from the draw's classes in turn, and none of them a demonstration."""
        shown = set(draw.demonstrations)
        left = [[row for row in members[name] if row not in shown] for name in draw.classes]
        turns = zip_longest(*(rng.sample(rows, len(rows)) for rows in left))
        rows = [row for turn in turns for row in turn if row is not None]
        if len(rows) < count:
            raise UserError(
                f"The classes {', '.join(draw.classes[:5])} have {len(rows)} images left to ask "
                f"about, and a block needs {count}. Lower block."
            )
        return rows[:count]
