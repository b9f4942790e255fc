"""Decoding rows of any lengths together, over a cache that is allocated ahead.

All rows' keys and values lie in one tensor for each layer, where a pass writes its own in place.
They move only when a row joins, or outgrows its room. A prefix is held once for all its rows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from mmicl.models.hardware import send
from mmicl.models.running import attention
from mmicl.models.running import attention_kernels as kernels
from mmicl.models.running.decoder import Decoder, Past, Tokens
from mmicl.models.running.loop import Batch, Feed
from mmicl.models.running.segments import Segment

CPU_BYTES, GPU_SHARE = 1 << 30, 1 / 8
"""No more prompts join once the keys and values take so much memory."""
MOST_ROWS = {"cpu": 64, "cuda": 256}
ROOM = 256
"""How many more tokens a row has room for, each time that it moves."""
Layers = dict[int, list[Tensor]]
"""Each layer's keys and values: [1, heads, tokens, size]."""


@dataclass(eq=False)
class Block:
    """The keys and values of a prefix, or of one row after its prefix."""

    layers: Layers
    length: int
    """Of the prefix, or of the row's part of its prompt."""
    prefix: "Block | None" = None
    position: int = 0
    """That of the reply's first token."""
    written: int = 0
    """How many of the reply's tokens it holds."""
    columns: range = range(0)
    """Its room in the pool, once it is there."""

    @property
    def bytes(self) -> int:
        parts = (part for layer in self.layers.values() for part in layer)
        return sum(part.nbytes for part in parts)


def layers_of(cache: Any, columns: slice = slice(None)) -> Layers:
    """Layers that read another's keys have none of their own."""
    filled = {number: layer for number, layer in enumerate(cache.layers) if layer.is_initialized}
    return {n: [own.keys[:, :, columns], own.values[:, :, columns]] for n, own in filled.items()}


class Pool(Batch):
    ragged = True

    def __init__(self, decoder: Decoder) -> None:
        self.decoder, device = decoder, decoder.like.device
        self.blocks: dict[int, Block] = {}
        """Of each row."""
        self._last_prefix: tuple[Past, Block] | None = None
        self._cache = _InPlace()
        self._axes = torch.Size()
        """The shape of one token's position."""
        self._most_rows, self._most_bytes = MOST_ROWS.get(device.type, MOST_ROWS["cpu"]), CPU_BYTES
        if device.type == "cuda":
            total = torch.cuda.get_device_properties(device).total_memory
            self._most_bytes = int(total * GPU_SHARE)
        self._bytes: int | None = None
        """The bytes of all blocks, until they change."""

    def keep(self, rows: Sequence[int]) -> None:
        if len(rows) < len(self.blocks):
            self.blocks, self._bytes = {row: self.blocks[row] for row in rows}, None
        if not rows:
            self._cache, self._last_prefix = _InPlace(), None

    def has_room(self, *, filling: bool) -> bool:
        """Since a row that joins moves the others, filling starts only when half is free."""
        if self._bytes is None:
            self._bytes = sum(block.bytes for block in self._in_order())
        share = max(len(self.blocks) / self._most_rows, self._bytes / self._most_bytes)
        return share < (1 if filling else 0.5)

    def read(self, rows: Sequence[int], prompts: Sequence[Tokens], past: Past | None) -> Tensor:
        logits, cache = self.decoder.read_in_a_row(prompts, past)
        prefix, first = (self._block_of(past), past.length) if past else (None, 0)
        for row, prompt in zip(rows, prompts, strict=True):
            own = layers_of(cache, slice(first, first + len(prompt.ids)))
            if past:  # A view would keep this pass's copy of the prefix.
                own = {number: [part.clone() for part in parts] for number, parts in own.items()}
            self.blocks[row] = Block(own, len(prompt.ids), prefix, int(prompt.positions.max()) + 1)
            first += len(prompt.ids)
        self._axes, self._bytes = prompts[0].positions.shape[1:], None
        return logits

    def step(self, feeds: Sequence[Feed], ids: Tensor) -> Tensor:
        blocks = [self.blocks[feed.row] for feed in feeds]
        pairs = list(zip(blocks, feeds, strict=True))
        for block, feed in pairs:
            block.written = feed.start
        if any(b.length + feed.start + feed.size > len(b.columns) for b, feed in pairs):
            self._move(ROOM + max(feed.size for feed in feeds))
        places = [(b, place) for b, f in pairs for place in range(f.start, f.start + f.size)]
        numbers = [(b.columns[b.length + place], b.position + place) for b, place in places]
        self._cache.columns, positions = send(torch.tensor(numbers).T.contiguous(), ids.device)
        if self._axes:
            positions = positions[:, None].expand(-1, *self._axes)
        ends = accumulate(feed.size for feed in feeds)
        wanted = [n for end, f in zip(ends, feeds, strict=True) for n in range(end - f.wanted, end)]
        return self.decoder.step(ids, positions, self._cache, _Step(pairs), wanted)

    def _block_of(self, past: Past) -> Block:
        if not self._last_prefix or self._last_prefix[0] is not past:
            self._last_prefix = past, Block(layers_of(past.cache), past.length)
        return self._last_prefix[1]

    def _in_order(self) -> list[Block]:
        """Each prefix comes just before its first row, which can then read both at once."""
        blocks = (each for block in self.blocks.values() for each in (block.prefix, block) if each)
        return list(dict.fromkeys(blocks))

    def _move(self, room: int) -> None:
        """Copy all blocks to new tensors. The old ones are freed a layer at a time."""
        blocks, rows, end = self._in_order(), set(self.blocks.values()), 0
        for block in blocks:
            size = block.length + (block.written + room if block in rows else 0)
            block.columns, end = range(end, end + size), end + size
        for number, samples in list(blocks[0].layers.items()):
            self._cache.pool[number] = pool = [_allocate(sample, end) for sample in samples]
            for block in blocks:
                views = [part[:, :, block.columns.start : block.columns.stop] for part in pool]
                filled = block.length + block.written
                for view, old in zip(views, block.layers[number], strict=True):
                    view[:, :, :filled] = old[:, :, :filled]
                block.layers[number] = views
        self._bytes = None


