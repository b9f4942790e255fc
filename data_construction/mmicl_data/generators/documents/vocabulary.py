"""The words of `configs/documents.yaml`, and texts invented from its patterns."""

import random
import re
import string
from functools import cache
from typing import Literal

from mmicl.io.config import PRESETS, Section, read_yaml

Shape = Literal["slip", "page", "card"]


class DocumentKind(Section):
    share: int
    titles: list[str]
    details: list[str]
    shapes: list[Shape]
    items: tuple[int, int] | None = None
    """The fewest and most things that it charges for. Without any, it shows no money."""


class FieldWords(Section):
    keys: list[str]
    held_out: list[str]
    captions: list[str] = []
    weight: int = 1


class Vocabulary(Section):
    kinds: dict[str, DocumentKind]
    fields: dict[str, FieldWords]
    dates: list[str]
    times: list[str]
    patterns: dict[str, list[str]]
    syllables: dict[str, list[str]]


@cache
def vocabulary() -> Vocabulary:
    return Vocabulary.model_validate(read_yaml(PRESETS / "documents.yaml"))


def pattern_of(name: str, rng: random.Random) -> str:
    return rng.choice(vocabulary().patterns[name])


def invent(name: str, rng: random.Random) -> str:
    """A text in any of the patterns of that name."""
    return fill(pattern_of(name, rng), rng)


def fill(pattern: str, rng: random.Random) -> str:
    def replacement(match: re.Match[str]) -> str:
        if match[0] == "#":
            return rng.choice(string.digits)
        if match[0] == "@":
            return rng.choice(string.ascii_uppercase)
        return _word(rng) if match[1] == "word" else invent(match[1], rng)

    return re.sub(r"[#@]|\{(\w+)\}", replacement, pattern)


def _word(rng: random.Random) -> str:
    parts = vocabulary().syllables
    count = rng.choice((1, 2, 2, 2, 3))
    syllables = [rng.choice(parts["onsets"]) + rng.choice(parts["vowels"]) for _ in range(count)]
    return ("".join(syllables) + rng.choice(parts["codas"])).capitalize()
