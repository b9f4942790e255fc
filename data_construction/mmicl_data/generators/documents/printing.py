"""Printing a document, and wearing it as a scan is worn.

The fonts come with matplotlib and Pillow, and are laid out without the system's libraries, so
that no machine draws differently.
"""

import random
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from PIL import Image, ImageChops, ImageDraw, ImageFilter, ImageFont

from mmicl.io.images.decoding import encode_image
from mmicl_data.generators.documents.contents import Document, Line
from mmicl_data.generators.documents.vocabulary import invent

_LONG_SIDE = 1024
_SHORT_SIDES = {"slip": (370, 512), "page": (520, 700), "card": (420, 512)}
"""Slips and cards are at least twice as long as they are broad, and so take few tiles."""
_TYPE_SIZE = 24
_FONTS = (
    *[("DejaVuSansMono", "DejaVuSansMono-Bold")] * 3,
    *[("DejaVuSans", "DejaVuSans-Bold")] * 2,
    ("DejaVuSerif", "DejaVuSerif-Bold"),
    ("STIXGeneral", "STIXGeneralBol"),
    ("cmtt10", "DejaVuSansMono-Bold"),
    ("cmss10", "DejaVuSans-Bold"),
    (None, "DejaVuSans-Bold"),
)
"""Pairs of a plain and a bold font. `None` is Pillow's own."""
_NARROWEST = 0.55
"""How far print may be condensed."""
_TAB = 4 * _TYPE_SIZE
_GAP = _TYPE_SIZE // 2
_PAPER = 255


@cache
def _font(name: str | None, size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    import matplotlib

    if name is None:
        return ImageFont.load_default(size)
    path = Path(matplotlib.get_data_path(), "fonts", "ttf", f"{name}.ttf")
    return ImageFont.truetype(path, size, layout_engine=ImageFont.Layout.BASIC)


def scan(document: Document) -> bytes:
    """The document as a grey JPEG."""
    house, rng = random.Random(document.issuer.style + 1), random.Random(document.seed)
    printer, blocks = _Printer(house), document.blocks
    short = house.randint(*_SHORT_SIDES[document.shape])
    if document.shape == "card":
        middle = (len(blocks) + 1) // 2
        text = _side_by_side(printer.column(blocks[:middle]), printer.column(blocks[middle:]))
        page = _on_paper(text, (_LONG_SIDE, short), rng)
    else:
        page = _on_paper(printer.column(blocks), (short, _LONG_SIDE), rng)
    return encode_image(_worn(page, rng), lossless=False)[0]


class _Printer:
    """One issuer's type and spacing."""

    def __init__(self, house: random.Random) -> None:
        self._plain, self._bold = house.choice(_FONTS)
        self._leading = house.uniform(1.15, 1.45)
        self._dash = house.choice((0, 6, 12, 10_000))
        self._is_dotted = house.random() < 0.3

    def column(self, blocks: Sequence[Sequence[Line]]) -> Image.Image:
        """The blocks below each other, on just the paper that they need."""
        lines = [line for block in blocks for line in (Line(), *block)][1:]
        width = max(4 * _TAB, *(sum(self._widths(line)) for line in lines))
        heights = [round(_TYPE_SIZE * self._leading * line.scale) for line in lines]
        image = Image.new("L", (width, sum(heights)), _PAPER)
        pen, top = ImageDraw.Draw(image), 0
        pen.fontmode = "1" if self._is_dotted else "L"
        for line, height in zip(lines, heights, strict=True):
            self._print(pen, line, width, top + height // 2)
            top += height
        return image

    def _font_of(self, line: Line) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
        return _font(self._bold if line.bold else self._plain, round(_TYPE_SIZE * line.scale))

    def _widths(self, line: Line) -> list[int]:
        """The room that each cell takes, so that none prints over another."""
        needed = [int(self._font_of(line).getlength(cell)) + _GAP for cell in line.cells]
        return [*needed[:1], *(max(width, _TAB) for width in needed[1:])]

    def _print(self, pen: ImageDraw.ImageDraw, line: Line, width: int, middle: int) -> None:
        font = self._font_of(line)
        if not line.cells:
            for left in range(0, width, self._dash * 3 // 2) if self._dash else ():
                pen.line((left, middle, left + self._dash, middle), fill=0, width=2)
        elif line.centred:
            pen.text((width // 2, middle), line.cells[0], 0, font, anchor="mm")
        else:
            pen.text((0, middle), line.cells[0], 0, font, anchor="lm")
            right = width
            for cell, room in zip(line.cells[:0:-1], self._widths(line)[:0:-1], strict=True):
                pen.text((right, middle), cell, 0, font, anchor="rm")
                right -= room


def _side_by_side(left: Image.Image, right: Image.Image) -> Image.Image:
    start = left.width + _TAB // 2
    both = Image.new("L", (start + right.width, max(left.height, right.height)), _PAPER)
    both.paste(left)
    both.paste(right, (start, 0))
    return both


def _on_paper(text: Image.Image, size: tuple[int, int], rng: random.Random) -> Image.Image:
    """The print within margins, condensed as far as the paper needs, and perhaps a note by hand."""
    width, height = size
    across = width * rng.uniform(0.84, 0.93) / text.width
    down = min(height * rng.uniform(0.8, 0.9) / text.height, across / _NARROWEST)
    across = min(across, down * 1.15)
    text = text.resize(
        (round(text.width * across), round(text.height * down)), Image.Resampling.BOX
    )
    left = round((width - text.width) * rng.uniform(0.4, 0.6))
    top = round((height - text.height) * rng.uniform(0.35, 0.75))
    page = Image.new("L", size, _PAPER)
    page.paste(text, (left, top))
    if top > 2 * _TYPE_SIZE and rng.random() < 0.4:
        hand = _font(rng.choice(("cmti10", "STIXGeneralItalic")), rng.randint(22, 34))
        place = rng.randint(10, width // 2), rng.randint(4, top - 2 * _TYPE_SIZE + 4)
        ImageDraw.Draw(page).text(place, invent("scribble", rng), rng.randint(0, 90), hand)
    return page


def _worn(page: Image.Image, rng: random.Random) -> Image.Image:
    """Faded in patches, specked, askew, shaded and blurred, but never past reading."""
    page = ImageChops.screen(page, _noise(page.size, 90, rng.choice((0, 40, 80, 120)), rng))
    page = ImageChops.screen(page, _noise(page.size, 2, rng.choice((0, 0, 50, 90)), rng))
    pen = ImageDraw.Draw(page)
    for _ in range(rng.choice((0, 5, 30))):
        place = rng.randrange(page.width), rng.randrange(page.height)
        pen.circle(place, rng.choice((0.5, 0.5, 1)), fill=rng.randint(60, 200))
    ground = rng.choice((_PAPER, _PAPER, _PAPER, 200, 30))
    page = page.rotate(rng.uniform(-1, 1), Image.Resampling.BICUBIC, fillcolor=ground)
    shade = _noise(page.size, 200, rng.choice((0, 0, 15, 40)), rng)
    page = ImageChops.subtract(page, shade)
    return page.filter(ImageFilter.GaussianBlur(rng.choice((0, 0, 0.4, 0.6))))


def _noise(size: tuple[int, int], grain: int, most: int, rng: random.Random) -> Image.Image:
    """Shades from 0 to `most`, which change over about `grain` pixels."""
    across, down = (side // grain + 2 for side in size)
    coarse = Image.frombytes("L", (across, down), rng.randbytes(across * down))
    return coarse.point(lambda shade: shade * most // 255).resize(size, Image.Resampling.BILINEAR)
