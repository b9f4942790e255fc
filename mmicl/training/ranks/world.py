"""The ranks of a job."""

import logging
import os
import threading
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.constants import default_pg_timeout
from torch import distributed

from mmicl.io.errors import UserError
from mmicl.models import memory
from mmicl.models.hardware import choose_attention
from mmicl.training.job import Job
from mmicl.training.ranks import deepspeed_compat
from mmicl.training.ranks.meeting import Meeting

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device
    hosts: distributed.ProcessGroup | None = None
    """For numbers that the hosts exchange, where the default group would go through a GPU."""

    @classmethod
    def join(cls, job: Job | None = None, stop: threading.Event | None = None) -> "World":
        """Wait for the other ranks, unless `stop` is set. They must have the same `job`."""
        if "RANK" not in os.environ:
            raise UserError(
                "RANK is not set. Start training with `mmicl train`, the Slurm script, or "
                "`deepspeed train.py` and its default launcher."
            )
        deepspeed.utils.logger.setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", category=FutureWarning, module="torch.distributed")
        deepspeed_compat.compile_no_extensions()
        accelerator = get_accelerator()
        local_rank = int(os.environ.get("LOCAL_RANK", "0"))
        device = torch.device(accelerator.device_name(local_rank))
        if device.type == "cpu":
            memory.reuse_freed(2000)  # A step's activations, which the next one needs again.
            memory.keep_few_kernels()
        else:
            accelerator.set_device(local_rank)
            choose_attention()
        if "OMP_NUM_THREADS" not in os.environ:
            neighbours = int(os.environ.get("LOCAL_SIZE", "1"))
            torch.set_num_threads(max(1, torch.get_num_threads() // neighbours))
        if several := int(os.environ.get("WORLD_SIZE", "1")) > 1:
            meeting = Meeting(default_pg_timeout.total_seconds(), stop)
            meeting.hold(job)
            meeting.choose_interface()
        deepspeed.init_distributed(verbose=False)
        if several:
            deepspeed_compat.limit_waiting(default_pg_timeout)
        hosts = None
        if several and device.type != "cpu":
            hosts = distributed.new_group(backend="gloo", timeout=default_pg_timeout)
        return cls(distributed.get_rank(), distributed.get_world_size(), device, hosts)

    def total(self, values: Sequence[float]) -> list[float]:
        """Each value summed over the ranks. Every rank must call it. It never waits for a GPU."""
        tensor = torch.tensor(values, dtype=torch.float64)
        if self.size > 1:
            distributed.all_reduce(tensor, group=self.hosts)
        return tensor.tolist()

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in the order of the ranks. Every rank must call it."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value, group=self.hosts)
        return values

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum a tensor over the ranks, in place and on its device, without waiting for it."""
        if self.size > 1:
            distributed.all_reduce(tensor)
        return tensor

    def wait(self) -> None:
        self.total([0])
