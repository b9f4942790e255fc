"""The usual names of splits, and the division of classes into training, validation and test."""

import hashlib
import os
import re
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, model_validator

from mmicl.config import Section
from mmicl.errors import UserError, shorten
from mmicl.io.text import text_of

MIN_CLASSES_TO_HOLD_OUT = 4

Split = Literal["train", "validation", "test"]

_SPLITS = {
    "train": r"train(ing)?|restval",
    "validation": r"val(id|idate|idation)?|dev|testdev",
    "test": r"test(ing|[12ab])?",
}
# These name a split only where nothing else is meant: a whole folder, or a cell of a split column.
_RARER = {
    "train": r"train_?val|train[0-9]",
    "validation": r"eval(uation)?|validating|development",
    "test": r"tests|h[eo]ld_?out|test[0-9]|(public|private)_?test",
}
_FILLER = r"(?:(?:data)?(?:set)?|images?|imgs?|pics|photos|split|files|dir|seg|new|final)"
_WORD = re.compile(r"[A-Z]+(?![a-z])[0-9]*|[A-Z]?[^\W_A-Z]+")
_ALSO_IN_NAMES = {"holdout": "test", "heldout": "test", "eval": "validation"}
# Above a source, these are as often someone's working folders.
_WORKING_FOLDERS = {"dev", "development", "eval", "evaluation", "tests"}
_HOLDS_FILES = {"images", "image", "img", "imgs", "annotations", "labels", "data"}
_SPLIT_FIELD = re.compile(
    r"(\w+_)?(split|set|subset|dataset|partition|fold|phase|stage|usage|mode)(_(name|type))?"
    r"|train_(or_)?test"
)
# Fields that hold a flag, with the splits that they mean when it is off and when it is on.
_FLAGS = {
    **dict.fromkeys(("is_test", "is_holdout", "holdout", "held_out"), ("train", "test")),
    **dict.fromkeys(("is_val", "is_valid", "is_validation"), ("train", "validation")),
    **dict.fromkeys(("is_train", "is_training", "is_training_img"), ("test", "train")),
}
_IS_SET = {"0": False, "false": False, "no": False, "1": True, "true": True, "yes": True}


def _named(word: str, names: dict[str, str]) -> str | None:
    found = (split for split, name in names.items() if re.fullmatch(rf"({name})(20\d\d)?", word))
    return next(found, None)


@lru_cache(maxsize=1024)
def folder_split(name: str) -> str | None:
    """The split that a whole name stands for, as `Testing`, `seg_test` and `val_set` do."""
    word = re.sub(r"[\W_]+", "_", name.lower())
    word = re.sub(rf"^{_FILLER}_|_?{_FILLER}$", "", word)
    return _named(word, _SPLITS) or _named(word, _RARER)


def split_name(written: object) -> str:
    """`train`, `validation` or `test`, for any usual name of a split."""
    if split := folder_split(text_of(written) or "train"):
        return split
    raise UserError(f"the split {shorten(written)} is not train, validation or test")


def mentioned_split(name: str) -> str | None:
    """The split that a word of a file's name stands for, as in `captions_val2017.json`."""
    return next(filter(None, (_named(w, _SPLITS) for w in re.split(r"[\W_]+", name.lower()))), None)


def split_in_name(name: str) -> str:
    """The split that a file's name mentions; else `train`."""
    return mentioned_split(name) or "train"


def most_held_out(splits: Iterable[str | None]) -> str:
    """Of the splits that something is said to be in, the one furthest from training."""
    said = set(splits)
    return "test" if "test" in said else "validation" if "validation" in said else "train"


def _words(name: str) -> list[str]:
    """`PetsTest` and `pets-test` are pets and test."""
    joined = "_".join(_WORD.findall(name)).lower()
    return re.sub(r"(h[eo]ld)_out", r"\1out", joined).split("_")


def _word_split(word: str) -> str | None:
    return _named(word, _SPLITS) or _ALSO_IN_NAMES.get(word) or _named(word, {"test": "testset"})


