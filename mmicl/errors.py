"""The errors that a user can put right, and notes for the user."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """A mistake in input or settings. Commands print its message alone and exit with status 2."""


class TrainingError(Exception):
    """A run that cannot go on, such as one whose loss is not finite. Exit status 1."""


def note(message: str) -> None:
    """Tell the user something, on standard error, with control characters made visible."""
    text = "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in message)
    print(text, file=sys.stderr, flush=True)


def shorten(value: object, width: int = 60) -> str:
    """A value as a message quotes it."""
    text = repr(value)
    return text if len(text) <= width else text[: width - 1] + "…"


def first_line(error: BaseException) -> str:
    """The start of a library's error, for a message of ours."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0]


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Turn expected failures into one message and an exit status."""
    try:
        yield
    except (UserError, PermissionError, FileNotFoundError, NotADirectoryError) as error:
        note(f"error: {error}")
        raise SystemExit(2) from None
    except (TrainingError, OSError) as error:
        note(f"error: {error}")
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        note("Interrupted. The same command carries on from here.")
        raise SystemExit(130) from None
