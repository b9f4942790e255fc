"""Each benchmark's rule. A metric is a function of the items' weights, so it can be resampled."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mmicl.episodes.replies import unwrapped
from mmicl.io.errors import UserError
from mmicl_eval.metrics.choosing import find_choice
from mmicl_eval.metrics.cider import cider as cider_scores
from mmicl_eval.metrics.parsing import mme_answer, pope_answer, squad_words, vqa_normal
from mmicl_eval.metrics.questions import Item, Prediction
from mmicl_eval.metrics.replies import final_answers, normal_form
from mmicl_eval.metrics.statistics import Shares

Metrics = dict[str, float]
Values = Sequence[float] | np.ndarray
COGNITION = ("commonsense_reasoning", "numerical_calculation", "text_translation", "code_reasoning")
_YES_OR_NO_AND_WHY = re.compile(r"(?:yes|no)[,.!] [^\W\d]", re.IGNORECASE)


@dataclass(frozen=True)
class Scores:
    values: np.ndarray
    """Each item's credit, where 1 is right."""
    answers: list[str | None]
    """What each item was answered with; nothing if the reply is unparsable or the scores tie."""
    measure: Callable[[np.ndarray], Metrics]
    """From each item's weight to the metrics, as papers print them. The first is the headline."""
    chances: np.ndarray | None = None
    """Each item's expected credit for a guess."""
    chance: Metrics = field(default_factory=dict)
    shares: Shares = field(default_factory=lambda: {"accuracy": True})
    counts: np.ndarray | None = None
    """How much each item counts in the headline, if not all alike: its number of fields."""
    whole: np.ndarray | None = None
    """Of open answers, whose credit is a matter of degree: whether each is wholly right."""
    rule: str = ""
    """Names the headline's rule, where the answers' kind chose it."""
    by_field: Mapping[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    """Of JSON answers: each item's credit for that field, and how often it has the field."""

    @property
    def right(self) -> np.ndarray:
        return self.values >= 0.5 if self.whole is None else self.whole

    @property
    def headline(self) -> str:
        return next(iter(self.measure(np.ones(len(self.values)))))


def ratio(part: float, whole: float) -> float:
    return 100 * float(part / whole) if whole else float("nan")


def _means(**columns: Values) -> Callable[[np.ndarray], Metrics]:
    arrays = {name: np.asarray(values, dtype=float) for name, values in columns.items()}
    return lambda weights: {name: ratio(weights @ v, weights.sum()) for name, v in arrays.items()}


def _accuracy(values: Values, answers: list[str | None], chances: Values | None = None) -> Scores:
    guess = None if chances is None else np.asarray(chances, dtype=float)
    chance = {} if guess is None else {"accuracy": 100 * float(guess.mean())}
    return Scores(np.asarray(values, dtype=float), answers, _means(accuracy=values), guess, chance)


def _first_line(prediction: Prediction) -> str:
    return (prediction.answer or "").split("\n")[0]


def _is_right(prediction: Prediction) -> bool:
    if prediction.candidates:
        return prediction.answer in prediction.truths
    line, truths = _first_line(prediction), prediction.truths
    normal = vqa_normal(line)
    return line in truths or (bool(normal) and normal in map(vqa_normal, truths))


def _guess(prediction: Prediction) -> float:
    return sum(c in prediction.truths for c in prediction.candidates) / len(prediction.candidates)


def states_truth(prediction: Prediction) -> bool:
    """The rule for a user's own questions: the final answer counts, with its signs and symbols."""
    if prediction.candidates or prediction.answer is None:
        return prediction.answer in prediction.truths
    readings = [prediction.answer, prediction.said]
    readings += filter(None, map(unwrapped, final_answers(prediction.answer)))
    if _YES_OR_NO_AND_WHY.match(prediction.answer):
        readings += filter(None, [find_choice(prediction.answer, ("yes", "no"))])
    truths = {
        normal_form(form) for truth in prediction.truths for form in (truth, unwrapped(truth))
    }
    return not truths.isdisjoint(map(normal_form, readings))


def accuracy(items: Sequence[Item], is_right: Callable[[Prediction], bool] = _is_right) -> Scores:
    """An item is right when all its parts are, as under every rotation in MMBench."""
    closed = all(p.candidates for item in items for p in item)
    answers = [[p.answer for p in item] for item in items]
    return _accuracy(
        [all(map(is_right, item)) for item in items],
        [None if None in row else " ".join(map(str, row)) for row in answers],
        [float(np.prod([_guess(p) for p in item])) for item in items] if closed else None,
    )


def soft_accuracy(items: Sequence[Item]) -> Scores:
    """VQA's: each reference is left out in turn, and three matches among the rest are enough."""
    values = []
    answers = [item[0].answer and vqa_normal(_first_line(item[0])) for item in items]
    for item, answer in zip(items, answers, strict=True):
        matches = [vqa_normal(truth) == answer for truth in item[0].truths]
        credits = [min(1, (sum(matches) - own) / 3) for own in matches]
        values.append(float(np.mean(credits)) if len(matches) > 3 else float(any(matches)))
    return _accuracy(values, answers)


def exact_match(items: Sequence[Item]) -> Scores:
    exact, overlap = [], []
    for prediction, *_ in items:
        ours, theirs = squad_words(_first_line(prediction)), squad_words(prediction.truths[0])
        shared = (Counter(ours) & Counter(theirs)).total()
        exact.append(ours == theirs and prediction.answer is not None)
        overlap.append(2 * shared / (len(ours) + len(theirs)) if shared else float(exact[-1]))
    answers = [item[0].answer for item in items]
    return Scores(np.array(exact, dtype=float), answers, _means(accuracy=exact, f1=overlap))


def cider(items: Sequence[Item]) -> Scores:
    values = np.zeros(len(items))
    for repeat in {item[0].repeat for item in items}:
        rows = [row for row, item in enumerate(items) if item[0].repeat == repeat]
        firsts = [items[row][0] for row in rows]
        values[rows] = cider_scores([*map(_first_line, firsts)], [p.truths for p in firsts])
    return Scores(values, [item[0].answer for item in items], _means(cider=values))


def _yes_no(items: Sequence[Item], parse: Callable[[str], str | None]) -> Scores:
    firsts = [item[0] for item in items]
    answers = [parse(p.said) if p.said and not p.abstains else p.answer for p in firsts]
    values = [answer in p.truths for answer, p in zip(answers, firsts, strict=True)]
    return _accuracy(values, answers, [0.5] * len(items))


def mme(items: Sequence[Item]) -> Scores:
    """A subtask is the share of questions right, plus that of images with both right."""
    base, pairs = _yes_no(items, mme_answer), dict[tuple[int, str], list[int]]()
    for row, (first, *_) in enumerate(items):
        pairs.setdefault((first.repeat, first.id.rsplit("#", 1)[0]), []).append(row)
    credit = base.values.copy()
    for (_, image), rows in pairs.items():
        if len(rows) != 2:
            raise UserError(f"MME has 2 questions on each image, and {image} has {len(rows)}.")
        credit[rows] += base.values[rows].prod()
    names, subtask = np.unique([item[0].category for item in items], return_inverse=True)

    def totals(parts: Metrics) -> Metrics:
        asked = {name: value for name, value in parts.items() if not np.isnan(value)}
        cognition = sum(value for name, value in asked.items() if name in COGNITION)
        total = sum(asked.values())
        return {"total": total, "perception": total - cognition, "cognition": cognition} | parts

    def measure(weights: np.ndarray) -> Metrics:
        sums = zip(
            np.bincount(subtask, weights * credit), np.bincount(subtask, weights), strict=True
        )
        return totals({str(name): ratio(*pair) for name, pair in zip(names, sums, strict=True)})

    chance = totals(dict.fromkeys(map(str, names), 75.0))
    return Scores(base.values, base.answers, measure, base.chances, chance)


def pope(items: Sequence[Item]) -> Scores:
    base = _yes_no(items, pope_answer)
    said = np.array([answer == "yes" for answer in base.answers])
    truth = np.array([item[0].truths == ["yes"] for item in items])
    rest = _means(accuracy=base.values, yes=said)

    def measure(weights: np.ndarray) -> Metrics:
        hits = weights @ (said & truth)
        return {"f1": ratio(2 * hits, weights @ said + weights @ truth)} | rest(weights)

    share = float(truth.mean())
    chance = {"f1": ratio(share, share + 0.5), "accuracy": 50.0}
    return replace(base, measure=measure, chance=chance, shares={"accuracy": True, "yes": True})


def auc(items: Sequence[Item]) -> Scores:
    """Area under the ROC curve of the probability of yes. A tied pair counts half."""
    base = accuracy(items)
    truth = np.array([item[0].truths == ["yes"] for item in items])
    _, level = np.unique([item[0].margin_of_yes for item in items], return_inverse=True)

    def measure(weights: np.ndarray) -> Metrics:
        yes = np.bincount(level, np.where(truth, weights, 0.0))
        no = np.bincount(level, np.where(truth, 0.0, weights))
        area = ratio(float(yes @ (np.cumsum(no) - no / 2)), yes.sum() * no.sum())
        return {"auc": area} | base.measure(weights)

    return Scores(base.values, base.answers, measure, base.chances, {"auc": 50.0} | base.chance)


def reciprocal_rank(items: Sequence[Item]) -> Scores:
    """The truth ranks below every other candidate that scores as well."""
    values = []
    for prediction, *_ in items:
        pairs = list(zip(prediction.candidates, prediction.scores or (), strict=True))
        own = max(score for text, score in pairs if text in prediction.truths)
        values.append(1 / (1 + sum(x >= own for text, x in pairs if text not in prediction.truths)))
    sizes = [len(item[0].candidates) for item in items]
    chances = np.array([np.mean(1 / np.arange(1, size + 1)) for size in sizes])
    answers, chance = [item[0].answer for item in items], {"mrr": 100 * float(chances.mean())}
    return Scores(np.array(values), answers, _means(mrr=values), chances, chance)


def likeliest_yes(items: Sequence[Item]) -> Scores:
    """Each candidate is asked about alone, and the one with the likeliest yes is the answer."""
    values, answers = [], list[str | None]()
    for item in items:
        best = max(p.margin_of_yes for p in item)
        chosen = [p for p in item if p.margin_of_yes == best]
        values.append(len(chosen) == 1 and chosen[0].truths == ["yes"])
        answers.append(chosen[0].part if len(chosen) == 1 else None)
    return _accuracy(values, answers, [1 / len(item) for item in items])


def winoground(items: Sequence[Item]) -> Scores:
    margins = [{p.part: p.margin_of_yes for p in item} for item in items]
    (a, b), (c, d) = ([np.array([f[f"c{c}_i{i}"] for f in margins]) for i in "01"] for c in "01")
    text, image = (a > c) & (d > b), (a > b) & (d > c)
    answers: list[str | None] = [f"text {t}, image {i}" for t, i in zip(text, image, strict=True)]
    measure = _means(group=text & image, text=text, image=image)
    chance = {"group": 100 / 6, "text": 25.0, "image": 25.0}
    guesses, shares = np.full(len(items), 1 / 6), dict.fromkeys(chance, True)
    return Scores((text & image) * 1.0, answers, measure, guesses, chance, shares)


def with_gap(items: Sequence[Item], needs_image: set[str] | None) -> Scores:
    """ScienceQA: accuracy with and without an image, and on a user's split if there is one."""
    base = accuracy(items)
    pictured = np.array([item[0].query_images > 0 for item in items])
    splits = [("with_image", "without_image", "image_gap", pictured)]
    if needs_image is not None:
        needed = np.array([item[0].id in needs_image for item in items])
        splits.append(("image_needed", "image_not_needed", "language_bias_gap", needed))

    def measure(weights: np.ndarray) -> Metrics:
        metrics = base.measure(weights)
        for inside, outside, gap, chosen in splits:
            metrics[inside] = base.measure(np.where(chosen, weights, 0.0))["accuracy"]
            metrics[outside] = base.measure(np.where(chosen, 0.0, weights))["accuracy"]
            metrics[gap] = metrics[outside] - metrics[inside]
        return metrics

    shares = dict(base.shares)
    for inside, outside, _, chosen in splits:
        shares |= {inside: chosen, outside: ~chosen}
    return replace(base, measure=measure, shares=shares)


def mean_over_categories(items: Sequence[Item]) -> Scores:
    base = accuracy(items)
    _, category = np.unique([item[0].category for item in items], return_inverse=True)

    def measure(weights: np.ndarray) -> Metrics:
        totals = np.bincount(category, weights)
        return base.measure(weights / np.maximum(totals, 1)[category])

    return replace(base, measure=measure)
