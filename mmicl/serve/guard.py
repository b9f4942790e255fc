"""Who may send requests, how large they may be, how many may wait, and when one is given up."""

import ipaddress
import secrets
import threading
from dataclasses import dataclass
from urllib.parse import urlsplit

import anyio
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mmicl.io.errors import UserError
from mmicl.serve.refusals import refuse

MAX_IMAGE_BYTES = 20 << 20
MAX_CHAT_BYTES = 64 << 20
MAX_PLAYGROUND_BYTES = 200 << 20
_FORM_BYTES = 1 << 16
"""Room for what a form puts around one image."""


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass(frozen=True)
class Access:
    host: str
    key: str
    queue: int

    def __post_init__(self) -> None:
        if not self.key and not is_loopback(self.host):
            raise UserError(
                f"--host {self.host} lets other machines in, so it needs a key. Set "
                "MMICL_SERVE_KEY, or give --key."
            )
        if not (self.key.isascii() and self.key.isprintable() and self.key == self.key.strip()):
            raise UserError("The key must be printable ASCII, with no space at either end.")


class Guard:
    """Every request that does work is a POST, and passes through here before it is read.

    It gets `state.ended`, which tells the model's thread that nobody waits for it any more.
    """

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access, self._in_hand = app, access, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["method"] == "POST":
            return await self._work(scope, receive, send)
        is_private = scope["type"] == "http" and scope["path"].startswith("/v1/")
        if is_private and (refusal := self._stranger(Headers(scope=scope))):
            return await refuse(scope["path"], refusal)(scope, receive, send)
        return await self._app(scope, receive, send)

    async def _work(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, most, read = Headers(scope=scope), _most_bytes(scope["path"]), 0

        async def limited() -> Message:
            nonlocal read
            message = await receive()
            read += len(message.get("body", b""))
            if read > most + _FORM_BYTES:
                await _discard(receive, message)
                raise _too_large(most)
            return message

        if refusal := self._stranger(headers) or self._no_room(headers, most):
            if "expect" not in headers:
                await _discard(receive, {"more_body": True})
            return await refuse(scope["path"], refusal)(scope, receive, send)
        return await _while_connected(self._holding_a_place, scope, limited, send)

    async def _holding_a_place(self, scope: Scope, receive: Receive, send: Send) -> None:
        ended = scope.setdefault("state", {})["ended"] = threading.Event()
        self._in_hand += 1
        try:
            await self._app(scope, receive, send)
        finally:
            self._in_hand -= 1
            ended.set()

    def _stranger(self, headers: Headers) -> HTTPException | None:
        key, host = self._access.key, headers.get("host", "")
        given = headers.get("authorization", "").partition(" ")[2]
        if key and not secrets.compare_digest(given.encode(), key.encode()):
            advice = "The key is missing or wrong. Send it as Authorization: Bearer KEY."
            return HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})
        # Without a key, a page from elsewhere that is open in the user's browser could call us.
        if not key and not _is_own_page(host, headers.get("origin", f"http://{host}")):
            return HTTPException(
                403, "Without a key, only this machine's address and page may call."
            )
        return None

    def _no_room(self, headers: Headers, most: int) -> HTTPException | None:
        if int(headers.get("content-length", 0)) > most + _FORM_BYTES:
            return _too_large(most)
        if self._in_hand >= self._access.queue:
            advice = f"The queue of {self._access.queue} requests is full. Try again shortly."
            return HTTPException(503, advice, {"Retry-After": "1"})
        return None


async def _while_connected(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Run a request, and cancel it if its client goes away."""
    is_read = anyio.Event()

    async def read_body() -> Message:
        if is_read.is_set():
            await anyio.sleep_forever()  # Only `watch` listens from here on.
        if not (message := await receive()).get("more_body"):
            is_read.set()
        if message["type"] == "http.disconnect":
            await anyio.sleep_forever()
        return message

    async def watch() -> None:
        await is_read.wait()
        await receive()  # After the body, only the end of the connection can come.
        tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(watch)
        await app(scope, read_body, send)
        tasks.cancel_scope.cancel()


def _most_bytes(path: str) -> int:
    if path.startswith("/playground/"):
        return MAX_PLAYGROUND_BYTES
    return MAX_CHAT_BYTES if path.startswith("/v1/chat/") else MAX_IMAGE_BYTES


def _is_own_page(host: str, origin: str) -> bool:
    try:
        return origin == f"http://{host}" and is_loopback(urlsplit(origin).hostname or "")
    except ValueError:
        return False


def _too_large(most: int) -> HTTPException:
    return HTTPException(413, f"The upload is larger than {most >> 20} MB.")


async def _discard(receive: Receive, message: Message) -> None:
    """Read on, up to a point: a client that is still sending would see only a broken connection."""
    read = 0
    while message.get("more_body") and read < MAX_PLAYGROUND_BYTES:
        message = await receive()
        read += len(message.get("body", b""))
