"""Images whose objects have boxes and labels: Pascal VOC and YOLO."""

import io
import os
import re
from abc import abstractmethod
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple
from xml.etree import ElementTree

from PIL import Image
from pydantic import Field

from mmicl.config import YAML_SUFFIXES, read_yaml
from mmicl.errors import UserError, first_line, shorten
from mmicl.io.images import FORMATS
from mmicl.io.sources import FloatBox, ImageSource
from mmicl.io.text import one_form
from mmicl.layouts.base import Rows
from mmicl.layouts.class_folders import Files, is_image, walk
from mmicl.layouts.labelling import MayBeClasses
from mmicl.layouts.rows import BadRow, LeftOut, Row, convert
from mmicl.layouts.split_lists import SplitLists, list_split
from mmicl.layouts.splits import most_held_out

_YOLO_LINE = re.compile(r"[0-9]+(\.0+)?([ \t]+[0-9.eE+-]++){4,}+[ \t\r]*(\n|$)")
_YOLO_NAMES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels", "labels.txt")
_MASK_FOLDERS = re.compile(r"segmentation.*|masks?|labels?|annotations?", re.IGNORECASE)
_TURNED = (5, 6, 7, 8)
"""The EXIF orientations that swap an image's sides."""


class Object(NamedTuple):
    label: str
    box: FloatBox
    left_out: str = ""
    """Why it is not used."""


def upright_size(image: ImageSource) -> tuple[int, int]:
    """An image's width and height as it is shown, from its header."""
    try:
        with Image.open(image.path or io.BytesIO(image.data or b""), formats=FORMATS) as opened:
            turned = Image.Image.getexif(opened).get(0x0112) in _TURNED
            return opened.size[::-1] if turned else opened.size
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"the image {image.path} cannot be read: {first_line(error)}") from None


class Boxes(MayBeClasses):
    """A row for each object: its image and its crop, or, as classes, its crop alone."""

    tells_unread: ClassVar[bool] = True
    min_side: float = Field(2, ge=1)
    """Objects with a shorter side, in pixels, are left out."""

    @abstractmethod
    def annotations(self) -> Iterator[tuple[str, Any]]:
        """The place and record of each image's annotation."""

    @abstractmethod
    def objects(self, record: Any) -> tuple[Path, str | None, list[Object]]:
        """A record's image, the split that a list gives it, and its objects."""

    def read(self) -> Rows:
        for annotation in self.annotations():
            left_out: list[BadRow] = []
            yield from convert([annotation], partial(self._rows, left_out))
            yield from left_out

    def _rows(self, left_out: list[BadRow], where: str, record: Any) -> Iterator[Row]:
        path, listed, objects = self.objects(record)
        if not objects:
            raise LeftOut("it has no objects")
        scene = ImageSource(str(path))
        name = one_form(Path(os.path.relpath(path, self.image_folder)).as_posix())
        split = most_held_out([listed, self.split_of_images([scene]), listed or self.named_split])
        # Roboflow saves altered copies of one photograph as NAME.rf.HASH.jpg.
        group = path.name.partition(".rf.")[0] if ".rf." in path.name else name
        for number, (label, box, reason) in enumerate(objects, 1):
            if min(box[2] - box[0], box[3] - box[1]) < self.min_side:
                reason = f"it is smaller than {self.min_side:g} pixels"
            if reason:
                left_out.append(BadRow(f"{where}, object {number}", reason, fault=False))
                continue
            task = "classification" if self.classes else "region"
            images = (scene.crop(box),) if self.classes else (scene, scene.crop(box))
            place, key = f"{where}, object {number}", f"{name}#{number}"
            yield Row(place, key, task, images, (one_form(label),), group=group, split=split)


def is_voc(path: Path) -> bool:
    with path.open("rb") as stream:
        return bool(re.search(rb"<annotation[\s>]", stream.read(4096).replace(b"\0", b"")))


def _paths(files: Files, suffix: str) -> list[Path]:
    return [
        f / name for f, names in files.items() for name in names if name.lower().endswith(suffix)
    ]


