"""Scoring and generating from embedded prompts, for encoder-decoder and decoder-only models."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from mmicl.models.tokens import PromptTokenizer

_PADDING = -1


def pad(
    rows: Sequence[Sequence[int]], value: int, device: torch.device, *, left: bool = False
) -> Tensor:
    width = max(map(len, rows))
    filled = [
        [value] * (width - len(row)) + list(row)
        if left
        else list(row) + [value] * (width - len(row))
        for row in rows
    ]
    return torch.tensor(filled, dtype=torch.long, device=device)


@dataclass(frozen=True)
class _Answers:
    """Each prompt's answers laid end to end. All are [batch, tokens]."""

    ids: Tensor
    owner: Tensor
    """Which answer a token belongs to."""
    place: Tensor
    """A token's position in its answer."""

    @classmethod
    def pack(cls, answers: list[list[list[int]]], device: torch.device) -> "_Answers":
        if not all(row and all(row) for row in answers):
            raise ValueError("a prompt has no target tokens")
        ids = [[token for answer in row for token in answer] for row in answers]
        owner = [[n for n, answer in enumerate(row) for _ in answer] for row in answers]
        place = [[i for answer in row for i in range(len(answer))] for row in answers]
        return cls(pad(ids, 0, device), pad(owner, _PADDING, device), pad(place, 0, device))

    @property
    def several(self) -> bool:
        return bool((self.owner > 0).any())

    def visible(self) -> Tensor:
        """[batch, tokens, tokens]: a token sees its own answer, up to itself."""
        return (self.owner.unsqueeze(2) == self.owner.unsqueeze(1)).tril()


def score_answers(
    model: Any, embeddings: Tensor, mask: Tensor, answers: list[list[list[int]]]
) -> Tensor:
    """The log-probability of each answer, [batch, most answers], with zeros where there is none."""
    packed = _Answers.pack(answers, embeddings.device)
    run = _encoder_decoder_logits if model.config.is_encoder_decoder else _decoder_logits
    real = packed.owner != _PADDING
    logits = run(model, embeddings, mask, packed)[real]  # [answer tokens, vocabulary]
    losses = torch.nn.functional.cross_entropy(logits.float(), packed.ids[real], reduction="none")
    totals = losses.new_zeros(len(answers), max(map(len, answers)))
    return totals.index_put((real.nonzero()[:, 0], packed.owner[real]), -losses, accumulate=True)


def _additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    blocked = torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, torch.finfo(dtype).min)
    return blocked.unsqueeze(1)


def _encoder_decoder_logits(
    model: Any, embeddings: Tensor, mask: Tensor, packed: _Answers
) -> Tensor:
    # T5's positions are relative, so an answer scores the same wherever it lies in the row.
    start = model.config.decoder_start_token_id
    logits: Tensor = model(
        inputs_embeds=embeddings,
        attention_mask=mask,
        decoder_input_ids=packed.ids.roll(1, dims=1).masked_fill(packed.place == 0, start),
        decoder_attention_mask=_additive(packed.visible(), embeddings.dtype)
        if packed.several
        else None,
        use_cache=False,
    ).logits
    return logits


def _decoder_logits(model: Any, embeddings: Tensor, mask: Tensor, packed: _Answers) -> Tensor:
    length, tokens = mask.shape[1], packed.ids.shape[1]
    positions = torch.cat([(mask.cumsum(1) - 1).clamp(min=0), mask.sum(1, True) + packed.place], 1)
    attention = torch.cat([mask, torch.ones_like(packed.ids)], 1)
    if packed.several:
        visible = attention.bool().unsqueeze(1).repeat(1, length + tokens, 1).tril()
        visible[:, length:, length:] = packed.visible()
        visible |= torch.eye(length + tokens, dtype=torch.bool, device=mask.device)
        attention = _additive(visible, embeddings.dtype)
    logits: Tensor = model(
        inputs_embeds=torch.cat([embeddings, model.get_input_embeddings()(packed.ids)], 1),
        attention_mask=attention,
        position_ids=positions,
        logits_to_keep=tokens + 1,
        use_cache=False,
    ).logits
    # The prompt's last position predicts the first token of every answer.
    return torch.where((packed.place == 0).unsqueeze(-1), logits[:, :1], logits[:, :-1])


def generate(
    model: Any, embeddings: Tensor, mask: Tensor, tokens: PromptTokenizer, max_new_tokens: int
) -> list[list[int]]:
    """Greedy decoding, whatever the model's saved generation settings say."""
    model.generation_config = GenerationConfig(
        max_new_tokens=max_new_tokens,
        do_sample=False,
        eos_token_id=tokens.eos_id,
        pad_token_id=tokens.pad_id,
        decoder_start_token_id=getattr(model.config, "decoder_start_token_id", None),
    )
    output = model.generate(inputs_embeds=embeddings, attention_mask=mask)
    rows: list[list[int]] = (output[:, 1:] if model.config.is_encoder_decoder else output).tolist()
    return rows
