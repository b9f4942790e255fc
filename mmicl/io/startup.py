"""Keeping Python's garbage collector from walking torch's and transformers' million objects."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Around loading a model, whose imports make many objects and no garbage."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextmanager
def lasting_imports() -> Iterator[None]:
    """For a process of our own, before it loads a model. What exists by the end is never walked."""
    with collector_paused():
        yield
        gc.freeze()


def skip_last_collection() -> None:
    """For a process of our own. Its memory goes back to the system anyway."""
    atexit.register(gc.freeze)
