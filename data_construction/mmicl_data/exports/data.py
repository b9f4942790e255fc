"""One export of a data set, in any of the formats."""

from pathlib import Path
from typing import Any, Literal

from mmicl.io.errors import UserError, note
from mmicl.outputs.owning import OutputFolder
from mmicl.shards.reader import Dataset
from mmicl_data.exports.chats import write_messages, write_sharegpt
from mmicl_data.exports.mic import export_mic
from mmicl_data.exports.shards import write_shards

KIND = "data export"
SHARD_MEGABYTES = 256.0
DataFormat = Literal["messages", "sharegpt", "webdataset", "mic"]


def export_data(
    dataset: Dataset,
    out: str | Path,
    form: DataFormat,
    *,
    skip: bool = False,
    base64: bool = False,
    shard_megabytes: float | None = None,
) -> dict[str, int]:
    """Write a data set for another trainer. Returns each split's number of episodes."""
    if skip and form not in ("sharegpt", "mic"):
        raise UserError(
            f"--skip goes with --format sharegpt or mic: {form} can hold every episode."
        )
    if base64 and form != "mic":
        raise UserError("--base64 goes with --format mic.")
    if shard_megabytes is not None and form != "webdataset":
        raise UserError("--shard-megabytes goes with --format webdataset.")
    if shard_megabytes is not None and not 0 < shard_megabytes <= 1e6:
        raise UserError("--shard-megabytes must be above 0, and at most 1,000,000.")
    if form == "mic":
        counts = export_mic(dataset, out, embed=base64, skip=skip)
    else:
        counts = _export(dataset, OutputFolder(out), form, skip, shard_megabytes or SHARD_MEGABYTES)
    listed = ", ".join(f"{count:,} {split}" for split, count in counts.items())
    note(f"{OutputFolder(out)}: {listed} episodes, as {form}.")
    return counts


def _export(
    dataset: Dataset, folder: OutputFolder, form: DataFormat, skip: bool, shard_megabytes: float
) -> dict[str, int]:
    identity: dict[str, Any] = {"data": dataset.manifest.fingerprint, "format": form}
    if shard_megabytes != SHARD_MEGABYTES:
        identity["shard_megabytes"] = shard_megabytes
    with folder.claim(KIND, identity):
        if form == "webdataset":
            return write_shards(dataset, folder, shard_megabytes)
        if form == "sharegpt":
            return write_sharegpt(dataset, folder, skip=skip)
        return write_messages(dataset, folder)
