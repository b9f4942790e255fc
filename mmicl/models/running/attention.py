"""Attention over packed rows and after a shared prefix, with no mask over the row.

It enters a stock model as one of transformers' attention functions. A prefix's keys are attended
to once for all the tokens after it, and the result is merged with what each reads of its own.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from mmicl.models.running import attention_kernels as kernels
from mmicl.models.running.segments import NONE, Segment, find_segments

_NAME = "mmicl_packed"
_PLAIN_LAYERS = {"full_attention", "sliding_attention"}
_UNSUPPORTED = ("softcap", "s_aux", "position_bias")


class PackedRows:
    """What attention needs to know of one pass. `find_segments` describes the arguments."""

    def __init__(
        self, marks: np.ndarray, queries: int, prefix: int, *, causal_in_full: bool = False
    ) -> None:
        """With `causal_in_full`, an image's slots look ahead only in layers that have a window."""
        self._causal_in_full = causal_in_full
        self._marks, self._queries, self._prefix = marks, queries, prefix
        self._longest = int(marks[..., 2].max()) + 1
        self._prepared: dict[tuple[Any, ...], kernels.Kernel] = {}

    def arguments(self, like: Tensor) -> dict[str, Any]:
        """For a model's `forward`. Given a finished mask, even an empty one, it builds none."""
        return {"attention_mask": like.new_empty(len(self._marks), 1, 0, 0), "packed_rows": self}

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int | None,
        options: kernels.Options,
    ) -> Tensor:
        """From [rows, heads, tokens, size] each, to [rows, queries, heads, size]."""
        if key.shape[2] != self._prefix + self._marks.shape[1]:
            raise ValueError("this model's attention has other keys than its tokens")
        causal = self._causal_in_full and not window
        window = window if window and window < self._longest else None
        kind = kernels.choose(query, value, options)
        apart = bool(self._prefix) and not window and kind.can_merge(query, value)
        if (choice := (kind, window, apart, causal)) not in self._prepared:  # Once for all layers.
            segments = self._segments(window, with_prefix=not apart, causal=causal)
            self._prepared[choice] = kind(segments, self._queries, key.shape[2], window, query)
        kernel = self._prepared[choice]
        if not apart:
            return kernel.attend(query, key, value, options)
        own, own_weight = kernel.attend_for_merging(query, key, value, options)
        prefix = key[:1, :, : self._prefix], value[:1, :, : self._prefix]
        shared, shared_weight = kind.attend_to_all(query, *prefix, options)
        share = (shared_weight - own_weight).sigmoid().unsqueeze(-1)
        return torch.lerp(own.float(), shared.float(), share).to(own.dtype)

    def _segments(self, window: int | None, *, with_prefix: bool, causal: bool) -> list[Segment]:
        marks = self._marks.copy()
        if causal:
            marks[..., 3] = NONE
        shape = marks, self._queries, self._prefix
        return list(find_segments(*shape, window, with_prefix=with_prefix))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **given: Any
) -> tuple[Tensor, None]:
    rows: PackedRows | None = given.get("packed_rows")
    if rows is None:
        if mask is not None and not mask.numel():
            raise ValueError("this model does not hand its arguments on to attention")
        return _stock_attention(module, query, key, value, mask, **given)
    if unsupported := [name for name in _UNSUPPORTED if given.get(name) is not None]:
        raise ValueError(f"packed attention has no {unsupported[0]}")
    options = kernels.Options(given.get("scaling"), given.get("dropout") or 0.0)
    return rows.attend(query, key, value, given.get("sliding_window"), options), None


_stock_attention: Callable[..., tuple[Tensor, None]] = transformers.AttentionInterface()["sdpa"]
transformers.AttentionInterface.register(_NAME, _attention)
transformers.AttentionMaskInterface.register(_NAME, transformers.AttentionMaskInterface()["sdpa"])


def can_pack(model: Any) -> bool:
    """Whether all that mixes a decoder's tokens is attention that we can take over."""
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    replaceable = config._attn_implementation in ("sdpa", _NAME)
    return replaceable and kinds <= _PLAIN_LAYERS and model.get_decoder().is_backend_compatible()


def take_over(model: Any) -> None:
    """Let a decoder take `PackedRows`. Without them it goes on as before."""
    model.config.get_text_config()._attn_implementation = _NAME
