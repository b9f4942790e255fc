"""Choosing the device, the precision and the attention kernels."""

import os
import resource
import sys

import torch

from mmicl.io.errors import UserError
from mmicl.models import memory
from mmicl.models.config import FP16_REFUSED


def choose_device(name: str = "auto") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise UserError(f"Unknown device '{name}'. Use auto, cpu, cuda or cuda:N.") from None
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UserError(f"This machine has no device {name}.")
    if device.type == "cuda":
        choose_attention()
    return device


def choose_attention() -> None:
    """Use flash attention, or with a mask the memory-efficient kernel, in this whole process.

    From the H100 on, torch prefers cuDNN's. That builds a plan for each new shape, and our shapes
    change with every batch.
    """
    torch.backends.cuda.enable_cudnn_sdp(False)


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy to a device. A plain copy would wait until a GPU has done all its queued work."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def has_native_bf16(device: torch.device) -> bool:
    """Whether bf16 is done in hardware. Emulated, it is slower than fp32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    capped = os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper().startswith(("AVX2", "SSE"))
    return not capped and bool(torch.cpu._is_avx512_bf16_supported())


def choose_dtype(precision: str, device: torch.device, known: str = "bf16 or fp32") -> torch.dtype:
    if precision == "auto":
        return torch.bfloat16 if has_native_bf16(device) else torch.float32
    if precision not in ("bf16", "fp32"):
        unknown = f"Unknown precision '{precision}'. Use auto, {known}."
        raise UserError(FP16_REFUSED if precision == "fp16" else unknown)
    return torch.bfloat16 if precision == "bf16" else torch.float32


def inference_hardware(device_name: str, precision: str) -> tuple[torch.device, torch.dtype]:
    """As training chooses, or `torch.int8`: linear layers in 8 bits, and all else in fp32."""
    if (device := choose_device(device_name)).type == "cpu":
        memory.reuse_freed()
        memory.keep_few_kernels()
    if precision != "int8":
        return device, choose_dtype(precision, device, "bf16, fp32 or int8")
    if device.type != "cpu":
        raise UserError("precision=int8 is for CPUs. Set device=cpu, or leave out precision.")
    if not torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
        raise UserError("precision=int8 needs oneDNN, which this torch lacks. Leave out precision.")
    return device, torch.int8


def peak_memory(device: torch.device) -> int:
    """The most bytes that this process has held on a device."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
