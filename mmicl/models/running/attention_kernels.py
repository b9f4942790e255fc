"""Two ways to attend within segments: flash attention over all at once, or SDPA over each.

Queries, keys and values come as [rows, heads, tokens, size], and what was read goes back as
[rows, queries, heads, size]. Its weight, [rows, queries, heads], is the log-sum-exp of its scores.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import varlen
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from mmicl.models.hardware import send
from mmicl.models.running import cpu_attention
from mmicl.models.running.segments import Segment

MOST_COPIED_KEYS = 1 << 17
"""Segments that share keys each get a copy. One call of flash attention holds at most so many."""
_MOST_FLASH_SIZE = 256
_NAMES_GROUPS = "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters  # Not torch 2.11.


class Options(NamedTuple):
    scale: float | None
    dropout: float


class Kernel(ABC):
    """Prepared once for the segments of a pass, whose rows have so many queries and keys."""

    def __init__(
        self, segments: Sequence[Segment], queries: int, keys: int, window: int | None, like: Tensor
    ) -> None:
        self._segments, self._window = segments, window
        self._closed = queries == keys and all(len(s.keys) == s.size for s in segments)
        """Whether each segment sees only itself, as in training."""

    @staticmethod
    @abstractmethod
    def can_merge(query: Tensor, value: Tensor) -> bool:
        """Whether it gives weights. They carry no gradient."""

    @abstractmethod
    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor: ...

    @abstractmethod
    def attend_for_merging(
        self, query: Tensor, key: Tensor, value: Tensor, options: Options
    ) -> tuple[Tensor, Tensor]:
        """What was read, and its weight."""

    @staticmethod
    @abstractmethod
    def attend_to_all(
        query: Tensor, key: Tensor, value: Tensor, options: Options
    ) -> tuple[Tensor, Tensor]:
        """What every query reads of all the keys of one row, and its weight."""


def choose(query: Tensor, value: Tensor, options: Options) -> type[Kernel]:
    size = query.shape[-1]
    fits = size == value.shape[-1] and size <= _MOST_FLASH_SIZE and size % 8 == 0
    if fits and not options.dropout and query.dtype == torch.bfloat16 and has_flash(query.device):
        return Flash
    return OneByOne


def has_flash(device: torch.device) -> bool:
    built = device.type == "cuda" and torch.backends.cuda.is_flash_attention_available()
    return built and torch.cuda.get_device_capability(device) >= (8, 0)


def _end_to_end(rows: Tensor) -> Tensor:
    """[all tokens, heads, size]"""
    return rows.transpose(1, 2).flatten(0, 1)


def _in_rows(tokens: Tensor, query: Tensor) -> Tensor:
    return torch.unflatten(tokens, 0, (len(query), -1))


@dataclass(frozen=True)
class _Call:
    """The segments of one call of flash attention."""

    queries: Tensor | None
    keys: Tensor | None
    """Which of all tokens it takes, unless it takes them as they lie."""
    bounds: tuple[Tensor, Tensor, int, int]
    causal: bool


class Flash(Kernel):
    """Variable-length flash attention, which aligns a segment's last query with its last key."""

    def __init__(
        self, segments: Sequence[Segment], queries: int, keys: int, window: int | None, like: Tensor
    ) -> None:
        super().__init__(segments, queries, keys, window, like)
        groups = [list(segments)]
        as_they_lie = self._closed and all(segment.causal for segment in segments)
        if not as_they_lie:
            groups = list(_bounded_groups(segments))
        self._calls, taken = [], []
        for group in groups:
            sizes = [s.size for s in group], [len(s.keys) for s in group]
            own = [s.row * queries + np.arange(s.queries.start, s.queries.stop) for s in group]
            seen = [s.row * keys + s.keys for s in group]
            chosen = [None if as_they_lie else _sent(parts, like) for parts in (own, seen)]
            bounds = _bounds(*sizes, like.device)
            self._calls.append(_Call(chosen[0], chosen[1], bounds, group[0].causal))
            taken += own
        self._order = None if len(groups) == 1 else _sent([np.concatenate(taken).argsort()], like)

    @staticmethod
    def can_merge(query: Tensor, value: Tensor) -> bool:
        return not query.requires_grad

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        return self._joined([read for read, _ in self._each(query, key, value, options)], query)

    def attend_for_merging(
        self, query: Tensor, key: Tensor, value: Tensor, options: Options
    ) -> tuple[Tensor, Tensor]:
        read, weights = zip(*self._each(query, key, value, options), strict=True)
        return self._joined(read, query), self._joined(weights, query)

    @staticmethod
    def attend_to_all(
        query: Tensor, key: Tensor, value: Tensor, options: Options
    ) -> tuple[Tensor, Tensor]:
        parts = [_end_to_end(part) for part in (query, key, value)]
        bounds = _bounds([len(parts[0])], [len(parts[1])], query.device)
        read, weight = _flash(parts, bounds, (-1, -1), options)
        return _in_rows(read, query), _in_rows(weight, query)

    def _each(
        self, query: Tensor, key: Tensor, value: Tensor, options: Options
    ) -> Iterator[tuple[Tensor, Tensor]]:
        parts = [_end_to_end(part) for part in (query, key, value)]
        for call in self._calls:
            if call.keys is not None and any(part.requires_grad for part in parts):
                # The copies of the keys are made again for the gradient, in place of being kept.
                yield checkpoint(self._run, call, options, *parts, use_reentrant=False)
            else:
                yield self._run(call, options, *parts)

    def _run(self, call: _Call, options: Options, *parts: Tensor) -> tuple[Tensor, Tensor]:
        if call.queries is not None and call.keys is not None:
            indices = call.queries, call.keys, call.keys
            parts = tuple(p.index_select(0, i) for p, i in zip(parts, indices, strict=True))
        back, ahead = (self._window or 0) - 1, 0 if call.causal else -1
        return _flash(parts, call.bounds, (back, ahead), options)

    def _joined(self, parts: Sequence[Tensor], query: Tensor) -> Tensor:
        if self._order is None:
            return _in_rows(parts[0], query)
        return _in_rows(torch.cat(list(parts)).index_select(0, self._order), query)


