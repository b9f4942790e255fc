"""What an input says of an output, as read by a probe that was fitted on other groups."""

import numpy as np

FOLDS = 10
LANDMARKS = 512
PENALTY = 3.0
"""In units of the features' variance."""


def standardised(values: np.ndarray) -> np.ndarray:
    """Every dimension at one scale. In hidden states, a few would otherwise outweigh the rest."""
    centred, spread = values - values.mean(0), values.std(0)
    varies = spread > 1e-6 * np.abs(values).max(0)  # Rounding alone is no variation.
    return np.asarray(np.divide(centred, spread, out=np.zeros_like(centred), where=varies))


class Probe:
    """Kernel ridge regression from one input to any labels, cross-validated over `folds`."""

    def __init__(self, values: np.ndarray, folds: np.ndarray, seed: int) -> None:
        from sklearn.kernel_approximation import Nystroem

        values = standardised(values)
        gamma = 1 / (2 * max(values.var(0).sum(), 1))  # Over the mean squared distance.
        kernel = Nystroem(gamma=gamma, n_components=min(LANDMARKS, len(values)), random_state=seed)
        features = kernel.fit_transform(values)
        features -= features.mean(0)
        penalty = PENALTY * features.var(0).sum() + 1e-9
        whole = features.T @ features + penalty * np.eye(features.shape[1])
        self._features, self._folds = features, []
        for fold in np.unique(folds):
            own = features[rows := np.flatnonzero(folds == fold)]
            self._folds.append((rows, np.linalg.solve(whole - own.T @ own, own.T).T))

    def guess(self, labels: np.ndarray, size: int) -> np.ndarray:
        """For each row of `labels`, the label whose chance each sample's input raises the most."""
        targets = np.eye(size)[labels.T]
        targets = (targets - targets.mean(0)).reshape(labels.shape[1], -1)
        sums, guesses = self._features.T @ targets, np.empty_like(labels)
        for rows, weights in self._folds:
            scores = weights @ (sums - self._features[rows].T @ targets[rows])
            guesses[:, rows] = scores.reshape(len(rows), -1, size).argmax(2).T
        return guesses
