"""Starting the ranks of this machine through DeepSpeed's launcher, for `mmicl train`."""

import socket
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from mmicl.io.errors import LaunchError, UserError, exit_on_error, raise_saved_error
from mmicl.io.processes import NO_GPU, listed_gpus, name_accelerator, run_child
from mmicl.io.startup import lasting_imports


def launch(module: str, arguments: Sequence[str], ranks: int | None = None) -> int:
    """Run `module` on each rank, by default one for each GPU. Returns the exit status."""
    name_accelerator()
    if (listed := listed_gpus()) and (ranks or 0) > len(listed):
        names = ",".join(listed)
        raise UserError(f"{ranks} ranks need as many GPUs, and CUDA_VISIBLE_DEVICES is {names}.")
    return run_child([sys.executable, "-m", __name__, str(ranks or 0), module, *arguments])


def launch_or_raise(module: str, arguments: Sequence[str], ranks: int | None = None) -> None:
    """Raise here the first error that a rank saved in the file that `--errors` names."""
    with TemporaryDirectory(prefix="mmicl-") as folder:
        errors = Path(folder, "errors.jsonl")
        if status := launch(module, ["--errors", str(errors), *arguments], ranks):
            raise_saved_error(errors)
            raise LaunchError(status)


def usual_ranks() -> int:
    """How many ranks a job has by default on this machine."""
    name_accelerator()
    return len(_devices(0))


def _devices(ranks: int) -> list[str]:
    """One for each rank. With 0, there are as many ranks as devices."""
    from deepspeed.accelerator import get_accelerator

    if listed := listed_gpus():
        return listed[: ranks or None]
    accelerator = get_accelerator()
    count = accelerator.device_count()
    if accelerator.device_name() == "cpu":  # GPUs that the user hid stay hidden.
        return [NO_GPU] * (ranks or count)
    if not count or ranks > count:
        raise UserError(f"{ranks or 1} ranks need as many GPUs, and this machine has {count}.")
    return [str(number) for number in range(ranks or count)]


def free_port() -> int:
    """The launcher's fixed default port may be taken."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _main(ranks: str, *command: str) -> None:
    """The launcher's own process, so that the caller needs no torch."""
    with lasting_imports():
        from mmicl.training.ranks.deepspeed_compat import start_ranks

    with exit_on_error():
        start_ranks(_devices(int(ranks)), free_port(), command)


if __name__ == "__main__":
    _main(*sys.argv[1:])
