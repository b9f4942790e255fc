"""Where tasks run: here, in a process pool, or on Ray. Results always come back in order."""

import multiprocessing
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any, Literal, TypeVar

from mmicl.io.errors import UserError
from mmicl.io.processes import follow_supervisors

ExecutorName = Literal["local", "ray"]
T = TypeVar("T")
_KILLED = "A worker was killed, perhaps for memory. The same command carries on."


@dataclass(frozen=True)
class Executor:
    submit: Callable[[Callable[[], Any]], Callable[[], Any]]
    """Starts a task, and returns the function that waits for its result."""
    workers: int

    def run(self, tasks: Iterable[Callable[[], T]]) -> Iterator[T]:
        """Only a few tasks exist at once, so memory does not grow with their number."""
        waiting: deque[Callable[[], T]] = deque()
        for task in tasks:
            waiting.append(self.submit(task))
            if len(waiting) > 2 * self.workers - 1:
                yield waiting.popleft()()
        while waiting:
            yield waiting.popleft()()


@contextmanager
def open_executor(
    name: ExecutorName, workers: int | None, address: str | None
) -> Iterator[Executor]:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    if name == "ray":
        yield from _ray(workers, address or os.environ.get("RAY_ADDRESS"))
    elif (workers or cores) == 1:
        yield Executor(lambda task: task, 1)
    else:
        yield from _pool(workers or cores)


def _start_worker(parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    follow_supervisors(parent)


@contextmanager
def _without_main() -> Iterator[None]:
    """Hide the user's script from a new worker, which would otherwise run all of it again."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _pool(workers: int) -> Iterator[Executor]:
    # These libraries keep threads, whose locks a forked child would wait on for ever.
    forkable = sys.platform == "linux" and not {"torch", "av"} & sys.modules.keys()
    context = multiprocessing.get_context("fork" if forkable else "spawn")
    pool = ProcessPoolExecutor(workers, context, _start_worker, (os.getpid(),))

    def submit(task: Callable[[], Any]) -> Callable[[], Any]:
        with _without_main():
            return pool.submit(task).result

    try:
        submit(int)()  # Fork now, while this process is small and holds no lock.
        yield Executor(submit, workers)
    except BrokenExecutor:
        raise OSError(_KILLED) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _call(task: Callable[[], T]) -> T:
    return task()


def _ray(workers: int | None, address: str | None) -> Iterator[Executor]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if not address:  # Despite its name, this keeps a local Ray on the loopback address on Linux.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    try:
        import ray
    except ImportError:
        raise UserError("executor=ray needs Ray: install mmicl's extra [ray].") from None
    local = {"num_cpus": workers, "include_dashboard": False}
    try:
        ray.init(
            address or "local",
            logging_level="error",
            log_to_driver=False,
            **({} if address else local),
        )
    except (ConnectionError, ValueError) as error:
        raise UserError(f"Cannot reach Ray at {address}: {error}") from None

    def result(reference: Any) -> Any:
        try:
            return ray.get(reference)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except ray.exceptions.RayError:
            raise OSError(_KILLED) from None

    try:
        remote = ray.remote(_call)
        size = workers or int(ray.cluster_resources().get("CPU", 1))
        yield Executor(lambda task: partial(result, remote.remote(task)), size)
    finally:
        ray.shutdown()
