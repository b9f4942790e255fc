"""One evaluation: questions, predictions, `results.json` and `report.html`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

import mmicl
from mmicl.episodes.views import prompt_view
from mmicl.errors import UserError, note
from mmicl.identity import spell
from mmicl.io.bank import ImageBank
from mmicl.io.files import Folder, fingerprint, to_json, write_bytes
from mmicl.io.results import RESULTS, read_results, results_head
from mmicl.predictors.base import Predictor
from mmicl_eval.asking import Asker
from mmicl_eval.baselines import nearest_neighbour
from mmicl_eval.benchmarks.base import Benchmark
from mmicl_eval.benchmarks.published import GIVEN
from mmicl_eval.classifying import classify
from mmicl_eval.questions import Prediction, Trial, as_items, prediction_lines
from mmicl_eval.receipts import find_damage, write_receipt
from mmicl_eval.reports import views
from mmicl_eval.scoring import groups_of, summarise
from mmicl_eval.statistics import mean_percent

KIND = "evaluation"
RIGHT_EXAMPLES, WRONG_EXAMPLES = 4, 40
Loader = Callable[[], Predictor]


def header(name: str, benchmark: Benchmark, kind: str) -> dict[str, Any]:
    """What every `results.json` starts with."""
    return results_head(kind) | {
        "benchmark": name,
        "data": Path(benchmark.data).absolute().name,
        "rule": benchmark.rule,
        "settings": benchmark.settings(),
        "versions": {"mmicl": mmicl.__version__}
        | {package: version(package) for package in ("torch", "transformers")},
    }


@contextmanager
def claimed(out: Path, kind: str, identity: dict[str, Any], ranks: int) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(Folder(out).claim(kind, identity, shared=ranks > 1))
        if ranks > 1:  # The ranks share the folder, so none keeps its lock.
            stack.close()
        yield


@dataclass(frozen=True)
class Checked:
    """An evaluation or an audit whose data has been read and found sound."""

    name: str
    benchmark: Benchmark
    trials: list[Trial]
    images: ImageBank
    out: Path

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What its folder must agree with: the settings, and the questions by content."""
        asked = fingerprint([spell(q) for trial in self.trials for q in trial.questions])
        own = {"benchmark": self.name, "questions": asked}
        if given := self.trials[0].examples:
            own["examples"] = given[0].fingerprint
        return self.benchmark.settings(defaults=False) | own

    def work(self, weights: Sequence[str], *more: object) -> str:
        """A digest of all that decides the results, if there is one of each model's weights."""
        if not weights or not all(weights):
            return ""
        how = self.benchmark.model_dump(include={"model", "device", "precision"})
        files = [p.read_bytes() for _, p in self.benchmark if isinstance(p, Path) and p.is_file()]
        return fingerprint([weights, self.identity, how, files, more, mmicl.__version__])

    def finished(self, work: str) -> dict[str, Any] | None:
        """The saved results of that work, if all its files are whole. No model need be loaded."""
        if not work or not (self.out / RESULTS).is_file():
            return None
        if damage := find_damage(self.out):
            note(f"{damage} Writing the results again, from the saved answers.")
            return None
        saved = read_results(self.out)
        return saved if (saved.get("work"), saved["rule"]) == (work, self.benchmark.rule) else None


def check(name: str, benchmark: Benchmark, out: Path) -> Checked:
    if benchmark.rank >= benchmark.ranks:
        raise UserError(f"rank={benchmark.rank} needs ranks={benchmark.rank + 1} or more.")
    Folder(out).check_owner(KIND)
    images = ImageBank()
    trials = benchmark.classifier_trials(images) or benchmark.trials(images)
    return Checked(name, benchmark, trials, images, out)


def evaluate(
    name: str, benchmark: Benchmark, load: Loader, out: Path, weights: str = ""
) -> dict[str, Any] | None:
    """Run a benchmark, or carry on with it. The data is checked before `load` is called."""
    checked = check(name, benchmark, out)
    if "shots" in benchmark.model_fields_set and checked.trials[0].name == GIVEN:
        raise UserError(
            f"Every question of {benchmark.data} names its own demonstrations, so --shots cannot "
            "apply. Leave out --shots, or the demonstrations column."
        )
    return run(checked, load, weights)


