"""The application of `mmicl serve`, and running it. An upload never gets a name on disk."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException

from mmicl.io.errors import UserError, note
from mmicl.io.version import __version__
from mmicl.serve import api, chat, playground
from mmicl.serve.guard import Access, Guard
from mmicl.serve.refusals import refuse
from mmicl.serve.service import Service

SECONDS_TO_FINISH = 3
_STATIC = Path(__file__).with_name("static")
_KINDS = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
_POLICY = "default-src 'self'; img-src data:; frame-ancestors 'none'"


def application(service: Service, access: Access) -> FastAPI:
    # FastAPI's own pages about the routes would load scripts from other sites.
    app = FastAPI(title="mmicl", version=__version__, docs_url=None, redoc_url=None)
    # The guard checks the key. This only tells OpenAPI of it.
    keyed = [Depends(HTTPBearer(auto_error=False))] if access.key else []
    app.include_router(api.routes(service, access, keyed))
    app.include_router(chat.routes(service), dependencies=keyed)
    app.include_router(playground.routes(service))
    for file in (file for file in _STATIC.iterdir() if file.suffix in _KINDS):
        path = "/" if file.name == "index.html" else f"/{file.name}"
        app.add_api_route(path, _page(file), include_in_schema=False)
    for kind in (UserError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)
    app.add_middleware(Guard, access=access)
    return app


def _page(file: Path) -> Callable[[], Awaitable[Response]]:
    content, kind = file.read_bytes(), _KINDS[file.suffix]

    async def send() -> Response:
        return Response(content, headers={"Content-Security-Policy": _POLICY}, media_type=kind)

    return send


async def _refuse(request: Request, error: Exception) -> Response:
    return refuse(request.scope["path"], error)


def reserve(host: str, port: int) -> socket.socket:
    """Take the port before any long work. Connections are refused until `run`."""
    reserved = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        reserved.bind((host, port))
    except OSError as error:
        reserved.close()
        raise UserError(
            f"Port {port} of {host} is taken or not allowed ({error.strerror}). Choose another "
            "with --port or --host."
        ) from None
    return reserved


def run(service: Service, access: Access, reserved: socket.socket) -> None:
    app = application(service, access)
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=SECONDS_TO_FINISH)
    reserved.listen()
    host = f"[{access.host}]" if ":" in access.host else access.host
    address = f"http://{host}:{reserved.getsockname()[1]}"
    note(f"OpenAI's clients take {address}/v1 as their base URL, and {service.name} as the model.")
    note(f"The playground is at {address}. Ctrl-C ends it.")
    try:
        _until_interrupted(uvicorn.Server(config), reserved)
    except KeyboardInterrupt:
        note("The server has stopped.")


def _until_interrupted(server: uvicorn.Server, reserved: socket.socket) -> None:
    """A notebook's thread has an event loop already, so there the server gets another thread."""
    if not _has_event_loop():
        server.run([reserved])
        return
    with ThreadPoolExecutor(1) as thread:
        try:
            thread.submit(server.run, [reserved]).result()
        finally:
            server.should_exit = True


def _has_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
