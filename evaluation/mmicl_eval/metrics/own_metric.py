"""The user's own metric: a function of the reply and the list of true answers."""

import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real

import numpy as np

from mmicl.io.errors import UserError, shorten
from mmicl.io.hooks import load_hook, running_hook
from mmicl_eval.metrics.questions import Item, Prediction
from mmicl_eval.metrics.scores import Metrics, Scores, ratio


def metric_name(spec: str) -> str:
    return spec.partition(":")[2].rpartition(".")[2]


def with_own_metric(scores: Scores, items: Sequence[Item], spec: str) -> Scores:
    """Add the mean of the function's values, in percent, under the function's name."""
    function, name = load_hook("metric", spec), metric_name(spec)
    if name in scores.measure(np.ones(len(items))):
        raise UserError(f"metric={spec}: the results have a '{name}' already. Rename the function.")

    def value_of(prediction: Prediction) -> float:
        reply = prediction.answer if prediction.candidates else prediction.reply
        with running_hook("metric", spec):
            value = function(reply or "", list(prediction.truths))
        if not isinstance(value, Real | np.bool_) or not math.isfinite(value):
            raise UserError(
                f"metric={spec} gave {shorten(value)} for '{prediction.id}'. It must give a number."
            )
        return float(value)

    values = np.array([np.mean([*map(value_of, item)]) for item in items])

    def measure(weights: np.ndarray) -> Metrics:
        return scores.measure(weights) | {name: ratio(weights @ values, weights.sum())}

    return replace(scores, measure=measure)
