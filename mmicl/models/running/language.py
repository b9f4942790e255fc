"""What scoring needs for any language model, and scoring and generating with T5."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mmicl.models.hardware import send
from mmicl.models.running import t5

Answers = list[list[list[int]]]
"""For each prompt, its answers, each as token ids."""
Steps = Generator[Tensor, tuple[Tensor, list[int]], None]
"""Yields the next logits of each prompt that goes on. It is sent the next tokens of those that
still go on, and their places among the logits."""
TokenLoss = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From the logits, the label and the prompt of each answer token, to its loss."""
_PADDING = -1


def cross_entropy(logits: Tensor, labels: Tensor, _prompts: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(logits, labels, reduction="none")


@dataclass(frozen=True)
class Reading:
    answers: Answers
    targets: Sequence[tuple[int, ...]]
    """The prompt, the answer and the id of each answer token."""
    logits: Tensor
    """[answer tokens, vocabulary]"""
    answer_states: Tensor
    """[answer tokens, hidden]: what the output head read to predict each."""
    prompt_states: Sequence[Tensor] | None
    """For each layer, [rows, tokens, hidden]. A prompt starts its row, unless it is packed."""

    @property
    def log_probabilities(self) -> Tensor:
        return self.scores(cross_entropy)

    def scores(self, loss: TokenLoss) -> Tensor:
        """[prompts, most answers]: minus each answer's loss, and zero where there is no answer."""
        prompt, answer, token = send(torch.tensor(self.targets), self.logits.device).T
        losses = loss(self.logits.float(), token, prompt)
        totals = losses.new_zeros(len(self.answers), max(map(len, self.answers)))
        return totals.index_put((prompt, answer), -losses, accumulate=True)


def stack(rows: Sequence[Tensor], value: float = 0, side: str = "right") -> Tensor:
    return pad_sequence(list(rows), batch_first=True, padding_value=value, padding_side=side)


def run_head_at(model: Any, arguments: dict[str, Any], sources: Tensor) -> tuple[Tensor, Any]:
    """Run a stock model with logits only at `sources`: [row and column, targets].

    Returns the states there, and the model's output.
    """
    chosen = []

    def select(_head: Any, inputs: tuple[Tensor, ...]) -> Tensor:
        chosen.append(inputs[0][sources[0], sources[1]])
        return chosen[0].unsqueeze(0)

    with model.get_output_embeddings().register_forward_pre_hook(select):
        output = model(**arguments)
    return chosen[0], output


def _padded(prompts: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    return stack(prompts), stack([v.new_ones(len(v), dtype=torch.long) for v in prompts])


def read(
    model: Any, prompts: Sequence[Tensor], answers: Answers, *, packed: bool, states: bool = False
) -> Reading:
    """Score all of a prompt's answers in one pass over it. A prompt is [tokens, hidden]."""
    fed, visible, sources = _answers_in_a_row(model, answers, prompts[0].device)
    if packed and not states:
        hidden, layers = t5.decoder_states(model, list(prompts), fed, visible), None
        chosen = hidden[sources[0], sources[1]]
        logits = model.get_output_embeddings()(chosen)
    else:
        vectors, mask = _padded(prompts)
        arguments = {"inputs_embeds": vectors, "attention_mask": mask, "decoder_input_ids": fed}
        if any(len(row) > 1 for row in answers):
            arguments["decoder_attention_mask"] = t5.additive(visible, vectors.dtype)
        options = {"use_cache": False, "output_hidden_states": states}
        chosen, output = run_head_at(model, arguments | options, sources)
        logits, layers = output.logits[0], output.get("encoder_hidden_states")
    targets = [(p, a, t) for p, row in enumerate(answers) for a, ids in enumerate(row) for t in ids]
    return Reading(answers, targets, logits, chosen, layers)


def _answers_in_a_row(
    model: Any, answers: Answers, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    """The ids fed to T5's decoder, which of them each sees, and the places that are no padding.

    Positions are relative, so each answer scores as it would alone.
    """
    start = model.config.decoder_start_token_id
    fed = stack([torch.tensor([t for ids in row for t in (start, *ids[:-1])]) for row in answers])
    owners = [[number for number, ids in enumerate(row) for _ in ids] for row in answers]
    owner = stack([torch.tensor(row) for row in owners], _PADDING)
    visible = (owner.unsqueeze(2) == owner.unsqueeze(1)).tril()
    return send(fed, device), send(visible, device), send((owner != _PADDING).nonzero().T, device)


def keep_rows(rows: Tensor, kept: Sequence[int]) -> Tensor:
    return rows if len(kept) == len(rows) else rows[send(torch.tensor(kept), rows.device)]


def steps(model: Any, prompts: Sequence[Tensor]) -> Steps:
    """T5's steps of decoding."""
    vectors, real = _padded(prompts)
    mask = t5.additive(real.bool().unsqueeze(1), vectors.dtype)  # A finished one costs no wait.
    encoded = model.get_encoder()(inputs_embeds=vectors, attention_mask=mask)[0]
    cache, tokens = None, real.new_full((len(prompts),), model.config.decoder_start_token_id)
    while True:
        step = {"encoder_outputs": (encoded,), "decoder_input_ids": tokens.unsqueeze(1)}
        output = model(**step, attention_mask=mask, cache=cache, use_cache=True)
        cache, (tokens, kept) = output.cache, (yield output.logits[:, -1])
        if len(kept) < len(mask):
            cache.batch_select_indices(send(torch.tensor(kept), mask.device))
            mask, encoded = keep_rows(mask, kept), keep_rows(encoded, kept)
