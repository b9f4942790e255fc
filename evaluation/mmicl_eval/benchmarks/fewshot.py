"""N-way K-shot classification on the held-out classes of a folder of class folders."""

import random
from itertools import product
from pathlib import Path
from typing import Literal

from pydantic import Field

from mmicl.episode import Episode, ImageRef, Sample
from mmicl.errors import UserError, note
from mmicl.fewshot import TERSE, Labels, Shots, Ways, draw_episode, lower_ways, made_up_labels
from mmicl.files import derive_seed
from mmicl.layouts.class_folders import ClassFolders, ClassSplit
from mmicl.layouts.rows import Row
from mmicl.media import ImageBank
from mmicl.templates import builtin_templates
from mmicl_eval.benchmarks.base import Benchmark, Question, Trial


class FewShot(Benchmark):
    ways: Ways = [5]
    shots: Shots = [1]
    """For each class."""
    limit: int = Field(1000, ge=1)
    labels: Labels = "made_up"
    split: Literal["train", "validation", "test", "all"] = "test"
    """Which classes. `all` is for a folder that the model was not trained on."""
    class_split: ClassSplit = ClassSplit()
    """Must be the build's."""
    on_error: Literal["stop", "skip"] = "stop"
    """`skip` leaves out unreadable pictures and classes that are too small, and says so."""

    def trials(self, images: ImageBank) -> list[Trial]:
        samples = self._read(images)
        members: dict[str, list[int]] = {}
        for index, sample in enumerate(samples):
            members.setdefault(sample.answers[0], []).append(index)
        for name, found in list(members.items()):
            if len(found) <= max(self.shots):
                needed = max(self.shots) + 1
                self._problem(
                    f"The class '{name}' has {len(found)} distinct pictures, and needs {needed}"
                )
                del members[name]
        ways = lower_ways(self.ways, len(members), self.split)
        shapes = dict.fromkeys(product(ways, self.shots))
        return [self._trial(samples, members, shape) for shape in shapes]

    def _problem(self, message: str) -> None:
        if self.on_error == "stop":
            raise UserError(f"{message}. Mend it, or set on_error=skip to leave it out.")
        note(f"Left out: {message}.")

    def _read(self, images: ImageBank) -> list[Sample]:
        """A picture that is there twice counts once, so it is never its own demonstration."""
        samples: dict[str, Sample] = {}
        for row in ClassFolders(path=self.data, class_split=self.class_split).rows():
            if isinstance(row, Row) and self.split in ("all", row.split):
                try:
                    digest = images.add(Path(row.pictures[0].path))
                except UserError as error:
                    self._problem(str(error))
                else:
                    samples.setdefault(digest, row.sample([ImageRef(digest)]))
        return list(samples.values())

    def _trial(
        self, samples: list[Sample], members: dict[str, list[int]], shape: tuple[int, int]
    ) -> Trial:
        rng = random.Random(derive_seed(self.seed, "fewshot", shape))
        words = "test" if self.split == "all" else self.split
        names, questions = list(members), []
        for number in range(self.limit):
            name = names[number % len(names)]  # Every class is asked about equally often.
            query = rng.choice(members[name])
            draw = draw_episode(members, query, name, shape, rng)
            labels = made_up_labels(draw.classes, words, rng) if self.labels == "made_up" else None
            template = TERSE if labels else builtin_templates()["classification"][0]
            shown = tuple(samples[index] for index in draw.demonstrations)
            questions.append(
                Question(Episode(samples[query], shown, template, labels), tuple(draw.classes))
            )
        ways, shots = shape
        return Trial(f"{ways}-way {shots}-shot", {"ways": ways, "shots": shots}, questions)
