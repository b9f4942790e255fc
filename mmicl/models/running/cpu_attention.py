"""Attention as plain products in bf16, for CPUs on which that is about twice as fast as SDPA.

SDPA multiplies through MKL, which on AMD's CPUs gains nothing by bf16. Plain products go through
oneDNN. Their scores are rounded to bf16, as in transformers' eager attention.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from mmicl.models.hardware import has_native_bf16

ROWS = 256
"""So many queries are taken at a time."""
STEP = 64
"""Causal attention pads to a multiple of this, since oneDNN compiles a kernel for each shape."""


def suits(device: torch.device) -> bool:
    """With AMX, SDPA has kernels of its own."""
    is_cpu = device.type == "cpu"
    return is_cpu and has_native_bf16(device) and not torch.cpu._is_amx_tile_supported()


def attend(
    query: Tensor, key: Tensor, value: Tensor, scale: float | None, *, causal: bool
) -> Tensor:
    """As SDPA, on [rows, heads, tokens, size] each. Where causal, each query has its own key."""
    tokens, scale = query.shape[2], scale or query.shape[-1] ** -0.5
    # Otherwise each block's product would copy all the keys.
    parts = [part.bfloat16().contiguous() for part in (query * scale, key, value)]
    if causal:
        parts = [pad(part, (0, 0, 0, -tokens % STEP)) for part in parts]
    read = torch.stack([_row(*row, causal=causal) for row in zip(*parts, strict=True)])
    return read[:, :, :tokens].to(query.dtype)


def _row(query: Tensor, key: Tensor, value: Tensor, *, causal: bool) -> Tensor:
    run = partial(_block, causal=causal)
    if any(part.requires_grad for part in (query, key, value)):  # The scores are not kept for it.
        run = partial(checkpoint, run, use_reentrant=False, preserve_rng_state=False)
    reads = []
    for number, queries in enumerate(torch.split(query, ROWS, 1), 1):
        seen = slice(number * ROWS if causal else None)
        reads.append(run(queries, key[:, seen], value[:, seen]))
    return torch.cat(reads, 1)


def _block(query: Tensor, key: Tensor, value: Tensor, *, causal: bool) -> Tensor:
    """The heads that share keys go in as the queries of one head."""
    (heads, queries, size), (shared, keys, _) = query.shape, key.shape
    scores = query.reshape(shared, -1, size) @ key.mT
    if causal:
        ahead = scores.new_full((queries, queries), -torch.inf).triu_(1)
        scores.view(heads, queries, keys)[:, :, -queries:].add_(ahead)
    return (scores.softmax(-1) @ value).view(heads, queries, -1)
