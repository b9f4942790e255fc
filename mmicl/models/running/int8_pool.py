"""Decoding in int8: many rows take a pass in torch together, and few take the graph in turn."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmicl.models.running.decoder import Decoder
from mmicl.models.running.int8_graph import cache_names
from mmicl.models.running.loop import Feed
from mmicl.models.running.pool import ROOM, Block, Pool

MOST_IN_TURN = 4
"""In turn, each row reads all the weights again."""


class _Bound(NamedTuple):
    """A row whose tensors the graph knows."""

    binding: Any
    room: int
    angles: list[Tensor]
    """Held only so that their memory lasts."""


class Int8Pool(Pool):
    def __init__(self, decoder: Decoder, session: Callable[[], Any]) -> None:
        """`session` gives the model's graph. It is not asked for unless a pass needs it."""
        super().__init__(decoder)
        self._session, self._threads = session, torch.get_num_threads()
        self._bound: dict[int, _Bound] = {}

    def keep(self, rows: Sequence[int]) -> None:
        if len(rows) < len(self.blocks):  # Only now can other work follow.
            self._bound = {row: self._bound[row] for row in rows if row in self._bound}
            _use_threads(self._threads)
        super().keep(rows)

    def step(self, feeds: Sequence[Feed], ids: Tensor) -> Tensor:
        if len(feeds) > MOST_IN_TURN:
            self._bound = {}
            return super().step(feeds, ids)
        session = self._session()
        _use_threads(1)  # torch's idle threads would spin on the cores that the graph needs.
        embeddings = self.decoder.model.get_input_embeddings()(ids)
        pairs = zip(feeds, embeddings.split([feed.size for feed in feeds]), strict=True)
        return torch.cat([self._pass(session, feed, own) for feed, own in pairs])

    def _pass(self, session: Any, feed: Feed, embeddings: Tensor) -> Tensor:
        block, bound = self.blocks[feed.row], self._bound.get(feed.row)
        block.written = feed.start
        if not bound or block.length + feed.start + feed.size > bound.room:
            bound = self._bound[feed.row] = self._bind(session, block, ROOM + feed.size)
        length = block.length + feed.start + feed.size
        given = {
            "embeddings": embeddings[None].numpy(),
            "last_column": np.array([length - 1], np.int32),
            "length": np.array(length, np.int32),
            "wanted": np.arange(feed.size - feed.wanted, feed.size, dtype=np.int32),
        }
        for name, values in given.items():
            bound.binding.bind_cpu_input(name, values)
        vocabulary = self.decoder.model.get_output_embeddings().out_features
        logits = torch.empty(1, feed.wanted, vocabulary)
        bound.binding.bind_output("logits", *_place_of(logits))
        session.run_with_iobinding(bound.binding)
        return logits[0]

    def _bind(self, session: Any, block: Block, more: int) -> _Bound:
        """Move a row and its prefix to tensors of its own, which the graph writes in place."""
        binding, pieces = session.io_binding(), [each for each in (block.prefix, block) if each]
        for number, parts in block.layers.items():
            for kind, name in enumerate(cache_names(number)):
                filled = [p.layers[number][kind][:, :, : p.length + p.written] for p in pieces]
                _, heads, _, size = parts[kind].shape
                parts[kind] = torch.cat([*filled, torch.zeros(1, heads, more, size)], 2)
                binding.bind_input(name, *_place_of(parts[kind]))
                binding.bind_output(f"new_{name}", *_place_of(parts[kind]))
        block.length = sum(piece.length for piece in pieces)
        block.prefix, block.columns = None, range(0)
        room = block.length + block.written + more
        positions = torch.arange(room) + block.position - block.length
        both = self.decoder.model.get_decoder().rotary_emb(self.decoder.like, positions[None])
        angles = [part[0].chunk(2, -1)[0].contiguous() for part in both]  # The halves are equal.
        for name, part in zip(("cos", "sin"), angles, strict=True):
            binding.bind_input(name, *_place_of(part))
        return _Bound(binding, room, angles)


def _use_threads(count: int) -> None:
    if torch.get_num_threads() != count:  # Setting them empties oneDNN's cache.
        torch.set_num_threads(count)


def _place_of(tensor: Tensor) -> tuple[Any, ...]:
    """How ONNX Runtime is told of a contiguous tensor's memory."""
    return "cpu", 0, np.float32, tuple(tensor.shape), tensor.data_ptr()
