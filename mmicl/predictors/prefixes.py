"""Finding the prompts that start alike, so that their common start is read once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from mmicl.episodes.prompt import Prompt
from mmicl.io.files import derive_seed
from mmicl.models.tokens import PromptTokenizer


@dataclass(frozen=True)
class Spelling:
    """A prompt's ids, with each slot standing for its own image: equal starts read alike."""

    ids: np.ndarray
    spans: list[tuple[int, int]]
    """Each image's first and last slot."""

    @classmethod
    def of(cls, prompt: Prompt, tokens: PromptTokenizer) -> "Spelling":
        ids = np.array(tokens.prompt_ids(prompt), dtype=np.int64)
        slots = np.flatnonzero(ids == tokens.slot_id)
        counts = [layout.slots for layout in tokens.layouts(prompt)]
        ids[slots] = np.repeat([-1 - derive_seed(k) for k in tokens.feature_keys(prompt)], counts)
        bounds = pairwise(accumulate([0, *counts]))
        return cls(ids, [(int(slots[first]), int(slots[end - 1])) for first, end in bounds])

    def cut(self, most: int) -> int:
        """The longest start, up to `most` tokens, that splits no image and leaves a token over."""
        most = min(most, len(self.ids) - 1)
        return next((first for first, last in self.spans if first < most <= last), most)

    def images_before(self, cut: int) -> int:
        return sum(first < cut for first, _ in self.spans)

    def continues(self, start: np.ndarray) -> bool:
        return len(self.ids) > len(start) and common_length(self.ids, start) == len(start)


def common_length(one: np.ndarray, other: np.ndarray) -> int:
    size = min(len(one), len(other))
    return int(next(iter(np.flatnonzero(one[:size] != other[:size])), size))


def group(prompts: Sequence[Spelling], least: int) -> list[tuple[int, list[int]]]:
    """Each group's common length and members, chosen to spare the most tokens.

    A group must spare `least` tokens. A prompt in none is a group of its own, with length 0.
    """
    order = sorted(range(len(prompts)), key=lambda row: prompts[row].ids.tobytes())
    common = [
        prompts[a].cut(prompts[b].cut(common_length(prompts[a].ids, prompts[b].ids)))
        for a, b in pairwise(order)
    ]

    def best(first: int, end: int) -> tuple[int, list[tuple[int, list[int]]]]:
        if end - first == 1:
            return 0, [(0, [order[first]])]
        length = min(common[first : end - 1])
        splits = [first, *(n + 1 for n in range(first, end - 1) if common[n] == length), end]
        parts = [best(*bounds) for bounds in pairwise(splits)]
        apart, together = sum(spared for spared, _ in parts), length * (end - first - 1)
        if together >= max(apart, least):
            return together, [(length, order[first:end])]
        return apart, [group for _, groups in parts for group in groups]

    return best(0, len(order))[1] if order else []
