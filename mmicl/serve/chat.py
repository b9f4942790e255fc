"""OpenAI's routes: the list of models, and chat completions, whole or as a stream."""

import json
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException

from mmicl.episodes.replies import CutReply, Reply, TokenChoice, usage_of
from mmicl.io.errors import shorten
from mmicl.serve.chat_request import ChatRequest
from mmicl.serve.conversation import Conversation
from mmicl.serve.refusals import Refusal, openai_error
from mmicl.serve.service import Service, usual_decoding
from mmicl.serve.worker import Event, Piece, Question

_LEAST_LOGPROB = -9999.0
"""JSON has no infinity, and OpenAI writes this."""


def routes(service: Service) -> APIRouter:
    router, model, worker = APIRouter(), service.predictor, service.worker
    card = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "mmicl"}

    def check_name(name: str | None) -> None:
        if name not in (None, service.name):
            cause = f"The model {shorten(name)} is not served. This server has {service.name!r}."
            raise Refusal(cause, "model", "model_not_found", 404)

    @router.get("/v1/models")
    async def models() -> dict[str, Any]:
        """The one model that is served."""
        return {"object": "list", "data": [card]}

    @router.get("/v1/models/{name:path}")
    async def one_model(name: str) -> dict[str, Any]:
        check_name(name)
        return card

    @router.post("/v1/chat/completions")
    async def complete(request: Request) -> Response:
        """OpenAI's chat completions, with inline images."""
        asked = await run_in_threadpool(ChatRequest.read, await request.body())
        check_name(asked.model)
        way = None if asked.as_written else model.way
        decodings = asked.decodings(usual_decoding(model, way))
        conversation = await run_in_threadpool(Conversation.read, asked.messages)

        def prepare() -> list[Question]:
            posed = conversation.pose(model, way, decodings[0], as_written=asked.as_written)
            return [Question(posed, conversation.images, decoding) for decoding in decodings]

        completion, ended = _Completion(asked, service.name), request.state.ended
        if not asked.stream:
            return JSONResponse(completion.whole(await worker.replies(model, prepare, ended)))
        events = worker.stream(model, prepare, ended)
        first = await anext(events)  # Until then, a failure can still have its own status.
        headers = {"Cache-Control": "no-cache"}
        return StreamingResponse(completion.lines(first, events), 200, headers, "text/event-stream")

    return router


class _Completion:
    """The reply to one request."""

    def __init__(self, asked: ChatRequest, name: str) -> None:
        self._asked = asked
        self._head = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": name,
        }

    def whole(self, replies: Sequence[str]) -> dict[str, Any]:
        choices = [
            {"message": {"role": "assistant", "content": reply}} | self._ending(index, reply)
            for index, reply in enumerate(replies)
        ]
        return self._head | {
            "object": "chat.completion",
            "choices": choices,
            "usage": _usage(replies),
        }

    async def lines(self, first: Event, later: AsyncIterator[Event]) -> AsyncIterator[str]:
        """Server-sent events. A failure on the way is the last of them."""
        try:
            for index in range(self._asked.n):
                yield self._delta(index, role="assistant", content="")
            event = first
            while isinstance(event, Piece):
                yield self._delta(event.row, content=event.text)
                event = await anext(later)
            for index, reply in enumerate(event):
                yield self._chunk([{"delta": {}} | self._ending(index, reply)])
            if self._asked.stream_options and self._asked.stream_options.include_usage:
                yield self._chunk([], usage=_usage(event))
            yield "data: [DONE]\n\n"
        except Exception as error:
            yield _line(openai_error(error))
            if not isinstance(error, HTTPException):
                raise

    def _delta(self, index: int, **delta: str) -> str:
        return self._chunk([{"index": index, "delta": delta, "finish_reason": None}])

    def _chunk(self, choices: list[dict[str, Any]], **more: Any) -> str:
        return _line(self._head | {"object": "chat.completion.chunk", "choices": choices} | more)

    def _ending(self, index: int, reply: str) -> dict[str, Any]:
        return {
            "index": index,
            "finish_reason": "length" if isinstance(reply, CutReply) else "stop",
            "logprobs": _logprobs(reply) if self._asked.logprobs else None,
        }


def _line(record: dict[str, Any]) -> str:
    return f"data: {json.dumps(record)}\n\n"


def _usage(replies: Sequence[str]) -> dict[str, int] | None:
    """Nothing where the model does not count tokens. The choices share one prompt."""
    counts = [usage for reply in replies if (usage := usage_of(reply))]
    if len(counts) < len(replies):
        return None
    read, written = counts[0].prompt_tokens, sum(usage.reply_tokens for usage in counts)
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _logprobs(reply: str) -> dict[str, Any]:
    def token(text: str, logprob: float) -> dict[str, Any]:
        return {"token": text, "logprob": max(_LEAST_LOGPROB, logprob), "bytes": [*text.encode()]}

    def with_likeliest(choice: TokenChoice) -> dict[str, Any]:
        likeliest = [token(*other) for other in choice.likeliest]
        return token(choice.text, choice.logprob) | {"top_logprobs": likeliest}

    if not isinstance(reply, Reply) or reply.logprobs is None:
        raise Refusal("This model gives no log-probabilities.", "logprobs", "unsupported_parameter")
    return {"content": [*map(with_likeliest, reply.logprobs)]}
