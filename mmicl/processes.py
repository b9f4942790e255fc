"""Child processes that end with the command that started them."""

import os
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence

import psutil

_SUPERVISORS = "MMICL_SUPERVISORS"


def run_child(command: Sequence[str], env: Mapping[str, str] | None = None) -> int:
    """Run a command to its end. If it calls `follow_supervisors`, it never outlives us."""
    chain = f"{os.environ.get(_SUPERVISORS, '')} {os.getpid()}"
    child = subprocess.Popen(command, env={**os.environ, **(env or {}), _SUPERVISORS: chain})
    try:
        status = child.wait()
    except BaseException:
        child.terminate()
        child.wait()
        raise
    return 128 - status if status < 0 else status


def follow_supervisors(*pids: int) -> None:
    """Exit as soon as a supervisor is gone, so that a `kill -9` leaves nothing writing."""
    watched = [*pids, *map(int, os.environ.get(_SUPERVISORS, "").split())]

    def watch() -> None:
        try:
            while all(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE for pid in watched):
                time.sleep(0.5)
        except psutil.NoSuchProcess:
            pass
        os._exit(1)

    if watched:
        threading.Thread(target=watch, daemon=True).start()
