"""What a card may claim of some weights: the runs that made them, and the figures measured."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmicl.io.errors import UserError
from mmicl.models import checkpoint as stored
from mmicl.outputs.results import RESULTS, read_results, subject
from mmicl.training.damage import read_log
from mmicl.training.job import METRICS


@dataclass(frozen=True)
class Training:
    """One run, as far as the checkpoint that was taken from it."""

    info: stored.CheckpointInfo
    record: dict[str, Any] | None
    """Its `run.json`, unless the checkpoint lies apart from its run."""
    skipped: int = 0
    """Updates that were not applied, as their gradients were not finite."""


@dataclass(frozen=True)
class Provenance:
    checkpoint: Path | None
    trainings: list[Training]
    """The earliest first."""
    results: list[dict[str, Any]]


def public_name(name: str) -> str:
    """A hub name as it is, and of a local folder only its own name."""
    return Path(name).resolve().name if Path(name).is_dir() else name


def served_name(folder: Path) -> str:
    """What an export's card has engines call it, so that `verify` can tell it from another."""
    is_small = (folder / stored.INFO).is_file()
    info = stored.read_info(folder) if is_small else stored.read_export(folder)
    return f"mmicl-{info.fingerprint[:8]}" if info and info.fingerprint else "mmicl"


def find_provenance(source: Path, results: Sequence[Path]) -> Provenance:
    """`source` is a run, a checkpoint or a recipe's output. Refuses what is not trained."""
    checkpoint = stored.find_checkpoint(source)
    trainings = list(_trainings(checkpoint))[::-1]
    info = trainings[-1].info
    was_named = checkpoint == source or source.name == stored.BEST
    if info.step < info.total_steps and not was_named:
        raise UserError(
            f"{source} is unfinished: it stopped after step {info.step:,} of "
            f"{info.total_steps:,}. Its training command carries on. To export it as it is, name "
            f"its checkpoint: {checkpoint}"
        )
    if trainings[-1].skipped >= info.step > 0:
        raise UserError(
            f"{source} is not trained: all {info.step:,} of its updates were skipped, as their "
            "gradients were not finite. Train it again in a new folder, with precision=fp32."
        )
    figures = []
    if (source / stored.RECIPE_INFO).is_file():
        for name in stored.read_recipe(source)["results"]:
            if (source / name / RESULTS).is_file():
                try:
                    figures += _figures(source / name, info.fingerprint, of_own_recipe=True)
                except UserError as error:
                    run = checkpoint.parent.parent
                    raise UserError(f"{error} Or export {run}, which takes no results.") from None
    return Provenance(checkpoint, trainings, figures + figures_of(results, info.fingerprint))


def figures_of_way(recipe: Path, way: str, weights: str) -> list[dict[str, Any]]:
    """Those of a recipe's results that are of the way and the weights with these fingerprints."""
    names = stored.read_recipe(recipe)["results"] if (recipe / stored.RECIPE_INFO).is_file() else []
    figures = []
    for name in names:
        results = read_results(recipe / name) if (recipe / name / RESULTS).is_file() else {}
        ways = {trial.get("way", {}).get("fingerprint") for trial in results.get("trials", ())}
        if ways == {way} and results.get("trained_weights") == [weights]:
            figures.append(_for_card(results, results["trials"]))
    return figures


def figures_of(folders: Sequence[Path], weights: str) -> list[dict[str, Any]]:
    """The results in some folders, which must be of the weights with this fingerprint alone."""
    return [each for folder in folders for each in _figures(folder, weights, of_own_recipe=False)]


def _figures(folder: Path, weights: str, *, of_own_recipe: bool) -> list[dict[str, Any]]:
    """Of an evaluation or an audit, or of each run of a suite."""
    results = read_results(folder)
    if results["kind"] == "suite":
        return [
            _figures(folder / run, weights, of_own_recipe=of_own_recipe)[0] | {"subject": run}
            for run in results["runs"]
        ]
    if "benchmark" not in results:
        raise UserError(f"{folder} holds no evaluation, suite or audit of one model.")
    measured = results.get("trained_weights", [weights] if of_own_recipe else None)
    trials = results.get("trials") or [results | {"name": results["trial"]}]
    if not weights:
        problem = "cannot be tied to this model, as mmicl did not train it. Leave it out"
    elif measured is None:
        problem = "does not say which weights it measured. Evaluate again, into a new folder"
    elif len(measured) > 1:
        problem = "holds the vote of several models. Audit this one alone"
    elif measured != [weights]:
        problem = "holds the results of another model, so not of this card's"
    elif any("chosen" in trial for trial in trials):
        problem = "holds the figures of the classifier, not of the weights. Evaluate again"
    else:
        return [_for_card(results, trials)]
    raise UserError(f"{folder} {problem}.")


def _for_card(results: dict[str, Any], trials: list[dict[str, Any]]) -> dict[str, Any]:
    return {"verdict_text": ""} | results | {"trials": trials, "subject": subject(results)}


def _trainings(checkpoint: Path) -> Iterator[Training]:
    for folder, record in stored.lineage(checkpoint):
        info = stored.read_info(folder)
        steps = read_log(folder.parent.parent / METRICS) if record else []
        skipped = [step for step in steps if step["step"] <= info.step and step.get("skipped")]
        yield Training(info, record, len(skipped))
