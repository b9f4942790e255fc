"""Finding what each column of a table means."""

import re
import string
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import takewhile

from mmicl.io.errors import UserError
from mmicl.io.tables import column_key
from mmicl.layouts.split_fields import other_split_fields

# Each column, and the other names by which it is found.
COLUMNS = {
    "image": ("images",),
    "video": (),
    "question": ("questions",),
    "answer": ("answers", "caption", "true_label", "label"),
    "id": (),
    "options": ("choices",),
    "category": (),
    "group": (),
    "split": (),
    "demonstrations": (),
}
# What other tools call the two that every table needs. These count only where the above are absent.
IMAGE_NAMES = (
    *("jpg", "png", "webp", "file_name", "file_names", "filename", "image_path", "img_path"),
    *("filepath", "file_path", "image_file", "image_name", "img_name", "img", "file", "path"),
    *("image_id", "img_id", "imageid", "image_url", "url"),
)
LABEL_NAMES = ("labels", "class", "classes", "class_name", "classname", "target", "choice")
_QUESTION_NAMES = ("prompt", "query", "instruction", "problem", "question_text")
_NUMBERED = re.compile(r"image_?([0-9]{1,4})")
_UNUSED_BY_CLASSES = {"question", "options", "demonstrations", "video"}


@dataclass
class Meaning:
    """What a table's columns hold, each by its key."""

    named: dict[str, str]
    """By our name for it."""
    guessed: dict[str, str] = field(default_factory=dict)
    """Those of `named` that were found under another tool's name."""
    letters: list[str] = field(default_factory=list)
    """One for each option, if the answers bear that out."""
    one_hot: list[str] = field(default_factory=list)
    """One for each class, with 0 or 1."""
    may_be_splits: list[str] = field(default_factory=list)
    """Those that give a row's split, if their cell names one."""

    @property
    def has_images(self) -> bool:
        return any(name.startswith(("image", "video")) for name in self.named)


def find_column(name: str, keys: Collection[str], mapping: Mapping[str, str]) -> str | None:
    names = [column_key(mapping[name])] if name in mapping else [name, *COLUMNS[name]]
    return next((key for key in names if key in keys), None)


def find_meaning(
    keys: Collection[str],
    mapping: Mapping[str, str],
    *,
    labels: bool,
    classes: bool,
    unlabelled: bool = False,
    split_names_in: Collection[str] = (),
) -> Meaning:
    """`mapping` is the user's. With `labels`, the table is known to give images their labels.

    With `unlabelled` it may have none, so no column is taken for them just because it is left over.
    `split_names_in` are the columns that hold nothing but names of splits.
    """
    meaning = Meaning({name: key for name in COLUMNS if (key := find_column(name, keys, mapping))})
    named = meaning.named
    mapped = {name: column_key(key) for name, key in mapping.items()}
    own = {} if any(name.startswith("image") for name in mapped) else {k: k for k in keys}
    for name, key in (own | mapped).items():
        if match := _NUMBERED.fullmatch(name):
            named[f"image_{int(match[1])}"] = key

    def free() -> list[str]:
        used = {*named.values(), *meaning.may_be_splits}
        return [key for key in keys if key and key not in used]

    if "split" not in named:
        by_content = [key for key in free() if key in split_names_in and key not in LABEL_NAMES]
        meaning.may_be_splits = [*dict.fromkeys([*other_split_fields(free()), *by_content])]

    def guess(name: str, key: str | None) -> None:
        if key and name not in mapping:
            named[name] = meaning.guessed[name] = key

    if "question" not in named and ("answer" in named or unlabelled) and not classes:
        is_answered = "answer" in mapping or named.get("answer", "answer") in ("answer", "answers")
        prompts = [key for key in _QUESTION_NAMES if key in free()] if is_answered else []
        if len(prompts) > 1:
            raise UserError(
                f"its question could be {' or '.join(prompts)}. Set columns.question=NAME"
            )
        guess("question", next(iter(prompts), None))
    asks = "question" in named
    if not meaning.has_images:
        guess("image", next((key for key in IMAGE_NAMES if key in free()), None))
    if not meaning.has_images and not asks:
        guess("image", named.get("id"))
    if "answer" not in named and "answer" not in mapping and meaning.has_images and not asks:
        if boxes := [key for key in free() if key in ("xmin", "x_min", "bbox")]:
            raise UserError(
                f"its column '{boxes[0]}' holds boxes, so a label is not the whole image's. "
                "If it is, set columns.answer=NAME"
            )
        likely = [key for key in free() if key in (*LABEL_NAMES, "text")]
        if len(likely) > 1:
            raise UserError(f"its answer could be {' or '.join(likely)}. Set columns.answer=NAME")
        if unlabelled and not labels:
            guess("answer", next((key for key in likely if key != "text"), None))
        elif likely or ((labels or classes) and len(free()) == 1):
            guess("answer", (likely or free())[0])
        elif len(free()) > 1:
            meaning.one_hot = free()
        elif not free():
            guess("answer", named.pop("category", None))
    if classes:
        meaning.named = {name: key for name, key in named.items() if name not in _UNUSED_BY_CLASSES}
    elif "options" not in named:
        runs = (_lettered(prefix, free()) for prefix in ("", "option_", "choice_"))
        meaning.letters = next((run for run in runs if len(run) > 1), [])
    return meaning


def _lettered(prefix: str, keys: Collection[str]) -> list[str]:
    return list(takewhile(keys.__contains__, (prefix + a for a in string.ascii_lowercase)))
