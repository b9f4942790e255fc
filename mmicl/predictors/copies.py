"""A model on several devices: a copy on each, and every batch shared out among them.

The first copy is in this process, and each other one in a process of its own. Callers see one
`Predictor`, so evaluations, suites, audits and the classifier need no code for it.
"""

import io
import os
import subprocess
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, suppress
from functools import partial
from itertools import pairwise
from multiprocessing.connection import Connection, Pipe
from typing import Any, cast

import numpy as np
from PIL import Image
from pydantic import Field

from mmicl.episodes.replies import Decoding, Listener
from mmicl.io.config import Section, validate
from mmicl.io.errors import PATH_ERRORS, TrainingError, UserError, note
from mmicl.io.images.bank import ImageBank
from mmicl.io.images.decoding import ImageLoader, load_image
from mmicl.io.processes import follow_supervisors, listed_gpus
from mmicl.predictors import loading
from mmicl.predictors.base import Predictor, Representations

ImageSender = Callable[[str], bytes | Image.Image]


class _Placement(Section):
    device: str = "auto"
    ranks: int | None = Field(None, ge=1)
    rank: int | None = None


def load_copies(name: str, values: Mapping[str, Any]) -> Predictor:
    """A model with a command's settings, as `ranks` copies: by default, one on each GPU.

    With `rank`, the user has started the processes, and each has a single copy.
    """
    placed = validate(_Placement, {k: values[k] for k in _Placement.model_fields if k in values})
    ranks = placed.ranks if placed.rank is None else 1
    precision = values.get("precision", "auto")
    changes = dict(values.get("model", {}))
    load = partial(loading.load_predictor, name, placed.device, precision, changes)
    if loading.is_endpoint(name) and ranks not in (None, 1):
        raise UserError("An endpoint has no copies: give model.concurrency in place of ranks.")
    if loading.is_endpoint(name) or len(environments := _environments(placed.device, ranks)) == 1:
        return load()
    first = load()  # It downloads for them all.
    note(f"Sharing the work among {len(environments)} copies of the model.")
    return cast(Predictor, _Copies(first, [_Remote(load, env) for env in environments[1:]]))


def _environments(device: str, ranks: int | None) -> list[dict[str, str]]:
    """For each copy, the variables that give it its own GPU, or its share of the cores."""
    import torch

    threads = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // (ranks or 1)))}
    if device == "cpu" or not (count := torch.cuda.device_count()):
        return [threads] * (ranks or 1)
    if device not in ("auto", "cuda"):
        if ranks not in (None, 1):
            raise UserError(
                f"device={device} is one device, and ranks={ranks} needs {ranks}. Leave out "
                "device, and choose the GPUs with CUDA_VISIBLE_DEVICES."
            )
        return [{}]
    if (ranks or 0) > count:
        raise UserError(f"ranks={ranks} needs as many GPUs, and {count} are visible.")
    names = listed_gpus() or [str(number) for number in range(count)]
    return [{"CUDA_VISIBLE_DEVICES": name} for name in names[: ranks or count]]


