"""Teaching a model to take from a demonstration the fields that its query shares with it.

A model soon knows a hundred answers by heart. Then nothing makes it look at its demonstrations, and
it later prefers its own misreading of an address to an example that spells it right. A value that
is respelt in the demonstration and the query alike can only be copied.
"""

import random
import string
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from mmicl.episodes.records import Episode, Sample
from mmicl.episodes.schemas import canonical, structured
from mmicl.io.files import derive_seed

_FEWEST_WORDS = 3
"""Shorter values, such as totals and dates, are equal by chance, and must be read."""
_WORDS_FOR_A_CHANGE = 4
_ALPHABETS = (string.digits, string.ascii_uppercase, string.ascii_lowercase)


class Respelt(NamedTuple):
    episode: Episode
    spellings: list[str]
    """The new values, as they stand between their quotes."""


def respelt(episode: Episode, chance: float) -> Respelt | None:
    """The episode with new spellings, if its query shares a field and the draw falls on it."""
    samples = (*episode.demonstrations, episode.query)
    rng = random.Random(derive_seed("respelling", *(sample.id for sample in samples)))
    if rng.random() >= chance:
        return None
    *shown, asked = map(_fields, samples)
    shared = [
        value
        for key, value in asked.items()
        if isinstance(value, str)
        and len(value.split()) >= _FEWEST_WORDS
        and any(fields.get(key) == value for fields in shown)
    ]
    if not shared:
        return None
    spellings = {value: _misspelt(value, rng) for value in shared}
    *demonstrations, query = (_spelt(sample, spellings) for sample in samples)
    written = [canonical(spelling)[1:-1] for spelling in spellings.values()]
    return Respelt(replace(episode, query=query, demonstrations=tuple(demonstrations)), written)


def _fields(sample: Sample) -> dict[str, Any]:
    """A linked answer's text may name images, which must stay as they are."""
    answer = structured(sample.answers[0]) if sample.answers and sample.links == "none" else None
    return answer if isinstance(answer, dict) else {}


def _spelt(sample: Sample, spellings: Mapping[str, str]) -> Sample:
    if not (fields := _fields(sample)):
        return sample
    changed = {k: spellings.get(v, v) if isinstance(v, str) else v for k, v in fields.items()}
    return replace(sample, answers=(canonical(changed),))


def _misspelt(text: str, rng: random.Random) -> str:
    """Some letters and digits become others of their kind, or in other scripts, of the text."""
    letters = list(text)
    places = [place for place, letter in enumerate(text) if letter.isalnum()]
    changes = min(len(text.split()) // _WORDS_FOR_A_CHANGE + 1, len(places))
    for place in rng.sample(places, changes):
        alike = next((a for a in _ALPHABETS if text[place] in a), "".join(text[p] for p in places))
        letters[place] = rng.choice(alike.replace(text[place], "") or alike)
    return "".join(letters)
