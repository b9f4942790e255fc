"""Comparing a JSON reply with a true object or list, value by value."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Any, Literal

from rapidfuzz.distance import Levenshtein

from mmicl.episodes.schemas import canonical
from mmicl.io.jsonfiles import Number

Place = Literal["true", "extra_item", "extra_key"]

_AMOUNT = re.compile(
    r"(?P<before>\D*?)[\d, ']*?\d?(?:\.(?P<point>\d+)|,(?P<comma>\d\d?))?(?<=\d)\D*"
)
_LONGEST_AMOUNT = 40
_MINUS = re.compile(r"[-−–(]")


@dataclass(frozen=True)
class Field:
    """One value of the true answer, or one that only the reply has."""

    name: str
    """Its path, such as `items[].price`."""
    truth: Any
    reply: Any
    right: bool = False
    place: Place = "true"

    @property
    def strictly_right(self) -> bool:
        """Whether an amount's sign and decimal point are right too."""
        if not self.right or not isinstance(self.reply, str) or type(self.truth) is not str:
            return self.right
        ours, theirs = _sign_and_decimals(self.reply), _sign_and_decimals(self.truth)
        return ours is None or theirs is None or ours == theirs


def shown(value: Any) -> str:
    """A value as text. An empty one has none."""
    if value is None or value in ([], {}):
        return ""
    return str(value) if isinstance(value, str) else canonical(value)


def letters_and_digits(text: str) -> str:
    """In any script, with their accents and vowel signs. A text of only symbols stays whole."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    return "".join(c for c in folded if unicodedata.category(c)[0] in "LNM") or folded.strip()


def same_value(truth: Any, reply: Any) -> bool:
    """A JSON number counts by its value, and any other value by its letters and digits."""
    if isinstance(reply, dict | list) and reply:
        return False
    if isinstance(truth, Number):
        try:
            return Decimal(truth) == Decimal(shown(reply))
        except InvalidOperation:
            return False
    return letters_and_digits(shown(truth)) == letters_and_digits(shown(reply))


def _sign_and_decimals(text: str) -> tuple[bool, int] | None:
    match = _AMOUNT.fullmatch(text) if len(text) <= _LONGEST_AMOUNT else None
    if not match:
        return None
    is_negative = bool(_MINUS.search(match["before"])) or text.endswith("-")
    return is_negative, len(match["point"] or match["comma"] or "")


def compare(truth: Any, reply: Any, name: str = "") -> Iterator[Field]:
    """Objects are matched by key. Lists are matched in order, past items left out or put in."""
    if isinstance(truth, dict) and truth:
        given = reply if isinstance(reply, dict) else {}
        for key, value in truth.items():
            yield from compare(value, given.get(key), _inner(name, key))
        for key in (key for key in given if key not in truth):
            yield from _extra(given[key], _inner(name, key), "extra_key")
    elif isinstance(truth, list) and truth:
        yield from _compare_items(truth, reply if isinstance(reply, list) else [], f"{name}[]")
    else:
        yield Field(name, truth, reply, same_value(truth, reply))


def _compare_items(truth: list[Any], reply: list[Any], name: str) -> Iterator[Field]:
    for step in Levenshtein.opcodes([*map(item_key, truth)], [*map(item_key, reply)]):
        true, given = truth[step.src_start : step.src_end], reply[step.dest_start : step.dest_end]
        for place, item in enumerate(true):
            yield from compare(item, given[place] if given else None, name)
        for item in given[len(true) :]:
            yield from _extra(item, name, "extra_item")


def item_key(item: Any) -> str:
    """The same for items that are alike in all their values."""
    if isinstance(item, dict):
        return repr(sorted((key, item_key(value)) for key, value in item.items()))
    if isinstance(item, list):
        return repr([*map(item_key, item)])
    return str(float(item)) if isinstance(item, Number) else letters_and_digits(shown(item))


def _extra(value: Any, name: str, place: Place) -> Iterator[Field]:
    filled = (field for field in compare(value, value, name) if shown(field.reply))
    return (Field(field.name, None, field.reply, place=place) for field in filled)


def _inner(name: str, key: str) -> str:
    return f"{name}.{key}" if name else key
