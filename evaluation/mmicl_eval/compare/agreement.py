"""Whether two engines that run one model gave the same answers, but for rounding."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from rapidfuzz.distance import Levenshtein

from mmicl_eval.metrics import fields
from mmicl_eval.metrics.questions import Prediction

LEAST_AGREEMENT = 90
"""In percent. Rounding to 16 or 8 bits turns only the answers that were nearly tied."""
MOST_POINTS = 3
"""Between the two scores, unless one answer is worth more."""


@dataclass(frozen=True)
class TokenDifference:
    id: str
    ours: int
    served: int
    prompt: str


@dataclass(frozen=True)
class Agreement:
    n: int
    percent: float
    """Of JSON answers, the fields that are the same; of long ones, their similarity."""
    metric: str | None
    ours: float | None
    served: float | None
    """The two scores, if the questions have true answers."""
    counted: int
    """The prompts whose tokens both sides counted."""
    token_differences: list[TokenDifference]
    other_replies: list[tuple[str, str, str]]
    """Where they differ: the question's id, our reply, and the server's."""

    @property
    def problems(self) -> list[str]:
        """What rounding does not explain."""
        problems = []
        if self.token_differences:
            problems.append(
                f"{len(self.token_differences):,} of {self.counted:,} prompts have another count "
                "of tokens, so the server has other image settings or another chat template"
            )
        if self.percent < LEAST_AGREEMENT:
            problems.append(f"the answers agree in less than {LEAST_AGREEMENT}%")
        if self.ours is not None and self.served is not None:
            allowed = max(MOST_POINTS, 100 / self.n)
            if round(abs(self.ours - self.served), 3) > round(allowed, 3):
                problems.append(f"the scores are more than {allowed:.3g} points apart")
        return problems


def agreement(
    ours: Sequence[Prediction],
    served: Sequence[Prediction],
    metric: str | None,
    scores: tuple[float | None, float | None],
) -> Agreement:
    """Of the written replies to the same questions, in the same order."""
    pairs = list(zip(ours, served, strict=True))
    shares = [_alike(own, other, is_long=metric == "similarity") for own, other in pairs]
    counts = [
        TokenDifference(own.id, own.prompt_tokens, other.prompt_tokens, own.prompt)
        for own, other in pairs
        if own.prompt_tokens and other.prompt_tokens
    ]
    other_replies = [
        (own.id, own.reply or "", other.reply or "")
        for (own, other), share in zip(pairs, shares, strict=True)
        if share < 1
    ]
    differences = [count for count in counts if count.ours != count.served]
    percent = round(100 * fmean(shares), 6)
    return Agreement(len(pairs), percent, metric, *scores, len(counts), differences, other_replies)


def _alike(own: Prediction, other: Prediction, *, is_long: bool) -> float:
    """From 0 to 1. Replies that give no answer are compared as texts."""
    if own.parsed is not None and other.parsed is not None:
        return fmean(field.right for field in fields.compare(own.parsed, other.parsed))
    if is_long or (own.answer is None and other.answer is None):
        return Levenshtein.normalized_similarity(own.reply or "", other.reply or "")
    return float(own.answer == other.answer)
