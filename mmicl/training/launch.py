"""Starting the real DeepSpeed launcher, for `mmicl train`."""

import os
import socket
import sys
from collections.abc import Sequence

from mmicl.errors import UserError
from mmicl.io.processes import name_accelerator, run_child


def launch(
    arguments: Sequence[str], ranks: int | None = None, module: str = "mmicl.training"
) -> int:
    """Run one stage on this machine, by default on all of its GPUs. Returns the exit status."""
    name_accelerator()
    with socket.socket() as probe:  # The launcher's fixed default port may be taken.
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # Without a hostfile of ours, the launcher would spread the job by /job/hostfile.
    options, env = [f"--master_port={port}", f"--hostfile={os.devnull}", "--quiet"], {}
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    visible = [name for name in listed.split(",") if name not in ("", "-1")]
    if visible and (ranks or 0) > len(visible):
        raise UserError(f"{ranks} ranks need as many GPUs, and CUDA_VISIBLE_DEVICES is {listed}.")
    if ranks and visible:  # --num_gpus would make the launcher ignore this list.
        env["CUDA_VISIBLE_DEVICES"] = ",".join(visible[:ranks])
    elif ranks:
        options.append(f"--num_gpus={ranks}")
    launcher = [sys.executable, "-m", "deepspeed.launcher.runner", *options]
    return run_child([*launcher, "--module", module, *arguments], env)
