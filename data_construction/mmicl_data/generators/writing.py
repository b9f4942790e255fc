"""The folder of tasks: tables to train on, and held-out sets in the benchmarks' own layouts."""

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from pydantic import Field

from mmicl.io.config import Section
from mmicl.io.errors import UserError
from mmicl.io.files import derive_seed, fingerprint, to_json_lines, write_bytes
from mmicl.io.images.decoding import encode_image, is_whole, load_image
from mmicl.layouts.folders.class_folders import ClassSplit, class_names, read_class_folders
from mmicl.outputs.owning import OutputFolder
from mmicl.shards.format import SPLITS
from mmicl_data.generators import photographs
from mmicl_data.generators.drawing import Figure, draw
from mmicl_data.generators.figures import Figures
from mmicl_data.generators.wording import Asking, Record

# An eighth of a training class's photographs go to validation, and another to the test.
_PARTS = 8
_FEWEST_CLASSES = 12
Classes = Mapping[str, Sequence[Path]]


class TasksConfig(Section):
    photographs: str = "caltech101"
    """Class folders of photographs, under the data folder: 12 classes of 8 images, or more."""
    characters: str | None = "omniglot"
    """More class folders, for made-up labels."""
    coco: str | None = "coco_mini"
    """COCO, or a part of it in its layout, for crops."""
    class_split: ClassSplit = ClassSplit()
    train: int = Field(2000, ge=20)
    """Training questions of each task."""
    held_out: int = Field(200, ge=4)
    """Validation questions of each task, and as many for the test."""
    seed: int = 0
    """The same seed generates the same files."""


def write_tasks(config: TasksConfig, data: Path, out: Path) -> None:
    """The data's own images are linked to, not copied."""
    classes = {"photographs": _read(data / config.photographs)}
    if config.characters:
        classes["characters"] = _read(data / config.characters)
    if config.coco and not (data / config.coco / "annotations").is_dir():
        raise UserError(f"{data / config.coco} has no annotations folder. coco=null leaves it out.")
    by_split = {split: _of_split(config, classes, split) for split in SPLITS}
    identity = config.model_dump() | {"data": fingerprint(classes)}
    with OutputFolder(out).claim("folder of tasks", identity):
        if config.coco:
            _link(out / "train" / "coco", data / config.coco)
        taught = by_split["train"]["photographs"]
        shown = by_split.pop("train") | {"photographs": _part(taught, range(2, _PARTS))}
        _Writer(config, out / "train", shown).write_training()
        for part, (split, own) in enumerate(by_split.items()):
            _Writer(config, out / split, own | {"known": _part(taught, [part])}).write_held_out()


def _read(folder: Path) -> Classes:
    classes = read_class_folders(folder.absolute())
    name, paths = min(classes.items(), key=lambda item: len(item[1]))
    if len(classes) < _FEWEST_CLASSES or len(paths) < _PARTS:
        raise UserError(
            f"{folder} has {len(classes)} classes, and '{name}' has {len(paths)} images. "
            f"The tasks need {_FEWEST_CLASSES} classes of {_PARTS} images."
        )
    return classes


def _of_split(config: TasksConfig, sets: Mapping[str, Classes], split: str) -> dict[str, Classes]:
    in_split: dict[str, Classes] = {}
    for title, classes in sets.items():
        splits = config.class_split.assign(classes)
        in_split[title] = {name: paths for name, paths in classes.items() if splits[name] == split}
        if len(in_split[title]) < 2:
            raise UserError(f"class_split leaves the {title} fewer than 2 {split} classes.")
    return in_split


def _part(classes: Classes, parts: Sequence[int]) -> Classes:
    return {
        name: [path for place, path in enumerate(paths) if place % _PARTS in parts]
        for name, paths in classes.items()
    }


def _link(link: Path, target: Path) -> None:
    if not link.is_symlink():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(target.absolute())


