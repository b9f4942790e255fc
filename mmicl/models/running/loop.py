"""The decoding loop. Prompts join it as there is room, and each reply leaves it as it ends."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mmicl.models.hardware import send
from mmicl.models.running.decoder import Past, Tokens
from mmicl.models.running.language import Steps
from mmicl.models.running.writer import Writer

TOKENS_PER_WAIT = 8


class Arrival(NamedTuple):
    """Prompts that are read together."""

    writers: Mapping[int, Writer]
    """Of each prompt in turn, by a number that is its own."""
    prompts: Sequence[Tokens]
    past: Past | None = None


class Feed(NamedTuple):
    """One row's part of a pass."""

    row: int
    start: int
    """How many of the reply's tokens come first. Any that were fed beyond them are forgotten."""
    size: int = 1
    wanted: int = 1
    """After how many of its last tokens the logits are wanted."""


class Batch(ABC):
    """What runs the model for the loop, and holds the rows' keys and values."""

    ragged: bool
    """Whether a row can take several tokens in a pass, and forget some."""

    @abstractmethod
    def keep(self, rows: Sequence[int]) -> None:
        """Forget all other rows."""

    @abstractmethod
    def has_room(self, *, filling: bool) -> bool:
        """Whether more prompts may join: as the first since the last pass, or while `filling`."""

    @abstractmethod
    def read(self, rows: Sequence[int], prompts: Sequence[Tokens], past: Past | None) -> Tensor:
        """Add rows. Returns the logits after each prompt: [rows, vocabulary]."""

    @abstractmethod
    def step(self, feeds: Sequence[Feed], ids: Tensor) -> Tensor:
        """One pass over the tokens of all the rows, which lie end to end: [wanted, vocabulary]."""


class InStep(Batch):
    """Rows that start together and take one token a pass, for a model with a cache of its own."""

    ragged = False

    def __init__(self, start: Callable[[Sequence[Tokens], Past | None], Steps]) -> None:
        self._start = start
        self._rows: list[int] = []
        """Those of the last pass."""

    def keep(self, rows: Sequence[int]) -> None:
        if self._rows and not rows:
            self._rows = []
            self._steps.close()

    def has_room(self, *, filling: bool) -> bool:
        return not self._rows

    def read(self, rows: Sequence[int], prompts: Sequence[Tokens], past: Past | None) -> Tensor:
        self._rows, self._steps = list(rows), self._start(prompts, past)
        return next(self._steps)

    def step(self, feeds: Sequence[Feed], ids: Tensor) -> Tensor:
        kept = [self._rows.index(feed.row) for feed in feeds]
        self._rows = [feed.row for feed in feeds]
        return self._steps.send((ids, kept))


def write(batch: Batch, arrivals: Iterator[Arrival]) -> None:
    """Run until every writer has its reply. The batch is left empty, also after an error."""
    try:
        _run(batch, arrivals)
    finally:
        batch.keep([])


def _run(batch: Batch, arrivals: Iterator[Arrival]) -> None:
    live: dict[int, Writer] = {}
    drafts: dict[int, list[int]] = {}
    logits: list[Tensor] = []
    while True:
        filling = False
        while batch.has_room(filling=filling) and (arrival := next(arrivals, None)):
            for writer in arrival.writers.values():
                writer.tell()
            if _going_on(arrival.writers):
                logits.append(batch.read(list(arrival.writers), arrival.prompts, arrival.past))
                live, filling = {**live, **arrival.writers}, True
        if not live:
            return
        device = logits[0].device
        _choose(batch, live, logits[0] if len(logits) == 1 else torch.cat(logits), drafts)
        live, logits = _going_on(live), []
        batch.keep(list(live))
        drafting = batch.ragged and not _runs_ahead(live, device)
        drafts = {row: writer.draft() for row, writer in live.items() if drafting}
        if live:
            logits = [_feed(batch, live, drafts, device)]


def _going_on(writers: Mapping[int, Writer]) -> dict[int, Writer]:
    return {row: writer for row, writer in writers.items() if writer.reply is None}


def _runs_ahead(live: Mapping[int, Writer], device: torch.device) -> bool:
    """Whether tokens stay on a GPU for some passes, since the host must wait to look at them."""
    return device.type != "cpu" and all(writer.takes_likeliest for writer in live.values())


def _feed(
    batch: Batch, live: Mapping[int, Writer], drafts: Mapping[int, list[int]], device: torch.device
) -> Tensor:
    """One pass over each row's tokens that the model has not read, and its draft."""
    feeds, ids = [], []
    for row, writer in live.items():
        unread, draft = writer.ids[writer.fed :], drafts.get(row, [])
        if not batch.ragged:
            unread = unread[:1]
        feeds.append(Feed(row, writer.fed, len(unread) + len(draft), 1 + len(draft)))
        ids += unread + draft
        writer.fed += len(unread)
    return batch.step(feeds, send(torch.tensor(ids), device))


def _choose(
    batch: Batch, live: Mapping[int, Writer], logits: Tensor, drafts: Mapping[int, list[int]]
) -> None:
    """Hand each writer its logits."""
    if _runs_ahead(live, logits.device):
        room = min(writer.limit - len(writer.ids) for writer in live.values())
        columns = [logits.argmax(-1)]
        for ahead in range(min(TOKENS_PER_WAIT, room) - 1):
            feeds = [Feed(row, writer.fed + ahead) for row, writer in live.items()]
            columns.append(batch.step(feeds, columns[-1]).argmax(-1))
        for writer, ids in zip(live.values(), torch.stack(columns, 1).tolist(), strict=True):
            writer.advance(logits[:0], ids, draft=ids[:-1])
        return
    likeliest, first = logits.argmax(-1).tolist(), 0
    for row, writer in live.items():
        draft = drafts.get(row, [])
        own = slice(first, first + 1 + len(draft))
        writer.advance(logits[own], likeliest[own], draft)
        first = own.stop
