"""What each rank runs under the DeepSpeed launcher."""

import argparse

from mmicl.errors import exit_on_error
from mmicl.processes import follow_supervisors
from mmicl.training.job import prepare_job


def main() -> None:
    parser = argparse.ArgumentParser(prog="deepspeed train.py", description="Train one stage.")
    parser.add_argument("--config", required=True, help="a YAML file, or a preset's name")
    parser.add_argument("--local_rank", type=int, help=argparse.SUPPRESS)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_intermixed_args()
    follow_supervisors()
    with exit_on_error():
        job = prepare_job(arguments.config, arguments.overrides)
        if not job.report_if_finished():
            from mmicl.training.loop import train  # Mistakes are reported before torch loads.

            train(job)


if __name__ == "__main__":
    main()
