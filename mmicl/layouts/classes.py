"""Any source of classes as labelled images: class folders, a table, or another tool's export."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmicl.layouts import Layout
from mmicl.layouts.source import Source


def class_source(path: str | Path, settings: Mapping[str, Any]) -> Layout:
    given = dict(settings)
    defaults = {"class_split": given.pop("class_split")} if "class_split" in given else {}
    return Source.resolve(path, given).classes(**defaults)


def as_written(path: str | Path, **settings: Any) -> Layout:
    return Source.resolve(path, settings).labelled()
