"""Answers that are numbers, in a table with options: each is an option, or an option's place."""

from collections.abc import Iterable, Sequence
from typing import Literal

from mmicl.io.errors import UserError, shorten
from mmicl.layouts.rows import UnreadableSource

AnswerIs = Literal["option", "place_from_0", "place_from_1"]
_READINGS: tuple[AnswerIs, ...] = ("option", "place_from_0", "place_from_1")


def is_number(answer: str) -> bool:
    return answer.isascii() and answer.isdecimal() and len(answer) < 10


def _option(answer: str, places: Sequence[str], reading: AnswerIs) -> str | None:
    if reading == "option":
        return answer if answer in places else None
    index = int(answer) - int(reading[-1]) if is_number(answer) else -1
    return places[index] or None if 0 <= index < len(places) else None


def option_meant(answer: str, places: Sequence[str], reading: AnswerIs) -> str:
    if reading == "option":
        return answer
    if (option := _option(answer, places, reading)) is None:
        raise UserError(
            f"its answer {shorten(answer)} is no option's place, counted from {reading[-1]}"
        )
    return option


def only_reading(rows: Iterable[tuple[str, Sequence[str]]], where: str, quoted: bool) -> AnswerIs:
    """The one way to read these answers with their options. Where there are two, it refuses.

    `quoted` says that the file has types, and gives the answers as text.
    """
    meant: dict[AnswerIs, list[str | None]] = {reading: [] for reading in _READINGS}
    for answer, places in rows:
        if not is_number(answer):
            return "option"
        for reading, options in meant.items():
            options.append(_option(answer, places, reading))
    fewest = min(options.count(None) for options in meant.values())
    best = [reading for reading, options in meant.items() if options.count(None) == fewest]
    if len(best) == 1 or fewest == len(meant["option"]):
        return best[0]
    if "option" in best and (quoted or meant["option"] in (meant[each] for each in best[1:])):
        return "option"
    settings = " or ".join(f"answer_is={reading}" for reading in best)
    what = "the options themselves or their places" if "option" in best else "counted from 0 or 1"
    raise UnreadableSource(f"{where}: the answers are numbers, and could be {what}. Set {settings}")
