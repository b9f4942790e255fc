"""Writing a data set as the original MIC JSON Lines."""

import base64
import json
import re
from pathlib import Path

from mmicl.errors import UserError, note
from mmicl.files import Folder
from mmicl.media import stored_form
from mmicl.progress import track
from mmicl.prompt import SLOT_TEXT, Prompt, render
from mmicl.shards import Dataset

# The original has no way to say that these are only text.
_MARKERS = re.compile(rf"{SLOT_TEXT}|<image\d+>")


def export_mic(dataset: Dataset, out: Path, *, embed: bool = False, skip: bool = False) -> None:
    """One file for each split. Pictures go to `images/`, or with `embed` into the records."""
    folder = Folder(out)

    def picture(digest: str) -> str:
        data = dataset.image_bytes(digest)
        if embed:
            return base64.b64encode(data).decode("ascii")
        name = f"images/{digest[:2]}/{digest}.{stored_form(data, digest, check=False)[1]}"
        if not folder.exists(name):
            folder.write(name, data)
        return f"./{name}"

    with folder.claim("MIC export", {"data": dataset.manifest.fingerprint, "base64": embed}):
        for split in dataset.manifest.episodes:
            with folder.create(f"{split}.jsonl") as stream:
                for episode in track(dataset.episodes(split), split, dataset.count(split)):
                    prompt = render(episode)
                    if marker := _marker_in_text(prompt):
                        problem = (
                            f"MIC would read the {marker} in '{episode.query.id}' as an image."
                        )
                        if not skip:
                            raise UserError(f"{problem} Use --skip to leave such episodes out.")
                        note(f"{problem} Left out.")
                        continue
                    record = {
                        "input_text": prompt.text,
                        "input_image": [picture(digest) for digest in prompt.images],
                        "output_text": prompt.target,
                        "output_image": "",
                    }
                    stream.write(json.dumps(record, ensure_ascii=False).encode() + b"\n")


def _marker_in_text(prompt: Prompt) -> str | None:
    texts = (segment for segment in prompt.segments if isinstance(segment, str))
    return next((match[0] for text in texts if (match := _MARKERS.search(text))), None)
