"""Writing a data set for other trainers."""

from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from mmicl.api.arguments import (
    PathLike,
    as_choice,
    as_flag,
    as_location,
    as_number,
    as_text,
    workflow,
)
from mmicl.api.shared.results import Stored
from mmicl.shards.streaming import open_dataset
from mmicl_data.exports import data as exports


@dataclass(frozen=True)
class DataExport(Stored):
    path: Path | str
    """Its folder, or its URL."""
    episodes: dict[str, int]
    """How many were written of each split."""

    def __str__(self) -> str:
        return f"Exported {sum(self.episodes.values()):,} episodes to {self.path}."


@workflow
def export_data(
    data: PathLike,
    out: PathLike,
    *,
    format: exports.DataFormat,
    skip: bool = False,
    base64: bool = False,
    shard_megabytes: float | None = None,
) -> DataExport:
    """Write a data set's episodes for another trainer, as `mmicl export-data` does.

    `skip` leaves out what the format cannot express. `base64` puts `mic`'s images in its records.
    """
    url = as_text("out", out, "a path or URL")
    as_choice("format", format, get_args(exports.DataFormat))
    episodes = exports.export_data(
        open_dataset(as_text("data", data, "a path or URL")),
        url,
        format,
        skip=as_flag("skip", skip),
        base64=as_flag("base64", base64),
        shard_megabytes=as_number("shard_megabytes", shard_megabytes),
    )
    return DataExport(as_location(url), episodes)
