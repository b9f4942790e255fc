"""The features' evidence: ridge regression onto the labels, tuned on examples that are left out."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.special import log_softmax, softmax

FOLDS = 5
PENALTY = 0.5
"""As a share of an example's mean squared distance from the examples' mean."""
SHARPNESS_SPREAD = 0.6
"""Of the prior on the logarithm of the sharpness. It decides where few examples are left out."""
EVIDENCE = 2.0
"""The gain in log-likelihood that another mixture needs over the first."""


def fit(features: np.ndarray, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Weights and biases that score each class. Classes count alike, whatever their size."""
    from sklearn.linear_model import ridge_regression  # It takes over a second to import.

    counts = np.bincount(classes)
    weights = len(classes) / len(counts) / counts[classes]
    mean, root = np.average(features, 0, weights), np.sqrt(weights)[:, None]
    x, y = (features - mean) * root, (np.eye(len(counts))[classes] - 1 / len(counts)) * root
    penalty = PENALTY * (x**2).sum() / len(x) + 1e-9
    slopes = ridge_regression(x, y, penalty, solver="cholesky").reshape(len(counts), -1).T
    # The fewer a class's examples, the less of a new image they explain. This evens that out.
    gain = (1 + 1 / counts) / np.mean(1 + 1 / counts)
    return slopes * gain, (1 / len(counts) - mean @ slopes) * gain


def deal_folds(classes: np.ndarray) -> np.ndarray:
    """Each example's fold. A fold takes from every class, and never its only example: that is -1.

    Leaving out one example at a time would always leave its class the smallest.
    """
    folds = np.full(len(classes), -1)
    for rows in (np.flatnonzero(classes == number) for number in range(classes.max() + 1)):
        if len(rows) > 1:
            folds[rows] = np.arange(len(rows)) % FOLDS
    return folds


@dataclass(frozen=True)
class Ridge:
    mixture: str
    """The name of the weighting of the features' parts."""
    scale: np.ndarray
    """That weighting."""
    sharpness: float
    """What scores are multiplied by, to become calibrated logits."""
    slopes: np.ndarray
    biases: np.ndarray
    left_out: np.ndarray
    """[examples, classes]: the probabilities that each example got without its fold."""

    @classmethod
    def tune(
        cls,
        features: np.ndarray,
        classes: np.ndarray,
        folds: np.ndarray,
        mixtures: Mapping[str, np.ndarray],
    ) -> "Ridge":
        """Choose the mixture and the sharpness under which left-out examples are likeliest."""
        steps, held = np.linspace(-3, 3, 31), folds >= 0
        tried: list[tuple[float, str, float, np.ndarray]] = []
        sharpnesses = (3 + 6 * np.log(classes.max() + 1)) * np.exp(steps * SHARPNESS_SPREAD)
        for name, scale in mixtures.items():
            scores = _left_out_scores(features * scale, classes, folds)
            fits = [_likelihood(each * scores[held], classes[held]) for each in sharpnesses]
            handicap = EVIDENCE if tried else 0.0
            posterior = fits - steps**2 / 2 - handicap
            tried.append((posterior.max(), name, float(sharpnesses[posterior.argmax()]), scores))
        _, name, sharpness, scores = max(tried, key=lambda attempt: attempt[0])
        head = fit(features * mixtures[name], classes)
        return cls(name, mixtures[name], sharpness, *head, softmax(sharpness * scores, 1))

    def probabilities(self, features: np.ndarray) -> np.ndarray:
        scores = (features * self.scale) @ self.slopes + self.biases
        return np.asarray(softmax(self.sharpness * scores, 1))


def _left_out_scores(features: np.ndarray, classes: np.ndarray, folds: np.ndarray) -> np.ndarray:
    scores = np.zeros((len(classes), classes.max() + 1))
    for out in (folds == fold for fold in range(folds.max() + 1)):
        slopes, biases = fit(features[~out], classes[~out])
        scores[out] = features[out] @ slopes + biases
    return scores


def _likelihood(logits: np.ndarray, classes: np.ndarray) -> float:
    return float(log_softmax(logits, 1)[np.arange(len(classes)), classes].sum())
