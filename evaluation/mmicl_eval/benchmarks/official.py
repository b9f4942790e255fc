"""Which part of a data set is a benchmark's official split, and whether it has its known size."""

import re
from collections.abc import Mapping, Sequence

from mmicl.io.errors import note
from mmicl.layouts.hub.containers import DataSet
from mmicl.layouts.splits import Split

Sizes = Mapping[Split, Mapping[int, str]]
"""For each split, the numbers of questions of its published sets, each with that set's name."""


def parts_of(reader: DataSet, split: Split, patterns: Sequence[str]) -> list[str] | None:
    """The names of the parts that make up a split, or `None` for the reader's usual ones.

    The user's choice comes first, and then the first pattern that any name matches.
    """
    names = [part.name for part in reader.all_parts() if part.split in (split, None)]
    if chosen := [name for name in names if name in (reader.parts or ())]:
        return chosen
    for pattern in patterns:
        if chosen := [name for name in names if re.fullmatch(pattern, name)]:
            if others := ", ".join(name for name in names if name not in chosen):
                note(
                    f"{reader.path}: the {split} split is {', '.join(chosen)}, without {others}. "
                    "layout.parts=NAME asks another."
                )
            return chosen
    return None


def size_warning(sizes: Sizes, split: Split, size: int, where: object) -> str:
    """The warning for data whose size is that of no published set."""
    published = " or ".join(
        f"{count:,} ({name})"
        for known in ([sizes[split]] if split in sizes else sizes.values())
        for count, name in known.items()
    )
    return (
        f"Warning: the {split} split of {where} has {size:,} questions, where the published set "
        f"has {published}. Its scores cannot be compared with published ones."
    )
