"""Generated scenes in class folders, with a table of questions, for trying the whole flow."""

import random
from itertools import product
from pathlib import Path

from pydantic import Field

from mmicl.io.config import Section
from mmicl.io.files import derive_seed
from mmicl.io.images.decoding import is_whole
from mmicl.outputs.owning import OutputFolder
from mmicl_data.generators.drawing import COLOURS, PATTERNS, SHAPES, Figure, draw


class ScenesConfig(Section):
    classes: int = Field(80, ge=2, le=len(COLOURS) * len(SHAPES) * len(PATTERNS))
    """Each is one pattern, colour and shape."""
    pictures: int = Field(10, ge=1)
    """For each class."""
    seed: int = 0
    """The same seed generates the same files."""


def write_scenes(config: ScenesConfig, out: Path) -> None:
    kinds = list(product(PATTERNS, COLOURS, SHAPES))
    random.Random(0).shuffle(kinds)
    folder, lines = OutputFolder(out), ["image,question,answer,options,category"]
    with folder.claim("folder of scenes", config.model_dump()):
        for kind, number in product(kinds[: config.classes], range(config.pictures)):
            name = f"{'_'.join(kind)}/{number:04}.jpg"
            pattern, colour, shape = kind
            if not is_whole(out / name):
                figure = Figure(colour, shape, pattern)
                folder.write(name, draw([figure], derive_seed(config.seed, name)))
            lines += [
                f"{name},What colour is the shape?,{colour},{'|'.join(COLOURS)},colour",
                f"{name},Which shape is it?,{shape},{'|'.join(SHAPES)},shape",
            ]
        folder.publish("questions.csv", "\n".join([*lines, ""]).encode())