def file_split(name: str) -> str | None:
    """The split that the name of a user's file says. Of several, test wins."""
    named = [split for split in map(_word_split, _words(name)) if split]
    if "test" in named:
        return "test"
    return folder_split(name.split(".")[0]) or next(iter(named), None)


@lru_cache(maxsize=1024)
def split_affix(name: str) -> tuple[str, str] | None:
    """The split that a longer name starts or ends with, and the rest: `pets_test`, `test-pets`."""
    words = list(_WORD.finditer(re.sub(r"(?i)(?<=h[eo]ld)[ _-](?=out)", "", name)))
    if len(words) < 2 or folder_split(name):
        return None
    text = words[0].string
    if split := _word_split(words[-1][0].lower()):
        return split, text[: words[-2].end()]
    if split := _word_split(words[0][0].lower()):
        return split, text[words[1].start() :]
    return None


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
        is_named = rest.isalpha() or path.name.startswith(rest)
        own = folder_split(path.name) or (split if is_named else None)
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
            split = folder_split(each.name)
        else:
            split = None if here.is_relative_to(each) else _plain_split(each.name)
        if (split := split or _split_with_twin(each)) and split != "train":
            held_out.append((each.name, split))
    return held_out


def split_in_path(parts: Iterable[str], default: str = "train") -> str:
    """The split of one of a source's several files, from its folders and its name."""
    *folders, name = parts
    named = [folder_split(f) or (split_affix(f) or (None,))[0] for f in folders]
    return most_held_out([*named, file_split(name)]) if any(named) else file_split(name) or default


def split_in_record(record: Mapping[str, Any], key: str | None) -> str | None:
    """The split that a record's field gives. An empty one gives none."""
    written = text_of(record.get(key)) if key else ""
    return split_name(written) if written else None


def other_split_fields(keys: Iterable[str]) -> list[str]:
    """The fields that may give a record's split under another name, such as `subset`."""
    return [key for key in keys if _SPLIT_FIELD.fullmatch(key.lower()) or key.lower() in _FLAGS]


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


class ClassSplit(Section):
    """Which classes are held out. It ignores the run's seed, so test classes stay test classes."""

    validation: float = Field(0.16, ge=0, lt=1)
    """Share of the classes kept for choosing settings."""
    test: float = Field(0.2, ge=0, lt=1)
    """Share of the classes kept for the test. A small folder gives up to five, or half."""
    seed: int = 0
    """Picks another division."""
    always: bool = False
    """Hold out classes even where the source has splits of its own, as any other change here does
    too. Its own held-out images of training classes are then left out."""

    @model_validator(mode="after")
    def _leave_some(self) -> "ClassSplit":
        if self.validation + self.test >= 1:
            raise ValueError("validation and test must leave some classes for training")
        return self

    def assign(self, classes: Iterable[str]) -> dict[str, str]:
        """The split of each class. Training and test are served before validation."""
        names = sorted(classes, key=lambda c: hashlib.sha256(f"{self.seed}/{c}".encode()).digest())
        total = len(names)
        test = validation = 0
        if total >= MIN_CLASSES_TO_HOLD_OUT:
            if self.test:
                test = min(max(round(total * self.test), min(5, total // 2)), total - 2)
            validation = min(round(total * self.validation), total - test - 5)
            validation = validation if validation >= 2 else 0
        train = total - test - validation
        splits = ["train"] * train + ["validation"] * validation + ["test"] * test
        return dict(zip(names, splits, strict=True))

    def place(self, found: Collection[tuple[str, str]]) -> dict[tuple[str, str], str | None]:
        """The split for each pair of a class and the source's own split. `None` leaves it out.

        What the source holds out never goes to training.
        """
        splits = self.assign({name for name, _ in found})
        divided = any(own != "train" for _, own in found)
        if divided and (self == ClassSplit() or set(splits.values()) == {"train"}):
            return {(name, own): own for name, own in found}
        return {
            (name, own): None if splits[name] == "train" != own else splits[name]
            for name, own in found
        }
