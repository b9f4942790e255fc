"""How a classifier did on labelled queries: its figures, as text, and as a page."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mmicl.classifier.batch import Answer, Outcome, Seen
from mmicl.classifier.examples import Examples, label_text
from mmicl.io.errors import one_line
from mmicl.io.images.bank import ImageBank
from mmicl.io.images.decoding import thumbnail_uri
from mmicl.outputs.pages import render_page
from mmicl_eval.metrics.calibration import calibration_error
from mmicl_eval.metrics.statistics import gain, mean_percent
from mmicl_eval.reports import plots, views

CONFUSIONS, IMAGES_OF_EACH, CLASSES_PRINTED = 10, 6, 100
NONE = "(none of these)"
Results = Mapping[str, Any]


def is_right(answer: Answer, truth: str, labels: set[str], reject: bool) -> bool:
    """For a class that the examples lack, the right answer is "none of these"."""
    return bool(answer.columns(reject)["label"] == (truth if truth in labels else ""))


def score(outcomes: Sequence[Outcome], examples: Examples, reject: bool) -> dict[str, Any]:
    """The figures, in percent. Empty if no query that is new to the classifier has a true label."""
    labels = set(map(label_text, examples.labels))
    if not (
        scored := [(n, o, o.answer) for n, o in enumerate(outcomes) if o.answer and o.is_scored]
    ):
        return {}
    groups, answers = [o.pixels for _, o, _ in scored], [answer for *_, answer in scored]
    truths = np.array([o.query.truth for _, o, _ in scored])
    right = np.array([is_right(a, t, labels, reject) for a, t in zip(answers, truths, strict=True)])
    nearest = np.array([answer.nearest_neighbour for answer in answers]) == truths
    credits = {"accuracy": right.astype(float), "nearest_neighbour": nearest.astype(float)}
    figures = {name: mean_percent(values, groups) for name, values in credits.items()}
    metrics = {name: value for name, (value, _) in figures.items()}
    if (known := np.isin(truths, [*labels])).any():
        confidences = np.array([answer.confidence for answer in answers])
        hits = np.array([answer.label for answer in answers]) == truths
        metrics["calibration_error"] = 100 * calibration_error(confidences[known], hits[known])
    wrong = defaultdict(list)
    for (number, outcome, answer), hit in zip(scored, right, strict=True):
        if not hit:
            wrong[outcome.query.truth, answer.columns(reject)["label"]].append(number)
    commonest = sorted(wrong.items(), key=lambda pair: (-len(pair[1]), pair[0]))[:CONFUSIONS]
    lead = gain(credits["accuracy"], credits["nearest_neighbour"], groups)
    return {
        "n": len(scored),
        "metrics": metrics,
        "intervals": {name: interval for name, (_, interval) in figures.items()},
        "gain": [lead.points, [*lead.interval]],
        "classes": {
            name: {"n": count, "known": name in labels}
            | {"accuracy": mean_percent(credits["accuracy"][rows], np.array(groups)[rows])}
            | {"nearest_neighbour": 100 * float(nearest[rows].mean())}
            for name, count in sorted(Counter(truths.tolist()).items())
            for rows in [truths == name]
        },
        "confusions": [{"truth": t, "label": said, "rows": rows} for (t, said), rows in commonest],
        "notes": [*_unknown_labels(int((~known).sum()), reject), *left_out(outcomes)],
    }


def _unknown_labels(count: int, reject: bool) -> list[str]:
    rule = 'The right answer is "none of these"' if reject else "Without --reject, all are wrong"
    return (
        [f"{count:,} of the queries have a label that the examples lack. {rule}."] if count else []
    )


def left_out(outcomes: Sequence[Outcome]) -> list[str]:
    """Which queries are not scored, and why, where some have true labels."""
    answered = [outcome for outcome in outcomes if outcome.answer]
    if not any(outcome.query.truth for outcome in answered):
        return []
    seen = Counter(outcome.seen for outcome in answered)
    reasons = {
        "are among the examples": seen[Seen.EXAMPLES],
        "share a group with an example": seen[Seen.GROUP],
        "are images that the model was trained on": seen[Seen.TRAINING],
        "have no true label": sum(not outcome.query.truth for outcome in answered),
    }
    return [f"{n:,} of the queries {why}, and are not scored." for why, n in reasons.items() if n]


def text(results: Results) -> str:
    names = {"accuracy": "accuracy", "nearest_neighbour": "nearest neighbour"}
    lines = [f"{results['n']:,} labelled queries"]
    for key, name in names.items():
        lines.append(
            f"  {name:<24}{views.figure(results['metrics'][key], results['intervals'][key])}"
        )
    lines.append(f"  {'difference':<24}{views.signed_figure(*results['gain'])}")
    if "calibration_error" in results["metrics"]:
        lines.append(f"  {'calibration error':<24}{results['metrics']['calibration_error']:.2f}")
    worst = sorted(results["classes"].items(), key=lambda pair: pair[1]["accuracy"][0])
    grid = [["Class, worst first", "n", "accuracy", "nearest neighbour"]] + [
        [one_line(name), str(c["n"]), views.figure(*c["accuracy"]), f"{c['nearest_neighbour']:.2f}"]
        for name, c in worst[:CLASSES_PRINTED]
    ]
    lines += ["", *("  ".join(row) for row in views.aligned(grid, 1))]
    if results["confusions"]:
        lines += ["", "Commonest confusions"]
    for confusion in results["confusions"]:
        truth, said = one_line(confusion["truth"]), one_line(confusion["label"]) or NONE
        lines.append(f"  {len(confusion['rows']):>4}  {truth} taken for {said}")
    return "\n".join([*lines, *results["notes"]])


def figures(results: Results) -> dict[str, Any]:
    rows = {name: (results["metrics"][name], pair) for name, pair in results["intervals"].items()}
    return {"scores": plots.bars(rows, None)}


def page(results: Results, outcomes: Sequence[Outcome], examples: Examples, chosen: str) -> bytes:
    def pair(outcome: Outcome) -> dict[str, Any]:
        assert outcome.answer and outcome.query.image is not None
        bank = ImageBank()
        return {
            "name": outcome.query.name,
            "answer": outcome.answer,
            "query": thumbnail_uri(bank(bank.add(outcome.query.image))),
            "example_name": examples.names[outcome.answer.example],
            "example": thumbnail_uri(examples.images(examples.hashes[outcome.answer.example])),
        }

    confusions = [
        each | {"images": [pair(outcomes[row]) for row in each["rows"][:IMAGES_OF_EACH]]}
        for each in results["confusions"]
    ]
    values = {"title": "Classification", "results": results, "chosen": chosen, "none": NONE}
    return render_page("mmicl_eval", "classification.html", values | {"confusions": confusions})
