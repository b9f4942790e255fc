"""The usual names of splits, and the division of classes into training, validation and test."""

import hashlib
import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Literal

from pydantic import Field, model_validator

from mmicl.io.config import Section
from mmicl.io.errors import UserError, shorten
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


def _named(word: str, names: dict[str, str]) -> str | None:
    splits = (split for split, name in names.items() if re.fullmatch(rf"({name})(20\d\d)?", word))
    return next(splits, None)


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
    return mentioned_split(name) or file_split(name) or "train"


def most_held_out(splits: Iterable[str | None]) -> str:
    """Of the splits that something is said to be in, the one furthest from training."""
    said = set(splits)
    if "test" in said:
        return "test"
    return "validation" if "validation" in said else "train"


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

    def place(self, pairs: Collection[tuple[str, str]]) -> dict[tuple[str, str], str | None]:
        """The split for each pair of a class and the source's own split. `None` leaves it out.

        What the source holds out never goes to training.
        """
        splits = self.assign({name for name, _ in pairs})
        divided = any(own != "train" for _, own in pairs)
        if divided and (self == ClassSplit() or set(splits.values()) == {"train"}):
            return {(name, own): own for name, own in pairs}
        return {
            (name, own): None if splits[name] == "train" != own else splits[name]
            for name, own in pairs
        }
