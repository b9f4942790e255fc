"""What scoring needs for any language model, and scoring and generating with T5."""

from collections.abc import Collection, Generator, Sequence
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
Steps = Generator[tuple[list[int], Tensor], dict[int, int], None]
"""Yields the numbers of some prompts and their next logits. It is sent the token of each prompt
that goes on."""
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


def greedy(
    steps: Steps, size: int, stop_ids: Collection[int], max_new_tokens: int
) -> list[list[int]]:
    """Greedy decoding, whatever the model's saved settings say. Finished prompts drop out."""
    found: list[list[int]] = [[] for _ in range(size)]
    live: dict[int, int] = {}
    for count in range(max_new_tokens):
        prompts, logits = steps.send(live) if count else next(steps)
        tokens = dict(zip(prompts, logits.argmax(-1).tolist(), strict=True))
        for prompt, token in tokens.items():
            found[prompt].append(token)
        if not (live := {n: token for n, token in tokens.items() if token not in stop_ids}):
            break
    return found


def steps(model: Any, prompts: Sequence[Tensor]) -> Steps:
    """T5's steps of decoding."""
    (vectors, mask), rows = _padded(prompts), list(range(len(prompts)))
    encoded = model.get_encoder()(inputs_embeds=vectors, attention_mask=mask)[0]
    cache, live = None, dict.fromkeys(rows, model.config.decoder_start_token_id)
    while True:
        fed = send(torch.tensor([[live[n]] for n in rows]), mask.device)
        step = {"encoder_outputs": (encoded,), "decoder_input_ids": fed}
        output = model(**step, attention_mask=mask, cache=cache, use_cache=True)
        cache, live = output.cache, (yield rows, output.logits[:, -1])
        if len(kept := [place for place, n in enumerate(rows) if n in live]) < len(rows):
            cache.batch_select_indices(mask.new_tensor(kept))
            rows, mask, encoded = [rows[place] for place in kept], mask[kept], encoded[kept]
