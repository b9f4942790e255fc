"""What each rank runs when a recipe shares an evaluation among its ranks."""

import argparse
import io
import os
import sys
from contextlib import redirect_stderr
from pathlib import Path

import psutil

from mmicl.errors import exit_on_error
from mmicl.io.processes import follow_supervisors
from mmicl_workflows.evaluate import evaluate


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--local_rank")
    parser.add_argument("--errors", type=Path)
    parser.add_argument("words", nargs="+", help="benchmark, model, data, out, and settings")
    given = parser.parse_args()
    follow_supervisors()
    cores = (psutil.cpu_count(logical=False) or 1) // int(os.environ["LOCAL_SIZE"])
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores)))
    notes = sys.stderr if os.environ["RANK"] == "0" else io.StringIO()  # All ranks' are alike.
    with exit_on_error(given.errors), redirect_stderr(notes):
        benchmark, model, data, out, *overrides = given.words
        evaluate(benchmark, model, data, out, overrides=overrides)


if __name__ == "__main__":
    main()
