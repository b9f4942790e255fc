"""How a step's episodes are divided among ranks and micro-batches. The result is the same."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Division:
    tokens: int
    """The most in a micro-batch. An episode that is longer goes alone."""
    episodes: int | None = None
    """The most in a micro-batch, if that is limited too."""
    padded: bool = False
    """Whether each episode of a micro-batch costs as much as its longest."""
    ranks: int = 1

    def divide(self, lengths: Sequence[int]) -> list[list[list[int]]]:
        """For each rank, the episodes of each micro-batch.

        Ranks get about as many tokens, and exactly as many micro-batches, of which some may be
        empty.
        """
        shares: list[list[int]] = [[] for _ in range(self.ranks)]
        loads = [0] * self.ranks
        for episode in sorted(range(len(lengths)), key=lambda episode: -lengths[episode]):
            rank = loads.index(min(loads))
            shares[rank].append(episode)
            loads[rank] += lengths[episode]
        divided = [self._cut(share, lengths) for share in shares]
        count = max(map(len, divided))
        for batches in divided:
            while len(batches) < count:  # Halving one costs less than an empty one's stand-in.
                largest = max(batches, key=len, default=[])
                half = (len(largest) + 1) // 2
                batches.append(largest[half:])
                del largest[half:]
        return [[sorted(batch) for batch in batches] for batches in divided]

    def cost(self, lengths: Sequence[int]) -> int:
        """The tokens of a micro-batch."""
        return max(lengths, default=0) * len(lengths) if self.padded else sum(lengths)

    def _cut(self, longest_first: Sequence[int], lengths: Sequence[int]) -> list[list[int]]:
        batches: list[list[int]] = []
        for episode in longest_first:
            grown = [lengths[each] for each in (*batches[-1], episode)] if batches else []
            if grown and self.cost(grown) <= self.tokens and len(batches[-1]) != self.episodes:
                batches[-1].append(episode)
            else:
                batches.append([episode])
        return batches
