"""Images of more than 8 bits. All get one scale, so that a dark one stays darker than a bright."""

import math
import os

import numpy as np
from PIL import Image

from mmicl.io.errors import UserError

RANGE_VARIABLE = "MMICL_IMAGE_RANGE"
FEWEST_LEVELS = 16
"""An image that the scale would leave with fewer of the 256 levels is refused."""


def chosen_range() -> tuple[float, float] | None:
    """The values that the user wants as black and white. Workers and servers inherit them."""
    if not (given := os.environ.get(RANGE_VARIABLE)):
        return None
    try:
        black, white = map(float, given.split(":"))
    except ValueError:
        black = white = math.nan
    if not -math.inf < black < white < math.inf:
        raise UserError(f"{RANGE_VARIABLE} must be BLACK:WHITE, such as 0:4095, not '{given}'.")
    return black, white


def to_eight_bits(image: Image.Image, name: object) -> Image.Image:
    """Whole numbers run from 0 to 65,535 and fractions from 0 to 1, unless the user says else."""
    values = np.asarray(image, dtype=np.float32)
    chosen = chosen_range()
    black, white = chosen or (0.0, 1.0 if image.mode == "F" else 65535.0)
    levels = (np.nan_to_num(values, nan=black).clip(black, white) - black) * (255 / (white - black))
    rounded = levels.round()
    if not chosen and len(finite := values[np.isfinite(values)]):
        low, high = float(finite.min()), float(finite.max())
        clipped = max(black - low, high - white) > (white - black) / 255
        faint = 0 < (high - low) / (white - black) * 255 < FEWEST_LEVELS
        if clipped or (faint and not np.allclose(levels, rounded, rtol=0, atol=1e-3)):
            kind = "floating-point" if image.mode == "F" else "16-bit"
            harm = "clip it" if clipped else "leave it nearly blank"
            raise UserError(
                f"image {name} has values from {low:g} to {high:g}, so the {kind} range of "
                f"{black:g} to {white:g} would {harm}. "
                "Say what black and white are in all such images, with the environment variable "
                f"{RANGE_VARIABLE}={_likely_range(low, high)} or the like"
            )
    return Image.fromarray(rounded.astype(np.uint8))


def _likely_range(low: float, high: float) -> str:
    whites = (255, 4095) if low >= 0 and high > 1 else ()
    white = next((white for white in whites if high <= white), None)
    return f"0:{white}" if white else f"{low:g}:{high:g}"
