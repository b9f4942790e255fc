"""The official benchmarks' own parsers and normal forms."""

import re
import string
from functools import lru_cache

from mmicl_eval.metrics.replies import NUMBERS

_PUNCTUATION = ';/[]"{}()=+\\_-><@`!'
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


@lru_cache(maxsize=65536)
def vqa_normal(answer: str) -> str:
    """The VQA challenge's normal form, applied to replies and references alike, always."""
    text = answer.lower().replace(",", "").replace("?", "").replace("'s", " 's")
    text = spaced = re.sub(r"[\t\n]", " ", text).strip()
    for mark in _PUNCTUATION:
        text = text.replace(mark, "" if f"{mark} " in spaced or f" {mark}" in spaced else " ")
    words = (NUMBERS.get(word, word) for word in re.sub(r"\.(?!\d)", "", text).split())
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
