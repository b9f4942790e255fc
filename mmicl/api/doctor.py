"""What this machine has, and what it lacks."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from typing import NamedTuple

import psutil
import torch

from mmicl.api.arguments import workflow
from mmicl.api.shared.results import Result
from mmicl.io.files import cache_root
from mmicl.models.hardware import choose_device, has_native_bf16

_EXTRAS = {
    "qlora": ("bitsandbytes", "QLoRA"),
    "ray": ("ray", "executor=ray"),
    "faiss": ("faiss", "retrieval from 50,000 rows or more"),
    "cvxpy": ("cvxpy", "the reference PID solver"),
    "s3": ("s3fs", "s3:// addresses"),
    "serve": ("uvicorn", "mmicl serve"),
    "wandb": ("wandb", "log_to=wandb"),
}
_QUICKSTART_GB = 6


class Check(NamedTuple):
    ok: bool
    what: str


@dataclass(frozen=True)
class Machine(Result):
    checks: list[Check]

    @property
    def lacks(self) -> list[str]:
        return [what for ok, what in self.checks if not ok]

    def __str__(self) -> str:
        return "\n".join(f"{'has  ' if ok else 'LACKS'} {what}" for ok, what in self.checks)


@workflow
def doctor() -> Machine:
    """Say what this machine has and what it lacks, as `mmicl doctor` does."""
    return Machine([_gpus(), _bf16(), _memory(), _cache(), *_optional_software()])


def _gpus() -> Check:
    if count := torch.cuda.device_count():
        return Check(True, f"{count} × {torch.cuda.get_device_name()}")
    if shutil.which("nvidia-smi") and not torch.version.cuda:
        reason = "there is an NVIDIA driver, but this torch is for CPUs"
        return Check(False, f"a CUDA build of torch: {reason}")
    return Check(False, "a GPU: only small models train")


def _bf16() -> Check:
    if has_native_bf16(choose_device()):
        return Check(True, "bf16 in hardware")
    return Check(False, "bf16 in hardware: training uses fp32")


def _memory() -> Check:
    total = psutil.virtual_memory().total / 1e9
    what = f"memory: {total:.0f} GB, where the quickstart wants {_QUICKSTART_GB}"
    return Check(total >= _QUICKSTART_GB, what)


def _cache() -> Check:
    root = cache_root()
    existing = next(path for path in (root, *root.absolute().parents) if path.exists())
    free = shutil.disk_usage(existing).free / 1e9
    what = f"a writable cache with room: {root} has {free:.0f} GB (MMICL_CACHE moves it)"
    return Check(free >= _QUICKSTART_GB and os.access(existing, os.W_OK), what)


def _optional_software() -> Iterator[Check]:
    yield Check(bool(shutil.which("c++")), "a C++ compiler, for compile=true on a CPU")
    for extra, (module, purpose) in _EXTRAS.items():
        yield Check(bool(find_spec(module)), f"the extra [{extra}], for {purpose}")
