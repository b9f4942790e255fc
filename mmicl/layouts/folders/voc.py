"""Pascal VOC: an XML file of boxes for each image."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from mmicl.io.errors import UserError, shorten
from mmicl.io.images.sources import ImageSource
from mmicl.io.text import one_form
from mmicl.layouts.folders.boxes import Boxes, Object, upright_size
from mmicl.layouts.folders.class_folders import Files, is_image, walk
from mmicl.layouts.rows import LeftOut
from mmicl.layouts.split_lists import SplitLists, list_split

_MASK_FOLDERS = re.compile(r"segmentation.*|masks?|labels?|annotations?", re.IGNORECASE)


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
        lists = SplitLists(self.opener.text).add_all(main or texts)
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
        if "<!ENTITY" in (text := self.opener.text(path, stated)):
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
