"""Building: from raw data to episodes in shards."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmicl.io.files import Folder
from mmicl_data.build import build as build_shards
from mmicl_data.inputs import load_data_config
from mmicl_workflows.arguments import PathLike, as_text, gather, workflow
from mmicl_workflows.results import Build


@workflow
def build(
    source: PathLike, out: PathLike, *, overrides: Sequence[str] = (), **settings: Any
) -> Build:
    """Turn raw data into episodes in webdataset shards, as `mmicl build` does."""
    folder = Folder(url := as_text("out", out, "a path or an fsspec URL"))
    build_shards(load_data_config(as_text("source", source), gather(overrides, settings)), url)
    return Build(Path(url) if folder.is_local and "://" not in url else folder.url)
