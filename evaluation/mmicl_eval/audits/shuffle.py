"""The shuffle audit: what a model scores with another sample's image, question, or both."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mmicl.episodes.records import escape_mentions
from mmicl.io.errors import UserError
from mmicl.io.files import to_json_lines, write_bytes
from mmicl.outputs.owning import OutputFolder
from mmicl_eval.audits import changes, power
from mmicl_eval.audits.conditions import ALPHA, MIN_GROUPS, Audit, Counts, Outcome, figures, paired
from mmicl_eval.benchmarks.scoring import MAX_CATEGORIES, groups_of
from mmicl_eval.metrics.questions import Question
from mmicl_eval.metrics.statistics import count_draws
from mmicl_eval.reports.views import few_draws
from mmicl_eval.running.asking import Asker
from mmicl_eval.running.runner import Loader

CONDITIONS = ("standard", "image_only", "text_only", "random")
MATCHED = "matched"
"""`random` again, with the very donors of `image_only` and `text_only`. Luck in drawing a donor
cancels against it, so it is asked to confirm that one input is enough."""
NEEDS_BOTH = "needs-both"
VERDICTS = {
    "text": "Answerable from the text: it beats the random condition without its own image.",
    "image": "Answerable from the image: it beats the random condition without its own text.",
    "either": "Answerable from the text alone, and from the image alone.",
    "options": "Answerable from the options: it beats chance with neither its image nor its text.",
    "both": "Needs both: the score falls when either the image or the text is swapped.",
    "undetermined": "Undetermined: no condition clearly differs. That is not proof of no effect.",
}
_TESTS = 4
_FEW_QUESTIONS = 0.25
Values = dict[str, np.ndarray]


def shuffled_conditions(audit: Audit) -> dict[str, list[Question]]:
    text = changes.shuffle_labels if audit.benchmark.text_is_labels else changes.swap_questions
    if _has_one_request(audit):
        text = changes.swap_demonstrations
    return {
        "standard": audit.trial.questions,
        "image_only": audit.changed(text, purpose="text"),
        "text_only": audit.changed(changes.swap_images, purpose="image"),
        "random": audit.changed(changes.swap_images, text, purpose="both"),
    }


def _has_one_request(audit: Audit) -> bool:
    """Whether every image is to be read alike, so that only the demonstrations' text differs."""
    texts = {question.episode.query.question for question in audit.trial.questions}
    return audit.has_open_answers and len(texts) == 1


class _Panel:
    """The models of an audit, and their answers so far. One is in memory at a time."""

    def __init__(self, audit: Audit, models: Mapping[str, Loader]) -> None:
        self._audit, self._models = audit, models
        self._loaded: dict[str, Asker] = {}
        self._outcomes: dict[str, dict[str, Outcome]] = {name: {} for name in models}
        self.sizes: dict[str, int | None] = {}

    def ask(self, conditions: Mapping[str, Sequence[Question]]) -> dict[str, dict[str, Outcome]]:
        audit, loaded = self._audit, self._loaded
        for number, (name, load) in enumerate(self._models.items(), 1):
            if name not in loaded:
                loaded.clear()
                loaded[name] = audit.asker(load)
            prefix = f"model-{number}-" if len(self._models) > 1 else ""
            self._outcomes[name] |= audit.ask(loaded[name], conditions, prefix)
            self.sizes[name] = loaded[name].predictor.parameters
        return self._outcomes


def run(audit: Audit, models: Mapping[str, Loader]) -> dict[str, Any]:
    queries = [question.episode.query for question in audit.trial.questions]
    with_image = {query.id for query in queries if changes.context_places(query)}
    if len(with_image) < MIN_GROUPS:
        raise UserError(
            f"This audit cannot answer: only {len(with_image)} questions have an image."
        )
    conditions, panel = shuffled_conditions(audit), _Panel(audit, models)
    pictured = np.array([query.id in with_image for query in queries])
    categories = np.array([query.category for query in queries])
    names = [str(name) for name in np.unique(categories[pictured])]
    names = names if 1 < len(names) <= MAX_CATEGORIES else []
    alpha = ALPHA / 2 if names else ALPHA  # The categories share the other half.
    plan = power.plan_scores(audit.groups[pictured], alpha / _TESTS)
    outcomes = panel.ask(conditions)
    standard = next(iter(outcomes.values()))["standard"]
    groups, chances = groups_of(standard.items), standard.scores.chances

    def judged(values: Values, among: np.ndarray, alpha: float) -> dict[str, Any]:
        columns = values if chances is None else values | {"chance": chances}
        chosen = {key: column[among] for key, column in columns.items()}
        return judge(chosen, groups[among], alpha, standard.counts[among])

    def verdicts() -> tuple[Values, dict[str, Any]]:
        asked = next(iter(outcomes.values()))
        values = {name: _vote([of_model[name] for of_model in outcomes.values()]) for name in asked}
        results = judged(values, pictured, alpha)
        results["categories"] = {
            name: judged(values, pictured & (categories == name), alpha / len(names))
            for name in names
        }
        results["models"] = {
            name: judged({key: run.scores.values for key, run in of_model.items()}, pictured, alpha)
            | {"parameters": panel.sizes[name]}
            for name, of_model in outcomes.items()
        }
        return values, results

    values, results = verdicts()
    every = results, *results["categories"].values(), *results["models"].values()
    if any(each["verdict"] in ("text", "image", "either") for each in every):
        matched = changes.combine(conditions["image_only"], conditions["text_only"])
        outcomes = panel.ask({MATCHED: matched})
        values, results = verdicts()
    level, parts = alpha / _TESTS, float(np.mean(standard.counts))
    results["power"] = power.of_scores(plan, results["gains"], groups[pictured], level, parts)
    shown = {name: values[name] for name in CONDITIONS}
    results |= audit.without_training_images(shown, standard, pictured)
    if not pictured.all():
        apart = {key: values[key][~pictured] for key in ("standard", "image_only")}
        results["without_image"] = figures(apart, groups[~pictured], standard.counts[~pictured])
    needed = pictured & (values["standard"] >= 0.5)
    needed &= np.max([values[key] for key in CONDITIONS[1:]], axis=0) < 0.5
    ids = {item[0].id for item, kept in zip(standard.items, needed, strict=True) if kept}
    results["needs_both"] = _export(audit, ids)
    results["notes"] = _notes(audit, [query.question for query in queries], standard)
    return results | {"metric": standard.scores.headline}


