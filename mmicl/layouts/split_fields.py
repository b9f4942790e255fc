"""The split that a record's fields name."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from mmicl.io.text import text_of
from mmicl.layouts.splits import folder_split, most_held_out, split_name

_SPLIT_FIELD = re.compile(
    r"(\w+_)?(split|set|subset|dataset|partition|fold|phase|stage|usage|mode)(_(name|type))?"
    r"|train_(or_)?test"
)
# Fields that hold a flag, with the splits that they mean when it is off and when it is on.
_FLAGS = {
    **dict.fromkeys(("test", "is_test", "is_holdout", "holdout", "held_out"), ("train", "test")),
    **dict.fromkeys(("is_val", "is_valid", "is_validation"), ("train", "validation")),
    **dict.fromkeys(("is_train", "is_training", "is_training_img"), ("test", "train")),
}
_IS_SET = {"0": False, "false": False, "no": False, "1": True, "true": True, "yes": True}


def split_in_record(record: Mapping[str, Any], key: str | None) -> str | None:
    """The split that a record's field gives. An empty one gives none."""
    written = text_of(record.get(key)) if key else ""
    return split_name(written) if written else None


def other_split_fields(keys: Iterable[str]) -> list[str]:
    """The fields that may give a record's split under another name, such as `subset`."""
    return [key for key in keys if _SPLIT_FIELD.fullmatch(key.lower()) or key.lower() in _FLAGS]


def names_split(value: Any) -> bool:
    return isinstance(value, str) and len(value) < 32 and folder_split(value) is not None


def split_in_other_fields(record: Mapping[str, Any], keys: Iterable[str]) -> str | None:
    """As `split_in_record`. A value that names no split is something else, and stays unread."""
    splits = []
    for key in keys:
        value = dict.get(record, key)  # type: ignore[call-overload]
        text = "" if isinstance(value, dict | list | bytes) else text_of(value).lower()
        if key.lower() not in _FLAGS:
            split = folder_split(text) if text else None
        else:
            split = _FLAGS[key.lower()][_IS_SET[text]] if text in _IS_SET else None
        if split and record[key] is not None:
            splits.append(split)
    return most_held_out(splits) if splits else None
