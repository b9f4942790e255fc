"""Scoring a user's own questions. The kind of answer chooses the headline metric."""

import json
import unicodedata
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

import numpy as np
from rapidfuzz.distance import Levenshtein

from mmicl.episodes.schemas import canonical, structured
from mmicl_eval.metrics import fields
from mmicl_eval.metrics.fields import Field
from mmicl_eval.metrics.questions import Item, Prediction
from mmicl_eval.metrics.replies import own_turn, without_reasoning
from mmicl_eval.metrics.scores import Metrics, Scores, accuracy, ratio, states_truth

MAX_FIELDS_LISTED = 40
"""Of more, results list the commonest."""
SENTENCE_WORDS = 6
_RULES = {
    "fields": "fields: a value is right if it has the true letters and digits, in any case",
    "items": "items: one is right if it has the true letters and digits, in any case, in its turn",
    "similarity": "similarity: 100 × (1 − the edit distance over the longer text's length)",
}
Columns = dict[str, tuple[np.ndarray, np.ndarray]]
"""For each metric, every item's credit and how much it counts."""


@dataclass(frozen=True)
class Marked:
    """A JSON reply beside the true answer that it comes closest to."""

    truth: Any
    reply: Any
    fields: list[Field]

    @classmethod
    def of(cls, prediction: Prediction, *, any_order: bool = False) -> "Marked":
        marked = []
        for truth in map(structured, prediction.truths):
            reply = prediction.parsed
            if any_order and isinstance(truth, list) and isinstance(reply, list):
                truth, reply = (sorted(items, key=fields.item_key) for items in (truth, reply))
            compared = list(fields.compare(truth, reply))
            if reply is None:  # No reply gets credit for leaving an empty field empty.
                compared = [replace(field, right=False) for field in compared]
            marked.append(cls(truth, reply, compared))
        return max(marked, key=lambda each: each.credit())

    @property
    def counted(self) -> list[Field]:
        """An item too many in a list is wrong. A key that the truth lacks is no field."""
        return [field for field in self.fields if field.place != "extra_key"]

    def credit(self, *, strictly: bool = False) -> float:
        right = [field.strictly_right if strictly else field.right for field in self.counted]
        return sum(right) / len(right)


def score(items: Sequence[Item]) -> Scores:
    firsts = [item[0] for item in items]
    is_open = np.array([len(i) == 1 and not i[0].candidates and not i[0].options for i in items])
    forms = {prediction.json_type for prediction in firsts}
    if is_open.all() and len(forms) == 1 and None not in forms:
        return _of_json(firsts, "fields" if dict in forms else "items")
    base = accuracy(items, states_truth)
    if not is_open.any():
        return base
    pairs = [_closest_texts(prediction) for prediction in firsts]
    columns = {"accuracy": (base.values, np.ones(len(items)))} | _text_columns(pairs, is_open)
    if not is_open.all() or not _are_long(firsts):
        more = _scores(columns, base.answers)
        return replace(base, measure=more.measure, shares=more.shares)
    return _scores({"similarity": columns["similarity"]} | columns, base.answers)


def _are_long(predictions: Sequence[Prediction]) -> bool:
    """Whether the answers are too long for an exact match to tell much."""
    words = median(len(prediction.truths[0].split()) for prediction in predictions)
    return words >= SENTENCE_WORDS or all(p.task == "long_text" for p in predictions)


def _scores(columns: Columns, answers: list[str | None]) -> Scores:
    def measure(weights: np.ndarray) -> Metrics:
        return {
            name: ratio(weights @ (credits * counts), weights @ counts)
            for name, (credits, counts) in columns.items()
        }

    headline = next(iter(columns))
    values, counts = columns[headline]
    shares = {
        name: counted > 0
        for name, (credits, counted) in columns.items()
        if np.isin(credits, (0, 1)).all() and name != "character_error_rate"
    }
    whole = columns["accuracy"][0] == 1
    rule = _RULES.get(headline, "")
    return Scores(values, answers, measure, shares=shares, counts=counts, whole=whole, rule=rule)


