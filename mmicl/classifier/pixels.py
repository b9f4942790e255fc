"""Colours and edges, which an encoder that was trained on recoloured crops tends to discard."""

import numpy as np
from PIL import Image

SIZE, LEVELS, CELLS, DIRECTIONS = 64, 8, 4, 9
WIDTHS = {"colour": LEVELS**3, "edges": CELLS**2 * DIRECTIONS}
_CENTRED = np.exp(-(((np.arange(SIZE) + 0.5) / SIZE - 0.5) ** 2) / (2 * 0.3**2))


def describe(image: Image.Image) -> np.ndarray:
    """The square roots of both histograms, one after the other."""
    pixels = np.asarray(image.resize((SIZE, SIZE), Image.Resampling.BICUBIC))
    return np.asarray(np.sqrt(np.r_[_colours(pixels), _edges(pixels.mean(2))]), np.float32)


def _colours(pixels: np.ndarray) -> np.ndarray:
    """A histogram in which the middle of the image counts most."""
    bins = (pixels // (256 // LEVELS)) @ LEVELS ** np.arange(3)
    return np.bincount(bins.ravel(), np.outer(_CENTRED, _CENTRED).ravel(), LEVELS**3)


def _edges(grey: np.ndarray) -> np.ndarray:
    """A histogram of the gradient's directions, in each cell of a grid."""
    down, across = np.gradient(grey)
    direction = np.arctan2(down, across) % np.pi / np.pi * DIRECTIONS
    gap = np.abs(direction[..., None] - np.arange(DIRECTIONS))
    votes = np.hypot(down, across)[..., None] * np.maximum(1 - np.minimum(gap, DIRECTIONS - gap), 0)
    cells = votes.reshape(CELLS, SIZE // CELLS, CELLS, SIZE // CELLS, DIRECTIONS)
    return np.asarray(cells.sum((1, 3))).ravel()
