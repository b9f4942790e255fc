"""Finding a file by its path as people write it, perhaps on another system."""

import os
from functools import lru_cache
from pathlib import Path
from urllib.parse import unquote

from mmicl.io.errors import UserError, shorten
from mmicl.io.images.decoding import IMAGE_SUFFIXES
from mmicl.io.text import one_form


def find_file(folder: str, written: str) -> str:
    """Where a written path leads, or would lead if the file were there.

    Backslashes and letter case are read as Windows reads them, Unicode forms of a name are one
    name, and an image's suffix may be left off.
    """
    if "://" in written:
        if not written.startswith("file://"):
            raise UserError(
                f"{shorten(written)} is a URL, and is not fetched. Download the images first, or, "
                "for a table or chats, set download=true"
            )
        written = unquote(written.removeprefix("file://"))
    path = os.path.join(folder, written)  # noqa: PTH118 - pathlib is several times slower here
    if os.path.exists(path):  # noqa: PTH110
        return path
    parts = Path(written.replace("\\", "/")).parts
    # A path from another machine, such as C:\Users\x\set\img\1.jpg, ends in the part that moved.
    foreign = written[1:3] in (":\\", ":/") or written.startswith("\\\\")
    for start in range(1, len(parts)) if foreign else [0]:
        candidate = Path(folder)
        for part in parts[start:]:
            candidate /= _entry(candidate, part)
        if os.path.exists(candidate):  # noqa: PTH110 - Path.exists raises for a name that is too long
            return str(candidate)
    return path


def _entry(folder: Path, written: str) -> str:
    """The one name in a folder that is the written one, or else the written one."""
    try:
        names, stems = _list_folder(folder, folder.stat().st_mtime_ns)
    except (OSError, ValueError):
        return written
    key = one_form(written).lower()
    matches = names.get(key) or stems.get(key, [])
    matches = [n for n in matches if one_form(n).startswith(one_form(written))] or matches
    if len(matches) > 1 and key not in names:
        raise UserError(f"{shorten(written)} could be {' or '.join(matches)}. Add its suffix")
    return matches[0] if len(matches) == 1 else written


@lru_cache(maxsize=1 << 16)
def _list_folder(folder: Path, _modified: int) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    """A folder's names by their lower case, and its images' names by that without the suffix."""
    names: dict[str, list[str]] = {}
    stems: dict[str, list[str]] = {}
    for name in sorted(os.listdir(folder)):  # noqa: PTH208
        key = one_form(name).lower()
        names.setdefault(key, []).append(name)
        stem, dot, suffix = key.rpartition(".")
        if dot + suffix in IMAGE_SUFFIXES:
            stems.setdefault(stem, []).append(name)
    return names, stems
