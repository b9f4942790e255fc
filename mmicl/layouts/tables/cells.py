"""What a table's cell may hold: lists, options, and mentions of images."""

import ast
import json
import re
import string
import warnings
from collections.abc import Sequence
from typing import Any

from mmicl.episodes.records import escape_mentions, mention, split_mentions
from mmicl.io.errors import UserError, shorten
from mmicl.io.tables import MAX_CELL_CHARACTERS
from mmicl.io.text import one_form, text_of

LIST_SEPARATORS = "|\n;,"
NUMBERED_MARKER = re.compile(r"<image[ _]([0-9]{1,4})>")
"""How MMMU and VLMEvalKit refer to an image."""
BARE_MARKER = "<image>"
_IMAGE_IN_WORDS = re.compile(r"(?<![<{\w])image ?#?([0-9]{1,2})\b(?![.,][0-9])", re.IGNORECASE)
_LETTER = re.compile(r"(?:option )?[(\[]?([a-z])(?:[)\].:]+\s*|$)(.*)", re.DOTALL)


def among(answers: tuple[str, ...], places: Sequence[str]) -> tuple[str, ...]:
    """Answers as the options spell them. `places` holds an empty text where an option is missing.

    A letter names the option in that place, unless the options are such letters themselves.
    It may be written `(B)`, `B.` or `B) green`.
    """
    options = [option for option in places if option]
    if not answers or not options:
        return answers
    named = {one_form(option).casefold(): option for option in options}
    lettered = dict(zip(string.ascii_lowercase, places, strict=False))
    if lettered.keys().isdisjoint(named):
        named |= lettered

    def option_of(answer: str) -> str:
        if answer in options:
            return answer
        key = one_form(answer).casefold()
        if key not in named and (match := _LETTER.fullmatch(key)):
            option = named.get(match[1], "")
            agrees = match[2] in ("", one_form(option).casefold())
            return option if option and agrees else answer
        return named.get(key) or answer

    spelt = tuple(map(option_of, answers))
    if spelt[0] not in options:
        raise UserError(
            f"its answer {shorten(spelt[0])} is neither an option nor an option's letter"
        )
    return spelt


def names_option(answer: str, places: Sequence[str]) -> bool:
    try:
        among((answer,), places)
    except UserError:
        return False
    return True


def is_filled(value: Any) -> bool:
    return bool(value) if isinstance(value, dict | list | bytes) else bool(text_of(value))


def words_as_markers(texts: Sequence[str], numbers: list[int], *, is_list: bool) -> list[str]:
    """Texts with `Image 2` as a mention, where a prompt would give that image another number.

    `numbers` are those of the images' columns. A list's images are counted from 1, as are columns
    that the texts count one beyond, unless the texts speak of image 0.
    """
    said = {int(number) for text in texts for number in _IMAGE_IN_WORDS.findall(text)}
    from_one = 0 not in said and numbers[:1] == [0] and (is_list or len(numbers) in said)
    if not from_one and numbers == list(range(len(numbers))):
        return list(texts)

    def mentioned(match: re.Match[str]) -> str:
        number = int(match[1]) - 1 if from_one else int(match[1])
        return mention(number) if number in numbers else match[0]

    return [_IMAGE_IN_WORDS.sub(mentioned, text) for text in texts]


def bare_markers_in_order(texts: Sequence[str], numbers: list[int]) -> list[str]:
    """Texts with each `<image>` as a mention, if there is one for each image. Else unchanged.

    The first text is the question. Without a marker there, the options' are the last images.
    """
    count = sum(text.count(BARE_MARKER) for text in texts)
    if not 0 < count <= len(numbers) or (count < len(numbers) and BARE_MARKER in texts[0]):
        return list(texts)
    if len(numbers) == 1:  # A lone image at either end of its question needs no name.
        question = texts[0].removeprefix(BARE_MARKER).removesuffix(BARE_MARKER).strip()
        texts = [question, *texts[1:]]
    rest = iter(numbers[-count:])
    return [re.sub(BARE_MARKER, lambda _: mention(next(rest)), text) for text in texts]


def renumber(text: str, numbers: list[int], first_marker: int = 0) -> str:
    """Make a text's mentions count a sample's images from 0, whatever their columns' numbers.

    `<image N>` is a mention too, of the number N - `first_marker`.
    """

    def renumbered(number: int, written: str) -> str:
        if number not in numbers:
            known = ", ".join(map(mention, numbers)) or "none"
            raise UserError(f"it refers to {written}, and has no such image. It has {known}")
        return mention(numbers.index(number))

    def marker(match: re.Match[str]) -> str:
        return renumbered(int(match[1]) - first_marker, match[0]) if numbers else match[0]

    return "".join(
        NUMBERED_MARKER.sub(marker, escape_mentions(piece))
        if isinstance(piece, str)
        else renumbered(piece, mention(piece))
        for piece in split_mentions(text)
    )


def places_of(value: Any, separators: str = "") -> list[Any]:
    """A real list, a list of strings written in a cell, or text cut at a separator; gaps stay."""
    if isinstance(value, list):
        return value
    if not is_filled(value):
        return []
    if not isinstance(value, str):
        return [value]
    text = value.strip()
    if text.startswith("[") and text.endswith("]") and len(text) <= MAX_CELL_CHARACTERS:
        items = _written_list(text)
        if items is not None:
            return items
        text = text[1:-1] if separators else text
    separator = next((mark for mark in separators if mark in text), None)
    if separator is None:
        return [text]
    # Bars at both ends frame a list, and a blank line spaces one. Neither leaves a gap.
    parts = (text.strip(separator) if text.endswith(separator) else text).split(separator)
    return [part.strip() or None for part in parts if part.strip() or separator != "\n"]


def items_of(value: Any, separators: str = "") -> list[Any]:
    """As `places_of`, without the gaps."""
    if not separators and isinstance(value, str) and "[" not in value:  # The usual cell.
        return [text] if (text := value.strip()) else []
    return [item for item in places_of(value, separators) if item is not None]


def _written_list(text: str) -> list[str] | None:
    """A list of strings as JSON or Python writes it. `[1, 2]` is not one, and so stays text."""
    quoted = r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')"""
    if not re.fullmatch(rf"\[\s*(?:{quoted}(?:\s*,\s*|\s+|(?=\])))*+\]", text, re.DOTALL):
        return None
    try:
        return list(json.loads(text))
    except ValueError:
        with warnings.catch_warnings(action="ignore"):
            try:
                return [ast.literal_eval(item) for item in re.findall(quoted, text, re.DOTALL)]
            except (SyntaxError, ValueError):
                return None


def item_text(item: Any) -> str:
    """An item may be one of VQA's `{answer: …}` objects."""
    return text_of(item["answer"] if isinstance(item, dict) and "answer" in item else item)


def texts_of(value: Any, separators: str = "") -> list[str]:
    return [item_text(item) for item in items_of(value, separators)]
