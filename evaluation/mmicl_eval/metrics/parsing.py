"""Reading a model's reply: which candidate it names, and its normal form for comparing."""

import re
import string
from collections.abc import Sequence
from functools import lru_cache

LETTERS = string.ascii_uppercase
_LEAD = re.compile(r"^\W*(?:(?:the )?(?:correct |final )?answer(?: is)?\W+)?", re.IGNORECASE)
_TRUTH_VALUES = {"true": "yes", "1": "yes", "false": "no", "0": "no"}
_PUNCTUATION = ';/[]"{}()=+\\_-><@`!'
_NUMBER_WORDS = "zero one two three four five six seven eight nine ten"
_NUMBERS = {word: str(n) for n, word in enumerate(_NUMBER_WORDS.split())} | {"none": "0"}
_STEMS = {
    "n't": "ai are ca could did does do had has have is might must need ought sha should was "
    "were wo would",
    "'ve": "could might must not should they we what where who would you",
    "'d": "he how it someone something there they where who you",
    "'ll": "how it somebody someone something they what who why you",
    "'re": "there they what why you",
    "'s": "he how somebody someone that there what when where who why",
}
_CONTRACTIONS = {
    (stem + ending).replace("'", ""): stem + ending
    for ending, stems in _STEMS.items()
    for stem in stems.split()
} | {"maam": "ma'am", "oclock": "o'clock", "twas": "'twas", "yall": "y'all"}


def find_choice(reply: str, candidates: Sequence[str]) -> str | None:
    """The candidate that a reply is, numbers, starts with, or alone mentions as whole words."""
    if reply in candidates:
        return reply
    text = _LEAD.sub("", reply.strip(), count=1)
    if list(candidates[:2]) == ["yes", "no"]:
        text = _TRUTH_VALUES.get(text.lower().rstrip("."), text)
    for candidate in candidates:
        if candidate.lower().rstrip(".") in (text.lower().rstrip("."), reply.lower().rstrip(".")):
            return candidate
    if match := re.match(r"option (\d{1,3})\b", text, re.IGNORECASE):
        return candidates[int(match[1])] if int(match[1]) < len(candidates) else None
    lettered = all(len(c) == 1 and c in LETTERS for c in candidates[:2])
    # "A cat" starts with an article, so a letter counts only when it stands apart.
    if match := re.match(r"(?:[Oo]ption )?\(?([A-Z])(?:[.):,]|\s*$|\s+(?:is|because)\b)", text):
        index = LETTERS.index(match[1])
        return candidates[index] if index < len(candidates) else None
    flags = 0 if lettered else re.IGNORECASE
    searched = re.sub(r"(^|[.!?] )A (?=[a-z])", " ", text) if lettered else text
    found = {
        candidate: match
        for candidate in candidates
        if candidate.rstrip(".")
        and (
            match := re.search(rf"(?<!\w){re.escape(candidate.rstrip('.'))}(?!\w)", searched, flags)
        )
    }
    spans = {c: match.span() for c, match in found.items()}
    outer = [
        c
        for c, (start, end) in spans.items()
        if not any(a <= start and end <= b and b - a > end - start for a, b in spans.values())
    ]
    first = [candidate for candidate in outer if spans[candidate][0] == 0]
    return (first or outer)[0] if len(first or outer) == 1 else None


@lru_cache(maxsize=65536)
def vqa_normal(answer: str) -> str:
    """The VQA challenge's normal form, applied to replies and references alike, always."""
    text = answer.lower().replace(",", "").replace("?", "").replace("'s", " 's")
    text = spaced = re.sub(r"[\t\n]", " ", text).strip()
    for mark in _PUNCTUATION:
        text = text.replace(mark, "" if f"{mark} " in spaced or f" {mark}" in spaced else " ")
    words = (_NUMBERS.get(word, word) for word in re.sub(r"\.(?!\d)", "", text).split())
    return " ".join(_CONTRACTIONS.get(w, w) for w in words if w not in ("a", "an", "the"))


def squad_words(answer: str) -> list[str]:
    """Lower case, without punctuation or articles."""
    text = answer.lower().translate(str.maketrans("", "", string.punctuation))
    return [word for word in text.split() if word not in ("a", "an", "the")]


def mme_answer(reply: str) -> str | None:
    """The official rule: yes, then no, within the first four characters."""
    return next((word for word in ("yes", "no") if word in reply.lower()[:4]), None)


def pope_answer(reply: str) -> str:
    """The official rule: no, if the first sentence has one of three words; otherwise yes."""
    words = reply.split(".")[0].replace(",", "").split(" ")
    return "no" if {"No", "no", "not"} & set(words) else "yes"
