"""YOLO: a text file of boxes for each image, in shares of its sides."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mmicl.io.config import YAML_SUFFIXES, read_yaml
from mmicl.io.errors import UserError, shorten
from mmicl.io.images.sources import FloatBox, ImageSource
from mmicl.layouts.folders.boxes import Boxes, Object, upright_size
from mmicl.layouts.folders.class_folders import Files, is_image, walk
from mmicl.layouts.split_lists import SplitLists
from mmicl.layouts.splits import most_held_out

_YOLO_LINE = re.compile(r"[0-9]+(\.0+)?([ \t]+[0-9.eE+-]++){4,}+[ \t\r]*(\n|$)")
_YOLO_NAMES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels", "labels.txt")


def is_yolo_text(text: str) -> bool:
    """Whether a text starts with a class's number and a box."""
    return bool(_YOLO_LINE.match(text.lstrip("\ufeff \r\n")))


def yolo_labels(files: Files, root: Path) -> dict[Path, Path | None]:
    """Each image, with the text file that lies beside it or at its place under `labels/`."""
    pairs: dict[Path, Path | None] = {}
    for folder, names in files.items():
        parts = folder.relative_to(root).parts
        mirrors = (
            root.joinpath(*parts[:n], "labels", *parts[n + 1 :])
            for n in range(len(parts))
            if parts[n].lower() in ("images", "jpegimages")
        )
        texts = {
            name[:-4]: place / name
            for place in (folder, *mirrors)
            for name in files.get(place, ())
            if name.lower().endswith(".txt")
        }
        pairs |= {folder / n: texts.get(n.rpartition(".")[0]) for n in names if is_image(n)}
    return pairs


def yolo_settings(path: Path) -> dict[str, Any]:
    """What a YAML file says of a YOLO data set. Empty if it is another kind of file."""
    try:
        values = read_yaml(path) if path.suffix.lower() in YAML_SUFFIXES else {}
    except (UserError, OSError):
        return {}
    return values if isinstance(values.get("names"), list | dict) else {}


class Yolo(Boxes):
    """`images/` and `labels/`, with names in `data.yaml` or `classes.txt`. A polygon is boxed."""

    def annotations(self) -> Iterator[tuple[str, Any]]:
        if self.images:
            raise UserError("images= has no effect on YOLO, whose images lie beside their labels.")
        root = self.folder
        files = walk(root)
        pairs = yolo_labels(files, root)
        if not any(pairs.values()):
            raise UserError(f"{root} has no image with a YOLO text file of the same name.")
        settings = self._settings(files)
        lists = SplitLists(self.opener.text).add_all(root / name for name in files[root])
        folders: dict[Path, str] = {}
        for key, split in (("val", "validation"), ("test", "test")):
            for place in self._places(settings, key) - self._places(settings, "train"):
                if place.is_file():
                    lists.add(place, split)
                folders[place] = split
        names, has_points = self._names(settings, files), "kpt_shape" in settings
        for image, text in pairs.items():
            split = most_held_out([lists.of(image), *map(folders.get, image.parents)])
            listed = None if split == "train" else split
            yield str(text or image), (image, text, listed, names, has_points)

    def _settings(self, files: Files) -> dict[str, Any]:
        paths = [self.folder / name for name in files[self.folder]]
        paths = [Path(self.path)] if Path(self.path).is_file() else paths
        described = {path: values for path in paths if (values := yolo_settings(path))}
        if len(described) > 1:
            raise UserError(f"{self.folder} has several YOLO files. Give one: {min(described)}")
        for path, values in described.items():
            self.opener.text(path)
            return values
        for path in (path for path in paths if path.name in ("data.yaml", "dataset.yaml")):
            read_yaml(path)  # It says what is wrong with the file.
        return {}

    def _places(self, settings: dict[str, Any], key: str) -> set[Path]:
        """A split's folders and lists. Their paths may start on another machine."""
        given, places = settings.get(key) or [], set()
        for written in given if isinstance(given, list) else [given]:
            parts = [part for part in re.split(r"[\\/]+", str(written)) if part.strip(".")]
            ends = (self.folder.joinpath(*parts[start:]) for start in range(len(parts)))
            places.update([path for path in ends if path.exists()][:1])
        return places

    def _names(self, settings: dict[str, Any], files: Files) -> dict[str, str] | None:
        """Each class's name by its number, if a file gives them."""
        if "names" in settings:
            names = settings["names"]
            pairs = names.items() if isinstance(names, dict) else enumerate(names)
            return {str(number): str(name) for number, name in pairs}
        for path in (f / name for f in files for name in _YOLO_NAMES if name in files[f]):
            return {
                str(n): name.strip() for n, name in enumerate(self.opener.text(path).splitlines())
            }
        return None

    def objects(self, record: Any) -> tuple[Path, str | None, list[Object]]:
        image, text, listed, names, has_points = record
        lines = [line.split() for line in self.opener.text(text).splitlines()] if text else []
        if not any(lines):
            return image, listed, []
        width, height = upright_size(ImageSource(str(image)))
        objects = []
        for number, *values in filter(None, lines):
            label = number.partition(".")[0]
            if names is not None and label not in names:
                raise UserError(f"its class {shorten(number)} is not among the {len(names)} names")
            left, top, right, bottom = _yolo_box(values, has_points)
            box = left * width, top * height, right * width, bottom * height
            objects.append(Object(names[label] if names else label, box))
        return image, listed, objects


def _yolo_box(cells: list[str], has_points: bool) -> FloatBox:
    """From a centre and a size, or from a polygon's corners, in shares of the image's sides."""
    values = [float(cell) for cell in (cells[:4] if has_points or len(cells) == 5 else cells)]
    if len(values) < 4 or len(values) % 2 or not all(-0.5 <= value <= 1.5 for value in values):
        raise UserError(f"{shorten(' '.join(cells))} is no box in shares of the image's sides")
    if len(values) > 4:
        xs, ys = values[::2], values[1::2]
        return min(xs), min(ys), max(xs), max(ys)
    x, y, width, height = values
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2