def _of_json(predictions: Sequence[Prediction], headline: str) -> Scores:
    marked = [Marked.of(prediction) for prediction in predictions]
    truths = (structured(prediction.truths[0]) for prediction in predictions)
    sizes = np.array([len([*fields.compare(truth, None)]) for truth in truths], dtype=float)
    credits = {
        headline: [each.credit() for each in marked],
        f"{headline}_strict": [each.credit(strictly=True) for each in marked],
    }
    if headline == "items":
        credits["items_in_any_order"] = [Marked.of(p, any_order=True).credit() for p in predictions]
    of_rows = {
        "accuracy": [all(field.right for field in each.fields) for each in marked],
        "valid_json": [*map(_is_valid_json, predictions)],
    }
    ones = np.ones(len(marked))
    columns = {name: (np.array(values), sizes) for name, values in credits.items()}
    columns |= {name: (np.array(values, dtype=float), ones) for name, values in of_rows.items()}
    columns |= _text_columns([*map(_json_texts, marked, predictions)], ones)
    answers = [None if each.reply is None else canonical(each.reply) for each in marked]
    return replace(_scores(columns, answers), by_field=_by_field(marked))


def _by_field(marked: Sequence[Marked]) -> Columns:
    """Each field's share right in each item, and how often the item has it."""
    names = Counter(field.name for each in marked for field in each.counted if field.name)
    listed = {name for name, _ in names.most_common(MAX_FIELDS_LISTED)} - {"[]"}
    tallies = {name: np.zeros((2, len(marked))) for name in names if name in listed}
    for row, each in enumerate(marked):
        for field in (field for field in each.counted if field.name in listed):
            tallies[field.name][:, row] += (field.right, 1)
    return {name: (right / np.maximum(count, 1), count) for name, (right, count) in tallies.items()}


def _is_valid_json(prediction: Prediction) -> bool:
    """Whether the reply is the object or list and nothing else, not even a code fence."""
    for text in (prediction.reply or "", without_reasoning(prediction.reply or "")):
        with suppress(ValueError, RecursionError):
            return type(json.loads(text, parse_constant=int)) is prediction.json_type
    return False


def _json_texts(marked: Marked, prediction: Prediction) -> tuple[str, str]:
    """Spacing and the order of keys are no errors."""
    if marked.reply is None:
        return prediction.said, canonical(marked.truth)
    return canonical(_in_order_of(marked.truth, marked.reply)), canonical(marked.truth)


def _in_order_of(truth: Any, reply: Any) -> Any:
    if isinstance(truth, dict) and isinstance(reply, dict):
        keys = [key for key in truth | reply if key in reply]
        return {key: _in_order_of(truth.get(key), reply[key]) for key in keys}
    if isinstance(truth, list) and isinstance(reply, list):
        return [*map(_in_order_of, truth, reply), *reply[len(truth) :]]
    return reply


def _closest_texts(prediction: Prediction) -> tuple[str, str]:
    """The whole reply, with its wrapping or without, and the true answer that it is most like."""
    written = "" if prediction.cut else without_reasoning(prediction.reply or "")
    pairs = (
        (_one_spelling(reply), _one_spelling(truth))
        for reply in dict.fromkeys((prediction.said, written, own_turn(written)))
        for truth in prediction.truths
    )
    return max(pairs, key=lambda pair: Levenshtein.normalized_similarity(*pair))


def _one_spelling(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip().replace("\r\n", "\n"))


def _text_columns(pairs: Sequence[tuple[str, str]], among: np.ndarray) -> Columns:
    edits = np.array([Levenshtein.distance(*pair) for pair in pairs])
    lengths = np.maximum([[*map(len, pair)] for pair in pairs], 1)
    true_lengths = lengths[:, 1]
    return {
        "similarity": (1 - edits / lengths.max(axis=1), among.astype(float)),
        "character_error_rate": (edits / true_lengths, np.where(among, true_lengths, 0.0)),
    }


def differences(prediction: Prediction) -> dict[str, Any]:
    """For a report: a reply's fields beside the true ones, or both texts with what differs."""
    if prediction.json_type:
        rows = [
            {"name": field.name, "right": field.right}
            | {"reply": fields.shown(field.reply), "truth": fields.shown(field.truth)}
            for field in Marked.of(prediction).fields
        ]
        return {"fields": rows, "parsed": prediction.parsed is not None}
    reply, truth = _closest_texts(prediction)
    steps = Levenshtein.opcodes(reply, truth)
    return {
        "reply_pieces": [[reply[s.src_start : s.src_end], s.tag == "equal"] for s in steps],
        "truth_pieces": [[truth[s.dest_start : s.dest_end], s.tag == "equal"] for s in steps],
    }
