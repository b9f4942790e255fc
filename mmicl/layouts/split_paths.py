"""The split that a path names: a source's own, one of its files', or an image's."""

import os
from collections.abc import Iterable
from pathlib import Path

from mmicl.layouts.splits import file_split, folder_split, most_held_out, split_affix

# Above a source, these are as often someone's working folders.
_WORKING_FOLDERS = {"dev", "development", "eval", "evaluation", "tests"}
_HOLDS_FILES = {"images", "image", "img", "imgs", "annotations", "labels", "data"}


def _split_with_twin(folder: Path) -> str | None:
    """The held-out split of a folder that lies beside one for training, as `pets_train` is."""
    split, rest = split_affix(folder.name) or (folder_split(folder.name), "")
    if split in (None, "train"):
        return None
    try:
        names = os.listdir(folder.parent)  # noqa: PTH208
    except OSError:
        return None
    if rest:
        return split if ("train", rest) in map(split_affix, names) else None
    return split if "train" in map(folder_split, names) else None


def _ending_split(name: str) -> str | None:
    """Of `field_test`. A name that only starts so, such as `test_tubes`, needs a twin."""
    split, rest = split_affix(name) or (None, "")
    return split if name.startswith(rest) else None


def _plain_split(name: str) -> str | None:
    return None if name.lower() in _WORKING_FOLDERS else folder_split(name)


def source_split(given: str) -> str:
    """The split that a source's path names: by its own name, or by the folder that it lies in.

    A folder further up counts only if one for training lies beside it, as in `data/test/a/b.csv`.
    """
    path = Path(os.path.abspath(given))  # noqa: PTH100 - a link's own name counts
    if not os.path.exists(path):  # noqa: PTH110 - a URL, or a name on the hub
        return "train"
    if path.is_file():
        own = file_split(path.name)
    else:
        split, rest = split_affix(path.name) or (None, "")
        own = folder_split(path.name) or (split if rest.isalpha() else _ending_split(path.name))
    if own:
        return own
    is_near = path.is_file() or path.name.lower() in _HOLDS_FILES
    for folder in path.parents:
        if split := (is_near and _plain_split(folder.name)) or _split_with_twin(folder):
            return split
        is_near = is_near and folder.name.lower() in _HOLDS_FILES
    return "train"


def held_out_folders(folder: str, root: Path) -> list[tuple[str, str]]:
    """The name and split of each held-out folder on the way to images of the source at `root`.

    The folders that the source or the user works in are not on that way.
    """
    root, here = Path(os.path.abspath(root)), Path.cwd()  # noqa: PTH100
    path, held_out = Path(os.path.abspath(folder)), []  # noqa: PTH100
    for each in (path, *path.parents):
        if root.is_relative_to(each):
            break
        if each.is_relative_to(root) or here in each.parents:
            split = folder_split(each.name) or _ending_split(each.name)
        else:
            split = None if here.is_relative_to(each) else _plain_split(each.name)
        if (split := split or _split_with_twin(each)) and split != "train":
            held_out.append((each.name, split))
    return held_out


def shard_split(url: str) -> str:
    """The split that a shard's name says, or else its folder's. It need not be a local file."""
    folder, _, name = url.rpartition("/")
    return file_split(name) or _plain_split(folder.rpartition("/")[2]) or "train"


def split_in_path(parts: Iterable[str], default: str = "train") -> str:
    """The split of one of a source's several files, from its folders and its name."""
    *folders, name = parts
    named = [folder_split(f) or (split_affix(f) or (None,))[0] for f in folders]
    return most_held_out([*named, file_split(name)]) if any(named) else file_split(name) or default
