"""Keeping users' text from being read as a tokenizer's control tokens."""

import re
from typing import Any

from tokenizers import pre_tokenizers

_NONCHARACTER, _ZERO_WIDTH_SPACE = "\ufdd0", "\u200b"


class Escaper:
    """A mark inside a control token's spelling keeps it text.

    The tokenizer is taught to drop the mark once it has looked for control tokens, so the model
    reads the user's characters and no others. One that cannot be taught gets a zero-width space.
    """

    def __init__(self, tokenizer: Any) -> None:
        added = [token.content for token in tokenizer.added_tokens_decoder.values()]
        control = [token for token in added if len(token) > 1 and token.strip()] or ["<>"]
        self._control = re.compile(f"(?=({'|'.join(map(re.escape, control))})).")
        spaced = (token[0] + _ZERO_WIDTH_SPACE + token[1:] for token in control)
        self._spaced = re.compile("|".join(map(re.escape, spaced)))
        self._mark = _NONCHARACTER if _teach(tokenizer) else _ZERO_WIDTH_SPACE

    def escape(self, text: str) -> str:
        return self._control.sub(f"\\g<0>{self._mark}", text)

    def unescape(self, text: str) -> str:
        """Also drops the zero-width space that a model may have been taught in a control token."""
        text = text.replace(_NONCHARACTER, "")
        return self._spaced.sub(lambda spaced: spaced[0].replace(_ZERO_WIDTH_SPACE, ""), text)


def _teach(tokenizer: Any) -> bool:
    """Whether the tokenizer now drops the mark."""
    if not (backend := getattr(tokenizer, "backend_tokenizer", None)):
        return False

    def read(text: str) -> str:
        return "".join(backend.encode(text, add_special_tokens=False).tokens)

    expected, own = read("a<b"), backend.pre_tokenizer
    drop, steps = pre_tokenizers.Split(_NONCHARACTER, "removed"), [] if own is None else [own]
    for order in ([drop, *steps], [*steps, drop]):  # Some put a space before every piece.
        backend.pre_tokenizer = pre_tokenizers.Sequence(order)
        if read(f"a<{_NONCHARACTER}b") == expected:
            return True
    backend.pre_tokenizer = own
    return False