class _Writer:
    """One split's folder."""

    def __init__(self, config: TasksConfig, folder: Path, sets: Mapping[str, Classes]) -> None:
        self._folder, self._seed, self._split = folder, config.seed, folder.name
        self._count = config.train if self._split == "train" else config.held_out
        self._ask = Asking(self._split, random.Random(derive_seed(config.seed, self._split)))
        self._figures = Figures(self._ask, self._paint)
        self._sets = {title: self._link(title, classes) for title, classes in sets.items()}

    def _link(self, title: str, classes: Classes) -> photographs.Classes:
        names, linked = class_names(classes), {}
        for name, paths in classes.items():
            linked[names[name]] = [f"{title}/{name}/{n}{p.suffix}" for n, p in enumerate(paths)]
            for link, path in zip(linked[names[name]], paths, strict=True):
                _link(self._folder / link, path)
        return linked

    def write_training(self) -> None:
        figures, count = self._figures, self._count
        self._common(self._sets["photographs"], count // 6)
        pairs = [figures.pair() for _ in range(count // 16)]
        self._table("figure_captions", figures.captions())
        self._table("pair_captions", (row for pair in pairs for row in pair.captioned()))
        self._each("matrices", figures.matrix_row)
        self._table("pairs", (row for pair in pairs for row in figures.pair_rows(pair)))
        self._table("checks", (row for _ in range(count // 2) for row in figures.check_rows()))

    def write_held_out(self) -> None:
        self._common(self._sets["known"], self._count)
        self._each("which_unseen", lambda: photographs.which(self._ask, self._sets["photographs"]))
        self._official_layouts()

    def _common(self, named: photographs.Classes, rules: int) -> None:
        """`named` holds the classes whose names training teaches."""
        ask, figures, own = self._ask, self._figures, self._sets["photographs"]
        self._each("which_photograph", lambda: photographs.which(ask, named))
        self._each("which_figure", figures.which)
        self._each("same", lambda: photographs.same(ask, own))
        self._each("odd", lambda: photographs.odd(ask, own))
        self._each("frames", figures.frames)
        self._table("naming", photographs.naming(ask, own))
        self._table("rule", (row for number in range(rules) for row in figures.rule(str(number))))

    def _official_layouts(self) -> None:
        """Winoground's, IQ-50's and MME's. An item is several questions, so there are fewer."""
        pairs = []
        for number in range(self._count // 4):
            pair, matrix = self._figures.pair(), self._figures.matrix()
            pairs.append({"id": number, "collapsed_tag": pair.tag})
            for side, (image, caption) in enumerate(zip(pair.images, pair.captions, strict=True)):
                self._copy(image, f"pairs/images/{number}_{side}.png")
                pairs[-1] |= {f"image_{side}": f"{number}_{side}", f"caption_{side}": caption}
            names = [*(f"query-{n}" for n in "123"), *(f"answer-{letter}" for letter in "abcdef")]
            for name, image in zip(names, matrix.panels + matrix.candidates, strict=True):
                self._copy(image, f"matrices/exp-{number}/{name}.png")
            image, aspect, (true, false) = self._figures.check()
            self._copy(image, f"checks/{aspect}/{number}.png")
            lines = f"{true}\tYes\n{false}\tNo\n"
            write_bytes(
                self._folder / f"checks/{aspect}/{number}.txt", lines.encode(), durable=False
            )
        self._table("pairs/examples", pairs)

    def _each(self, name: str, make: Callable[[], Record]) -> None:
        self._table(name, (make() for _ in range(self._count)))

    def _table(self, name: str, rows: Iterable[Record]) -> None:
        OutputFolder(self._folder.parent).publish(
            f"{self._split}/{name}.jsonl", to_json_lines(rows)
        )

    def _paint(self, figures: Sequence[Figure], variant: int) -> str:
        seed = derive_seed(self._seed, self._split, figures, variant)
        name = f"figures/{'_'.join(f'{f.colour}-{f.shape}' for f in figures)}_{seed:x}.jpg"
        if not is_whole(self._folder / name):
            write_bytes(self._folder / name, draw(figures, seed), durable=False)
        return name

    def _copy(self, image: str, name: str) -> None:
        if not is_whole(self._folder / name):
            data = encode_image(load_image(self._folder / image), lossless=True)[0]
            write_bytes(self._folder / name, data, durable=False)