class Voc(Boxes):
    """Pascal VOC: `Annotations/`, `JPEGImages/` and `ImageSets/Main/`, or XML beside each image."""

    def annotations(self) -> Iterator[tuple[str, Any]]:
        files = walk(self.folder)
        paths = self.files() if Path(self.path).is_file() else _paths(files, ".xml")
        if not (paths := list(filter(is_voc, paths))):
            raise UserError(f"{self.path} has no XML files in the form of Pascal VOC.")
        by_stem: dict[str, list[Path]] = {}
        for folder, names in (walk(self.image_folder) if self.images else files).items():
            for name in filter(is_image, () if _MASK_FOLDERS.fullmatch(folder.name) else names):
                by_stem.setdefault(one_form(name.rpartition(".")[0]), []).append(folder / name)
        by_place = {(p.parent, stem): p for stem, images in by_stem.items() for p in images}
        texts = [path for path in _paths(files, ".txt") if list_split(path.name)]
        main = [path for path in texts if path.parent.name == "Main"]
        lists = SplitLists(self.text).add_all(main or texts)
        return ((str(path), (path, by_stem, by_place, lists)) for path in paths)

    def objects(self, record: Any) -> tuple[Path, str | None, list[Object]]:
        path, by_stem, by_place, lists = record
        root = self._parse(path)
        image = _image_of(path, root.findtext("filename") or "", by_stem, by_place)
        listed = lists.of(path.with_suffix("")) or lists.of(image)
        if lists.lists_training and not listed:
            raise LeftOut("it is in no split's list")
        scale = _scale(root, upright_size(ImageSource(str(image))))
        return image, listed, [_voc_object(each, scale) for each in root.findall("object")]

    def _parse(self, path: Path) -> ElementTree.Element:
        with path.open("rb") as stream:
            declared = re.match(rb"""<\?xml[^>]*encoding=["']([\w-]+)""", stream.read(200))
        stated = declared[1].decode() if declared and b"utf" not in declared[1].lower() else None
        if "<!ENTITY" in (text := self.text(path, stated)):
            raise UserError("it declares XML entities, which are not read")
        try:
            return ElementTree.fromstring(text.strip())
        except ElementTree.ParseError as error:
            raise UserError(f"it is not valid XML: {error}") from None


def _image_of(
    path: Path, written: str, by_stem: dict[str, list[Path]], by_place: dict[Any, Path]
) -> Path:
    """The image of the file's own name, or else the one that it names, which is often stale."""
    for stem in map(one_form, (path.stem, Path(written.strip().replace("\\", "/")).stem)):
        above = path.parent.parent
        for folder in (path.parent, above / "JPEGImages", above / "images"):
            if (folder, stem) in by_place:
                return by_place[folder, stem]
        candidates = by_stem.get(stem, [])
        if len(candidates) > 1:  # As in Annotations/train and Images/train.
            candidates = [p for p in candidates if p.parent.name == path.parent.name] or candidates
        if len(candidates) > 1:
            raise UserError(f"its image could be {candidates[0]} or {candidates[1]}. Set images=…")
        if candidates:
            return candidates[0]
    raise UserError(f"its image {shorten(written or path.stem)} is missing. Set images=FOLDER")


def _number(element: ElementTree.Element, name: str) -> float:
    try:
        return float(element.findtext(name) or "")
    except ValueError:
        raise UserError(f"its {name} is {shorten(element.findtext(name))}, not a number") from None


def _scale(root: ElementTree.Element, size: tuple[int, int]) -> float:
    """What fits the boxes to an image that was resized after they were drawn."""
    if not all((root.findtext(f"size/{side}") or "").strip("0 ") for side in ("width", "height")):
        return 1
    width, height = _number(root, "size/width"), _number(root, "size/height")
    scale = size[0] / (width or size[0])
    if abs(height * scale - size[1]) > 1 + scale:
        raise UserError(
            f"its boxes are for an image of {width:g} by {height:g} pixels, and its image has "
            f"{size[0]} by {size[1]}"
        )
    return scale


def _voc_object(element: ElementTree.Element, scale: float) -> Object:
    corners = ("xmin", "ymin", "xmax", "ymax")
    left, top, right, bottom = (_number(element, f"bndbox/{name}") * scale for name in corners)
    is_difficult = (element.findtext("difficult") or "").strip() == "1"
    label = (element.findtext("name") or "").strip()
    box = min(left, right), min(top, bottom), max(left, right), max(top, bottom)
    return Object(label, box, "it is marked as difficult" if is_difficult else "")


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
        lists = SplitLists(self.text).add_all(root / name for name in files[root])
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
            self.text(path)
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
            return {str(n): name.strip() for n, name in enumerate(self.text(path).splitlines())}
        return None

    def objects(self, record: Any) -> tuple[Path, str | None, list[Object]]:
        image, text, listed, names, has_points = record
        lines = [line.split() for line in self.text(text).splitlines()] if text else []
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
