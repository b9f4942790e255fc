"""One evaluation: questions, predictions, `results.json` and `report.html`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from mmicl.episodes.views import prompt_view
from mmicl.io.errors import UserError, note
from mmicl.io.files import fingerprint, to_json
from mmicl.io.images.bank import ImageBank
from mmicl.io.images.decoding import thumbnail_uri
from mmicl.io.images.sets import ImageSet
from mmicl.io.version import __version__
from mmicl.outputs.identity import spell
from mmicl.outputs.owning import OutputFolder
from mmicl.outputs.receipts import Receipt
from mmicl.outputs.results import RESULTS, read_results, results_head
from mmicl.predictors.base import Predictor
from mmicl_eval.benchmarks.base import REPORTING, Benchmark
from mmicl_eval.benchmarks.leaks import leaked_questions, without_trained
from mmicl_eval.benchmarks.scoring import cost_of, groups_of, scores_of, summarise
from mmicl_eval.metrics import open_answers
from mmicl_eval.metrics.questions import Prediction, Trial, as_items, prediction_lines
from mmicl_eval.metrics.statistics import mean_percent
from mmicl_eval.reports import views
from mmicl_eval.running.asking import Asker, Plan
from mmicl_eval.running.baselines import nearest_neighbour

KIND = "evaluation"
REUSABLE = ("answers", "states")
"""What a folder keeps by prompt, so that a corrected command can take it over."""
RIGHT_EXAMPLES, WRONG_EXAMPLES = 4, 40
NO_IMAGES = ImageSet()
READABLE_PIXELS = 900
"""The longer side of an image that a report shows beside an open answer."""
_SCORING = 3
"""Raise it when a change moves any result. Stored ones are then worked out from their answers."""
Loader = Callable[[], Predictor]


@dataclass(frozen=True)
class Checked:
    """An evaluation or an audit whose data has been read and found sound."""

    name: str
    benchmark: Benchmark
    trials: list[Trial]
    images: ImageBank
    out: Path
    trained: ImageSet
    """The images that the model was trained on."""

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What its folder must agree with: the settings, and the questions by content."""
        asked = fingerprint([spell(q) for trial in self.trials for q in trial.questions])
        own = {"benchmark": self.name, "questions": asked}
        settings = self.benchmark.settings(defaults=False)
        return {name: value for name, value in settings.items() if name not in REPORTING} | own

    def work(self, weights: Sequence[str], *more: object) -> str:
        """A digest of all that decides the results, if there is one of each model's weights."""
        if not weights or not all(weights) or self.benchmark.metric:  # Its code may have changed.
            return ""
        how = self.benchmark.model_dump(include={"model", "device", "precision", "conditions"})
        files = [p.read_bytes() for _, p in self.benchmark if isinstance(p, Path) and p.is_file()]
        return fingerprint(
            [weights, self.identity, how, files, more, self.benchmark.rule, _SCORING]
        )

    def finished(self, work: str) -> dict[str, Any] | None:
        """The saved results of that work, if all its files are whole. No model need be loaded."""
        if not work or not (self.out / RESULTS).is_file():
            return None
        receipt = Receipt.read(OutputFolder(self.out))
        if damage := receipt.find_damage():
            note(f"{damage} Writing the results again, from the saved answers.")
        if damage or RESULTS not in receipt.files:
            return None
        saved = read_results(self.out)
        return saved if saved.get("work") == work else None

    def without_effect(
        self, asker: Asker | None = None, plans: Sequence[Plan] = ()
    ) -> dict[str, str]:
        """The changed settings that change nothing, and why. Some depend on the model's `asker`."""
        reasons = self.benchmark.without_effect(self.trials) | self.not_its_settings()
        if asker and asker.predictor.format.turns:
            reasons["after_image"] = "the chat format has no such text. Set model.format=mic"
        if plans and not any(plan.settings["max_new_tokens"] for plan in plans):
            reasons["max_new_tokens"] = "every answer is scored. Set answer_by=generation"
        changed = self.benchmark.changed_settings()
        return {name: reason for name, reason in reasons.items() if name in changed}

    def metric_names(self) -> list[str]:
        """Found by scoring true answers as replies, which also tries the user's own function."""
        blanks = [*map(Prediction.blank, self.benchmark.asked(self.trials[0].questions))]
        items = as_items(replace(b, reply=b.truths[0]) for b in blanks if b.truths)
        if not items:
            return []
        if self.benchmark.scored_only:
            items = [[replace(p, scores=[0.0] * len(p.candidates)) for p in item] for item in items]
        return list(scores_of(self.benchmark, items).measure(np.ones(len(items))))

    def not_its_settings(self) -> dict[str, str]:
        return {"conditions": "it is a setting of mmicl audit demos. Leave it out"}

    def header(self, kind: str, asker: Asker, plans: Sequence[Plan]) -> dict[str, Any]:
        """What every `results.json` starts with. Its settings are those that really ran."""
        benchmark, fields = self.benchmark, type(self.benchmark).model_fields
        unused = {name: fields[name].default for name in self.without_effect(asker, plans)}
        settings = benchmark.model_copy(update=unused).settings() | plans[-1].settings
        for key in settings.keys() & {"shots", "ways"}:
            settings[key] = list(dict.fromkeys(trial.setting[key] for trial in self.trials))
        if "split" in settings:
            settings["split"] = self.trials[0].setting.get("split")
        return results_head(kind) | {
            "benchmark": self.name,
            "data": Path(benchmark.data).absolute().name,
            "rule": benchmark.rule,
            "settings": settings,
            "model_settings": dict(asker.predictor.settings),
            "versions": {"mmicl": __version__}
            | {package: version(package) for package in ("torch", "transformers")},
        }


