"""Child processes that end with the command that started them, and their environment."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from itertools import takewhile
from pathlib import Path

import psutil

NO_GPU = "-1"
_SUPERVISORS = "MMICL_SUPERVISORS"


def name_accelerator() -> None:
    """Where a machine has no accelerator's device file, spare DeepSpeed its search and warning."""
    signs = ("nvidia*", "kfd", "dxg", "dri", "accel", "davinci*")
    if sys.platform != "linux" or not any(any(Path("/dev").glob(sign)) for sign in signs):
        os.environ.setdefault("DS_ACCELERATOR", "cpu")


def listed_gpus() -> list[str] | None:
    """The numbers or UUIDs in `CUDA_VISIBLE_DEVICES`, if it is set. CUDA reads up to a -1."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return None
    return list(takewhile(lambda name: name not in ("", NO_GPU), map(str.strip, listed.split(","))))


def run_child(command: Sequence[str], env: Mapping[str, str] | None = None) -> int:
    """Run a command to its end. If it calls `follow_supervisors`, it never outlives us."""
    chain = f"{os.environ.get(_SUPERVISORS, '')} {os.getpid()}"
    child = subprocess.Popen(command, env={**os.environ, **(env or {}), _SUPERVISORS: chain})
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # No other may set a handler.
            before = signal.signal(signal.SIGTERM, lambda *_: _terminate(child.pid))
            stack.callback(signal.signal, signal.SIGTERM, before)
        try:
            status = child.wait()
        except BaseException:
            _end(child)
            raise
    return 128 - status if status < 0 else status


def _end(child: subprocess.Popen[bytes]) -> None:
    """Stop a child and all below it. Ranks save first, unless a second interrupt comes."""
    family = []
    try:
        with suppress(psutil.Error):
            family = psutil.Process(child.pid).children(recursive=True)
        _terminate(child.pid)
        child.wait()
    finally:
        child.kill()
        child.wait()
        for process in family:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(family, timeout=5)


def _terminate(pid: int) -> None:
    """Training ranks get the signal themselves, so that they have all the time there is to save."""
    with suppress(psutil.Error):
        child = psutil.Process(pid)
        below = child.children(recursive=True)
        ranks = [p for p in below if any(w.startswith("--local_rank=") for w in p.cmdline())]
        for process in ranks or [child]:
            process.terminate()


def when_gone(pids: Sequence[int], act: Callable[[], object]) -> None:
    """Act, on another thread, as soon as one of these processes has ended."""

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            while all(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE for pid in pids):
                time.sleep(0.5)
        act()

    if pids:
        threading.Thread(target=watch, daemon=True).start()


def follow_supervisors(*pids: int) -> None:
    """Exit as soon as a supervisor is gone, so that a `kill -9` leaves nothing writing."""
    when_gone([*pids, *map(int, os.environ.get(_SUPERVISORS, "").split())], lambda: os._exit(1))
