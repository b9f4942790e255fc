"""Advice to Linux and glibc about host memory. Elsewhere all works too, with more time or room."""

import ctypes
import gc
import mmap
import os
import sys

import torch
from torch import nn

_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None
_MADV_PAGEOUT = 21
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def reuse_freed(megabytes: int = 256) -> None:
    """Keep some freed memory. Otherwise each layer on a CPU has the system clear it new pages."""
    if _LIBC and hasattr(_LIBC, "mallopt"):
        _LIBC.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, megabytes << 20)


def keep_few_kernels() -> None:
    """Call before computing in bf16 or int8. torch and oneDNN each keep 1,024 shapes' kernels.

    Every batch has a new length, so those would pin gigabytes of the memory between them.
    """
    for name in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
        os.environ.setdefault(name, "64")


def give_back() -> None:
    """Return the memory of dropped models to the system."""
    gc.collect()
    if _LIBC and hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)


def convert(model: nn.Module, dtype: torch.dtype) -> None:
    """Cast weights that are mapped from files, letting go of each one's pages once it is read."""
    for parameter in model.parameters():
        if (old := parameter.data).dtype != dtype and old.is_floating_point():
            parameter.data = old.to(dtype)
            if _LIBC:  # Only advice: a page that is still in use is read again.
                before = old.data_ptr() % mmap.PAGESIZE
                pages = (
                    ctypes.c_void_p(old.data_ptr() - before),
                    ctypes.c_size_t(before + old.nbytes),
                )
                _LIBC.madvise(*pages, _MADV_PAGEOUT)
