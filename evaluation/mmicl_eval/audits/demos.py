"""The demonstration audit: which part of its context a model uses. The query never changes."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from mmicl.io.errors import UserError
from mmicl_eval.audits import changes, power
from mmicl_eval.audits.conditions import ALPHA, Audit, Outcome, figures, paired
from mmicl_eval.benchmarks.scoring import groups_of
from mmicl_eval.metrics.parsing import vqa_normal
from mmicl_eval.metrics.questions import Question
from mmicl_eval.metrics.statistics import count_draws, gain, mean_percent
from mmicl_eval.reports.views import few_draws
from mmicl_eval.running.runner import Loader

VERDICTS = {
    "mapping": "It learns the mapping: shuffling the demonstrations' labels costs accuracy.",
    "format": "It picks up only the format: the demonstrations matter, but no evidence says that "
    "their pairing of inputs and labels does.",
    "ignores": "No evidence that it uses its context: it does as well without demonstrations.",
}
_TESTS = 4
_COPYING = 90
_MAPPING, _FORMAT = "standard - shuffled_labels", "standard - no_demonstrations"


def run(audit: Audit, load: Loader) -> dict[str, Any]:
    questions = audit.trial.questions
    if max(len(question.episode.demonstrations) for question in questions) < 2:
        raise UserError("This audit cannot answer with fewer than 2 demonstrations. Set --shots.")
    conditions = {
        "standard": questions,
        "no_demonstrations": audit.changed(changes.remove_demonstrations, purpose="none"),
        "shuffled_labels": audit.changed(changes.shuffle_labels, purpose="text"),
        "shuffled_images": audit.changed(changes.swap_demonstration_images, purpose="pictures"),
        "text_only": audit.changed(changes.remove_demonstration_images, purpose="words"),
        "reordered": audit.changed(changes.reorder, purpose="order"),
    }
    notes = []
    if questions[0].episode.labels:
        notes.append("The labels are made-up words already.")
    elif changes.can_rename(questions) and not audit.benchmark.scored_only:
        conditions["made_up_labels"] = audit.changed(changes.rename_labels, purpose="names")
    else:
        notes.append("The answers are not a fixed set of labels, so none were made up.")
    plan = power.plan_scores(audit.groups, ALPHA / _TESTS)
    asker = audit.asker(load)
    renamed = {name: conditions.pop(name) for name in ["made_up_labels"] if name in conditions}
    outcomes = audit.ask(asker, conditions) | audit.ask(asker.scoring(), renamed)
    standard, values = outcomes["standard"], {n: o.scores.values for n, o in outcomes.items()}
    groups = groups_of(standard.items)
    results = figures(values, groups)
    results |= audit.without_training_images(values, standard.items, np.ones(len(groups), bool))
    results["gains"] = paired(values, groups, [("standard", name) for name in list(values)[1:]])
    tested = {name: results["gains"][name] for name in (_MAPPING, _FORMAT)}
    results["power"] = power.of_scores(plan, tested, groups, ALPHA / _TESTS)
    results["changed_answers"] = {
        name: mean_percent(
            np.array(outcome.scores.answers) != np.array(standard.scores.answers), groups
        )
        for name, outcome in outcomes.items()
        if name not in ("standard", "made_up_labels")
    }
    results["copying"] = _copying(audit.benchmark.asked(questions), standard, outcomes)
    chances = standard.scores.chances
    results["chance"] = None if chances is None else round(100 * float(chances.mean()), 6)
    notes += filter(None, [few_draws(count_draws(groups))])
    return results | {"verdict": judge(results), "notes": notes}


def _copying(
    asked: Sequence[Question], standard: Outcome, outcomes: dict[str, Outcome]
) -> dict[str, dict[str, Any]]:
    """How often the answer is a demonstration's, beside how often it is with none shown."""
    shown = {}
    for question in asked:
        episode = question.episode
        labels = [vqa_normal(episode.shown(s.answers[0])) for s in episode.demonstrations]
        shown[question.repeat, episode.query.id, question.part] = labels

    def copies(outcome: Outcome, kind: str) -> np.ndarray:
        copied = []
        for prediction in (prediction for item in outcome.items for prediction in item):
            labels = shown[prediction.repeat, prediction.id, prediction.part]
            top = [*Counter(labels).most_common(2), ("", 0), ("", 0)]
            commonest = [top[0][0]] if top[0][1] > top[1][1] else []
            source = labels[-1:] if kind == "last" else commonest
            copied.append(vqa_normal(prediction.answer or "") in source if source else np.nan)
        return np.array(copied, dtype=float)

    groups, results = groups_of([[p] for item in standard.items for p in item]), {}
    for kind in ("last", "commonest"):
        ours, unseen = copies(standard, kind), copies(outcomes["no_demonstrations"], kind)
        if (known := ~np.isnan(ours)).any():
            share, interval = mean_percent(ours[known], groups[known])
            results[kind] = {
                "share": share,
                "interval": interval,
                "without_demonstrations": round(100 * float(unseen[known].mean()), 6),
                "p": gain(ours[known], unseen[known], groups[known]).p,
            }
    return results


def judge(results: dict[str, Any]) -> str:
    level, gains = ALPHA / _TESTS, results["gains"]
    copied = [each["share"] for each in results["copying"].values() if each["p"] < level]
    if gains[_MAPPING]["p"] < level and max(copied, default=0) < _COPYING:
        return "mapping"
    return "format" if copied or gains[_FORMAT]["p"] < level else "ignores"
