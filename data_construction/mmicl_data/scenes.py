"""Generated scenes in class folders, with a table of questions, for trying the whole flow."""

import math
import random
from itertools import product
from pathlib import Path

from PIL import Image, ImageDraw
from pydantic import Field

from mmicl.config import Section
from mmicl.files import Folder, derive_seed
from mmicl.media import encode_image

SIZE = 160
_CANVAS = 2 * SIZE
_COLOURS = {
    "red": (215, 40, 40),
    "green": (35, 160, 60),
    "blue": (40, 80, 220),
    "yellow": (240, 205, 30),
    "purple": (150, 50, 190),
}
# The number of corners, and the radius of every second one.
_SHAPES = {
    "circle": (48, 1.0),
    "triangle": (3, 1.0),
    "square": (4, 1.0),
    "star": (10, 0.45),
    "sun": (28, 0.65),
    "spark": (8, 0.35),
}
_PATTERNS = ("plain", "striped", "dotted")


class ScenesConfig(Section):
    classes: int = Field(80, ge=2, le=len(_COLOURS) * len(_SHAPES) * len(_PATTERNS))
    """Each is one pattern, colour and shape."""
    pictures: int = Field(10, ge=1)
    """For each class."""
    seed: int = 0


def write_scenes(config: ScenesConfig, out: Path) -> None:
    kinds = list(product(_PATTERNS, _COLOURS, _SHAPES))
    random.Random(0).shuffle(kinds)
    folder, lines = Folder(out), ["image,question,answer,options,category"]
    with folder.claim("folder of scenes", config.model_dump()):
        for kind, number in product(kinds[: config.classes], range(config.pictures)):
            name = f"{'_'.join(kind)}/{number:04}.jpg"
            if not folder.exists(name):
                scene = _draw(*kind, random.Random(derive_seed(config.seed, name)))
                folder.write(name, encode_image(scene, lossless=False)[0])
            _, colour, shape = kind
            lines += [
                f"{name},What colour is the shape?,{colour},{'|'.join(_COLOURS)},colour",
                f"{name},Which shape is it?,{shape},{'|'.join(_SHAPES)},shape",
            ]
        folder.write("questions.csv", "\n".join([*lines, ""]).encode())


def _draw(pattern: str, colour: str, shape: str, rng: random.Random) -> Image.Image:
    """The object varies in place, size, angle and shade, on a varying ground with clutter."""
    scene = Image.new("RGB", (_CANVAS, _CANVAS), tuple(rng.randint(195, 245) for _ in range(3)))
    for _ in range(rng.randint(2, 6)):
        spot = rng.randrange(_CANVAS), rng.randrange(_CANVAS)
        ImageDraw.Draw(scene).circle(spot, rng.randint(3, 8), fill=(rng.randint(120, 190),) * 3)
    radius, angle = rng.uniform(0.32, 0.45) * _CANVAS, rng.uniform(-0.4, 0.4) - math.pi / 2
    x, y = (rng.uniform(radius, _CANVAS - radius) for _ in range(2))
    corners, inner = _SHAPES[shape]
    points = []
    for corner in range(corners):
        reach, turn = radius * (inner if corner % 2 else 1), angle + 2 * math.pi * corner / corners
        points.append((x + reach * math.cos(turn), y + reach * math.sin(turn)))
    mask = Image.new("L", scene.size)
    ImageDraw.Draw(mask).polygon(points, fill=255)
    shade = tuple(value + rng.randint(-15, 15) for value in _COLOURS[colour])
    scene.paste(_fill(pattern, shade), mask=mask)
    ImageDraw.Draw(scene).polygon(points, outline=shade, width=5)
    return scene.resize((SIZE, SIZE), Image.Resampling.LANCZOS)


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
