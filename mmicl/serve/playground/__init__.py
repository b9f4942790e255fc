"""The playground's routes, a module for each tab. The page, in `static`, shows text as text."""

import threading
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from fastapi import APIRouter, Request
from fastapi.concurrency import run_in_threadpool
from starlette.datastructures import FormData

from mmicl.io.images.bank import ImageBank
from mmicl.io.images.decoding import thumbnail_uri
from mmicl.serve.guard import MAX_PLAYGROUND_BYTES
from mmicl.serve.playground import forms, free, labelled, open_answers
from mmicl.serve.service import Service, read_upload

Action = Callable[[FormData, threading.Event], Awaitable[dict[str, Any]]]
"""It takes a form, and the event that tells that nobody waits for it any more."""


def routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/playground", include_in_schema=False)

    @router.get("/setup")
    async def setup() -> dict[str, Any]:
        """The page refuses what is past a limit before it reads a file."""
        return {
            "has_way": bool(service.predictor.way),
            "most": {
                "examples": labelled.MAX_EXAMPLES,
                "open_examples": open_answers.MAX_EXAMPLES,
                "queries": forms.MAX_QUERIES,
                "images": free.MAX_IMAGES,
                "bytes": MAX_PLAYGROUND_BYTES,
            },
        }

    def add(path: str, action: Action) -> None:
        most = labelled.MAX_EXAMPLES + forms.MAX_QUERIES

        @router.post(path)
        async def route(request: Request) -> dict[str, Any]:
            async with request.form(max_files=most, max_fields=most) as form:
                return await action(form, request.state.ended)

    add("/thumbnail", lambda form, _: run_in_threadpool(_thumbnail, form))
    add("/classify", labelled.Tab(service).classify)
    add("/open", partial(open_answers.answer, service))
    add("/answer", partial(free.answer, service))
    return router


def _thumbnail(form: FormData) -> dict[str, Any]:
    """Check an image as it is added. Browsers cannot show every format that we read."""
    field = forms.read_text(form, "field", "Field")
    upload = read_upload(form.get("image"), field, bank := ImageBank())
    return {"thumbnail": thumbnail_uri(bank(upload.hash))}
