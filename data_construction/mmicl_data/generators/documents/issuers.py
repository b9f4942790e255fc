"""Who issues the documents. Some issuers are near namesakes, whose details must not be copied."""

import random
from dataclasses import dataclass, replace

from mmicl_data.generators.documents.vocabulary import fill, invent


@dataclass(frozen=True)
class Issuer:
    name: str
    address: tuple[str, ...]
    """Its lines."""
    phone: str
    tax_number: str
    style: int
    """Seeds all that its documents have in common: kind, layout, captions, formats and font."""


def invent_issuer(rng: random.Random) -> Issuer:
    *lines, town = (invent(part, rng) for part in _address_parts(rng))
    comma = rng.choice((",", ",", ""))
    return Issuer(
        name=invent("name", rng),
        address=(*(line + comma for line in lines), town),
        phone=invent("phone", rng),
        tax_number=invent("tax_number", rng),
        style=rng.getrandbits(32),
    )


def _address_parts(rng: random.Random) -> list[str]:
    return ["street", *["district"] * rng.choice((0, 1, 1, 1, 2)), "town"]


def namesake_of(issuer: Issuer, rng: random.Random) -> Issuer:
    """One whose documents look the same: another branch, or a name that differs in one word."""
    words = issuer.name.split()
    if rng.random() < 0.6:
        words[rng.randrange(len(words))] = fill(rng.choice(("{word}", "{common}")), rng)
    return replace(invent_issuer(rng), name=" ".join(words), style=issuer.style)