def refuse_without_effect(reasons: Mapping[str, str], excused: Collection[str] = ()) -> None:
    for name, reason in reasons.items():
        if name not in excused:
            raise UserError(f"{name} has no effect: {reason}.")


def draw_trials(benchmark: Benchmark, images: ImageBank, trained: ImageSet) -> list[Trial]:
    """The questions to ask a model. Of the user's own, those on its training images are not."""
    if benchmark.origin or benchmark.training_images == "keep":
        return benchmark.trials(images)
    trials = benchmark.leaving_out(trained).trials(images)
    return [without_trained(trial, benchmark.data, images, trained) for trial in trials]


def check(name: str, benchmark: Benchmark, out: Path, trained: ImageSet = NO_IMAGES) -> Checked:
    OutputFolder(out).check_owner(KIND)
    images = ImageBank()
    trials = draw_trials(benchmark, images, trained)
    checked = Checked(name, benchmark, trials, images, out, trained)
    if benchmark.metric and not checked.metric_names():
        raise UserError("metric has no effect: these questions have no true answers. Leave it out.")
    return checked


def evaluate(
    name: str,
    benchmark: Benchmark,
    load: Loader,
    out: Path,
    weights: str = "",
    trained: ImageSet = NO_IMAGES,
) -> dict[str, Any] | None:
    """Run a benchmark, or carry on with it. The data is checked before `load` is called."""
    checked = check(name, benchmark, out, trained)
    refuse_without_effect(checked.without_effect())
    return run(checked, load, weights)


def prepare(
    checked: Checked, predictor: Predictor, excused: Collection[str] = ()
) -> tuple[Asker, list[Plan]]:
    """Refuse what this model cannot be asked. `excused` settings may have no effect."""
    asker = Asker(predictor, checked.benchmark, checked.images, checked.out)
    plans = [asker.plan(trial.questions) for trial in checked.trials]
    refuse_without_effect(checked.without_effect(asker, plans), excused)
    for plan in plans:
        refuse_emptied_prompts(plan, needed=1)
    return asker, plans


def refuse_emptied_prompts(plan: Plan, needed: int) -> None:
    """Refuse questions of which most are shortened to fewer demonstrations than are needed."""
    shortened = [blank for blank in plan.blanks if blank.dropped_demonstrations]
    emptied = sum(len(blank.demonstrations) < needed for blank in shortened)
    if emptied > len(plan.blanks) / 2:
        raise UserError(
            f"{emptied:,} of {len(plan.blanks):,} prompts are too long for the model with even "
            f"{needed} of their demonstrations. Raise model.max_tokens or model.max_images."
        )