def _bounded_groups(segments: Sequence[Segment]) -> Iterator[list[Segment]]:
    for causal in (True, False):
        group: list[Segment] = []
        copied = 0
        for segment in (segment for segment in segments if segment.causal == causal):
            if group and copied + len(segment.keys) > MOST_COPIED_KEYS:
                yield group
                group, copied = [], 0
            group.append(segment)
            copied += len(segment.keys)
        if group:
            yield group


def _sent(parts: Sequence[np.ndarray], like: Tensor) -> Tensor:
    return send(torch.from_numpy(np.concatenate(parts)), like.device)


def _bounds(
    queries: Sequence[int], keys: Sequence[int], device: torch.device
) -> tuple[Tensor, Tensor, int, int]:
    ends = [[0, *accumulate(sizes)] for sizes in (queries, keys)]
    query_ends, key_ends = send(torch.tensor(ends, dtype=torch.int32), device)
    # The most queries is only a bound. At 1, flash attention lays out its weights in another way.
    return query_ends, key_ends, max(*queries, 2), max(keys)


def _flash(
    parts: Sequence[Tensor], bounds: Sequence[Any], window: tuple[int, int], options: Options
) -> tuple[Tensor, Tensor]:
    query, key, value = parts
    more: dict[str, Any] = {"enable_gqa": True} if _NAMES_GROUPS else {}
    more |= {"scale": options.scale, "window_size": window}
    read, weight = varlen.varlen_attn(
        query, key, value, *bounds, return_aux=varlen.AuxRequest(lse=True), **more
    )
    return read, weight.detach().T


class OneByOne(Kernel):
    """For a CPU, for fp32, and for what else flash attention does not take."""

    def __init__(
        self, segments: Sequence[Segment], queries: int, keys: int, window: int | None, like: Tensor
    ) -> None:
        super().__init__(segments, queries, keys, window, like)
        self._masks = [self._mask(segment, like) for segment in segments]
        self._keys: list[slice | Tensor] = []
        for segment in segments:
            first, last = segment.keys[[0, -1]].tolist()
            unbroken = last - first + 1 == len(segment.keys)
            self._keys.append(slice(first, last + 1) if unbroken else _sent([segment.keys], like))

    def _mask(self, segment: Segment, like: Tensor) -> Tensor | None:
        """Over one segment's keys, where SDPA's own causality does not say it all."""
        queries, keys = segment.size, len(segment.keys)
        within_window = not self._window or keys <= self._window
        if within_window and (not segment.causal or queries in (1, keys)):
            return None
        seen = torch.ones(queries, keys, dtype=torch.bool, device=like.device)
        if segment.causal:
            seen = seen.tril(keys - queries)
        if self._window:
            seen = seen.triu(keys - queries - self._window + 1)
        return like.new_full(seen.shape, -torch.inf).masked_fill_(seen, 0)

    @staticmethod
    def can_merge(query: Tensor, value: Tensor) -> bool:
        return query.is_cpu and not query.requires_grad and query.shape[-1] == value.shape[-1]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        groups = query.shape[1] // key.shape[1]
        if not query.is_cpu:  # Otherwise a GPU would fall back to a kernel that keeps every score.
            key, value = (part.repeat_interleave(groups, 1) for part in (key, value))
        read = [_attend_one(*each, options) for each in self._each(query, key, value)]
        return _in_rows(torch.cat([*map(_end_to_end, read)]), query)

    def attend_for_merging(
        self, query: Tensor, key: Tensor, value: Tensor, options: Options
    ) -> tuple[Tensor, Tensor]:
        results = [_on_cpu(*each, options) for each in self._each(query, key, value)]
        read, weight = (
            torch.cat([*map(_end_to_end, parts)]) for parts in zip(*results, strict=True)
        )
        return _in_rows(read, query), _in_rows(weight, query)

    @staticmethod
    def attend_to_all(
        query: Tensor, key: Tensor, value: Tensor, options: Options
    ) -> tuple[Tensor, Tensor]:
        every_row = (part.expand(len(query), -1, -1, -1) for part in (key, value))
        read, weight = _on_cpu((query, *every_row), None, False, options)
        return read.transpose(1, 2), weight.transpose(1, 2)

    def _each(
        self, query: Tensor, key: Tensor, value: Tensor
    ) -> Iterator[tuple[tuple[Tensor, ...], Tensor | None, bool]]:
        """Each segment's queries, keys and values, its mask, and whether it is causal without."""
        sizes = [segment.size for segment in self._segments]

        def split(rows: Tensor) -> list[Tensor]:  # Unlike slices, its gradient is one copy.
            return [part.transpose(0, 1)[None] for part in torch.split(_end_to_end(rows), sizes)]

        def select(rows: Tensor) -> Iterator[Tensor]:
            for segment, columns in zip(self._segments, self._keys, strict=True):
                yield rows[segment.row, None, :, columns]

        take = split if self._closed else select
        parts = zip(split(query), take(key), take(value), strict=True)
        for segment, own, mask in zip(self._segments, parts, self._masks, strict=True):
            yield own, mask, segment.causal and mask is None and segment.size > 1


