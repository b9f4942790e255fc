"""CIDEr-D, with a Penn Treebank tokenizer that needs no Java."""

import math
import re
from collections import Counter
from collections.abc import Sequence

_BRACKETS = {"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"}
_JOINED = {"cannot": "can not", "gonna": "gon na", "wanna": "wan na", "gotta": "got ta"}
_TOKEN = re.compile(
    r"""
      (?:[a-z]\.){2,} | (?:mr|mrs|ms|dr|st|jr|vs|etc|inc|co)\.   # abbreviations keep their stops
    | \d+(?:[.,:]\d+)+(?:-\w+)*                                  # 3.5, 1,000, 10:30
    | \w+(?=n't\b) | n't\b | (?<=\w)'(?:s|re|ve|ll|d|m)\b        # do n't, it 's
    | [od]'\w+ | \w+(?:[-/&.]\w+)*                               # o'clock, t-shirt, and/or
    | [^\w\s.,;:?!'"`“”‘…–—-]
    """,
    re.VERBOSE,
)
_Grams = Counter[tuple[str, ...]]


def ptb_tokens(caption: str) -> list[str]:
    """Lower-cased, and without punctuation."""
    text = re.sub(r"\w+", lambda m: _JOINED.get(m[0], m[0]), caption.lower().replace("’", "'"))
    return [_BRACKETS.get(token, token) for token in _TOKEN.findall(text)]


def _grams(words: Sequence[str]) -> list[_Grams]:
    sizes = range(1, 5)
    return [Counter(tuple(words[i : i + n]) for i in range(len(words) - n + 1)) for n in sizes]


def cider(captions: Sequence[str], references: Sequence[Sequence[str]]) -> list[float]:
    """Each caption's score. The weights come from the references of this very set."""
    known = [[_grams(ptb_tokens(text)) for text in texts] for texts in references]
    images = Counter(
        gram for row in known for gram in {g for text in row for grams in text for g in grams}
    )

    def weighted(grams: _Grams) -> dict[tuple[str, ...], float]:
        return {g: n * math.log(len(known) / max(images[g], 1)) for g, n in grams.items()}

    def similarity(ours: list[_Grams], theirs: list[_Grams]) -> float:
        total = 0.0
        for a, b in zip(map(weighted, ours), map(weighted, theirs), strict=True):
            if norm := math.hypot(*a.values()) * math.hypot(*b.values()):
                total += sum(min(a[g], b[g]) * b[g] for g in a if g in b) / norm
        gap = ours[1].total() - theirs[1].total()  # The official code measures length in bigrams.
        return total / 4 * math.exp(-(gap**2) / 72)

    written = (_grams(ptb_tokens(caption)) for caption in captions)
    return [
        10 * sum(similarity(ours, theirs) for theirs in row) / len(row)
        for ours, row in zip(written, known, strict=True)
    ]