def run(
    checked: Checked, load: Loader, weights: str = "", excused: Collection[str] = ()
) -> dict[str, Any] | None:
    """`weights` is a digest of the model's, where one is known without loading it."""
    work = checked.work([weights])
    if saved := checked.finished(work):
        return saved
    benchmark = checked.benchmark
    trials = checked.trials
    folder = OutputFolder(checked.out)
    predictor = load()
    asker, plans = prepare(checked, predictor, excused)
    identity, shared = checked.identity | {"model": predictor.fingerprint}, benchmark.share[1] > 1
    with folder.claim(KIND, identity, reusable=REUSABLE, shared=shared):
        names = [trial.name for trial in trials]
        answered = list(map(asker.answer, plans, names))
        if None in answered:  # Another rank may have finished meanwhile.
            answered = list(map(asker.answer, plans, names))
        if None in answered:
            note("This rank is done. The last one to finish writes the results.")
            return None
        scored = []
        for trial, predictions in zip(trials, filter(None, answered), strict=True):
            _save(checked, predictions, trial.name)
            leaked = leaked_questions(trial, checked.images, checked.trained)
            summary = {"name": trial.name, **trial.setting}
            summary |= summarise(benchmark, predictions, leaked) | {"cost": cost_of(predictions)}
            if benchmark.text_is_labels:
                summary |= _class_facts(trial, predictions, predictor, checked.images)
            scored.append(summary)
        results = checked.header(KIND, asker, plans) | {
            "rule": scored[-1].get("rule", benchmark.rule),
            "metric": next(iter(scored[-1]["metrics"]), None),
            "metrics": scored[-1]["metrics"],
            "intervals": scored[-1]["intervals"],
            "trials": scored,
            "model": predictor.fingerprint,
            "trained_weights": [predictor.trained_weights],
            "work": work,
            "examples": _examples(benchmark, trials[-1], predictions, asker, checked.images),
        }
        folder.publish(views.REPORT, views.evaluation_page(results))
        folder.publish(RESULTS, to_json(results))
    return results


def predictions_file(out: Path, trial: str) -> Path:
    return out / "predictions" / f"{trial.replace(' ', '-')}.jsonl"


def last_predictions(out: Path) -> Path:
    """The file of a finished evaluation's last setting."""
    return predictions_file(out, read_results(out, "evaluation")["trials"][-1]["name"])


def _save(checked: Checked, predictions: list[Prediction], trial: str) -> None:
    folder, path = OutputFolder(checked.out), predictions_file(Path(), trial)
    folder.publish(path.as_posix(), prediction_lines(checked.name, predictions))
    items = as_items(prediction for prediction in predictions if not prediction.repeat)
    for file, data in checked.benchmark.submission(items).items():
        folder.publish(f"submission/{path.stem}/{file}", data)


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
    scores, examples = benchmark.score(items), []
    for wanted, count in ((True, RIGHT_EXAMPLES), (False, WRONG_EXAMPLES)):
        rows = np.flatnonzero(scores.right == wanted)
        for row in rows[:: max(1, len(rows) // count)][:count]:
            shown = next((p for p in items[row] if p.answer not in p.truths), items[row][0])
            prompt = asker.as_asked(parts[id(shown)]).prompt
            examples.append(
                {
                    "id": f"{shown.id} {shown.part}".strip(),
                    "category": shown.category,
                    "right": wanted,
                    "truths": list(dict.fromkeys(shown.truths)),
                    "answer": shown.reply or shown.answer,
                    "prompt": prompt_view(prompt, images),
                }
            )
            if scores.whole is not None:
                own = shown.images[len(shown.images) - shown.query_images :]
                large = [thumbnail_uri(images(digest), READABLE_PIXELS) for digest in own]
                examples[-1] |= open_answers.differences(shown) | {"images": large}
    return examples
