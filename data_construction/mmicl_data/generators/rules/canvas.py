"""Large, clear drawings on a plain ground, which stay legible at half their size."""

import math
import random

from PIL import Image, ImageDraw, ImageFont

from mmicl.io.images.decoding import encode_image
from mmicl_data.generators.drawing import COLOURS, Point, outline

SIZE = 512
_SIDE = 2 * SIZE  # Drawn at twice the size, for smooth edges.
_INKS = COLOURS | {"black": (25, 25, 25), "grey": (125, 125, 125), "white": (240, 240, 240)}
_STRIPE = _SIDE // 32


class Canvas:
    """One image. Places and lengths are shares of its side. The seed varies shades and places."""

    def __init__(self, seed: int) -> None:
        self.rng = random.Random(seed)
        self._image = Image.new("RGB", (_SIDE, _SIDE), self._shade("white"))
        self._pen = ImageDraw.Draw(self._image)

    def _shade(self, colour: str) -> tuple[int, ...]:
        return tuple(value + self.rng.randint(-10, 10) for value in _INKS[colour])

    def near(self, point: Point, reach: float) -> Point:
        """A random place, at most `reach` from the point along each axis."""
        x, y = (value + self.rng.uniform(-reach, reach) for value in point)
        return x, y

    def tile(self, centre: Point, half: float, colour: str) -> None:
        """Fill a square that reaches `half` from its centre."""
        corners = [(value + way) * _SIDE for way in (-half, half) for value in centre]
        self._pen.rectangle(corners, fill=self._shade(colour))

    def figure(
        self, centre: Point, radius: float, shape: str, colour: str, *, striped: bool = False
    ) -> None:
        upright = -math.pi / (4 if shape == "square" else 2)
        angle, shade = upright + self.rng.uniform(-0.12, 0.12), self._shade(colour)
        points = outline(shape, _pixels(centre), radius * _SIDE, angle)
        self._pen.polygon(points, fill=shade)
        if striped:
            mask = Image.new("L", self._image.size)
            (pen := ImageDraw.Draw(mask)).polygon(points, fill=255)
            for top in range(0, _SIDE, _STRIPE * 3 // 2):
                pen.rectangle((0, top, _SIDE, top + _STRIPE), fill=0)
            self._image.paste("white", mask=mask)
            self._pen.line([*points, points[0]], fill=shade, width=_STRIPE // 3, joint="curve")

    def ring(self, centre: Point, radius: float) -> None:
        self._pen.circle(_pixels(centre), radius * _SIDE, outline=self._shade("black"), width=10)

    def line(self, start: Point, end: Point, width: float, colour: str) -> None:
        ends = [_pixels(start), _pixels(end)]
        self._pen.line(ends, fill=self._shade(colour), width=round(width * _SIDE))

    def text(self, centre: Point, height: float, text: str, colour: str) -> None:
        size = round(height * _SIDE)
        font, shade = ImageFont.load_default(size), self._shade(colour)
        self._pen.text(_pixels(centre), text, shade, font, anchor="mm", stroke_width=size // 50)

    def jpeg(self) -> bytes:
        return encode_image(self._image.reduce(_SIDE // SIZE), lossless=False)[0]


def _pixels(point: Point) -> Point:
    return point[0] * _SIDE, point[1] * _SIDE
