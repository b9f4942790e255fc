"""Checking what a run has saved, without loading torch."""

import hashlib
import json
import mmap
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from mmicl.io.errors import UserError
from mmicl.io.files import NewerFormatError
from mmicl.models.checkpoint import WEIGHTS, read_info

_TORCH_NAMES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16", "F64": "float64"}


def checkpoint_damage(checkpoint: Path) -> str | None:
    """Say how a checkpoint's record or weights are damaged, if they are."""
    path = checkpoint / WEIGHTS
    try:
        whole = read_info(checkpoint).fingerprint == _fingerprint(path)
    except NewerFormatError:
        raise
    except UserError as error:
        return str(error)
    except (OSError, SafetensorError) as error:
        return f"{path} is damaged: {error}"
    return None if whole else f"{path} was altered after it was saved."


def _fingerprint(path: Path) -> str:
    """What `tensor_fingerprint` gives for the tensors in a file."""
    digest = hashlib.sha256()
    with (
        safe_open(path, "numpy") as checked,  # It refuses a header that does not fit the file.
        path.open("rb") as stream,
        mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        start = 8 + int.from_bytes(data[:8], "little")
        header = json.loads(data[8:start])
        for name in sorted(checked.keys()):
            entry = header[name]
            first, last = entry["data_offsets"]
            dtype = _TORCH_NAMES.get(entry["dtype"])
            digest.update(f"{name} torch.{dtype} {entry['shape']}".encode())
            digest.update(data[start + first : start + last])
    return digest.hexdigest()[:32]


def read_log(path: Path) -> list[dict[str, Any]]:
    """The steps in a metrics log. Lines that are cut or garbled are left out."""
    steps = []
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        try:
            step = json.loads(line)
        except ValueError:
            continue
        if isinstance(step, dict) and isinstance(step.get("step"), int):
            steps.append(step)
    return steps
