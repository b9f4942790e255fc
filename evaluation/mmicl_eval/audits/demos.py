"""The demonstration audit: which part of its context a model uses. The query never changes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mmicl.episodes.schemas import structured
from mmicl.io.errors import UserError
from mmicl_eval.audits import changes, power
from mmicl_eval.audits.conditions import ALPHA, Audit, Outcome, figures, paired
from mmicl_eval.benchmarks.scoring import groups_of
from mmicl_eval.metrics import fields
from mmicl_eval.metrics.open_answers import Marked
from mmicl_eval.metrics.parsing import vqa_normal
from mmicl_eval.metrics.questions import Question
from mmicl_eval.metrics.scores import ratio
from mmicl_eval.metrics.statistics import count_draws, gain, mean_percent
from mmicl_eval.reports.views import few_draws, signed_figure
from mmicl_eval.running.runner import Loader

VERDICTS = {
    "mapping": "It learns the mapping: shuffling the demonstrations' labels costs accuracy.",
    "format": "It picks up only the format: the demonstrations matter, but no evidence says that "
    "their pairing of inputs and labels does.",
    "ignores": "No evidence that it uses its context: it does as well without demonstrations.",
    "helps": "The demonstrations help: it does better with them than without.",
    "hurts": "The demonstrations hurt: it does better without them.",
    "copies": "It copies the demonstrations' answers, and no evidence says that they help.",
}
_TESTS = 4
_COPYING = 90
_MAPPING, _FORMAT = "standard - shuffled_labels", "standard - no_demonstrations"


_CHANGES = {
    "no_demonstrations": (changes.remove_demonstrations, "none"),
    "other_demonstrations": (changes.swap_demonstrations, "others"),
    "shuffled_labels": (changes.shuffle_labels, "text"),
    "shuffled_images": (changes.swap_demonstration_images, "pictures"),
    "text_only": (changes.remove_demonstration_images, "words"),
    "reordered": (changes.reorder, "order"),
    "made_up_labels": (changes.rename_labels, "names"),
}
"""Each condition's change, and the purpose that seeds it."""


def run(audit: Audit, load: Loader) -> dict[str, Any]:
    questions = audit.trial.questions
    names, notes = _conditions(audit)
    conditions = {"standard": questions} | {
        name: audit.changed(_CHANGES[name][0], purpose=_CHANGES[name][1]) for name in names
    }
    plan = power.plan_scores(audit.groups, ALPHA / _TESTS)
    asker = audit.asker(load)
    renamed = {name: conditions.pop(name) for name in ["made_up_labels"] if name in conditions}
    outcomes = audit.ask(asker, conditions) | audit.ask(asker.scoring(), renamed)
    standard, values = outcomes["standard"], {n: o.scores.values for n, o in outcomes.items()}
    groups, counts = groups_of(standard.items), standard.counts
    results = figures(values, groups, counts) | {"metric": standard.scores.headline}
    results |= audit.without_training_images(values, standard, np.ones(len(groups), bool))
    gains = paired(values, groups, [("standard", name) for name in names], counts)
    tested = {name: gains[name] for name in (_MAPPING, _FORMAT) if name in gains}
    reached = power.of_scores(plan, tested, groups, ALPHA / _TESTS, float(np.mean(counts)))
    results |= {"gains": gains, "power": reached}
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
    is_open = standard.scores.whole is not None
    if is_open:
        results |= _by_field(outcomes) | _copied_values(questions, standard)
        notes = [*_what_they_add(results), *notes]
    return results | {"verdict": judge(results, is_open=is_open), "notes": notes}


