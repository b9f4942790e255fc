"""Which keys each token sees where sequences share a row, as segments in place of a mask."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

NONE = -1
"""The marks of padding, and the `reach` of a token that sees no further than itself."""


@dataclass(frozen=True)
class Segment:
    """Tokens side by side that see the same keys, of which they are themselves the last."""

    row: int
    queries: slice
    """Columns among the tokens of this pass."""
    keys: np.ndarray
    """Columns among all the keys of the row, rising."""
    causal: bool
    """False for the slots of an image, where they see one another in both directions."""

    @property
    def size(self) -> int:
        return int(self.queries.stop - self.queries.start)


def find_segments(
    marks: np.ndarray, queries: int, prefix: int, window: int | None, *, with_prefix: bool
) -> Iterator[Segment]:
    """The segments of a pass, which cover its tokens in order.

    `marks` is [rows, keys after the prefix, 4]: each token's prompt, its answer or else 0, its
    place in its own sequence, and its reach. The last `queries` of a row are the tokens of this
    pass. All see the `prefix` keys that come first, which are listed only `with_prefix`.
    """
    for row, (prompt, answer, place, reach) in enumerate(marks.transpose(0, 2, 1)):
        cached = len(prompt) - queries
        goes_on = (np.diff(place) == 1) | (prompt[1:] == NONE)
        goes_on &= (np.diff(prompt) == 0) & (np.diff(reach) == 0)
        starts = [0, *(np.flatnonzero(~goes_on[cached:]) + 1).tolist(), queries]
        for start, stop in pairwise(starts):
            first, last = cached + start, cached + stop - 1
            if prompt[first] == NONE:  # Padding only has to stay finite.
                yield Segment(row, slice(start, stop), prefix + np.arange(first, last + 1), True)
                continue
            earliest = max(0, place[first] - window + 1) if window else 0
            keys = np.flatnonzero(prompt[: last + 1] == prompt[last])
            keys = keys[(answer[keys] == 0) | (answer[keys] == answer[last])]
            keys = prefix + keys[place[keys] >= earliest]
            if with_prefix:
                keys = np.concatenate([np.arange(earliest, prefix), keys])
            yield Segment(row, slice(start, stop), keys, causal=bool(reach[first] == NONE))