def _vote(outcomes: Sequence[Outcome]) -> np.ndarray:
    """The credit of the answer that most models give. Tied answers share it."""
    values = []
    for row in range(len(outcomes[0].items)):
        given = [(each.scores.answers[row], each.scores.values[row]) for each in outcomes]
        votes = Counter[str | None](answer for answer, _ in given if answer is not None)
        most = max(votes.values(), default=0)
        values.append(np.mean([value for answer, value in given if votes[answer] == most]))
    return np.array(values)


def judge(values: Values, groups: np.ndarray, alpha: float, counts: Counts = 1.0) -> dict[str, Any]:
    """The figures and the verdict for some items. `alpha` is its chance of a false effect."""
    pairs = [("text_only", "random"), ("image_only", "random"), ("standard", "random")]
    pairs += [("standard", "text_only"), ("standard", "image_only")]
    if MATCHED in values:
        pairs += [("text_only", MATCHED), ("image_only", MATCHED)]
    if "chance" in values:
        pairs.append(("random", "chance"))
    gains = paired(values, groups, pairs, counts)
    clear = {name for name, gain in gains.items() if gain["p"] < alpha / _TESTS}
    text, image = (
        all(f"{name} - {other}" in clear for other in ("random", MATCHED) if other in values)
        for name in ("text_only", "image_only")
    )
    rules = {
        "either": text and image,
        "text": text,
        "image": image,
        "options": "random - chance" in clear,
        "both": {"standard - text_only", "standard - image_only", "standard - random"} <= clear,
    }
    means = figures({name: values[name] for name in CONDITIONS}, groups, counts)
    chance = round(100 * float(values["chance"].mean()), 6) if "chance" in values else None
    verdict = next((name for name, holds in rules.items() if holds), "undetermined")
    return means | {"chance": chance, "gains": gains, "verdict": verdict}


def _notes(audit: Audit, texts: list[str], standard: Outcome) -> list[str]:
    notes = [*filter(None, [few_draws(count_draws(groups_of(standard.items)))])]
    if audit.benchmark.text_is_labels:
        notes.append("The only text is the demonstrations' labels, so swapping it shuffles them.")
    elif _has_one_request(audit):
        notes.append(
            "All the samples ask the same, so swapping the text swaps the demonstrations, if any."
        )
    elif (distinct := len(set(texts))) < _FEW_QUESTIONS * len(texts):
        notes.append(
            f"The {len(texts)} samples share {distinct} distinct questions, so swapping the "
            "question changes little: the image-only score says little about the text."
        )
    if len(set(standard.scores.answers)) == 1:
        notes.append("The first model gives every question the same answer, so it shows nothing.")
    return notes


def _export(audit: Audit, ids: set[str]) -> int:
    """The questions that were right only with their own image and text, as a table."""
    lines = {}
    for question in audit.trial.questions:
        query, candidates = question.episode.query, question.candidates
        if query.id not in ids or audit.benchmark.scored_only:
            continue
        text = escape_mentions if query.links == "none" else str
        record: dict[str, Any] = {"id": query.id}
        for place, image in enumerate(query.images):
            data, extension = audit.images.stored(image.hash)
            record[f"image_{place}"] = name = f"images/{image.hash}.{extension}"
            write_bytes(audit.out / NEEDS_BOTH / name, data, durable=False)
        answers = [json.loads(a) if query.task == "list" else text(a) for a in query.answers]
        record |= {"question": text(query.question), "answer": answers}
        record |= {"options": [*map(text, candidates)], "category": query.category}
        lines[query.id] = record | {"group": query.group}
    OutputFolder(audit.out).publish(f"{NEEDS_BOTH}/questions.jsonl", to_json_lines(lines.values()))
    return len(lines)
