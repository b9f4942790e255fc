"""Starting the real DeepSpeed launcher, for `mmicl train`."""

import os
import socket
import sys
from collections.abc import Sequence

from mmicl.processes import name_accelerator, run_child


def launch(arguments: Sequence[str], ranks: int | None = None) -> int:
    """Run one stage on this machine, by default on all of its GPUs. Returns the exit status."""
    name_accelerator()
    with socket.socket() as probe:  # The launcher's fixed default port may be taken.
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options, env = [f"--master_port={port}", "--master_addr=127.0.0.1", "--quiet"], {}
    visible = [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]
    if ranks and len(visible) >= ranks:  # --num_gpus would make the launcher ignore this list.
        env["CUDA_VISIBLE_DEVICES"] = ",".join(visible[:ranks])
    elif ranks:
        options.append(f"--num_gpus={ranks}")
    launcher = [sys.executable, "-m", "deepspeed.launcher.runner", *options]
    return run_child([*launcher, "--module", "mmicl.training", *arguments], env)
