"""The ranks of a job."""

import logging
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from torch import distributed

from mmicl.errors import UserError
from mmicl.models import memory
from mmicl.models.hardware import choose_attention
from mmicl.training import deepspeed_compat


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device

    @classmethod
    def join(cls) -> "World":
        if "RANK" not in os.environ:
            raise UserError(
                "RANK is not set. Start training with `mmicl train`, the Slurm script, or "
                "`deepspeed train.py` and its default launcher."
            )
        deepspeed.utils.logger.setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", category=FutureWarning, module="torch.distributed")
        deepspeed_compat.compile_no_extensions()
        accelerator, local_rank = get_accelerator(), int(os.environ.get("LOCAL_RANK", "0"))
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
        deepspeed.init_distributed(verbose=False)
        return cls(distributed.get_rank(), distributed.get_world_size(), device)

    def total(self, values: Sequence[float]) -> list[float]:
        """Each value summed over the ranks. Every rank must call it."""
        tensor = torch.tensor(values, dtype=torch.float64, device=self.device)
        distributed.all_reduce(tensor)
        return tensor.tolist()

    def wait(self) -> None:
        self.total([0])
