"""What scoring needs for any language model, and scoring and generating with T5."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mmicl.models import t5
from mmicl.models.hardware import send
from mmicl.models.packing import additive

Answers = list[list[list[int]]]
"""For each prompt, its answers, each as token ids."""
_PADDING = -1


@dataclass(frozen=True)
class Reading:
    log_probabilities: Tensor
    """[prompts, most answers], with zeros where there is no answer."""
    answer_states: Tensor
    """[answer tokens, hidden]: what the output head read to predict each."""
    prompt_states: Sequence[Tensor] | None
    """For each layer, [rows, tokens, hidden]. A prompt starts its row, unless it is packed."""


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


def total_scores(logits: Tensor, targets: Sequence[tuple[int, ...]], answers: Answers) -> Tensor:
    """[prompts, most answers]. `targets` has the prompt, answer and token of each row of logits."""
    prompt, answer, token = send(torch.tensor(targets), logits.device).T
    losses = torch.nn.functional.cross_entropy(logits.float(), token, reduction="none")
    totals = losses.new_zeros(len(answers), max(map(len, answers)))
    return totals.index_put((prompt, answer), -losses, accumulate=True)


def _padded(prompts: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    return stack(prompts), stack([v.new_ones(len(v), dtype=torch.long) for v in prompts])


def read(
    model: Any, prompts: Sequence[Tensor], answers: Answers, *, packed: bool, states: bool = False
) -> Reading:
    """Score all of a prompt's answers in one pass over it. A prompt is [tokens, hidden]."""
    fed, visible, sources = _answers_in_a_row(model, answers, prompts[0].device)
    if packed and not states:
        hidden, layers = t5.decoder_states(model, list(prompts), fed, visible), None
        logits = model.get_output_embeddings()(chosen := hidden[sources[0], sources[1]])
    else:
        vectors, mask = _padded(prompts)
        arguments = {"inputs_embeds": vectors, "attention_mask": mask, "decoder_input_ids": fed}
        if any(len(row) > 1 for row in answers):
            arguments["decoder_attention_mask"] = additive(visible, vectors.dtype)
        options = {"use_cache": False, "output_hidden_states": states}
        chosen, output = run_head_at(model, arguments | options, sources)
        logits, layers = output.logits[0], output.get("encoder_hidden_states")
    targets = [(p, a, t) for p, row in enumerate(answers) for a, ids in enumerate(row) for t in ids]
    return Reading(total_scores(logits, targets, answers), chosen, layers)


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


def generate(
    model: Any, prompts: Sequence[Tensor], stop_ids: Collection[int], max_new_tokens: int
) -> list[list[int]]:
    """Greedy decoding, whatever the model's saved settings say. Finished rows leave the batch."""
    (vectors, mask), live = _padded(prompts), list(range(len(prompts)))
    encoded = model.get_encoder()(inputs_embeds=vectors, attention_mask=mask)[0]
    tokens = mask.new_full((len(live), 1), model.config.decoder_start_token_id)
    found: list[list[int]] = [[] for _ in prompts]
    cache = None
    for _ in range(max_new_tokens):
        step = {"encoder_outputs": (encoded,), "decoder_input_ids": tokens}
        output = model(**step, attention_mask=mask, cache=cache, use_cache=True)
        cache, tokens = output.cache, output.logits[:, -1].argmax(-1, keepdim=True)
        for index, token in zip(live, tokens.flatten().tolist(), strict=True):
            found[index].append(token)
        kept = [row for row, index in enumerate(live) if found[index][-1] not in stop_ids]
        if not kept:
            break
        if len(kept) < len(live):
            cache.batch_select_indices(mask.new_tensor(kept))
            live = [live[row] for row in kept]
            mask, tokens, encoded = mask[kept], tokens[kept], encoded[kept]
    return found
