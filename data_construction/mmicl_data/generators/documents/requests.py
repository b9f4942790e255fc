"""What an episode wants of its documents: which fields, in what order, by what keys and how."""

import random
import string
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from mmicl.episodes.fewshot import label_words
from mmicl.episodes.schemas import canonical
from mmicl_data.generators.documents.contents import AMOUNTS, Document
from mmicl_data.generators.documents.vocabulary import vocabulary

Answer = Mapping[str, str]


def _joined(entry: str, separator: str) -> Callable[[Answer], str]:
    return lambda answer: separator.join(entry.format(*pair) for pair in answer.items())


_FORMS = (
    *[canonical] * 8,
    _joined("{0}={1}", "\n"),
    _joined("{0}: {1}", "\n"),
    _joined("{0}: {1}", " | "),
    _joined("<{0}>{1}</{0}>", ""),
)
_SPELLINGS: tuple[Callable[[str], str], ...] = (
    *[lambda key: key.replace(" ", "_")] * 4,
    lambda key: key[0] + key.title().replace(" ", "")[1:],
    lambda key: key.upper().replace(" ", "_"),
    str.title,
)
_FIELD_COUNTS = (1, 2, 3, 3, 4, 4, 4, 5, 6)
_MEANINGLESS_SHARE = 0.25


@dataclass(frozen=True)
class Request:
    keys: dict[str, str]
    """The key of each wanted field, in the answer's order."""
    in_capitals: bool
    with_currency: bool
    form: Callable[[Answer], str]
    """Writes an answer as text."""

    def answer(self, document: Document) -> dict[str, str]:
        answer = {}
        for field, key in self.keys.items():
            sign = document.currency if self.with_currency and field in AMOUNTS else ""
            value = sign + document.values[field]
            answer[key] = value.upper() if self.in_capitals else value
        return answer


def draw_request(documents: Sequence[Document], split: str, rng: random.Random) -> Request:
    """One that all these documents can answer, and that any of their answers reveals."""
    words, is_meaningless = vocabulary().fields, rng.random() < _MEANINGLESS_SHARE
    possible = [field for field in words if all(field in each.values for each in documents)]
    if is_meaningless:  # Only its value tells which field such a key stands for.
        possible = [field for field in possible if all(_is_unique(field, d) for d in documents)]
    fields: list[str] = []
    for _ in range(min(rng.choice(_FIELD_COUNTS), len(possible))):
        left = [field for field in possible if field not in fields]
        fields += rng.choices(left, [words[field].weight for field in left])
    if is_meaningless:
        keys = _meaningless_keys(len(fields), split, rng)
    else:
        spell = rng.choice(_SPELLINGS)
        names = [words[f].keys if split == "train" else words[f].held_out for f in fields]
        keys = [spell(rng.choice(synonyms)) for synonyms in names]
    return Request(
        keys=dict(zip(fields, keys, strict=True)),
        in_capitals=rng.random() < 0.3,
        with_currency=rng.random() < 0.5 and all(each.currency for each in documents),
        form=rng.choice(_FORMS),
    )


def _is_unique(field: str, document: Document) -> bool:
    return list(document.values.values()).count(document.values[field]) == 1


def _meaningless_keys(count: int, split: str, rng: random.Random) -> list[str]:
    made_up = rng.sample(_meaningless_words(split), count)
    if split != "train":
        return made_up
    numbered = [f"field_{number + 1}" for number in range(count)]
    return rng.choice((made_up, made_up, numbered, rng.sample(string.ascii_lowercase, count)))


@cache
def _meaningless_words(split: str) -> list[str]:
    """The split's made-up labels, but for those that are some field's key."""
    fields = vocabulary().fields.values()
    taken = {key for field in fields for key in (*field.keys, *field.held_out)}
    return [word for word in label_words(split) if word not in taken]
