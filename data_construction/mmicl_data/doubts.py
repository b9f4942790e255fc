"""Warnings for a build that succeeds but is unlikely to be what was meant."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from mmicl.errors import UserError, first_line, shorten
from mmicl.io.text import one_form
from mmicl.layouts import Layout, Row
from mmicl.layouts.splits import folder_split, mentioned_split
from mmicl.models.hub import SETTINGS, fetch_folder

MAX_CLASSES_COUNTED = 1000

_MARKER = re.compile(r"<\|?(?:image|img|video)[ _]?(?:[0-9]+|pad)?\|?>|(?<!\{)\{image_[0-9]+\}")
# Flan-T5, the language model of most presets, has tokens for these characters and no others.
_FLAN_T5 = re.compile(
    r"[^<\\^`{}~\x7f-\U0010ffff]|[\s£«\xad®°»ÉÎÜßàáâäçèéêîóôöùûüăşţșțавдеиклмнорсту–—‘’“”„•′€]"
)

Alphabet = tuple[str, Callable[[str], bool]]
"""A tokenizer's name, and whether it can represent a character."""


def load_alphabet(model: str | None) -> Alphabet:
    """What a model's tokenizer can represent. With no model, Flan-T5's, without a download."""
    if model is None:
        return "Flan-T5", lambda c: all(map(_FLAN_T5.match, unicodedata.normalize("NFKC", c)))
    from tokenizers import Tokenizer

    file = fetch_folder(model, patterns=SETTINGS) / "tokenizer.json"
    try:
        tokenizer = Tokenizer.from_file(str(file))
    except Exception as error:  # The library raises nothing more exact.
        raise UserError(f"tokenizer: {file} cannot be read: {first_line(error)}") from None
    unknown = {tokenizer.token_to_id(name) for name in ("<unk>", "[UNK]", "<|unk|>")}
    return model, lambda c: unknown.isdisjoint(tokenizer.encode(c, add_special_tokens=False).ids)


class Doubts:
    """Looks at each row of one source as it is read."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._characters: set[str] = set()
        self._counts: Counter[str] = Counter()
        self._first: dict[str, Row] = {}
        self._marker = ""
        self._prefix = f"{self._layout.folder}/"
        self.labels: Counter[str] | None = Counter()
        """The answers, as long as they could be classes."""

    def see(self, row: Row) -> None:
        text = " ".join((row.question, *row.answers, *row.options))
        if row.links != "none":
            pieces = row.sample().pieces(text)
            text = "".join(piece for piece in pieces if isinstance(piece, str))
        self._characters.update(one_form(text))
        marker = _MARKER.search(text) if "<" in text or "{" in text else None
        if marker and (row.links == "none" or marker[0].startswith("<")):
            self._count("marker", row)
            self._marker = self._marker or marker[0]
        if row.split == "train" and self._layout.tells_unread and self._in_held_out_folder(row):
            self._count("held out", row)
        if self.labels is not None:
            self.labels[row.answers[0]] += 1
            is_label = not row.question and len(row.pictures) == 1
            if not self._layout.by_class and (
                len(self.labels) > MAX_CLASSES_COUNTED or not is_label
            ):
                self.labels = None

    def _count(self, kind: str, row: Row) -> None:
        self._counts[kind] += 1
        self._first.setdefault(kind, row)

    def _in_held_out_folder(self, row: Row) -> bool:
        path = row.pictures[0].path if row.pictures and not self._layout.by_class else ""
        folders = path.removeprefix(self._prefix).split("/")[:-1]
        return path.startswith(self._prefix) and "test" in map(folder_split, folders)

    def likely_classes(self) -> list[str]:
        """The answers of a table that is not read as classes, if each comes at least twice."""
        labels, layout = self.labels or Counter(), self._layout
        could_be = "classes" in type(layout).model_fields and not layout.by_class
        return sorted(labels) if could_be and 2 <= len(labels) <= labels.total() / 2 else []

    def warnings(self, alphabet: Alphabet, trained: int) -> Iterator[str]:
        """`trained` is the number of the source's rows that are in the training split."""
        if row := self._first.get("marker"):
            yield (
                f"{self._counts['marker']:,} rows, such as {shorten(row.id)}, hold a marker like "
                f"{self._marker} that stands for no image. The model will read it as text."
            )
        named = sorted(name for name in self.labels or () if folder_split(name))
        if any(folder_split(name) != "train" for name in named):  # A train is a common class.
            yield f"Its classes {shorten(named, 200)} are named like splits."
        if trained and self._layout.as_split is None:
            yield from self._held_out_warnings()
        name, knows = alphabet
        if lost := "".join(sorted(c for c in self._characters if not knows(c))):
            yield (
                f"The tokenizer of {name} cannot represent {len(lost):,} of its characters: "
                f"{shorten(lost)}. tokenizer=MODEL checks another model's."
            )

    def _held_out_warnings(self) -> Iterator[str]:
        path = Path(self._layout.path)
        named = mentioned_split(path.name) if path.is_file() else folder_split(path.name)
        named = named or (folder_split(path.parent.name) if path.is_file() else None)
        if self._layout.tells_unread and named not in (None, "train"):
            yield f"Its name says {named}, but it is trained on. as_split={named} keeps it out."
        elif row := self._first.get("held out"):
            yield (
                f"{self._counts['held out']:,} training rows, such as {shorten(row.id)}, have "
                "their image in a test folder. A split column keeps them out."
            )
