"""Drawing episodes in sets that only the demonstrations' images tell apart.

A set asks one image under several rules. Its episodes show the same answers in the same order,
and each has another right answer. So without the demonstrations' images, at most one is answered
rightly.
"""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice

from mmicl.io.errors import UserError
from mmicl.io.files import derive_seed
from mmicl_data.generators.rules.task import Scene, Task

_SPLITS = ("test", "test", "validation", *["train"] * 7)
_INVENTED_PER_IMAGE = 40
_TRIES = 2000


@dataclass(frozen=True)
class Drawing:
    """One image of a scene."""

    scene: Scene
    seed: int

    @property
    def name(self) -> str:
        return f"{self.scene.name}.{self.seed:08x}"


@dataclass(frozen=True)
class Case:
    """An image under one rule."""

    id: str
    drawing: Drawing
    rule: str

    @property
    def answer(self) -> str:
        return self.drawing.scene.answers[self.rule]

    def fitting(self) -> set[str]:
        """Every rule under which the image has this answer."""
        return {rule for rule, text in self.drawing.scene.answers.items() if text == self.answer}


def split_of(scene: Scene) -> str:
    """The split whose queries may show a scene. No seed changes it."""
    return _SPLITS[derive_seed("scene", scene.name) % len(_SPLITS)]


class Drawer:
    """Draws the images and the episodes of one table, under some of a task's rules."""

    def __init__(self, task: Task, rules: Sequence[str], rng: random.Random) -> None:
        self._task, self._rules, self._rng = task, rules, rng

    def _scenes(self, split: str, count: int) -> Iterator[Scene]:
        invented = (self._task.invent(self._rules, self._rng) for _ in range(count))
        return (scene for scene in invented if split_of(scene) == split)

    def _drawings(self, scenes: Iterable[Scene], count: int) -> list[Drawing]:
        """`count` images. A scene is drawn twice only once the distinct ones have run out."""
        distinct: dict[str, Scene] = {}
        for scene in scenes:
            distinct[scene.name] = scene
            if len(distinct) == count:
                break
        chosen = islice(cycle(distinct.values()), count)
        return [Drawing(scene, self._rng.getrandbits(32)) for scene in chosen]

    def sets(self, split: str, images: int, questions: int) -> list[list[Case]]:
        """Whole sets of at least that many queries in all, on at most that many images."""
        images = min(images, (questions + 1) // 2)  # A set has two queries or more.
        scenes = self._scenes(split, _INVENTED_PER_IMAGE * max(images, 50))
        telling = (s for s in scenes if len({s.answers[rule] for rule in self._rules}) > 1)
        drawings, sets = cycle(self._drawings(telling, images)), list[list[Case]]()
        while questions > 0:
            drawing = next(drawings)
            rules = self._rng.sample(self._rules, len(self._rules))
            by_answer = {drawing.scene.answers[rule]: rule for rule in rules}
            sets.append([Case(f"{len(sets)}-{rule}", drawing, rule) for rule in by_answer.values()])
            questions -= len(by_answer)
        return sets

    def support(self, images: int) -> list[Case]:
        """Cases to show before held-out queries: new images, of scenes that no such query has."""
        drawings = self._drawings(self._scenes("train", _INVENTED_PER_IMAGE * images), images)
        return [
            Case(f"shown{number}-{rule}", drawing, rule)
            for number, drawing in enumerate(drawings)
            for rule in self._rules
        ]

    def episodes(
        self, sets: Sequence[Sequence[Case]], support: Iterable[Case], shots: Sequence[int]
    ) -> Iterator[tuple[Case, list[Case]]]:
        """Each query of the sets, with demonstrations from `support`."""
        pools: dict[str, dict[str, list[Case]]] = {rule: {} for rule in self._rules}
        for case in {(case.drawing.name, case.rule): case for case in support}.values():
            pools[case.rule].setdefault(case.answer, []).append(case)
        shared = sorted(set.intersection(*map(set, pools.values())))
        for queries in sets:
            count = self._rng.choice(shots)
            for _ in range(_TRIES if shared else 0):
                answers = self._rng.choices(shared, k=count)
                shown = [self._shown(q, [pools[q.rule][a] for a in answers]) for q in queries]
                if len(set(answers)) > 1 and all(shown):
                    yield from zip(queries, shown, strict=True)
                    break
            else:
                raise UserError(
                    f"No {count} demonstrations reveal the rule of '{self._task.question}'. "
                    "Raise images and train, or lower shots."
                )

    def _shown(self, query: Case, pools: Sequence[Sequence[Case]]) -> list[Case]:
        """A case from each pool, such that only the query's rule fits. Empty if none is found."""
        for _ in range(10):
            shown = [self._rng.choice(pool) for pool in pools]
            distinct = len({case.drawing.name for case in shown}) == len(shown)
            if distinct and not any(self._gives_away(case, query) for case in shown):
                fitting = set.intersection(*(case.fitting() for case in shown))
                if fitting == {query.rule}:
                    return shown
        return []

    def _gives_away(self, case: Case, query: Case) -> bool:
        ours, theirs = query.drawing.scene.answers, case.drawing.scene.answers
        alike = sum(ours[rule] == theirs[rule] for rule in self._rules)
        return case.answer == query.answer and alike >= min(self._task.too_alike, len(self._rules))
