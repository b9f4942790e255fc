"""T5's pass over prompts that lie end to end. It gives the stock pass's result with less work.

Only attention sees padding. And short answers read the prompt without its keys and values ever
being computed, which spares a seventh of a training step.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from mmicl.models.hardware import send

_MASK_ALIGNMENT = 16
# A CPU's fused attention in bf16 builds kernels for each new shape, and then takes three times as
# long as plain products. These keep every score, so they serve only short prompts.
_MOST_PLAIN_KEYS = 512


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """[rows, queries, keys] of what may be seen, as a mask to add to every head's scores."""
    blocked = torch.full_like(visible, torch.finfo(dtype).min, dtype=dtype)
    return blocked.masked_fill_(visible, 0).unsqueeze(1)


class _Ragged:
    """Converts between [all tokens, width] and [prompts, longest, width]."""

    def __init__(self, prompts: Sequence[Tensor]) -> None:
        lengths = torch.tensor([len(prompt) for prompt in prompts])
        device, longest = prompts[0].device, int(lengths.max())
        if device.type == "cuda":  # Otherwise each layer would pad its own copy of the bias.
            longest += -longest % _MASK_ALIGNMENT
        real = torch.arange(longest) < lengths.unsqueeze(1)
        self._shape, self._even = real.shape, bool(real.all())
        self._places = send(real.flatten().nonzero().flatten(), device)
        self.longest = real.shape[1]
        self.mask = additive(send(real.unsqueeze(1), device), prompts[0].dtype)
        """[prompts, 1, 1, longest]"""

    def padded(self, tokens: Tensor) -> Tensor:
        if not self._even:
            empty = tokens.new_zeros(self._shape.numel(), tokens.shape[1])
            tokens = empty.index_copy_(0, self._places, tokens)
        return tokens.view(*self._shape, -1)

    def flat(self, rows: Tensor) -> Tensor:
        tokens = rows.flatten(0, 1)
        return tokens if self._even else tokens.index_select(0, self._places)


def decoder_states(model: Any, prompts: Sequence[Tensor], fed: Tensor, visible: Tensor) -> Tensor:
    """What the output head reads: [prompts, fed tokens, width].

    `fed` holds the decoder's input ids, and `visible` which of them each may see.
    """
    encoder = model.encoder
    decoder = model.decoder
    ragged = _Ragged(prompts)
    hidden = encoder.dropout(torch.cat(list(prompts)))
    bias = _bias(encoder, ragged.longest)
    bias = bias + ragged.mask
    for block in encoder.block:
        hidden = _run(_encode, block, hidden, bias, ragged)
    encoded = ragged.padded(encoder.dropout(encoder.final_layer_norm(hidden)))
    hidden = decoder.dropout(decoder.embed_tokens(fed))
    bias = _bias(decoder, fed.shape[1]) + additive(visible, hidden.dtype)
    for block in decoder.block:
        hidden = _run(_decode, block, hidden, bias, encoded, ragged.mask)
    states: Tensor = decoder.dropout(decoder.final_layer_norm(hidden))
    scaled = getattr(model.config, "scale_decoder_outputs", False)
    return states * model.config.d_model**-0.5 if scaled else states


def _bias(stack: Any, length: int) -> Tensor:
    attention, device = stack.block[0].layer[0].SelfAttention, stack.final_layer_norm.weight.device
    return torch.as_tensor(attention.compute_bias(length, length, device).contiguous())


def _run(layer: Callable[..., Tensor], block: Any, *inputs: Any) -> Tensor:
    if block.training and block.gradient_checkpointing:
        return torch.as_tensor(checkpoint(layer, block, *inputs, use_reentrant=False))
    return layer(block, *inputs)


def _encode(block: Any, hidden: Tensor, bias: Tensor, ragged: _Ragged) -> Tensor:
    own, attention = block.layer[0], block.layer[0].SelfAttention
    normed = own.layer_norm(hidden)
    parts = [ragged.padded(linear(normed)) for linear in (attention.q, attention.k, attention.v)]
    hidden = hidden + own.dropout(attention.o(ragged.flat(_attend(attention, parts, bias))))
    return torch.as_tensor(block.layer[-1](hidden))


def _decode(block: Any, hidden: Tensor, bias: Tensor, encoded: Tensor, mask: Tensor) -> Tensor:
    own, attention = block.layer[0], block.layer[0].SelfAttention
    normed = own.layer_norm(hidden)
    parts = [linear(normed) for linear in (attention.q, attention.k, attention.v)]
    hidden = hidden + own.dropout(attention.o(_attend(attention, parts, bias)))
    cross, attention = block.layer[1], block.layer[1].EncDecAttention
    queries = attention.q(cross.layer_norm(hidden))
    if _few(attention, hidden.shape[1], encoded.shape[1]):
        read = _attend_in_place(attention, queries, encoded, mask)
    else:
        read = _attend(attention, [queries, attention.k(encoded), attention.v(encoded)], mask)
    return torch.as_tensor(block.layer[-1](hidden + cross.dropout(attention.o(read))))


def _attend(attention: Any, parts: Sequence[Tensor], bias: Tensor) -> Tensor:
    """From queries, keys and values, each [rows, tokens, heads × size]."""
    queries, keys, values = (
        torch.unflatten(p, 2, (attention.n_heads, -1)).transpose(1, 2) for p in parts
    )
    rate = attention.dropout * attention.training
    if keys.is_cpu and keys.dtype == torch.bfloat16 and keys.shape[2] <= _MOST_PLAIN_KEYS:
        read = dropout((queries @ keys.mT).add_(bias).softmax(-1), rate) @ values
    else:
        read = scaled_dot_product_attention(queries, keys, values, bias, rate, scale=1.0)
    return read.transpose(1, 2).flatten(2)


def _few(attention: Any, queries: int, keys: int) -> bool:
    """Whether `_attend_in_place` is less work. LoRA and ZeRO-3 keep a layer's matrix from it."""
    whole = all(
        type(linear) is nn.Linear and not hasattr(linear.weight, "ds_id")
        for linear in (attention.k, attention.v)
    )
    return whole and bool(queries / attention.key_value_proj_dim + queries / keys < 0.5)


def _attend_in_place(attention: Any, queries: Tensor, encoded: Tensor, mask: Tensor) -> Tensor:
    """Apply the key matrix to the few queries, and the value matrix to what they read."""
    heads = attention.n_heads
    key = attention.k.weight.unflatten(0, (heads, -1))
    wanted = torch.einsum("bths,hsw->bthw", torch.unflatten(queries, 2, (heads, -1)), key)
    scores = wanted.flatten(1, 2) @ encoded.transpose(1, 2) + mask[:, 0]
    shares = dropout(scores.softmax(-1), attention.dropout, attention.training)
    read, value = (shares @ encoded).view(wanted.shape), attention.v.weight.view(key.shape)
    return torch.einsum("bthw,hsw->bths", read, value).flatten(2)
