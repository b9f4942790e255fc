"""Joining a chat's markers and parts with its images, and writing its messages as linked text."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any, Literal

from mmicl.episodes.records import escape_mentions, mention
from mmicl.io.errors import UserError
from mmicl.layouts.chats.messages import Media

KINDS: tuple[Literal["image", "video"], ...] = ("image", "video")
Written = list[list[list[str | Media]]]
"""A chat's messages, each as its parts, each as its pieces between and at markers."""


def marked(marker: str) -> Media:
    if marker.startswith("<img>") and marker.endswith("</img>"):
        return Media("image", marker[5:-6])
    return Media("video" if marker == "<video>" else "image")


def bind(written: Written, listed: dict[Any, list[Any]], marker: str) -> list[Media]:
    """A chat's images and videos with their sources: those without a place first, then in order."""
    placed = [p for parts in written for part in parts for p in part if isinstance(p, Media)]
    if listed["video"] and not listed["image"] and all(p == Media("image") for p in placed):
        placed = [Media("video")] * len(placed)  # LLaVA marks a video as an image.
    unplaced: list[Media] = []
    for kind, given in listed.items():
        places = [n for n, p in enumerate(placed) if p.kind == kind]
        taken = [n for n in places if placed[n].source is None or isinstance(placed[n].source, int)]
        if not places:
            unplaced += [Media(kind, source) for source in given]
        elif not taken and len(given) == len(places):  # The parts repeat the list, or label it.
            taken = places
        if places and len(taken) != len(given):
            name = "<video>" if kind == "video" else marker or "image"
            advice = f". columns.{kind}s=NAME names their field, and marker= makes markers text"
            raise UserError(
                f"it has {len(taken)} {name} markers for {len(given)} {kind}s"
                f"{'' if given else advice}"
            )
        for position, n in enumerate(taken):
            index = placed[n].source if isinstance(placed[n].source, int) else position
            placed[n] = Media(kind, given[index])
    return [*unplaced, *placed]


def texts(written: Written, sizes: list[int]) -> Iterator[tuple[str, str, int]]:
    """Each message as flat text and as a turn's, with the number of images shown by its end."""
    marks = sum(isinstance(p, Media) for parts in written for part in parts for p in part)
    shown = sum(sizes[: len(sizes) - marks])
    rest = iter(sizes[len(sizes) - marks :])
    for parts in written:
        if len(parts) == 1 and len(parts[0]) == 1 and isinstance(text := parts[0][0], str):
            yield (text := escape_mentions(text)).strip(), text, shown  # The usual turn.
            continue
        flat: list[str | int] = []
        exact: list[str | int] = []
        for part in parts:
            pieces: list[str | int] = []
            for piece in part:
                count = 0 if isinstance(piece, str) else next(rest)
                pieces += [piece] if isinstance(piece, str) else range(shown, shown + count)
                shown += count
            two_texts = bool(exact) and isinstance(exact[-1], str) and isinstance(pieces[0], str)
            exact += ["\n", *pieces] if two_texts else pieces
            flat += [" ", *pieces]
        yield _flat_text(flat, sum(sizes)), _linked(exact), shown


def _linked(pieces: list[str | int]) -> str:
    """Texts and images' numbers as one linked text."""
    text = ""
    for is_text, run in groupby(pieces, lambda piece: isinstance(piece, str)):
        if is_text:
            text += escape_mentions("".join(map(str, run)))
        else:  # Right after a brace, a mention could read as an escaped one.
            text += " " if text.endswith("{") else ""
            text += "".join(mention(int(number)) for number in run)
    return text


def _flat_text(pieces: list[str | int], total: int) -> str:
    """Each image becomes its name. A lone one at either end adds nothing, and goes."""
    places = [n for n, piece in enumerate(pieces) if isinstance(piece, int)]
    if total == 1 and places:
        before, after = _linked(pieces[: places[0]]), _linked(pieces[places[0] + 1 :])
        if not (before.strip() and after.strip()):
            return (before + after).strip()
    text = _linked(pieces).strip()
    return re.sub(r"(?<=\d\})(?=\{image_|\w)", " ", text) if places else text