def _conditions(audit: Audit) -> tuple[list[str], list[str]]:
    """The names of those to ask beside `standard`, and notes on any that cannot be."""
    questions, wanted = audit.trial.questions, audit.benchmark.conditions
    shown = [question.episode.demonstrations for question in questions]
    reasons, notes = dict[str, str](), list[str]()
    if questions[0].episode.labels:
        reasons["made_up_labels"] = "The labels are made-up words already."
    elif not changes.can_rename(questions) or audit.benchmark.scored_only:
        reasons["made_up_labels"] = (
            "The answers are not a fixed set of labels, so none were made up."
        )
    if len(set(map(frozenset, shown))) == 1:
        reasons["other_demonstrations"] = "Every question has the same demonstrations."
    elif audit.benchmark.text_is_labels:
        reasons["other_demonstrations"] = "Other demonstrations would be of other classes."
    for name in (name for name in wanted if name in reasons):
        raise UserError(f"conditions={name} cannot be asked. {reasons[name]} Leave it out.")
    if not wanted and not audit.has_open_answers:
        notes += filter(None, [reasons.get("made_up_labels")])
        reasons["other_demonstrations"] = ""
    names = [n for n in _CHANGES if n not in reasons and (not wanted or n in wanted)]
    least = 2 if {"shuffled_labels", "reordered"} & {*names} else 1
    if max(map(len, shown)) < least:
        raise UserError(
            f"This audit cannot answer with fewer than {least} demonstrations. Set --shots."
        )
    return list(dict.fromkeys(["no_demonstrations", *names])), notes


def _by_field(outcomes: Mapping[str, Outcome]) -> dict[str, Any]:
    """Each field's percentage right under each condition."""
    table: dict[str, dict[str, float]] = {}
    for condition, outcome in outcomes.items():
        for name, (credits, counts) in outcome.scores.by_field.items():
            if name in outcomes["standard"].scores.by_field:
                percent = ratio(credits @ counts, counts.sum())
                table.setdefault(name, {})[condition] = round(percent, 6)
    return {"by_field": table} if table else {}


def _copied_values(questions: Sequence[Question], standard: Outcome) -> dict[str, float]:
    """Of a JSON reply's wrong values, the percentage that a demonstration has in that field."""
    copied = []
    for question, (prediction, *_) in zip(questions, standard.items, strict=True):
        answers = (structured(sample.answers[0]) for sample in question.episode.demonstrations)
        theirs = [field for answer in answers for field in fields.compare(answer, None)]
        copied += [
            any(f.name == own.name and fields.same_value(f.truth, own.reply) for f in theirs)
            for own in (Marked.of(prediction).fields if prediction.json_type else ())
            if not own.right and fields.shown(own.reply)
        ]
    return {"wrong_values_copied": round(ratio(sum(copied), len(copied)), 6)} if copied else {}


def _what_they_add(results: Mapping[str, Any]) -> list[str]:
    sentences = []
    for other, words in (("no_demonstrations", "none"), ("other_demonstrations", "other ones")):
        if change := results["gains"].get(f"standard - {other}"):
            points = signed_figure(change["points"], change["interval"])
            sentences.append(
                f"Against {words}, its demonstrations add {points} points of {results['metric']}."
            )
    if "wrong_values_copied" in results:
        share = results["wrong_values_copied"]
        sentences.append(f"{share:.0f}% of its wrong values are a demonstration's.")
    return sentences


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


def judge(results: dict[str, Any], *, is_open: bool = False) -> str:
    """An open answer takes more than a pairing from its demonstrations, and may lose by them."""
    level, gains = ALPHA / _TESTS, results["gains"]
    copied = [each["share"] for each in results["copying"].values() if each["p"] < level]
    helps = gains[_FORMAT]["p"] < level
    if is_open or _MAPPING not in gains:
        if 1 - gains[_FORMAT]["p"] < level and gains[_FORMAT]["interval"][1] < 0:
            return "hurts"
        if helps:
            return "helps"
        return "copies" if copied else "ignores"
    if gains[_MAPPING]["p"] < level and max(copied, default=0) < _COPYING:
        return "mapping"
    return "format" if copied or helps else "ignores"
