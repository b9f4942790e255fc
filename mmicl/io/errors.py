"""The errors that a user can put right, and notes for the user."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, TextIO, cast

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
PATH_ERRORS = (PermissionError, FileNotFoundError, NotADirectoryError)
"""The system's errors that count as a user's mistake."""


class UserError(Exception):
    """A mistake in input or settings. Commands print its message alone and exit with status 2."""


class TrainingError(Exception):
    """A run that cannot go on, such as one whose loss is not finite. Exit status 1."""


class LaunchError(TrainingError):
    """Ranks that ended with no error of ours. The command exits with their status."""

    def __init__(self, status: int) -> None:
        super().__init__(f"The ranks ended with status {status}, before their work was done.")
        self.status = status


def printable(text: str) -> str:
    """Text for a terminal, with control characters made visible."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def note(message: str) -> None:
    """Tell the user something, on standard error."""
    print(printable(message), file=sys.stderr, flush=True)


def one_line(value: object) -> str:
    """A user's text for a row of a table: on one line, with control characters made visible."""
    return _visible(" ".join(str(value).split()))


def _visible(text: str) -> str:
    return _CONTROLS.sub(lambda match: repr(match[0])[1:-1], text)


class _PlainStream:
    """A stream that shows the control characters written to it, so that no terminal obeys them."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(_visible(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def plain_output() -> AbstractContextManager[object]:
    """Within this, nothing that is printed can move the cursor or recolour the terminal."""
    return redirect_stdout(cast(TextIO, _PlainStream(sys.stdout)))


def shorten(value: object, width: int = 60) -> str:
    """A value as a message quotes it."""
    text = repr(value)
    return text if len(text) <= width else text[: width - 1] + "…"


def first_line(error: BaseException) -> str:
    """The start of a library's error, for a message of ours."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0]


@contextmanager
def exit_on_error(saved: Path | None = None) -> Iterator[None]:
    """Turn expected failures into one message and an exit status.

    A child process adds its message to the file `saved`, for its parent to raise.
    """
    try:
        yield
    except (UserError, TrainingError, OSError) as error:
        status = 2 if isinstance(error, (UserError, *PATH_ERRORS)) else 1
        if not (saved and _save(saved, status, error)):
            note(f"error: {error}")
        raise SystemExit(error.status if isinstance(error, LaunchError) else status) from None
    except KeyboardInterrupt:
        note("Interrupted. The same command carries on from here.")
        raise SystemExit(130) from None


def _save(path: Path, status: int, error: Exception) -> bool:
    try:
        with path.open("a") as stream:
            stream.write(json.dumps([status, str(error)]) + "\n")
    except OSError:  # The disk may be full.
        return False
    return True


def raise_saved_error(path: Path) -> None:
    """Raise the first error that a child process saved, if there is one."""
    line, whole, _ = (path.read_text() if path.exists() else "").partition("\n")
    if whole:
        status, message = json.loads(line)
        raise (UserError if status == 2 else TrainingError)(message)
