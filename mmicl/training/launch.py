"""Starting the ranks of this machine through DeepSpeed's launcher, for `mmicl train`."""

import os
import socket
import sys
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from tempfile import TemporaryDirectory

from mmicl.errors import LaunchError, UserError, exit_on_error, raise_saved_error
from mmicl.io.processes import name_accelerator, run_child

_NO_GPU = "-1"


def launch(
    arguments: Sequence[str], ranks: int | None = None, module: str = "mmicl.training"
) -> int:
    """Run one stage on this machine, by default on all of its GPUs. Returns the exit status."""
    name_accelerator()
    if (listed := _listed_gpus()) and (ranks or 0) > len(listed):
        names = ",".join(listed)
        raise UserError(f"{ranks} ranks need as many GPUs, and CUDA_VISIBLE_DEVICES is {names}.")
    return run_child([sys.executable, "-m", __name__, str(ranks or 0), module, *arguments])


def launch_or_raise(
    arguments: Sequence[str], ranks: int | None = None, module: str = "mmicl.training"
) -> None:
    """Raise here the first error that a rank saved in the file that `--errors` names."""
    with TemporaryDirectory(prefix="mmicl-") as folder:
        errors = Path(folder, "errors.jsonl")
        if status := launch(["--errors", str(errors), *arguments], ranks, module):
            raise_saved_error(errors)
            raise LaunchError(status)


def _listed_gpus() -> list[str] | None:
    """The numbers or UUIDs in `CUDA_VISIBLE_DEVICES`, if it is set. CUDA reads up to a -1."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return None
    return list(
        takewhile(lambda name: name not in ("", _NO_GPU), map(str.strip, listed.split(",")))
    )


def _devices(ranks: int) -> list[str]:
    """One for each rank. With 0, there are as many ranks as devices."""
    from deepspeed.accelerator import get_accelerator

    if listed := _listed_gpus():
        return listed[: ranks or None]
    accelerator = get_accelerator()
    count = accelerator.device_count()
    if accelerator.device_name() == "cpu":  # GPUs that the user hid stay hidden.
        return [_NO_GPU] * (ranks or count)
    if not count or ranks > count:
        raise UserError(f"{ranks or 1} ranks need as many GPUs, and this machine has {count}.")
    return [str(number) for number in range(ranks or count)]


def _main(ranks: str, *command: str) -> None:
    """The launcher's own process, so that the caller needs no torch."""
    from mmicl.training.deepspeed_compat import start_ranks

    with socket.socket() as probe:  # The launcher's fixed default port may be taken.
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with exit_on_error():
        start_ranks(_devices(int(ranks)), port, command)


if __name__ == "__main__":
    _main(*sys.argv[1:])
