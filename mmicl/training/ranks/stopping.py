"""Stopping on request, as when a job is pre-empted: the ranks save together, and then exit."""

import signal
import threading

import psutil

from mmicl.io.processes import when_gone

STATUS = 128 + signal.SIGTERM
_LAUNCHERS = (
    "/deepspeed",
    "deepspeed.launcher.runner",
    "deepspeed.launcher.launch",
    "mmicl.training.ranks.launch",
)


def listen_for_stop() -> threading.Event:
    """Set by SIGTERM, to this rank or to the `deepspeed` command, which does not pass it on."""
    asked = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: asked.set())
    launchers = []
    for parent in psutil.Process().parents()[:2]:
        try:
            program = parent.cmdline()[:4]
        except psutil.Error:
            break
        if not any(word.endswith(_LAUNCHERS) for word in program):
            break
        launchers.append(parent.pid)
    when_gone(launchers, asked.set)
    return asked