class _Copies:
    """Shares out the methods that run the model. All else is the first copy's."""

    def __init__(self, first: Predictor, others: Sequence["_Remote"]) -> None:
        self._first = first
        self._others = others
        self._lock = threading.Lock()
        self.copies = 1 + len(others)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._first, name)

    def generate_prompts(
        self, prompts: Sequence[Any], images: ImageLoader, *limits: Any, **options: Any
    ) -> list[Any]:
        shares = self._share("generate_prompts", [prompts], images, *limits, **options)
        return [reply for share in shares for reply in share]

    def reply(
        self,
        prompts: Sequence[Any],
        images: ImageLoader,
        decodings: Sequence[Decoding],
        listener: Listener | None = None,
    ) -> list[str]:
        if listener:  # It can hear only this process.
            with self._lock:
                return self._first.reply(prompts, images, decodings, listener)
        shares = self._share("reply", [prompts, decodings], images)
        return [reply for share in shares for reply in share]

    def score_prompts(
        self, prompts: Sequence[Any], candidates: Sequence[Sequence[str]], images: ImageLoader
    ) -> list[list[float]]:
        shares = self._share("score_prompts", [prompts, candidates], images)
        return [scores for share in shares for scores in share]

    def image_features(self, hashes: Sequence[str], images: ImageLoader) -> np.ndarray | None:
        shares = self._share("image_features", [hashes], images)
        return None if shares[0] is None else np.concatenate(shares)

    def represent(self, prompts: Sequence[Any], images: ImageLoader) -> Representations | None:
        shares = self._share("represent", [prompts], images)
        if shares[0] is None:
            return None
        return Representations(*(np.concatenate(parts) for parts in zip(*shares, strict=True)))

    def _share(
        self,
        method: str,
        columns: Sequence[Sequence[Any]],
        images: ImageLoader,
        *more: Any,
        **options: Any,
    ) -> list[Any]:
        """Each copy's result for its rows. Neighbours stay together, as they share prefixes."""
        rows = len(columns[0])
        count = max(1, min(self.copies, rows))
        bounds = pairwise(rows * number // count for number in range(count + 1))
        own, *shares = ([column[start:stop] for column in columns] for start, stop in bounds)
        send = _sender(images)
        with self._lock, ThreadPoolExecutor(count) as threads:
            try:
                calls = [
                    threads.submit(other.call, (method, share, more, options), send, self._first)
                    for other, share in zip(self._others, shares, strict=False)
                ]
                request = method, own, more, options
                first = _run(self._first, request, lambda digest: _decoded(send(digest)))
                return [first, *(call.result() for call in calls)]
            except KeyboardInterrupt:  # Otherwise the threads would be waited for.
                for other in self._others:
                    other.close()
                raise


def _run(predictor: Predictor, request: Sequence[Any], images: ImageLoader) -> Any:
    """Call a method with some rows of its columns. Only `reply` has a column after `images`."""
    method, columns, more, options = request
    before = 1 if method == "reply" else len(columns)
    return getattr(predictor, method)(
        *columns[:before], images, *columns[before:], *more, **options
    )


def _sender(images: ImageLoader) -> ImageSender:
    """A file travels as its bytes, so that each copy decodes its own."""
    lock = threading.Lock()

    def send(digest: str) -> bytes | Image.Image:
        with lock:
            return images.stored(digest)[0] if isinstance(images, ImageBank) else images(digest)

    return send


def _decoded(image: bytes | Image.Image) -> Image.Image:
    return load_image(image) if isinstance(image, bytes) else image


class _Remote:
    """A copy in another process. It loads in the background, and ends when it is dropped."""

    def __init__(self, load: Callable[[], Predictor], environment: dict[str, str]) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), str(os.getpid())],
                env=os.environ | environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for this process, which ends that one.
            )
        self.close = weakref.finalize(self, _end, self._process)
        self._connection.send(load)

    def call(self, request: tuple[Any, ...], send: ImageSender, first: Predictor) -> Any:
        """Run a method there, and serve the images that it asks for meanwhile."""
        try:
            self._connection.send((first.fingerprint, *request))
            while isinstance(message := self._connection.recv(), str):
                try:
                    image: Any = send(message)
                except Exception as error:
                    image = error
                self._connection.send(image)
        except (EOFError, ConnectionError):
            raise TrainingError(
                f"A copy of the model ended with status {self._process.wait()}. The same command "
                "carries on from here, and ranks=1 runs a single copy."
            ) from None
        result, failure = message
        if failure:
            raise failure
        return result


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()


def _serve(connection: Connection) -> None:
    """The other end of `_Remote`. A string asks for an image, and a pair ends a call."""
    load = connection.recv()
    predictor = None
    lock = threading.Lock()

    def images(digest: str) -> Image.Image:
        with lock:
            connection.send(digest)
            image = connection.recv()
        if isinstance(image, Exception):
            raise image
        return _decoded(image)

    with suppress(Exception):  # The first call tries again, and reports the error.
        predictor = load()
    outcome: tuple[Any, Exception | None]
    while True:
        fingerprint, *request = connection.recv()
        try:
            predictor = predictor or load()
            if predictor.fingerprint != fingerprint:
                raise UserError(
                    "The copies of the model differ, as on GPUs of two kinds. Set precision=fp32."
                )
            outcome = _run(predictor, request, images), None
        except (UserError, TrainingError, *PATH_ERRORS) as error:
            outcome = None, error
        except Exception:
            outcome = None, RuntimeError(f"A copy of the model failed.\n{traceback.format_exc()}")
        with lock:
            connection.send(outcome)


if __name__ == "__main__":
    follow_supervisors(int(sys.argv[2]))
    with suppress(EOFError, ConnectionError), redirect_stderr(io.StringIO()):  # Notes are alike.
        _serve(Connection(int(sys.argv[1])))
