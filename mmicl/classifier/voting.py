"""Combining the features' probabilities with the model's vote, and choosing the model's share."""

from collections.abc import Mapping, Sequence

import numpy as np

USUAL_SHARE = 0.1
"""The model's share where no example can be left out to test it."""
SHARES = (0.0, 0.1, 0.2, 0.35, 0.5, 0.75, 0.9)
EVIDENCE = 2.0
"""The gain in log-likelihood that the model needs over the features alone, to be asked at all."""


def mix(probabilities: np.ndarray, vote: Mapping[int, float], share: float) -> np.ndarray:
    """The model deals out `share` of its classes' probability anew. Other classes keep theirs."""
    mixed, classes = probabilities.copy(), list(vote)
    dealt = mixed[classes].sum() * np.array([*vote.values()])
    mixed[classes] += share * (dealt - mixed[classes])
    return mixed


def can_change(probabilities: np.ndarray, shortlist: int, share: float) -> bool:
    """Whether any vote on the likeliest classes could put another class first."""
    ranked = -np.sort(-probabilities)
    # At worst all of the vote goes to the second class.
    return bool(share and (1 - share) * (ranked[0] - ranked[1]) <= share * ranked[:shortlist].sum())


def choose_share(
    probabilities: np.ndarray, votes: Sequence[Mapping[int, float]], truths: Sequence[int]
) -> float:
    """The share under which left-out examples' true classes are likeliest."""

    def gain(share: float) -> float:
        rows = zip(probabilities, votes, truths, strict=True)
        chances = [mix(row, vote, share)[truth] for row, vote, truth in rows]
        return float(np.log(np.maximum(chances, 1e-12)).sum()) - (EVIDENCE if share else 0)

    return max(SHARES, key=gain)
