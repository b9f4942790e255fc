"""Before a job starts, its ranks meet: all must come, and all must mean the same job."""

import json
import os
import socket
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any

import psutil
from torch import distributed

from mmicl.io.errors import TrainingError, UserError, first_line, note
from mmicl.models.checkpoint import list_checkpoints
from mmicl.outputs.owning import differences
from mmicl.training.job import Job
from mmicl.training.ranks import stopping

JOIN_SECONDS = "MMICL_JOIN_SECONDS"
_QUIET_SECONDS = 30
_POLL_SECONDS = 0.1
# Paths may differ between nodes. What they hold is compared by the job's identity.
_OF_A_NODE = {"data", "out", "init", "model", "cache", "readers"}


class Meeting:
    """Held at rank 0's address. torch's own takes its place there, while this object lives."""

    def __init__(self, usual_seconds: float, stop: threading.Event | None = None) -> None:
        self._rank, self._size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self._host, self._port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        self._seconds = _join_seconds(usual_seconds)
        self._stop = stop or threading.Event()
        self._began = time.monotonic()
        self._announced = os.environ.get("LOCAL_RANK", "0") != "0"
        self._missing = [0]

    def hold(self, job: Job | None) -> None:
        """Wait for every rank, and refuse one whose job or checkpoints are not rank 0's."""
        self._store = self._open_store()
        ranks = range(self._size)
        try:
            self._store.set(f"joined/{self._rank}", json.dumps(_introduction(job)))
            self._wait_for_all("joined")
            guests = [json.loads(self._store.get(f"joined/{rank}")) for rank in ranks]
            self._store.set(f"read/{self._rank}", "")
            if self._rank == 0:  # If it refused at once, the others could not read why.
                self._wait_for_all("read")
        except distributed.DistError:
            raise TrainingError(f"Rank 0 stopped before the job began. {self._absence}") from None
        for rank, guest in enumerate(guests):
            _check_same(guests[0], guest, f"Rank {rank} on {guest['host']}")

    def choose_interface(self) -> None:
        """Gloo listens where the host's name points, which often is loopback. Use the interface
        that leads to rank 0."""
        with suppress(OSError):
            places = socket.getaddrinfo(self._host, self._port, type=socket.SOCK_DGRAM)
            with socket.socket(places[0][0], socket.SOCK_DGRAM) as probe:
                probe.connect(places[0][4])  # It sends nothing, and only finds the route.
                own = probe.getsockname()[0]
            for name, addresses in psutil.net_if_addrs().items():
                if own in (address.address for address in addresses):
                    os.environ.setdefault("GLOO_SOCKET_IFNAME", name)

    def _open_store(self) -> Any:
        hosting = self._rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        while not hosting and not _is_listening(self._host, self._port):
            self._pause()
        try:
            store = distributed.TCPStore(  # type: ignore[attr-defined]
                self._host,
                self._port,
                is_master=hosting,
                timeout=timedelta(seconds=self._seconds),
                wait_for_workers=False,
                multi_tenant=True,
            )
        except distributed.DistError as error:
            raise UserError(
                f"The ranks cannot meet at {self._host}:{self._port}. Give every node another "
                f"--master_port. {first_line(error)}"
            ) from None
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        return distributed.PrefixStore(f"mmicl/{attempt}", store)  # type: ignore[attr-defined]

    def _wait_for_all(self, event: str) -> None:
        self._missing = list(range(self._size))
        while True:
            self._missing = [r for r in self._missing if not self._store.check([f"{event}/{r}"])]
            if not self._missing:
                return
            self._pause()

    def _pause(self) -> None:
        waited = time.monotonic() - self._began
        if self._stop.is_set():
            raise SystemExit(stopping.STATUS)
        if waited > self._seconds:
            raise TrainingError(
                f"{self._absence} Gave up after {self._seconds:g} seconds. Start the same command "
                f"on every node, and read the missing one's log. {JOIN_SECONDS} waits longer."
            )
        if waited > _QUIET_SECONDS and not self._announced:
            self._announced = True
            note(f"{self._absence} Waiting for up to {self._seconds:g} seconds.")
        time.sleep(_POLL_SECONDS)

    @property
    def _absence(self) -> str:
        listed = ", ".join(map(str, self._missing))
        who = f"Rank {listed} has" if len(self._missing) == 1 else f"Ranks {listed} have"
        return f"{who} not joined the job of {self._size} ranks at {self._host}:{self._port}."


def _join_seconds(usual: float) -> float:
    with suppress(ValueError):
        if (seconds := float(os.environ.get(JOIN_SECONDS, usual))) > 0:
            return seconds
    raise UserError(f"{JOIN_SECONDS} must be a number of seconds above 0.")


def _is_listening(host: str, port: int) -> bool:
    """torch would wait twice as long as it is told to, and log every attempt."""
    try:
        socket.create_connection((host, port), timeout=2).close()
    except OSError:
        return False
    return True


def _introduction(job: Job | None) -> dict[str, Any]:
    settings, checkpoints = {}, []
    if job:
        settings = job.identity | job.config.model_dump(mode="json", exclude=_OF_A_NODE)
        checkpoints = [path.name for path in list_checkpoints(job.config.out)]
    return {"host": socket.gethostname(), "job": settings, "checkpoints": checkpoints}


def _check_same(first: Mapping[str, Any], other: Mapping[str, Any], who: str) -> None:
    if changes := list(differences(first["job"], other["job"])):
        raise UserError(
            f"{who} was given another job than rank 0: {'; '.join(changes[:5])}. "
            "Start the same command, with the same data, on every node."
        )
    if first["checkpoints"] != other["checkpoints"]:
        seen, own = (", ".join(each["checkpoints"]) or "none" for each in (first, other))
        raise UserError(
            f"{who} sees other checkpoints ({own}) than rank 0 ({seen}). Move the run to storage "
            "that every node sees, and name it in out."
        )