def _allocate(like: Tensor, tokens: int) -> Tensor:
    """A CPU reads a head's keys fastest side by side, and flash attention a token's."""
    _, heads, _, size = like.shape
    if like.is_cpu:
        return like.new_empty(1, heads, tokens, size)
    return like.new_empty(1, tokens, heads, size).transpose(1, 2)


class _InPlace(DynamicCache):  # type: ignore[misc]
    """What a stock model takes for its cache. Attention is handed the whole pool."""

    def __init__(self) -> None:
        super().__init__()
        self.pool: Layers = {}
        self.columns = torch.zeros(0)
        """Where the tokens of this pass go."""

    def update(
        self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        all_keys, all_values = self.pool[layer]
        all_keys.index_copy_(2, self.columns, keys)
        return all_keys, all_values.index_copy_(2, self.columns, values)


class _Step(attention.Layout):
    """Which of the pool's keys each token of a pass sees."""

    def __init__(self, pairs: Sequence[tuple[Block, Feed]]) -> None:
        self._rows: list[tuple[slice, range, range]] = []
        """Each row's queries, its prefix's columns, and its own."""
        first = 0
        for block, feed in pairs:
            shared = block.prefix.columns if block.prefix else range(0)
            own = block.columns[: block.length + feed.start + feed.size]
            if shared and shared.stop == own.start:
                shared, own = range(0), range(shared.start, own.stop)
            self._rows.append((slice(first, first + feed.size), shared, own))
            first += feed.size
        prefixes = []
        for shared, group in groupby(self._rows, lambda row: row[1]):
            queries = [row[0] for row in group]
            if shared:
                span = slice(queries[0].start, queries[-1].stop)
                prefixes.append((span, slice(shared.start, shared.stop)))
        longest = max(len(shared) + len(own) for _, shared, own in self._rows)
        super().__init__(1, first, longest, prefixes)

    def kernel_for(
        self, query: Tensor, value: Tensor, options: kernels.Options
    ) -> type[kernels.Kernel]:
        kind = kernels.choose(query, value, options)
        folds = kind is kernels.OneByOne and kind.can_merge(query, value)
        return kernels.FewQueries if folds else kind

    def segments(self, window: int | None, *, with_prefix: bool, full: bool) -> Iterator[Segment]:
        for queries, shared, own in self._rows:
            keys = np.arange(own.start, own.stop)
            if with_prefix and shared:
                keys = np.concatenate([np.arange(shared.start, shared.stop), keys])
            if window:
                keys = keys[-(window + queries.stop - queries.start - 1) :]
            yield Segment(0, queries, keys, causal=True)
