"""Copies of the metrics log, for TensorBoard and Weights & Biases."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from mmicl.io.files import fingerprint
from mmicl.training.job import Job

Tracker = Callable[[int, Mapping[str, float]], None]
FOLDERS = ("tensorboard", "wandb")
"""What they write in a run's folder."""


def open_trackers(job: Job, start: int, stack: ExitStack) -> list[Tracker]:
    known = {"tensorboard": _tensorboard, "wandb": _wandb}
    return [known[name](job, start, stack) for name in job.config.log_to]


def _tensorboard(job: Job, start: int, stack: ExitStack) -> Tracker:
    from torch.utils import tensorboard

    writer_class: Any = tensorboard.SummaryWriter
    writer = stack.enter_context(writer_class(job.config.out / "tensorboard", purge_step=start + 1))

    def log(step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            writer.add_scalar(name, value, step)

    return log


def _wandb(job: Job, _start: int, stack: ExitStack) -> Tracker:
    import wandb

    out = job.config.out.resolve()
    settings = job.config.model_dump(mode="json")
    key = fingerprint([out, job.identity])
    run = wandb.init(dir=out, name=out.name, id=key, resume="allow", config=settings)
    stack.callback(run.finish)
    return lambda step, values: run.log(dict(values), step=step)
