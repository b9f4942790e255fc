"""From predictions to figures with intervals. Nothing here needs a model."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError

from mmicl.io.errors import UserError
from mmicl.io.files import check_format
from mmicl.io.jsonfiles import json_lines, parse_json
from mmicl.outputs import migrations
from mmicl.outputs.receipts import check_unaltered
from mmicl.predictors.base import probabilities
from mmicl_eval.benchmarks.base import Benchmark
from mmicl_eval.metrics.choosing import lettered_options
from mmicl_eval.metrics.own_metric import with_own_metric
from mmicl_eval.metrics.questions import DONT_KNOW, FORMAT, VERSION, Item, Prediction, as_items
from mmicl_eval.metrics.scores import Scores, ratio
from mmicl_eval.metrics.statistics import count_draws, estimate, mean_percent

MAX_CATEGORIES = 100


def summarise(
    benchmark: Benchmark,
    predictions: Sequence[Prediction],
    leaked: Mapping[str, Collection[tuple[int, str]]] | None = None,
) -> dict[str, Any]:
    """`leaked` names more figures, each with the repeat and id of the items that it omits."""
    asked = as_items(predictions)
    counts = {"truncated": sum(any(p.dropped_demonstrations for p in item) for item in asked)}
    if cut := sum(prediction.cut for prediction in predictions):
        counts["cut_replies"] = cut
    if not (items := [item for item in asked if all(p.truths for p in item)]):  # A hidden split.
        return {"n": len(asked), "metrics": {}, "intervals": {}, "baselines": {}} | counts
    scores, groups = scores_of(benchmark, items), groups_of(items)
    abstained = np.array([any(p.abstains for p in item) for item in items])
    offered = benchmark.abstain or any(DONT_KNOW in p.candidates for p in predictions)
    unparsable = np.array([answer is None for answer in scores.answers])

    def measure(weights: np.ndarray) -> dict[str, float]:
        metrics = scores.measure(weights)
        answered = np.where(abstained, 0.0, weights)
        if offered:
            metrics["coverage"] = ratio(answered.sum(), weights.sum())
            metrics["accuracy_answered"] = ratio(answered @ scores.values, answered.sum())
        return metrics

    shares = {**scores.shares, "coverage": True, "accuracy_answered": ~abstained}
    summary = estimate(measure, groups, shares) | counts
    summary |= _of_open_answers(scores, groups)
    if draws := count_draws(groups):
        summary["draws"] = draws
    summary["unparsable"] = round(100 * float(unparsable.mean()), 6)
    for name, omitted in (leaked or {}).items():
        kept = np.array([(item[0].repeat, item[0].id) not in omitted for item in items])
        nothing = {"n": 0, "metrics": {}, "intervals": {}}
        summary[name] = estimate(measure, groups, shares, kept) if kept.any() else nothing
    whole = (p for p in predictions if (p.reply or "").strip() and not p.cut)
    if unfinished := sum(not prediction.said for prediction in whole):
        summary["only_reasoning"] = unfinished
    summary["baselines"] = {"chance": scores.chance, "majority": _majority(benchmark, items)}
    names, repeats = (
        np.array([getattr(i[0], key) for i in items]) for key in ("category", "repeat")
    )
    if 1 < len(set(names)) <= MAX_CATEGORIES:
        summary["categories"] = {
            str(n): estimate(measure, groups, shares, names == n) for n in np.unique(names)
        }
    if repeats.any():
        by_seed = (measure((repeats == repeat).astype(float)) for repeat in np.unique(repeats))
        summary["seeds"] = [
            {name: round(value, 6) for name, value in metrics.items() if not np.isnan(value)}
            for metrics in by_seed
        ]
    if offered and all(len(item) == 1 and item[0].scores for item in items):
        summary["coverage_curve"] = _coverage_curve(items)
    return summary


def scores_of(benchmark: Benchmark, items: Sequence[Item]) -> Scores:
    """By the benchmark's rule, and by the user's own function if the settings name one."""
    scores = benchmark.score(items)
    return with_own_metric(scores, items, benchmark.metric) if benchmark.metric else scores


def cost_of(predictions: Sequence[Prediction]) -> dict[str, float]:
    """What an answer took on average, as far as the model tells."""
    amounts: dict[str, list[Any]] = {
        "images": [len(p.images) for p in predictions],
        "prompt_tokens": [p.prompt_tokens for p in predictions],
        "reply_tokens": [p.reply_tokens for p in predictions],
    }
    items = len(as_items(predictions))
    return {name: round(sum(each) / items, 2) for name, each in amounts.items() if None not in each}


def _of_open_answers(scores: Scores, groups: np.ndarray) -> dict[str, Any]:
    summary: dict[str, Any] = {"rule": scores.rule} if scores.rule else {}
    for name, (credits, counts) in scores.by_field.items():
        rows = counts > 0
        value, interval = mean_percent(credits[rows], groups[rows], counts[rows])
        figures = {"metrics": {scores.headline: value}, "intervals": {scores.headline: interval}}
        summary.setdefault("by_field", {})[name] = {"n": int(counts.sum())} | figures
    return summary


def groups_of(items: Sequence[Item], *others: Sequence[Item]) -> np.ndarray:
    """What the items share: images, and draws of demonstrations here or in paired runs."""
    images = [item[0].group or item[0].id for item in items]
    draws = [[item[0].draw for item in run] for run in (items, *others)]
    return np.array([images, *draws]).T if any(map(any, draws)) else np.array(images)


def _majority(benchmark: Benchmark, items: Sequence[Item]) -> dict[str, float]:
    """The metrics of always giving the commonest answer, or the commonest place among options."""
    if (benchmark.scored_only and len(items[0][0].candidates) != 2) or any(
        len(i) > 1 for i in items
    ):
        return {}
    firsts = [item[0] for item in items]
    text = Counter(p.truths[0] for p in firsts).most_common(1)[0][0]
    places = Counter(
        p.candidates.index(t) for p in firsts for t in p.truths[:1] if t in p.candidates
    )

    def reply(prediction: Prediction) -> str:
        options = prediction.candidates
        place = places.most_common(1)[0][0] if places else 0
        return options[min(place, len(options) - 1)] if options else text

    constant = [[replace(p, reply=reply(p), scores=None, worded=[], cut=False)] for p in firsts]
    metrics = benchmark.score(constant).measure(np.ones(len(items)))
    return {name: round(value, 6) for name, value in metrics.items() if not np.isnan(value)}


def _coverage_curve(items: Sequence[Item]) -> list[list[float]]:
    """Coverage and accuracy, as the model answers its surest questions first."""
    ranked = []
    for first, *_ in items:
        shares = dict(zip(first.candidates, probabilities(first.scores or []), strict=True))
        shares.pop(DONT_KNOW, None)
        best = max(shares.values())
        tied = [text for text, share in shares.items() if share == best]
        ranked.append((best, len(tied) == 1 and tied[0] in first.truths))
    right = np.cumsum([hit for _, hit in sorted(ranked, key=lambda pair: -pair[0])])
    counts = np.unique(np.linspace(1, len(right), 21).round().astype(int))[min(1, len(right) - 1) :]
    return [[ratio(count, len(right)), ratio(right[count - 1], count)] for count in counts]


def is_ours(path: Path) -> bool:
    if not path.is_file() or path.suffix.lower() != ".jsonl":
        return False
    return FORMAT in next(json_lines(path), (0, ""))[1]


def read_predictions(path: Path) -> tuple[str, list[Prediction]]:
    """The benchmark's name and the records of a whole predictions file of ours."""
    check_unaltered(path, "To score your own changes, copy it out of its folder.")
    reader = TypeAdapter(Prediction)
    records = {}
    head = {}
    for number, line in json_lines(path):
        where = f"{path}, line {number}"
        head = check_format(parse_json(line, where), FORMAT, VERSION, where)
        try:
            record = reader.validate_python(head)
        except ValidationError as error:
            raise UserError(f"{where}: {error.errors()[0]['loc']} is damaged.") from None
        record = replace(record, options=migrations.prediction_options(head, lettered_options))
        if (key := (record.repeat, record.id, record.part)) in records:
            raise UserError(f"{where}: the id '{record.id}' is there twice.")
        records[key] = record
    if not records or len(records) != head.get("of"):
        raise UserError(
            f"{path} has {len(records)} of {head.get('of')} predictions, so is not scored."
        )
    return str(head.get("benchmark")), list(records.values())
