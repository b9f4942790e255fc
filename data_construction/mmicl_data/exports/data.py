"""One export of a data set, in any of the formats."""

from pathlib import Path
from typing import Any, Literal

from mmicl.io.errors import UserError, note
from mmicl.outputs.owning import OutputFolder
from mmicl.shards.reader import Dataset
from mmicl_data.exports.chats import write_messages, write_sharegpt
from mmicl_data.exports.shards import write_shards

KIND = "data export"
SHARD_MEGABYTES = 256.0
DataFormat = Literal["messages", "sharegpt", "webdataset"]


def export_data(
    dataset: Dataset,
    out: str | Path,
    form: DataFormat,
    *,
    skip: bool = False,
    shard_megabytes: float | None = None,
) -> dict[str, int]:
    """Write a data set for another trainer. Returns each split's number of episodes."""
    if skip and form != "sharegpt":
        raise UserError(f"--skip goes with --format sharegpt: {form} can hold every episode.")
    if shard_megabytes is not None and form != "webdataset":
        raise UserError("--shard-megabytes goes with --format webdataset.")
    if shard_megabytes is not None and not 0 < shard_megabytes <= 1e6:
        raise UserError("--shard-megabytes must be above 0, and at most 1,000,000.")
    folder, size = OutputFolder(out), shard_megabytes or SHARD_MEGABYTES
    identity: dict[str, Any] = {"data": dataset.manifest.fingerprint, "format": form}
    if size != SHARD_MEGABYTES:
        identity["shard_megabytes"] = size
    with folder.claim(KIND, identity):
        if form == "webdataset":
            counts = write_shards(dataset, folder, size)
        elif form == "sharegpt":
            counts = write_sharegpt(dataset, folder, skip=skip)
        else:
            counts = write_messages(dataset, folder)
    listed = ", ".join(f"{count:,} {split}" for split, count in counts.items())
    note(f"{folder}: {listed} episodes, as {form}.")
    return counts
