"""Guessing a reply's next tokens by copying what followed its last ones earlier in the text."""

import numpy as np

LEAST_MATCH = 3
"""In prose, drafts after a match of two tokens cost more than they spare."""
MOST_DRAFTED = 8


def draft(text: np.ndarray) -> list[int]:
    """What followed the longest earlier match of the text's end, or the latest of several.

    A wrong guess costs a token's work, and a longer match is more often right, so a draft is as
    long as its match.
    """
    ends, matched = np.arange(len(text) - 1), 0
    while matched < min(MOST_DRAFTED, len(text)):
        longer = ends[(ends >= matched) & (text[ends - matched] == text[-1 - matched])]
        if not len(longer):
            break
        ends, matched = longer, matched + 1
    if matched < LEAST_MATCH:
        return []
    # Where the match runs into the text's end, the text repeats itself, and so does the draft.
    return [int(token) for token in np.resize(text[ends[-1] + 1 :], matched)]
