"""Failures as HTTP replies: OpenAI's routes give them in OpenAI's shape, and ours as `detail`."""

from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from mmicl.io.errors import UserError, printable

_CODES = {401: "invalid_api_key"}


class Refusal(HTTPException):
    """A mistake in a chat request, with the field at fault and OpenAI's code for it."""

    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(status, message)
        self.param, self.code = param and printable(param), code


def refuse(path: str, error: Exception) -> JSONResponse:
    """The reply to a request for `path` that ended in `error`."""
    is_openai = path.startswith("/v1/") and path != "/v1/classify"
    failure = _with_status(error, 400 if is_openai else 422)
    body = openai_error(failure) if is_openai else {"detail": printable(failure.detail)}
    return JSONResponse(body, failure.status_code, failure.headers)


def openai_error(error: Exception) -> dict[str, Any]:
    failure = _with_status(error, 400)
    return {
        "error": {
            "message": printable(failure.detail),
            "type": "server_error" if failure.status_code >= 500 else "invalid_request_error",
            "param": failure.param if isinstance(failure, Refusal) else None,
            "code": failure.code
            if isinstance(failure, Refusal)
            else _CODES.get(failure.status_code),
        }
    }


def _with_status(error: Exception, of_a_mistake: int) -> HTTPException:
    if isinstance(error, HTTPException):
        return error
    if isinstance(error, UserError):
        return HTTPException(of_a_mistake, str(error))
    if isinstance(error, RequestValidationError):
        field, problem = error.errors()[0]["loc"][-1], error.errors()[0]["msg"]
        cause = "send a file in this multipart field" if field == "image" else problem
        return HTTPException(of_a_mistake, f"{field}: {cause}.")
    return HTTPException(500, "The server failed. Its standard error has the cause.")
