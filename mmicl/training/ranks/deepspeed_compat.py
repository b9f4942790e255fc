"""Every use of DeepSpeed beyond its public interface. Read this before allowing a new version."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import deepspeed
import torch
from deepspeed.launcher import launch, runner
from deepspeed.runtime.zero import stage_1_and_2
from deepspeed.utils import groups


def start_ranks(devices: Sequence[str], port: int, command: Sequence[str]) -> None:
    """Run a module on one rank for each device, which is named as in `CUDA_VISIBLE_DEVICES`.

    This is the second half of the `deepspeed` command. The first half takes only numbers, and
    fails on the UUID of a GPU or of a MIG slice.
    """
    world = runner.encode_world_info({"localhost": list(devices)})
    options = [f"--world_info={world}", "--master_addr=127.0.0.1", f"--master_port={port}"]
    sys.argv[1:] = [*options, "--quiet", "--module", *command]
    launch.main()


def compile_no_extensions() -> None:
    """On a CPU, DeepSpeed would compile a shared-memory extension. Plain gloo needs no compiler."""
    deepspeed.ops.__compatible_ops__ = {}


def limit_waiting(timeout: timedelta) -> None:
    """The engine makes a group of its own, which would wait 30 minutes for a silent node."""
    groups._WORLD_GROUP = torch.distributed.new_group(timeout=timeout)


def partition(
    parameters: Iterable[torch.nn.Parameter], settings: dict[str, Any], dtype: torch.dtype
) -> None:
    """For ZeRO-3, take weights from their mapped files one at a time, keeping this rank's part."""
    # Only when given a module does DeepSpeed replace `linear` with its own. The stock one keeps
    # each gathered weight until the backward pass.
    partitioner = deepspeed.zero.Init(torch.nn.Module(), config_dict_or_path=settings, dtype=dtype)
    for parameter in parameters:
        parameter.data = parameter.data.to(dtype, copy=True)
        partitioner._convert_to_zero_parameters([parameter])


@contextmanager
def restoring_linear() -> Iterator[None]:
    """ZeRO-3 replaces torch's `linear` for the whole process, and never puts it back."""
    stock = torch.nn.functional.linear
    try:
        yield
    finally:
        torch.nn.functional.linear = stock


@contextmanager
def without_looking_at_norms() -> Iterator[None]:
    """ZeRO 1 and 2 wait for a GPU twice for each weight group, to skip a step whose gradients are
    not finite. We stop at such a step, and look once."""
    stock = stage_1_and_2.is_invalid_grad_norm, stage_1_and_2.mask_nan_or_inf_with_val_inplace
    stage_1_and_2.is_invalid_grad_norm = lambda _norm: False
    stage_1_and_2.mask_nan_or_inf_with_val_inplace = lambda _norm, device: None
    try:
        yield
    finally:
        stage_1_and_2.is_invalid_grad_norm, stage_1_and_2.mask_nan_or_inf_with_val_inplace = stock


def link_optimizer_state(engine: Any) -> None:
    """ZeRO 1 and 2 link weights to Adam's state when only the first group has any."""
    if engine.zero_optimization_stage() in (1, 2):
        engine.optimizer._relink_hp_params_optimizer_state()
