"""Whether the data suffices for a curriculum and its proof. It is checked before any long work."""

from collections.abc import Mapping
from pathlib import Path

from mmicl.io.errors import UserError, shorten
from mmicl.io.images.bank import ImageBank
from mmicl.layouts.folders.class_folders import ClassFolders
from mmicl.layouts.rows import Row
from mmicl.recipes.curriculum import Phase
from mmicl_data.build.config import DataConfig
from mmicl_eval.benchmarks.base import Benchmark
from mmicl_eval.benchmarks.fewshot import FewShot
from mmicl_eval.metrics.questions import Trial
from mmicl_eval.running.runner import refuse_without_effect


def classes_of(build: DataConfig, split: str) -> dict[str, int]:
    """How many classes each source of classes has in a split."""
    return {
        name: len(
            {r.answers for r in source.layout.read() if isinstance(r, Row) and r.split == split}
        )
        for name, source in build.sources.items()
        if source.is_n_way
    }


def check_phase(name: str, phase: Phase, build: DataConfig) -> None:
    ways = max(ways for ways, _ in phase.shapes)
    for source, count in classes_of(build, "train").items():
        if count < ways:
            raise UserError(
                f"The phase '{name}' asks for {ways} ways, and the source '{source}' has {count} "
                "training classes, beside those held out. Add classes, or lower "
                f"phases.{name}.ways."
            )


def check_held_out(build: DataConfig, benchmarks: Mapping[str, Benchmark]) -> None:
    """Refuse a proof on the very classes of a folder that training draws on."""
    for name, source in build.sources.items():
        if not isinstance(layout := source.layout, ClassFolders):
            continue
        for where, asked in benchmarks.items():
            if (
                not isinstance(asked, FewShot)
                or Path(asked.data).resolve() != Path(layout.path).resolve()
            ):
                continue
            proof = layout.model_copy(update={"class_split": asked.class_split, "splits": None})
            tested = {
                row.pictures
                for row in proof.read()
                if isinstance(row, Row) and (asked.split or "test") in ("all", row.split)
            }
            trained = (r for r in layout.read() if isinstance(r, Row) and r.split == "train")
            if any(row.pictures in tested for row in trained):
                raise UserError(
                    f"{where} would ask about images of {asked.data} that the source '{name}' "
                    "trains on. Set evaluate.split=test, with one class_split for the whole "
                    "recipe, or name another folder in test."
                )


def check_unseen(build: DataConfig, proof: Benchmark) -> None:
    """Refuse a proof on another folder's copy of a training class. A number names no class."""
    if not isinstance(proof, FewShot):
        return
    for name, source in build.sources.items():
        if not source.is_n_way or Path(source.layout.path).resolve() == Path(proof.data).resolve():
            continue
        rows = (row for row in source.layout.read() if isinstance(row, Row))
        trained = {text.casefold() for row in rows if row.split == "train" for text in row.answers}
        tested = (text for text in proof.class_names() if not text.isdecimal())
        if seen := sorted(text for text in tested if text.casefold() in trained):
            raise UserError(
                f"The proof is on unseen classes, but the source '{name}' trains on {len(seen)} "
                f"of those of {proof.data}: {shorten(seen, 200)}. List their folders in a file, "
                "one on each line, and give each source of them sources.NAME.leave_out=FILE. If "
                "only the names are the same, rename the test's folders."
            )


def refuse_idle_settings(benchmark: Benchmark, trials: list[Trial]) -> None:
    """The evaluation would refuse them too, but only after the training."""
    reasons, changed = benchmark.without_effect(trials), benchmark.changed_settings()
    refuse_without_effect({name: reason for name, reason in reasons.items() if name in changed})


def check_proof(benchmarks: Mapping[str, Benchmark]) -> dict[str, list[tuple[int, int]]]:
    """Draw every question. Returns the ways and shots of each evaluation of classes."""
    shapes = {}
    for where, benchmark in benchmarks.items():
        is_optional = where.startswith(("curves.", "suite."))
        try:
            trials = benchmark.trials(ImageBank())
            if not where.startswith("suite."):  # There a setting may be meant for other runs.
                refuse_idle_settings(benchmark, trials)
        except UserError as error:
            advice = f" {where}=null leaves it out." if is_optional else ""
            raise UserError(f"{where}: {error}{advice}") from None
        if not isinstance(benchmark, FewShot):
            continue
        shapes[where] = [(trial.setting["ways"], trial.setting["shots"]) for trial in trials]
        if is_optional:
            continue
        if len(trials) > 1:
            raise UserError(f"{where} takes one number of ways and of shots. Put more in curves.")
        drawn, asked = trials[0].setting["ways"], max(benchmark.ways)
        if drawn < asked:
            raise UserError(
                f"The proof asks for {asked} ways, and {benchmark.data} has only {drawn} classes "
                f"to test on. Add classes, or set evaluate.ways={drawn}."
            )
    return shapes
