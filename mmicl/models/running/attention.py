"""Attention over packed rows and after a shared prefix, with no mask over the row.

It enters a stock model as one of transformers' attention functions. A prefix's keys are attended
to once for all the tokens after it, and the result is merged with what each reads of its own.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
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


class Layout(ABC):
    """What attention needs to know of one pass."""

    def __init__(
        self, rows: int, queries: int, longest: int, prefixes: Sequence[tuple[slice, slice]]
    ) -> None:
        """`prefixes` has the queries that share each prefix, and its keys in the first row."""
        self._size, self._queries, self._longest, self._prefixes = rows, queries, longest, prefixes
        self._prepared: dict[tuple[Any, ...], kernels.Kernel] = {}

    @abstractmethod
    def segments(self, window: int | None, *, with_prefix: bool, full: bool) -> Iterator[Segment]:
        """For a layer, which is `full` if it has no window, not even one too wide to matter."""

    def kernel_for(
        self, query: Tensor, value: Tensor, options: kernels.Options
    ) -> type[kernels.Kernel]:
        return kernels.choose(query, value, options)

    def arguments(self, like: Tensor) -> dict[str, Any]:
        """For a model's `forward`. Given a finished mask, even an empty one, it builds none."""
        return {"attention_mask": like.new_empty(self._size, 1, 0, 0), "packed_rows": self}

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int | None,
        options: kernels.Options,
    ) -> Tensor:
        """From [rows, heads, tokens, size] each, to [rows, queries, heads, size]."""
        full = not window
        window = window if window and window < self._longest else None
        kind = self.kernel_for(query, value, options)
        apart = bool(self._prefixes) and not window and kind.can_merge(query, value)
        if (choice := (kind, window, apart, full)) not in self._prepared:  # Once for all layers.
            segments = list(self.segments(window, with_prefix=not apart, full=full))
            self._prepared[choice] = kind(segments, self._queries, key.shape[2], window, query)
        kernel = self._prepared[choice]
        if not apart:
            return kernel.attend(query, key, value, options)
        read, weight = kernel.attend_for_merging(query, key, value, options)
        for queries, keys in self._prefixes:
            prefix = key[:1, :, keys], value[:1, :, keys]
            shared, shared_weight = kind.attend_to_all(query[:, :, queries], *prefix, options)
            share = (shared_weight - weight[:, queries]).sigmoid().unsqueeze(-1)
            read[:, queries] = torch.lerp(read[:, queries].float(), shared.float(), share)
        return read


class PackedRows(Layout):
    """A pass over prompts and whole answers. `find_segments` describes the arguments."""

    def __init__(
        self, marks: np.ndarray, queries: int, prefix: int, *, causal_in_full: bool = False
    ) -> None:
        """With `causal_in_full`, an image's slots look ahead only in layers that have a window."""
        prefixes = [(slice(None), slice(prefix))] if prefix else []
        super().__init__(len(marks), queries, int(marks[..., 2].max()) + 1, prefixes)
        self._marks, self._prefix, self._causal_in_full = marks, prefix, causal_in_full

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int | None,
        options: kernels.Options,
    ) -> Tensor:
        if key.shape[2] != self._prefix + self._marks.shape[1]:
            raise ValueError("this model's attention has other keys than its tokens")
        return super().attend(query, key, value, window, options)

    def segments(self, window: int | None, *, with_prefix: bool, full: bool) -> Iterator[Segment]:
        marks = self._marks.copy()
        if full and self._causal_in_full:
            marks[..., 3] = NONE
        return find_segments(marks, self._queries, self._prefix, window, with_prefix=with_prefix)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **given: Any
) -> tuple[Tensor, None]:
    rows: Layout | None = given.get("packed_rows")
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
    """Let a decoder take a `Layout`. Without one it goes on as before."""
    model.config.get_text_config()._attn_implementation = _NAME
