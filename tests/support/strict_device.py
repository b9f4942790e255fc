"""A pretended CUDA device for a CPU-only torch. It is strict about placement, and counts waits.

    with strict_cuda() as syncs:
        model.to("cuda")(torch.ones(2, 4, device="cuda")).sum().item()
    print(syncs.most_common())  # [(("item", "package.module:function"), 1)]

Tensors stay on the CPU, and a mark on a storage says that it is on the device. A blocking copy
in either direction counts as a wait, as it does for `torch.cuda.set_sync_debug_mode`.

Limits: one device, and only the entering thread. The kernels are the CPU's, so it says nothing of
speed, memory, rounding or the choice of attention kernel. Hooks that run inside `backward` see
`cpu` as the device, and a gradient is not moved back across a copy. It does not cover streams,
`with torch.device("cuda")`, `torch.compile`, bitsandbytes or NCCL. Flash attention has a stand-in,
and DeepSpeed runs its CPU accelerator under the device's name. Import libraries before entering,
since some look for a GPU as they load.
"""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from deepspeed.accelerator import get_accelerator
from torch import Tensor
from torch.nn.attention import varlen
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
Syncs = Counter[tuple[str, str]]
"""How often the host waited, by cause and calling function."""
_HIDDEN = (__file__, f"{Path(torch.__file__).parent}/")
_COPIES = {"to", "cuda", "cpu", "type_as", "tensor", "as_tensor", "asarray", "new_tensor"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_WAITS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount"}
_WAITS |= {"_unique2", "unique_dim", "unique_consecutive", "repeat_interleave"}
_ANSWERS: dict[str, Any] = {
    "is_available": True,
    "device_count": 1,
    "current_device": 0,
    "is_bf16_supported": True,
    "is_current_stream_capturing": False,
    "get_device_capability": (9, 0),
    "get_device_properties": SimpleNamespace(name="strict", major=9, minor=0, total_memory=80e9),
    "max_memory_allocated": 0,
} | dict.fromkeys(("set_device", "empty_cache", "reset_peak_memory_stats"))


def on_device(tensor: Tensor) -> bool:
    return getattr(tensor.untyped_storage(), "on_device", False)


def _mark(tensor: Tensor, value: bool) -> Tensor:
    vars(tensor.untyped_storage())["on_device"] = value
    return tensor


def _tensors(*values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


class _Operations(TorchDispatchMode):
    """Below autograd: checks each operation's inputs, and marks its outputs."""

    def __init__(self) -> None:
        super().__init__()
        self.syncs: Syncs = Counter()
        self.inside = False
        """Whether the running call is on the device, and so the tensors that it makes itself."""

    def wait(self, cause: str) -> None:
        frame = sys._getframe()
        while frame.f_back and frame.f_code.co_filename.startswith(_HIDDEN):
            frame = frame.f_back
        self.syncs[cause, f"{frame.f_globals['__name__']}:{frame.f_code.co_name}"] += 1

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        inputs = _tensors(args, kwargs)
        placed = any(map(on_device, inputs)) if inputs else self.inside
        if name == "copy_":
            if on_device(args[0]) != on_device(args[1]) and args[1].dim() and not any(args[2:]):
                self.wait("copy_")
            return func(*args, **kwargs)
        if placed and inputs:
            indices = _tensors(args[1]) if name in _INDEXING else []
            free = {id(index) for index in indices}
            strays = [t for t in inputs if not on_device(t) and t.dim() and id(t) not in free]
            if strays or (name.endswith("_") and not on_device(inputs[0])):
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two "
                    f"devices, cuda:0 and cpu! (in {func})"
                )
            if name in _WAITS and kwargs.get("output_size") is None:
                self.wait("item" if name == "_local_scalar_dense" else name)
            elif any(index.dtype == torch.bool for index in indices):
                self.wait("boolean index")
            elif any(index.dim() and not on_device(index) for index in indices):
                self.wait("index from the CPU")
        result = func(*args, **kwargs)
        given = {id(tensor.untyped_storage()) for tensor in inputs}
        for tensor in _tensors(result) if placed else ():
            if id(tensor.untyped_storage()) not in given and not tensor.is_meta:
                _mark(tensor, True)
        return result


class _Calls(TorchFunctionMode):
    """Above autograd: turns `cuda` into the mark, and the mark into `cuda`."""

    def __init__(self, operations: _Operations) -> None:
        super().__init__()
        self.operations = operations

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        inputs = _tensors(args, kwargs)
        placed = any(map(on_device, inputs))
        if name == "__get__" and placed:
            told = {"device": CUDA, "is_cuda": True, "is_cpu": False}
            return told[key] if (key := func.__self__.__name__) in told else func(*args)
        if name in ("device", "_parse_to"):
            return func(*args, **kwargs)
        if name == "pin_memory" and not placed:
            return args[0].clone()
        if placed and name in ("numpy", "__array__", "pin_memory") and not kwargs.get("force"):
            raise TypeError(f"can't call {name} on a cuda:0 tensor. Use Tensor.cpu() first.")
        if placed and name in ("tolist", "numpy"):
            self.operations.wait(name)
        target, blocking = kwargs.get("device"), not kwargs.get("non_blocking")
        if name in ("to", "type_as"):
            copy = kwargs.pop("copy", False)
            target, dtype, lazy, _ = torch._C._nn._parse_to(*args[1:], **kwargs)
            if (other := _tensors(args[1:])) and on_device(other[0]):
                target = CUDA
            func, args, blocking = Tensor.to, args[:1], not lazy
            layout = kwargs.get("memory_format", torch.preserve_format)
            kwargs = {"device": target, "dtype": dtype, "copy": copy, "memory_format": layout}
        elif name in ("cuda", "cpu"):
            func, args, kwargs, target = Tensor.to, args[:1], {}, name
        elif target is None and name == "new_tensor" and placed:
            target = CUDA
        kind = "cuda" if isinstance(target, int) else target and torch.device(target).type
        if kind == "cuda":
            kwargs["device"] = CPU
        before = self.operations.inside
        self.operations.inside = placed and func not in _device_constructors()
        try:
            result = func(*args, **kwargs)
        finally:
            self.operations.inside = before
        if kind not in ("cuda", "cpu") or not isinstance(result, Tensor):
            return result
        if name in _COPIES and on_device(result) != (kind == "cuda"):
            if blocking and result.numel():
                self.operations.wait(f"copy to {kind}")
            result = result.clone()
        return _mark(result, kind == "cuda")


def flash_stand_in(query, key, value, query_ends, key_ends, most_queries, most_keys, **options):
    """What `varlen_attn` computes: a sequence's last query is at the place of its last key."""
    assert query.dim() == 3 and query_ends.dtype == key_ends.dtype == torch.int32
    assert on_device(query) == on_device(query_ends) == on_device(key_ends)
    with _disable_current_modes(), torch._C.DisableTorchFunction():  # A kernel does not wait.
        spans = [*zip(pairwise(query_ends.tolist()), pairwise(key_ends.tolist()), strict=True)]
    assert spans[-1][0][1] == len(query) and spans[-1][1][1] == len(key)
    (back, ahead), groups = options["window_size"], query.shape[1] // key.shape[1]
    reads, weights = [], []
    for (first, end), (first_key, end_key) in spans:
        assert 0 < end - first <= most_queries and 0 < end_key - first_key <= most_keys
        keys, values = (p[first_key:end_key].repeat_interleave(groups, 1) for p in (key, value))
        scores = torch.einsum("qhs,khs->hqk", query[first:end].float(), keys.float())
        places = torch.arange(len(keys), device=query.device)
        own = torch.arange(len(keys) - (end - first), len(keys), device=query.device)
        lead = places - own[:, None]
        hidden = ((lead > ahead) & (ahead >= 0)) | ((-lead > back) & (back >= 0))
        scores = (scores * (options["scale"] or query.shape[2] ** -0.5)).masked_fill(hidden, -1e30)
        reads.append(torch.einsum("hqk,khs->qhs", scores.softmax(-1), values.float()))
        weights.append(scores.logsumexp(-1))
    return torch.cat(reads).to(query.dtype), torch.cat(weights, 1)


def _device_name(*_: Any) -> str:
    in_backward = torch._C._current_graph_task_id() != -1
    return "cpu" if in_backward else "cuda:0"


@contextmanager
def strict_cuda() -> Iterator[Syncs]:
    """Pretend that there is one GPU. Yields the count of waits, which the caller may clear."""
    operations = _Operations()
    answers: dict[str, Any] = {name: lambda *_, _v=v, **__: _v for name, v in _ANSWERS.items()}
    answers["synchronize"] = lambda *_, **__: operations.wait("synchronize")
    named = dict.fromkeys(("device_name", "current_device_name"), _device_name)
    with (
        patch.multiple(torch.cuda, **answers),
        patch.multiple(get_accelerator(), **named),
        patch.object(torch.backends.cuda, "is_flash_attention_available", lambda: True),
        patch("deepspeed.comm.torch._needs_cpu_staging", lambda *_: False),  # As with NCCL.
        patch.object(varlen, "varlen_attn", flash_stand_in),
        operations,
        _Calls(operations),
    ):
        yield operations.syncs
