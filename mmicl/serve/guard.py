"""Who may send requests, how large they may be, and how many may wait."""

import ipaddress
import secrets
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mmicl.io.errors import UserError

MAX_IMAGE_BYTES = 20 << 20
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
    """Every request that does work is a POST, and passes through here before it is read."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access, self._in_hand = app, access, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            return await self._app(scope, receive, send)
        is_playground = scope["path"].startswith("/playground/")
        most = MAX_PLAYGROUND_BYTES if is_playground else MAX_IMAGE_BYTES
        headers, read = Headers(scope=scope), 0

        async def limited() -> Message:
            nonlocal read
            message = await receive()
            read += len(message.get("body", b""))
            if read > most + _FORM_BYTES:
                await _discard(receive, message)
                raise _too_large(most)
            return message

        if refusal := self._refusal(headers, most):
            if "expect" not in headers:
                await _discard(receive, {"more_body": True})
            reply = JSONResponse({"detail": refusal.detail}, refusal.status_code, refusal.headers)
            return await reply(scope, receive, send)
        self._in_hand += 1
        try:
            return await self._app(scope, limited, send)
        finally:
            self._in_hand -= 1

    def _refusal(self, headers: Headers, most: int) -> HTTPException | None:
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
        if int(headers.get("content-length", 0)) > most + _FORM_BYTES:
            return _too_large(most)
        if self._in_hand >= self._access.queue:
            advice = f"The queue of {self._access.queue} requests is full. Try again shortly."
            return HTTPException(503, advice, {"Retry-After": "1"})
        return None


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
