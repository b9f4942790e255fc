"""Progress on standard error: a bar in a terminal, an occasional line in a log."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import Self, TypeVar

from rich import progress as bars
from rich.console import Console

from mmicl.io.errors import note

T = TypeVar("T")
SECONDS_BETWEEN_LINES = 15.0


class Progress:
    def __init__(self, title: str, total: int, done: int = 0, *, quiet: bool = False) -> None:
        self._title, self._total, self._done, self._quiet = title, total, done, quiet
        self._last_line = time.monotonic()
        self._bar = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            bars.TimeRemainingColumn(elapsed_when_finished=True),
            bars.TextColumn("{task.fields[detail]}", markup=False),
            console=Console(stderr=True),
            refresh_per_second=2,
            disable=quiet or not sys.stderr.isatty(),
        )
        self._task = self._bar.add_task(title, total=total, completed=done, detail="")

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def advance(self, count: int = 1, detail: str = "") -> None:
        self._done += count
        self._bar.update(self._task, completed=self._done, detail=detail)
        due = time.monotonic() - self._last_line > SECONDS_BETWEEN_LINES
        if due and self._bar.disable and not self._quiet:
            self._last_line = time.monotonic()
            note(f"{self._title} {self._done}/{self._total} {detail}".rstrip())


def track(items: Iterable[T], title: str, total: int) -> Iterator[T]:
    with Progress(title, total) as progress:
        for item in items:
            yield item
            progress.advance()
