"""Writing a data set as the original MIC JSON Lines."""

import base64
import re
from pathlib import Path
from typing import Any

from mmicl.episodes.prompt import SLOT_TEXT, render
from mmicl.episodes.records import Episode
from mmicl.outputs.owning import OutputFolder
from mmicl.shards.reader import Dataset
from mmicl_data.exports.lines import ImageFiles, Inexpressible, write_splits

# The original has no way to say that these are only text.
_MARKERS = re.compile(rf"{SLOT_TEXT}|<image\d+>")


def export_mic(
    dataset: Dataset, out: str | Path, *, embed: bool = False, skip: bool = False
) -> dict[str, int]:
    """Write one file for each split. Images go to `images/`, or with `embed` into the records."""
    folder = OutputFolder(out)
    files = ImageFiles(dataset, folder)

    def image(digest: str) -> str:
        if embed:
            return base64.b64encode(dataset.image_bytes(digest)).decode("ascii")
        return f"./{files.path(digest)}"

    def record(episode: Episode) -> dict[str, Any]:
        prompt = render(episode)
        for segment in prompt.segments:
            if isinstance(segment, str) and (marker := _MARKERS.search(segment)):
                raise Inexpressible(f"MIC would read the {marker[0]} in its text as an image")
        return {
            "input_text": prompt.text,
            "input_image": [*map(image, prompt.images)],
            "output_text": prompt.target,
            "output_image": "",
        }

    with folder.claim("MIC export", {"data": dataset.manifest.fingerprint, "base64": embed}):
        return write_splits(dataset, folder, record, skip=skip)
