"""How well a confidence matches the share of answers that are right."""

import numpy as np

BINS = 10


def calibration_error(confidences: np.ndarray, right: np.ndarray) -> float:
    """The expected calibration error, from 0 to 1, over bins of equal width."""
    bins = np.minimum((confidences * BINS).astype(int), BINS - 1)
    return float(np.abs(np.bincount(bins, confidences - right)).sum() / len(right))
