"""Building: from raw data to episodes in shards."""

from collections.abc import Sequence
from typing import Any

from mmicl.api.arguments import PathLike, as_location, as_text, gather, workflow
from mmicl.api.in_memory import Data, are_pairs, as_path
from mmicl.api.shared.results import Build
from mmicl_data.build.inputs import load_data_config
from mmicl_data.build.pipeline import build as build_shards


@workflow
def build(source: Data, out: PathLike, *, overrides: Sequence[str] = (), **settings: Any) -> Build:
    """Turn raw data into episodes in webdataset shards, as `mmicl build` does.

    `source` is a path, a config or preset, or data in memory. (image, label) pairs are classes.
    """
    url, values = as_text("out", out, "a path or URL"), gather(overrides, settings)
    location = as_location(url)
    with as_path("source", source, values) as path:
        defaults = {"classes": True} if are_pairs(source) else {}
        build_shards(load_data_config(path, defaults | values), url)
    return Build(location)
