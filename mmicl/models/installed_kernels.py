"""Keeping libraries from fetching kernels, which are code, from the hub at run time.

Fused kernels come only from installed packages, which transformers finds by itself.
"""

import importlib
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec


def forbid_hub_kernels() -> None:
    """For this process: transformers would also fetch them in `train()` and in a first pass."""
    os.environ["USE_HUB_KERNELS"] = "NO"


def import_bitsandbytes() -> None:
    """On some CPUs its import fetches a kernel, and warns if it cannot. We never use that one."""
    if not find_spec("bitsandbytes"):
        return
    logger = logging.getLogger("bitsandbytes.backends.cpu.ops")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with _as_if_absent("kernels"):
            importlib.import_module("bitsandbytes")
    finally:
        logger.setLevel(level)


@contextmanager
def peft_without_bitsandbytes() -> Iterator[None]:
    """peft imports bitsandbytes wherever it is installed, only to ask whether a layer is its."""
    from peft.import_utils import is_bnb_4bit_available, is_bnb_available

    def forget() -> None:
        is_bnb_available.cache_clear()
        is_bnb_4bit_available.cache_clear()

    forget()
    try:
        with _as_if_absent("bitsandbytes"):
            yield
    finally:
        forget()


@contextmanager
def _as_if_absent(package: str) -> Iterator[None]:
    imported = sys.modules.get(package)
    sys.modules[package] = None  # type: ignore[assignment]  # Python's own mark of absence.
    try:
        yield
    finally:
        if imported:
            sys.modules[package] = imported
        else:
            del sys.modules[package]
