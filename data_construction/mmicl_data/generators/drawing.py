"""Images of simple figures on a varying, cluttered ground."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from PIL import Image, ImageDraw

from mmicl.io.images.decoding import encode_image

SIZE = 160
_CANVAS = 2 * SIZE
COLOURS = {
    "red": (215, 40, 40),
    "green": (35, 160, 60),
    "blue": (40, 80, 220),
    "yellow": (240, 205, 30),
    "purple": (150, 50, 190),
}
# The number of corners, and the radius of every second one.
SHAPES = {
    "circle": (48, 1.0),
    "triangle": (3, 1.0),
    "square": (4, 1.0),
    "star": (10, 0.45),
    "sun": (28, 0.65),
    "spark": (8, 0.35),
}
PATTERNS = ("plain", "striped", "dotted")
Point = tuple[float, float]


@dataclass(frozen=True)
class Figure:
    colour: str
    shape: str
    pattern: str = "plain"
    radii: tuple[float, float] = (0.32, 0.45)
    """The range of its radius, as a share of the image's side."""
    across: tuple[float, float] = (0, 1)
    """The part of the image's width that it stays in."""
    down: tuple[float, float] = (0, 1)


def draw(figures: Sequence[Figure], seed: int) -> bytes:
    """A JPEG. Each figure varies in place, size, angle and shade."""
    rng = random.Random(seed)
    scene = Image.new("RGB", (_CANVAS, _CANVAS), tuple(rng.randint(195, 245) for _ in range(3)))
    for _ in range(rng.randint(2, 6)):
        spot = rng.randrange(_CANVAS), rng.randrange(_CANVAS)
        ImageDraw.Draw(scene).circle(spot, rng.randint(3, 8), fill=(rng.randint(120, 190),) * 3)
    for figure in figures:
        _add(scene, figure, rng)
    return encode_image(scene.resize((SIZE, SIZE), Image.Resampling.LANCZOS), lossless=False)[0]


def outline(shape: str, centre: Point, radius: float, angle: float) -> list[Point]:
    """The corners of a shape. The first lies at `angle` from the centre."""
    (x, y), (corners, inner), points = centre, SHAPES[shape], []
    for corner in range(corners):
        reach, turn = radius * (inner if corner % 2 else 1), angle + 2 * math.pi * corner / corners
        points.append((x + reach * math.cos(turn), y + reach * math.sin(turn)))
    return points


def _add(scene: Image.Image, figure: Figure, rng: random.Random) -> None:
    radius, angle = rng.uniform(*figure.radii) * _CANVAS, rng.uniform(-0.4, 0.4) - math.pi / 2
    x, y = (
        rng.uniform(start * _CANVAS + radius, end * _CANVAS - radius)
        for start, end in (figure.across, figure.down)
    )
    points = outline(figure.shape, (x, y), radius, angle)
    mask = Image.new("L", scene.size)
    ImageDraw.Draw(mask).polygon(points, fill=255)
    shade = tuple(value + rng.randint(-15, 15) for value in COLOURS[figure.colour])
    scene.paste(_fill(figure.pattern, shade), mask=mask)
    ImageDraw.Draw(scene).polygon(points, outline=shade, width=5)


def _fill(pattern: str, shade: tuple[int, ...]) -> Image.Image:
    fill = Image.new("RGB", (_CANVAS, _CANVAS), shade)
    pen, steps = ImageDraw.Draw(fill), range(0, _CANVAS, 28)
    if pattern == "striped":
        for top in steps:
            pen.rectangle((0, top, _CANVAS, top + 10), fill="white")
    if pattern == "dotted":
        for spot in product(steps, steps):
            pen.circle(spot, 7, fill="white")
    return fill
