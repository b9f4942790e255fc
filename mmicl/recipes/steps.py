"""The steps of a recipe. Each is a call of a workflow, and the command that would do the same."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from mmicl.api import audit as auditing
from mmicl.api import build as building
from mmicl.api import evaluate as evaluating
from mmicl.api import train as training
from mmicl.api.arguments import Settings, gather, words
from mmicl.api.shared.results import Scored
from mmicl.io.config import validate
from mmicl.io.errors import UserError, note
from mmicl.outputs.owning import OutputFolder
from mmicl.outputs.results import RESULTS
from mmicl.shards.reader import Dataset
from mmicl_data import inspection
from mmicl_data.generators.documents.writing import DocumentsConfig, write_documents
from mmicl_data.generators.rules.writing import RulesConfig, write_rules
from mmicl_data.generators.scenes import ScenesConfig, write_scenes
from mmicl_data.generators.writing import TasksConfig, write_tasks

Place = str | Path


@dataclass(frozen=True)
class Step:
    command: list[str]
    """What follows `mmicl`."""
    run: Callable[[], object]
    purpose: str = ""
    """For a step of the recipe's own, which has no command."""

    def __str__(self) -> str:
        """It is printed before the step, and by a dry run."""
        return f"mmicl {shlex.join(self.command)}" if self.command else f"# {self.purpose}"


def build(source: Place, out: Path, settings: Settings) -> Step:
    given = words(settings)
    call = partial(building.build, source, out, overrides=given)
    return Step(["build", str(source), "--out", str(out), *given], call)


def train(config: str, ranks: int | None, settings: Settings) -> Step:
    given = words(settings)
    call = partial(training.train, config, ranks=ranks, overrides=given)
    option = ["--ranks", str(ranks)] if ranks else []
    return Step(["train", "--config", config, *option, *given], call)


def evaluate(benchmark: str, model: Place, data: Place, out: Path, settings: Settings) -> Step:
    given = _asking_words(settings)

    def run() -> None:
        _show(evaluating.evaluate(benchmark, model, data, out, overrides=given))

    return Step(["eval", benchmark, *_places(model, data, out), *given], run)


def audit(
    kind: str,
    benchmark: str,
    model: Place,
    data: Place,
    out: Path,
    settings: Settings,
    *,
    optional: bool = False,
) -> Step:
    """If an `optional` audit cannot answer, as with very few images, the recipe goes on."""
    given = _asking_words(settings)

    def run() -> None:
        try:
            _show(auditing.audit(kind, benchmark, model, data, out, overrides=given))
        except UserError as error:
            if not optional or "cannot answer" not in str(error) or (out / RESULTS).exists():
                raise
            note(f"Going on without the {kind} audit. {error}")

    return Step(["audit", kind, benchmark, *_places(model, data, out), *given], run)


def preview(data: Path, page: Path) -> Step:
    def run() -> None:
        OutputFolder(page.parent).publish(page.name, inspection.preview(Dataset(data)))
        note(f"Preview: {page}")

    return Step(["inspect", str(data), "--html", str(page)], run)


def scenes(out: Path, settings: Settings) -> Step:
    config = validate(ScenesConfig, gather(given := words(settings), {}), "scenes")
    return Step(["scenes", "--out", str(out), *given], partial(write_scenes, config, out))


def tasks(data: Path, out: Path, settings: Settings) -> Step:
    config = validate(TasksConfig, gather(given := words(settings), {}), "tasks")
    call = partial(write_tasks, config, data, out)
    return Step(["tasks", str(data), "--out", str(out), *given], call)


def rules(out: Path, settings: Settings) -> Step:
    config = validate(RulesConfig, gather(given := words(settings), {}), "rules")
    return Step(["rules", "--out", str(out), *given], partial(write_rules, config, out))


def documents(out: Path, settings: Settings) -> Step:
    config = validate(DocumentsConfig, gather(given := words(settings), {}), "documents")
    return Step(["documents", "--out", str(out), *given], partial(write_documents, config, out))


def _asking_words(settings: Settings) -> list[str]:
    if "data" in settings:
        raise UserError("The recipe gives each evaluation its data. Use --data, not data=.")
    return words(settings)


def _places(model: Place, data: Place, out: Path) -> list[str]:
    return ["--model", str(model), "--data", str(data), "--out", str(out)]


def _show(result: Scored) -> None:
    if result.finished:
        print(result, flush=True)
