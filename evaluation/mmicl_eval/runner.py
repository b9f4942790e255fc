"""One evaluation: questions, predictions, `results.json` and `report.html`."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from mmicl.errors import note
from mmicl.files import Folder, derive_seed, fingerprint, to_json, write_bytes
from mmicl.media import ImageBank
from mmicl.pages import prompt_view
from mmicl.predict import Predictor
from mmicl.prompt import render, truncate
from mmicl_eval import reports
from mmicl_eval.baselines import nearest_neighbour
from mmicl_eval.benchmarks.base import Benchmark, Question, Trial
from mmicl_eval.controls import CONTROLS
from mmicl_eval.predictions import Prediction, predict
from mmicl_eval.statistics import proportion

KIND = "evaluation"
EXAMPLES_OF_EACH_KIND = 4


def evaluate(
    name: str, benchmark: Benchmark, load: Callable[[], Predictor], out: Path
) -> dict[str, Any]:
    """Run a benchmark, or carry on with it. The data is checked before `load` is called."""
    folder, images = Folder(out), ImageBank()
    folder.check_owner(KIND)
    trials = benchmark.trials(images)
    conditions = {trial.name: _conditions(trial, benchmark) for trial in trials}
    predictor = load()
    settings = benchmark.model_dump(mode="json", exclude={"data", "device"}, exclude_defaults=True)
    asked = [
        (render(q.episode), q.candidates)
        for c in conditions.values()
        for qs in c.values()
        for q in qs
    ]
    identity = settings | {
        "benchmark": name,
        "model": predictor.fingerprint,
        "questions": fingerprint(asked),
        "mmicl": version("mmicl"),
    }
    with folder.claim(KIND, identity):
        scored, examples = [], []
        for trial in trials:
            predictions = {
                condition: predict(predictor, questions, images, _file(out, trial, condition))
                for condition, questions in conditions[trial.name].items()
            }
            scored.append(_score(trial, predictions, predictor, images))
            examples = _examples(trial, predictions["standard"], predictor, images)
        results = {
            "format": reports.RESULTS_FORMAT,
            "version": 1,
            "benchmark": name,
            "metrics": {"accuracy": scored[-1]["conditions"]["standard"]["accuracy"]},
            "trials": scored,
            "settings": benchmark.model_dump(mode="json", exclude={"data"}),
            "model": predictor.fingerprint,
            "versions": {
                package: version(package) for package in ("mmicl", "torch", "transformers")
            },
            "examples": examples,
        }
        write_bytes(out / reports.RESULTS, to_json(results))
        write_bytes(out / reports.REPORT, reports.evaluation_page(results))
    return results


def _file(out: Path, trial: Trial, condition: str) -> Path:
    return out / "predictions" / f"{trial.name.replace(' ', '-')}-{condition}.jsonl"


def _conditions(trial: Trial, benchmark: Benchmark) -> dict[str, list[Question]]:
    found = {"standard": trial.questions}
    for name, control in CONTROLS.items() if benchmark.controls else ():
        rng = random.Random(derive_seed(benchmark.seed, name, trial.name))
        episodes = control([question.episode for question in trial.questions], rng)
        found[name] = [
            replace(q, episode=e) for q, e in zip(trial.questions, episodes, strict=True)
        ]
    return found


def _percent(hits: Sequence[bool], groups: Sequence[str]) -> dict[str, Any]:
    estimate = proportion(hits, groups)
    values = [round(100 * value, 6) for value in (estimate.mean, estimate.low, estimate.high)]
    return {"accuracy": values[0], "interval": values[1:]}


def _score(
    trial: Trial, predictions: dict[str, list[Prediction]], predictor: Predictor, images: ImageBank
) -> dict[str, Any]:
    standard, episodes = predictions["standard"], [q.episode for q in trial.questions]
    conditions = {
        name: _percent([p.correct for p in found], [p.group for p in found])
        for name, found in predictions.items()
    }
    if hits := nearest_neighbour(predictor, episodes, images):
        conditions["nearest_neighbour"] = _percent(hits, [p.group for p in standard])
    answers = {episode.query.answers[0] for episode in episodes}
    if seen := sorted(answers & predictor.trained_classes):
        note(f"Training saw {len(seen)} of these {len(answers)} classes, such as '{seen[0]}'.")
    return {
        "name": trial.name,
        **trial.setting,
        "n": len(standard),
        "chance": round(100 * float(np.mean([1 / len(p.candidates) for p in standard])), 6),
        "conditions": conditions,
        "truncated": sum(p.dropped_demonstrations > 0 for p in standard),
        "classes": len(answers),
        "classes_seen_in_training": len(seen),
    }


def _examples(
    trial: Trial, predictions: list[Prediction], predictor: Predictor, images: ImageBank
) -> list[dict[str, Any]]:
    """The first few right answers and the first few wrong ones, with their pictures."""
    examples = []
    for correct in (True, False):
        pairs = [
            pair
            for pair in zip(trial.questions, predictions, strict=True)
            if pair[1].correct == correct
        ]
        for question, found in pairs[:EXAMPLES_OF_EACH_KIND]:
            view = prompt_view(truncate(question.episode, predictor.fits)[1], images)
            examples.append(
                {"id": found.id, "truth": found.truth, "answer": found.answer, "prompt": view}
            )
    return examples