class FewQueries(OneByOne):
    """For decoding on a CPU, where reading the keys is most of the work. There is one row.

    The heads that share keys go in as the queries of one head, so that the keys are read once.
    """

    def __init__(
        self, segments: Sequence[Segment], queries: int, keys: int, window: int | None, like: Tensor
    ) -> None:
        super().__init__(segments, queries, keys, window, like)
        self._folded_masks: list[Tensor | None] = []

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        reads = [read for read, _ in self._results(query, key, value, options)]
        return _unfolded(reads, query)

    def attend_for_merging(
        self, query: Tensor, key: Tensor, value: Tensor, options: Options
    ) -> tuple[Tensor, Tensor]:
        reads, weights = zip(*self._results(query, key, value, options), strict=True)
        return _unfolded(reads, query), _unfolded(weights, query)

    @staticmethod
    def attend_to_all(
        query: Tensor, key: Tensor, value: Tensor, options: Options
    ) -> tuple[Tensor, Tensor]:
        read, weight = _on_cpu((_folded(query, key), key, value), None, False, options)
        return _unfolded([read], query), _unfolded([weight], query)

    def _results(
        self, query: Tensor, key: Tensor, value: Tensor, options: Options
    ) -> Iterator[tuple[Tensor, Tensor]]:
        groups = query.shape[1] // key.shape[1]
        if not self._folded_masks:
            masks = (m if m is None else m.repeat_interleave(groups, 0) for m in self._masks)
            self._folded_masks = list(masks)
        queries = torch.split(_folded(query, key), [s.size * groups for s in self._segments], 2)
        for own, keys, mask in zip(queries, self._keys, self._folded_masks, strict=True):
            yield _on_cpu((own, key[:, :, keys], value[:, :, keys]), mask, False, options)


def _attend_one(
    parts: Sequence[Tensor], mask: Tensor | None, causal: bool, options: Options
) -> Tensor:
    query, key, value = parts
    scale, dropout = options
    is_long = causal and query.shape[2] > cpu_attention.STEP and not dropout
    if is_long and query.dtype == torch.bfloat16 and cpu_attention.suits(query.device):
        return cpu_attention.attend(query, key, value, scale, causal=True)
    return scaled_dot_product_attention(
        query, key, value, mask, dropout, causal, scale=scale, enable_gqa=query.is_cpu
    )


def _folded(query: Tensor, key: Tensor) -> Tensor:
    """[1, heads of keys, tokens × heads that share them, size]"""
    return torch.unflatten(query, 1, (key.shape[1], -1)).transpose(2, 3).flatten(2, 3)


def _unfolded(parts: Sequence[Tensor], query: Tensor) -> Tensor:
    """[1, tokens, heads, …]"""
    joined = parts[0] if len(parts) == 1 else torch.cat(list(parts), 2)
    return torch.unflatten(joined, 2, (query.shape[2], -1)).transpose(1, 2).flatten(2, 3)


def _on_cpu(
    parts: Sequence[Tensor], mask: Tensor | None, causal: bool, options: Options
) -> tuple[Tensor, Tensor]:
    """The kernel behind SDPA on a CPU, which also gives the weight."""
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    read, weight = kernel(*parts, is_causal=causal, attn_mask=mask, scale=options.scale)
    return read, weight
