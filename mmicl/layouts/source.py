"""What a user's file or folder is, decided once and in one way for every command."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmicl.io.config import merge, validate
from mmicl.io.errors import UserError
from mmicl.io.images.sources import ImageSource
from mmicl.layouts import BUILT_IN, Layout, find_layout
from mmicl.layouts.episode_shards import tar_kind
from mmicl.layouts.folders.class_folders import ClassFolders, FoldersAsNamed, find_images
from mmicl.layouts.foreign import ForeignLayout
from mmicl.layouts.recognition import DESCRIPTIONS, is_built, recognise
from mmicl.layouts.rows import Row

__all__ = ["Source", "is_built", "nest_reader_settings"]

_HOLD_IMAGES_INSIDE = ("datasets", "webdataset", "episodes")
_NO_CLASS_HELD_OUT = {"validation": 0, "test": 0}


@dataclass(frozen=True)
class Source:
    """A path, its layout, and the user's settings for reading it, such as `columns`."""

    path: str
    kind: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    other_kinds: tuple[str, ...] = ()
    """What else it could be, where its layout was recognised."""
    refusal: str = ""
    """Why only its images can be had, if it is a folder in a layout that is not read."""

    @classmethod
    def resolve(cls, path: str | Path, settings: Mapping[str, Any] | None = None) -> "Source":
        """`settings` are the reader's, and `kind`. One that is `None` counts as not given."""
        given = {key: value for key, value in (settings or {}).items() if value is not None}
        if kind := given.pop("kind", None):
            find_layout(str(kind))
            return cls(str(path), str(kind), given)
        if Path(path).exists():
            columns = given["columns"] if isinstance(given.get("columns"), dict) else {}
            try:
                kind, *others = recognise(Path(path), columns, given.get("encoding"))
            except ForeignLayout as refusal:
                if Path(path).is_file():
                    raise
                return cls(str(path), "class_folders", given, refusal=str(refusal))
            return cls(str(path), kind, given, tuple(others))
        if str(path).endswith(".tar"):  # A URL, or a pattern.
            return cls(str(path), tar_kind(str(path)), given)
        raise UserError(
            f"{path} does not exist. Give a folder or a table; for a data set on the hub, add "
            "kind=datasets."
        )

    def __str__(self) -> str:
        kinds = (self.kind, *self.other_kinds)
        first, *others = (f"{DESCRIPTIONS.get(kind, kind)} (kind={kind})" for kind in kinds)
        return f"{first}. It could also be {' or '.join(others)}" if others else first

    def takes(self, setting: str) -> bool:
        return setting in find_layout(self.kind).model_fields

    def reader(self, **defaults: Any) -> Layout:
        """The reader of its rows, as a build reads them. The user's settings beat `defaults`."""
        if self.refusal:
            raise UserError(self.refusal)
        values = {"path": self.path, **defaults, **self.settings}
        return validate(find_layout(self.kind), values, f"{self.path}, read as {self.kind}")

    def classes(self, **defaults: Any) -> Layout:
        """A reader whose rows are one image and its class, divided by `class_split`."""
        if self.takes("classes"):
            defaults["classes"] = True
        elif not find_layout(self.kind).has_classes:
            raise UserError(f"{self.path} is read as {self.kind}, which has no classes.")
        if not self.takes("class_split"):  # Its publisher has divided the classes.
            defaults.pop("class_split", None)
        return self.reader(**defaults)

    def labelled(self, **defaults: Any) -> Layout:
        """As `classes`, but in the source's own splits, and with labels as it spells them."""
        reader = self.classes(class_split=_NO_CLASS_HELD_OUT, **defaults)
        return FoldersAsNamed(**dict(reader)) if type(reader) is ClassFolders else reader

    def questions(self, **defaults: Any) -> Layout:
        """A reader of rows to ask, in the source's own splits. Test rows may lack answers."""
        read = self.labelled if self.kind == "class_folders" else self.reader
        return read(unanswered=True, **defaults)

    def images(self) -> Iterator[ImageSource]:
        """Every image. Of a whole folder of image files, also those that no annotation names."""
        is_whole = self.settings.keys().isdisjoint(("splits", "limit", "images", "parts"))
        if is_whole and Path(self.path).is_dir() and self.kind not in _HOLD_IMAGES_INSIDE:
            paths = find_images(Path(self.path))
            yield from (ImageSource(str(path)) for path in paths)
            if paths:
                return
        optional = {"unlabelled": True} if self.takes("unlabelled") else {}
        for row in self.reader(unanswered=True, **optional).rows():
            if isinstance(row, Row):
                yield from row.pictures
            elif row.fault:
                raise UserError(f"{row.where}: {row.reason.rstrip('.')}.")


def nest_reader_settings(values: Any, own: Collection[str]) -> Any:
    """Move the readers' settings that are not among a command's `own` under its `layout`.

    So `columns.answer=label` and `kind=…`, as a reader's messages advise them, work everywhere.
    """
    if not isinstance(values, dict) or not isinstance(values.get("layout", {}), dict):
        return values
    known = {"kind"}.union(*(BUILT_IN[kind].model_fields for kind in DESCRIPTIONS)) - {"path"}
    moved = {key: value for key, value in values.items() if key in known and key not in own}
    if not moved:
        return values
    kept = {key: value for key, value in values.items() if key not in moved}
    return kept | {"layout": merge(values.get("layout", {}), moved, once=True)}