def run(checked: Checked, load: Loader, weights: str = "") -> dict[str, Any] | None:
    """`weights` is a digest of the model's, where one is known without loading it."""
    if saved := checked.finished(work := checked.work([weights])):
        return saved
    name, benchmark, trials = checked.name, checked.benchmark, checked.trials
    images, out, predictor = checked.images, checked.out, load()
    with claimed(out, KIND, checked.identity | {"model": predictor.fingerprint}, benchmark.ranks):
        asker = Asker(predictor, benchmark, images, out)
        answered: list[list[Prediction] | None]
        if trials[0].examples:
            predictions, facts = classify(trials[0], predictor, images)
            answered = [predictions]
        else:
            answered, facts = [asker.predict(trial.questions, trial.name) for trial in trials], {}
        if None in answered:  # Another rank may have finished meanwhile.
            answered = [asker.predict(trial.questions, trial.name) for trial in trials]
        if None in answered:
            note("This rank is done. The last one to finish writes the results.")
            return None
        scored = []
        for trial, predictions in zip(trials, filter(None, answered), strict=True):
            _save(name, benchmark, predictions, out, trial.name)
            found = {"name": trial.name, **trial.setting} | summarise(benchmark, predictions)
            if benchmark.text_is_labels:
                found |= _class_facts(trial, predictions, predictor, images)
            scored.append(found | facts)
        results = header(name, benchmark, "evaluation") | {
            "metrics": scored[-1]["metrics"],
            "intervals": scored[-1]["intervals"],
            "trials": scored,
            "model": predictor.fingerprint,
            "trained_weights": [predictor.trained_weights],
            "work": work,
            "examples": _examples(benchmark, trials[-1], predictions, asker, images),
        }
        write_bytes(out / views.REPORT, views.evaluation_page(results))
        write_bytes(out / RESULTS, to_json(results))
        write_receipt(out)
    return results


def predictions_file(out: Path, trial: str) -> Path:
    return out / "predictions" / f"{trial.replace(' ', '-')}.jsonl"


def last_predictions(out: Path) -> Path:
    """The file of a finished evaluation's last setting."""
    return predictions_file(out, read_results(out, "evaluation")["trials"][-1]["name"])


def _save(name: str, benchmark: Benchmark, found: list[Prediction], out: Path, trial: str) -> None:
    write_bytes(path := predictions_file(out, trial), prediction_lines(name, found))
    for file, data in benchmark.submission(as_items(p for p in found if not p.repeat)).items():
        write_bytes(out / "submission" / path.stem / file, data)


def _class_facts(
    trial: Trial, predictions: list[Prediction], predictor: Predictor, images: ImageBank
) -> dict[str, Any]:
    episodes = [question.episode for question in trial.questions]
    classes = {episode.query.answers[0] for episode in episodes}
    if seen := sorted(classes & predictor.trained_classes):
        note(f"Training saw {len(seen)} of these {len(classes)} classes, such as '{seen[0]}'.")
    facts: dict[str, Any] = {"classes": len(classes), "classes_seen_in_training": len(seen)}
    if seen:
        facts["seen_classes"] = seen
    if hits := nearest_neighbour(predictor, episodes, images):
        facts["nearest_neighbour"] = mean_percent(np.array(hits), groups_of(as_items(predictions)))
    return facts


def _examples(
    benchmark: Benchmark,
    trial: Trial,
    predictions: list[Prediction],
    asker: Asker,
    images: ImageBank,
) -> list[dict[str, Any]]:
    """A few right answers and more wrong ones, evenly spread, with their images."""
    if not all(prediction.truths for prediction in predictions):
        return []
    items, asked = as_items(predictions), benchmark.all_parts(trial.questions)
    parts = {id(p): part for p, part in zip(predictions, asked, strict=True)}
    right, examples = benchmark.score(items).values >= 0.5, []
    for wanted, count in ((True, RIGHT_EXAMPLES), (False, WRONG_EXAMPLES)):
        rows = np.flatnonzero(right == wanted)
        for row in rows[:: max(1, len(rows) // count)][:count]:
            found = next((p for p in items[row] if p.answer not in p.truths), items[row][0])
            prompt = asker.put(parts[id(found)]).prompt
            examples.append(
                {
                    "id": f"{found.id} {found.part}".strip(),
                    "category": found.category,
                    "right": wanted,
                    "truths": list(dict.fromkeys(found.truths)),
                    "answer": found.reply or found.answer,
                    "prompt": prompt_view(prompt, images),
                }
            )
    return examples
