"""bf16 on a CPU that lacks it, which halves the memory of a large model."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from mmicl.models.hardware import has_native_bf16

_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_PRODUCTS = {"mm", "addmm", "bmm", "convolution", f"{_ATTENTION}_backward"}


class _InFp32(TorchDispatchMode):  # type: ignore[no-untyped-call]
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if name not in (*_PRODUCTS, _ATTENTION) or args[0].dtype != torch.bfloat16:
            return func(*args, **kwargs)
        result = func(*map(_wide, args), **{key: _wide(value) for key, value in kwargs.items()})
        if name == _ATTENTION:  # Its second result is in fp32 anyway.
            return result[0].bfloat16(), result[1]
        if isinstance(result, tuple):
            return tuple(part.bfloat16() for part in result)
        return result.bfloat16()


def _wide(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype == torch.bfloat16 else value


def is_emulated(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and dtype == torch.bfloat16 and not has_native_bf16(device)


def fast_products(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """Within this, such a CPU multiplies matrices in fp32. torch's own loops are far slower."""
    return _InFp32() if is_emulated(device, dtype) else nullcontext()  # type: ignore[no-untyped-call]
