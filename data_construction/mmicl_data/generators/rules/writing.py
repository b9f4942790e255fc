"""The folder of rule tasks: for each split, tables whose rows name their demonstrations."""

import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from mmicl.io.config import Section, as_list
from mmicl.io.files import derive_seed, to_json_lines, write_bytes
from mmicl.io.images.decoding import is_whole
from mmicl.io.progress import track
from mmicl.outputs.owning import OutputFolder
from mmicl.shards.format import SPLITS
from mmicl_data.generators.rules import arithmetic, comparing, counting
from mmicl_data.generators.rules.canvas import Canvas
from mmicl_data.generators.rules.episodes import Case, Drawer, Drawing
from mmicl_data.generators.rules.task import Task
from mmicl_data.generators.wording import Record

Name = Literal["operator", "clock", "outlier", "counting", "same"]
TASKS: dict[Name, Task] = {
    "operator": arithmetic.OPERATOR,
    "clock": arithmetic.CLOCK,
    "outlier": comparing.OUTLIER,
    "counting": counting.COUNTING,
    "same": comparing.SAME,
}
SUPPORT_IMAGES = 80
"""The most images that the demonstrations of a held-out table show."""
_NAMING = "What is the rule?"
_Shots = list[Annotated[int, Field(ge=2, le=8)]]


class RulesConfig(Section):
    tasks: Annotated[list[Name], BeforeValidator(as_list), Field(min_length=1)] = list(TASKS)
    """Which to write. A task's files do not depend on the others."""
    train: int = Field(3000, ge=400, le=1_000_000)
    """Training questions of each task."""
    images: int = Field(240, ge=100, le=100_000)
    """The most distinct images that those show, as queries and as demonstrations."""
    held_out: int = Field(200, ge=4, le=100_000)
    """Questions of each held-out table."""
    shots: Annotated[_Shots, BeforeValidator(as_list), Field(min_length=1)] = [2, 3, 4]
    """Demonstrations, from 2 to 8. Training draws one value for each query image; held-out
    questions have the most."""
    seed: int = 0
    """The same seed generates the same files."""


def write_rules(config: RulesConfig, out: Path) -> None:
    """Write the tables and their images. The same command finishes an interrupted folder."""
    tables, drawings = plan_rules(config)
    folder = OutputFolder(out)
    with folder.claim("folder of rule tasks", config.model_dump(exclude_defaults=True)):
        for name, drawing in track(drawings.items(), "Drawing", len(drawings)):
            if not is_whole(out / name):
                canvas = Canvas(drawing.seed)
                drawing.scene.paint(canvas)
                write_bytes(out / name, canvas.jpeg(), durable=False)
        for name, rows in tables.items():
            folder.publish(name, to_json_lines(rows))


def plan_rules(config: RulesConfig) -> tuple[dict[str, list[Record]], dict[str, Drawing]]:
    """The rows of each table, and what each image shows, by their paths in the folder."""
    tables: dict[str, list[Record]] = {}
    drawings: dict[str, Drawing] = {}
    for name in config.tasks:
        for split, suffix in (*((split, "") for split in SPLITS), ("test", "_unseen")):
            table = _Table(config, name, split, unseen=bool(suffix))
            tables[f"{split}/{name}{suffix}.jsonl"] = [*table.rows()]
            if not suffix:
                tables[f"{split}/{name}_steps.jsonl"] = [*table.steps()]
            drawings |= {f"{split}/{path}": drawing for path, drawing in table.drawings.items()}
    return tables, drawings


class _Table:
    """The episodes of one task and split. Training's queries are each other's demonstrations."""

    def __init__(self, config: RulesConfig, name: Name, split: str, *, unseen: bool) -> None:
        self._name, self._task, self._split = name, TASKS[name], split
        self.drawings: dict[str, Drawing] = {}
        rules = self._task.unseen if unseen else tuple(self._task.taught)
        rng = random.Random(derive_seed(config.seed, name, split, unseen))
        drawer = Drawer(self._task, rules, rng)
        if split == "train":
            sets, shots = drawer.sets(split, config.images, config.train), config.shots
            support = [case for cases in sets for case in cases]
        else:
            sets = drawer.sets(split, config.held_out, config.held_out)
            shots = [max(config.shots)]
            support = drawer.support(SUPPORT_IMAGES)
        self._episodes = list(drawer.episodes(sets, support, shots))

    def rows(self) -> Iterator[Record]:
        yield from self._support()
        for query, shown in self._episodes:
            yield self._row(query, shown)

    def steps(self) -> Iterator[Record]:
        """Each episode's two steps apart: naming the rule, and following it once it is stated."""
        yield from self.rows() if self._split == "train" else self._support()
        for query, shown in self._episodes:
            stated = {"id": f"stated{query.id}", "question": self._task.taught[query.rule]}
            yield self._row(query, []) | stated | {"category": "stated"}
            named = {"id": f"named{query.id}", "image": None, "question": _NAMING}
            row = self._row(query, shown) | named | {"answer": query.rule, "category": "named"}
            yield row | self._options(tuple(self._task.taught))

    def _support(self) -> Iterator[Record]:
        """The rows that are only shown. As training rows, no evaluation asks them."""
        if self._split != "train":
            for case in {case.id: case for _, shown in self._episodes for case in shown}.values():
                yield self._row(case, []) | {"split": "train"}

    def _row(self, case: Case, shown: Sequence[Case]) -> Record:
        self.drawings[path := f"{self._name}/{case.drawing.name}.jpg"] = case.drawing
        return {
            "id": case.id,
            "image": path,
            "question": self._task.question,
            "answer": case.answer,
            "category": case.rule,
            "group": case.drawing.scene.name,
            "split": self._split,
            "demonstrations": [other.id for other in shown],
        } | self._options(self._task.options)

    def _options(self, options: Sequence[str]) -> Record:
        """Held-out rows list their options, to be scored. Training only has to give the answer."""
        return {"options": list(options)} if options and self._split != "train" else {}
