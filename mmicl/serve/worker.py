"""The one thread that runs the model. Prompts that wait together are answered in one batch."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple, ParamSpec, TypeVar

from starlette.exceptions import HTTPException

from mmicl.episodes.replies import Decoding
from mmicl.io.errors import UserError
from mmicl.io.images.decoding import ImageLoader
from mmicl.predictors.base import Predictor
from mmicl.ways.asking import Posed, answer_all

Arguments = ParamSpec("Arguments")
Outcome = TypeVar("Outcome")


class Question(NamedTuple):
    posed: Posed
    images: ImageLoader
    decoding: Decoding


class Piece(NamedTuple):
    """New text of the reply to one of a request's questions."""

    row: int
    text: str


Prepare = Callable[[], Sequence[Question]]
Event = Piece | list[str]


@contextmanager
def blaming_the_model() -> Iterator[None]:
    """For work whose input has been checked."""
    try:
        yield
    except UserError as error:
        cause = str(error).removesuffix(" The same command carries on.")
        raise HTTPException(502, f"The model did not answer: {cause}") from None


@dataclass
class _Request:
    model: Predictor
    prepare: Prepare
    ended: threading.Event
    send: Callable[[Event | Exception], None]
    wants_pieces: bool
    questions: Sequence[Question] = ()
    has_heard: bool = False


class Worker:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._waiting = deque[_Request]()

    async def run(
        self, work: Callable[Arguments, Outcome], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Outcome:
        """Have the model to oneself. Work that is cancelled while it waits never starts."""
        return await asyncio.wrap_future(self._thread.submit(work, *args, **kwargs))

    async def stream(
        self, model: Predictor, prepare: Prepare, ended: threading.Event, *, pieces: bool = True
    ) -> AsyncIterator[Event]:
        """The pieces of a request's replies, and then the list of the whole ones.

        `prepare` runs in the model's thread, as tokenizers serve one thread at a time.
        Once `ended` is set, no more is written.
        """
        events, loop = asyncio.Queue[Event | Exception](), asyncio.get_running_loop()

        def send(event: Event | Exception) -> None:
            loop.call_soon_threadsafe(events.put_nowait, event)

        self._waiting.append(_Request(model, prepare, ended, send, pieces))
        self._thread.submit(self._answer_waiting)
        while isinstance(event := await events.get(), Piece):
            yield event
        if isinstance(event, Exception):
            raise event
        yield event

    async def replies(
        self, model: Predictor, prepare: Prepare, ended: threading.Event
    ) -> list[str]:
        """As `stream`, without the pieces, each of which would wake another thread."""
        events = self.stream(model, prepare, ended, pieces=False)
        (replies,) = [event async for event in events if not isinstance(event, Piece)]
        return replies

    def _answer_waiting(self) -> None:
        waiting = [self._waiting.popleft() for _ in range(len(self._waiting))]
        for _, batch in groupby(filter(_prepare, waiting), lambda request: id(request.model)):
            _answer(list(batch))


def _prepare(request: _Request) -> bool:
    """Whether it has questions to be answered. A mistake is its own, and reaches no batch."""
    if request.ended.is_set():
        return False
    try:
        request.questions = request.prepare()
        for question in request.questions:
            request.model.check(question.decoding)
    except Exception as error:
        request.send(error)
        return False
    return True


def _answer(batch: Sequence[_Request]) -> None:
    """If a batch fails, each request is tried alone, so that one cannot spoil the others."""
    try:
        with blaming_the_model():
            replies = iter(_replies(batch))
    except Exception as error:
        for request in batch:
            if len(batch) == 1 or request.has_heard:
                request.send(error)
            elif not request.ended.is_set():
                _answer([request])
    else:
        for request in batch:
            request.send([next(replies) for _ in request.questions])


def _replies(batch: Sequence[_Request]) -> list[str]:
    owners = [(request, row) for request in batch for row in range(len(request.questions))]
    posed, loaders, decodings = zip(
        *(request.questions[row] for request, row in owners), strict=True
    )
    loader_of = {
        digest: loader
        for each, loader in zip(posed, loaders, strict=True)
        for digest in each.prompt.images
    }

    def listen(place: int, text: str) -> bool:
        request, row = owners[place]
        if request.ended.is_set():
            return False
        if text and request.wants_pieces:
            request.has_heard = True
            request.send(Piece(row, text))
        return True

    model = batch[0].model
    return answer_all(model, posed, lambda digest: loader_of[digest](digest), decodings, listen)
