"""The command that writes a data set for other trainers."""

from enum import StrEnum
from typing import Annotated

import typer


class DataFormat(StrEnum):
    messages = "messages"
    sharegpt = "sharegpt"
    webdataset = "webdataset"
    mic = "mic"


def export_data(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="A data set from mmicl build.")],
    form: Annotated[
        DataFormat,
        typer.Option("--format", help="For TRL, LLaMA-Factory, streaming, or the original MIC."),
    ],
    out: Annotated[str, typer.Option(help="A folder or an fsspec URL.")],
    skip: Annotated[
        bool, typer.Option("--skip", help="Leave out what the format cannot express.")
    ] = False,
    base64: Annotated[
        bool, typer.Option("--base64", help="For mic: put the images in the records.")
    ] = False,
    shard_megabytes: Annotated[
        float | None, typer.Option(help="For webdataset: a shard's size.  [default: 256]")
    ] = None,
) -> None:
    """Write a data set's episodes for other trainers."""
    from mmicl.shards import open_dataset
    from mmicl_data.exports.data import export_data

    export_data(
        open_dataset(folder),
        out,
        form.value,
        skip=skip,
        base64=base64,
        shard_megabytes=shard_megabytes,
    )
