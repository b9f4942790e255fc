"""What each rank runs: `train.py`, or `python -m mmicl.api.rank`."""

import argparse
from pathlib import Path

from mmicl.io.errors import TrainingError, exit_on_error
from mmicl.io.processes import follow_supervisors, name_accelerator
from mmicl.io.startup import lasting_imports
from mmicl.training.job import Job, prepare_job
from mmicl.training.ranks.stopping import listen_for_stop


def main() -> None:
    parser = argparse.ArgumentParser(prog="deepspeed train.py", description="Train one stage.")
    parser.add_argument("--config", required=True, help="a YAML file, or a preset's name")
    parser.add_argument("--local_rank", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--errors", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_intermixed_args()
    follow_supervisors()
    with exit_on_error(arguments.errors):
        job = prepare_job(arguments.config, arguments.overrides)
        if not job.report_if_finished():
            _run(job)


def _run(job: Job) -> None:
    stop = listen_for_stop()
    name_accelerator()
    with lasting_imports():  # Mistakes were reported before torch loads.
        import torch

        from mmicl.api.rank.monitoring import train_with_benchmark
        from mmicl.training.ranks.world import World

    try:
        train_with_benchmark(job, World.join(job, stop), stop)
    except torch.OutOfMemoryError:  # While loading, validating or saving. A step names its own.
        raise TrainingError(
            "Out of memory. Earlier checkpoints are intact. Lower micro_batch_tokens, or set "
            "deepspeed=zero3. mmicl train --dry-run estimates the need."
        ) from None
    except RuntimeError as error:
        if not isinstance(error, torch.distributed.DistError) and "gloo" not in str(error):
            raise
        raise TrainingError(
            f"Another rank has stopped: {error!s:.200}\nThe same command carries on from the "
            "last checkpoint, on any number of ranks."
        ) from None
    torch.distributed.destroy_process_group()
