"""Questions on drawn figures. A split asks about its own combinations of colour and shape."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

from mmicl.episodes.fewshot import label_words
from mmicl_data.generators.drawing import COLOURS, SHAPES, Figure
from mmicl_data.generators.wording import Asking, Record

Kind = tuple[str, str]
"""A colour and a shape."""
Painter = Callable[[Sequence[Figure], int], str]
"""Gives the path of one of the drawings of some figures."""

# Images are few and used again and again, since encoding them costs more than a question.
VARIANTS = 3
CANDIDATES = 6
_STAGES = ((0.12, 0.15), (0.24, 0.28), (0.4, 0.45))
_SIZES = ("small", "medium", "big")
_HALVES, _HALF_RADII, _SMALL_RADII = ((0, 0.5), (0.5, 1)), (0.2, 0.24), (0.09, 0.11)
_HELD_OUT = {0: "test", 3: "validation"}
SPLIT_OF: dict[Kind, str] = {
    (colour, shape): _HELD_OUT.get((row + column) % len(SHAPES), "train")
    for (row, colour), (column, shape) in product(enumerate(COLOURS), enumerate(SHAPES))
}


@dataclass(frozen=True)
class Pair:
    """Two images, and two captions of the same words in another order."""

    images: list[str]
    captions: list[str]
    tag: str

    def captioned(self) -> Iterator[Record]:
        for image, caption in zip(self.images, self.captions, strict=True):
            yield {"image": image, "answer": caption}


@dataclass(frozen=True)
class Matrix:
    panels: list[str]
    candidates: list[str]
    """The right one first."""


class Figures:
    """Each question turns on a combination of its split. The others may be training's too."""

    def __init__(self, ask: Asking, paint: Painter) -> None:
        self._ask, self._rng, self._paint = ask, ask.rng, paint
        self._own = [kind for kind, split in SPLIT_OF.items() if split == ask.split]
        self._allowed = [kind for kind, split in SPLIT_OF.items() if split in (ask.split, "train")]

    def _drawn(self, kind: Kind, radii: tuple[float, float] = _STAGES[-1]) -> str:
        return self._paint([Figure(*kind, radii=radii)], self._rng.randrange(VARIANTS))

    def _grid(self, colours: int, shapes: int) -> list[list[Kind]]:
        """A row for each of some colours, of some shapes. The first cell is the split's own."""
        while True:
            colour, shape = self._rng.choice(self._own)
            rows = [colour, *self._rng.sample([c for c in COLOURS if c != colour], colours - 1)]
            columns = [shape, *self._rng.sample([s for s in SHAPES if s != shape], shapes - 1)]
            if all(kind in self._allowed for kind in product(rows, columns)):
                return [[(row, column) for column in columns] for row in rows]

    def captions(self) -> Iterator[Record]:
        """Stage II sees only what Stage I kept of an image, so these say all that tasks ask."""
        for kind, stage, variant in product(self._own, range(len(_STAGES)), range(2 * VARIANTS)):
            path = self._paint([Figure(*kind, radii=_STAGES[stage])], variant)
            yield {"image": path, "answer": " ".join((_SIZES[stage], *kind))}

    def which(self) -> Record:
        """Neither word alone finds the image."""
        first, second = self._grid(2, 2)
        right, *others = map(self._drawn, (*first, *second))
        return self._ask.pick(right, others, self._ask.words("which", thing=" ".join(first[0])))

    def frames(self) -> Record:
        kind, end = self._rng.choice(self._own), self._rng.choice(("first", "last"))
        frames = [self._drawn(kind, radii) for radii in _STAGES]
        right = frames.pop(0 if end == "first" else -1)
        return self._ask.pick(right, frames, self._ask.words("frames", end=end))

    def rule(self, name: str) -> Iterator[Record]:
        """Two made-up words follow the colour or the shape, and only the demonstrations say which.

        A query shares its colour with an example of one word, and its shape with one of the other.
        """
        by_colour = self._rng.random() < 0.5
        grid = self._grid(2, 3) if by_colour else [*map(list, zip(*self._grid(3, 2), strict=True))]
        words = self._rng.sample(label_words(self._ask.split), 2)
        question = self._ask.words("rule")
        options, split = self._rng.sample(words, 2), self._ask.split
        for side, place in product(range(2), range(3)):
            hidden = self._rng.choice([other for other in range(3) if other != place])
            shown = [(side, other) for other in range(3) if other != place]
            shown += [(1 - side, other) for other in range(3) if other != hidden]
            row = self._ask.row([self._drawn(grid[side][place])], question, words[side], options)
            yield row | {
                "id": f"{name}-{side}{place}",
                "demonstrations": [f"{name}-{s}{p}" for s, p in self._rng.sample(shown, 4)],
                "split": split if (side, place) == (0, 0) else "train",
            }

    def pair(self) -> Pair:
        (one, other), (crossed, two) = self._grid(2, 2)
        tag = self._rng.choice(("colour", "size", "place"))
        left, right = (
            Figure(*k, radii=_HALF_RADII, across=h)
            for k, h in zip((one, two), _HALVES, strict=True)
        )
        if tag == "colour":
            swapped = [replace(left, colour=two[0]), replace(right, colour=one[0])]
            scenes, form = [[left, right], swapped], "a {} and a {}"
            names = [[" ".join(one), " ".join(two)], [" ".join(crossed), " ".join(other)]]
        elif tag == "size":
            scenes = [
                [left, replace(right, radii=_SMALL_RADII)],
                [replace(left, radii=_SMALL_RADII), right],
            ]
            names, form = [[one[1], two[1]], [two[1], one[1]]], "a big {} and a small {}"
        else:
            scenes = [
                [replace(f, across=(0, 1), down=h) for f, h in zip(order, _HALVES, strict=True)]
                for order in ((left, right), (right, left))
            ]
            names, form = [[one[1], two[1]], [two[1], one[1]]], "a {} above a {}"
        return Pair([self._paint(s, 0) for s in scenes], [form.format(*n) for n in names], tag)

    def pair_rows(self, pair: Pair) -> Iterator[Record]:
        for image, caption in product(range(2), repeat=2):
            question = self._ask.words("pair", caption=pair.captions[caption])
            yield self._ask.yes_no([pair.images[image]], question, image == caption)

    def matrix(self) -> Matrix:
        """Rows keep a colour and columns a shape, or the reverse. Candidates are a full grid."""
        grid = self._grid(2, CANDIDATES // 2)
        beside, above = self._rng.sample([grid[0][1], grid[1][0]], 2)
        panels = [self._drawn(kind) for kind in (grid[1][1], above, beside)]
        return Matrix(panels, [self._drawn(kind) for row in grid for kind in row])

    def matrix_row(self) -> Record:
        matrix, holds = self.matrix(), self._rng.random() < 0.5
        last = matrix.candidates[0] if holds else self._rng.choice(matrix.candidates[1:])
        return self._ask.yes_no([*matrix.panels, last], self._ask.words("matrix"), holds)

    def check(self) -> tuple[str, str, list[str]]:
        """An image, what is asked about, and two questions: the first is answered with yes."""
        (kind, other_shape), (other_colour, _) = self._grid(2, 2)
        aspect = self._rng.choice(("colour", "shape"))
        values = (kind[0], other_colour[0]) if aspect == "colour" else (kind[1], other_shape[1])
        return self._drawn(kind), aspect, [self._ask.words(aspect, word=v) for v in values]

    def check_rows(self) -> Iterator[Record]:
        image, _, questions = self.check()
        for question, holds in zip(questions, (True, False), strict=True):
            yield self._ask.yes_no([image], question, holds)
