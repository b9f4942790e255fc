"""Scoring and generating from embedded prompts, for encoder-decoder and decoder-only models."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mmicl.models import t5
from mmicl.models.packing import additive, decoder_masks

Answers = list[list[list[int]]]
"""For each prompt, its answers, each as token ids."""
_PADDING = -1


@dataclass(frozen=True)
class Embedded:
    """One prompt."""

    vectors: Tensor
    """[tokens, hidden]"""
    positions: Tensor
    """[tokens], or [tokens, axes] where pictures have positions in height and width."""

    def continued(self, steps: Sequence[int]) -> Tensor:
        """The positions of the tokens that stand this many places after the prompt."""
        after = self.positions.max() + 1 + self.positions.new_tensor(steps)
        return after.view(-1, *[1] * (self.positions.dim() - 1)).expand(
            -1, *self.positions.shape[1:]
        )


@dataclass(frozen=True)
class Reading:
    log_probabilities: Tensor
    """[prompts, most answers], with zeros where there is no answer."""
    answer_states: Tensor
    """[answer tokens, hidden]: what the output head read to predict each."""
    prompt_states: Sequence[Tensor] | None
    """For each layer, [rows, tokens, hidden]. A prompt starts its row, unless it is packed."""


def _stack(rows: Sequence[Tensor], value: float = 0, side: str = "right") -> Tensor:
    return pad_sequence(list(rows), batch_first=True, padding_value=value, padding_side=side)


def _axes_first(positions: Tensor) -> Tensor:
    return positions if positions.dim() == 2 else positions.permute(2, 0, 1)


def _unpadded(prompts: Sequence[Embedded], side: str = "right") -> tuple[Tensor, Tensor]:
    vectors = [prompt.vectors for prompt in prompts]
    mask = _stack([v.new_ones(len(v), dtype=torch.long) for v in vectors], side=side)
    return _stack(vectors, side=side), mask


def read(
    model: Any,
    prompts: Sequence[Embedded],
    answers: Answers,
    rows: list[list[int]] | None = None,
    *,
    states: bool = False,
) -> Reading:
    """Score all of a prompt's answers in one pass over it.

    `rows` packs a decoder's prompts. With any `rows`, T5's all lie end to end.
    """
    if not all(row and all(row) for row in answers):
        raise ValueError("a prompt has no target tokens")
    device, layers = prompts[0].vectors.device, None
    if not model.config.is_encoder_decoder:
        rows = rows or [[index] for index in range(len(prompts))]
        arguments, sources = _for_decoder(model, prompts, answers, rows)
        chosen, logits, layers = _stock_pass(model, arguments, sources, states)
    else:
        fed, visible, sources = _answers_in_a_row(model, answers, device)
        if rows and not states:
            hidden = t5.decoder_states(model, [prompt.vectors for prompt in prompts], fed, visible)
            logits = model.get_output_embeddings()(chosen := hidden[sources[0], sources[1]])
        else:
            vectors, mask = _unpadded(prompts)
            arguments = {"inputs_embeds": vectors, "attention_mask": mask, "decoder_input_ids": fed}
            if any(len(row) > 1 for row in answers):
                arguments["decoder_attention_mask"] = additive(visible, vectors.dtype)
            chosen, logits, layers = _stock_pass(model, arguments, sources, states)
    targets = [(p, a, t) for p, row in enumerate(answers) for a, ids in enumerate(row) for t in ids]
    prompt, answer, token = torch.tensor(targets, device=device).T
    losses = torch.nn.functional.cross_entropy(logits.float(), token, reduction="none")
    totals = losses.new_zeros(len(answers), max(map(len, answers)))
    return Reading(totals.index_put((prompt, answer), -losses, accumulate=True), chosen, layers)


def _stock_pass(
    model: Any, arguments: dict[str, Any], sources: Tensor, states: bool
) -> tuple[Tensor, Tensor, Sequence[Tensor] | None]:
    """The vocabulary's logits are computed only at `sources`: [row and column, targets]."""
    chosen = []

    def select(_head: Any, inputs: tuple[Tensor, ...]) -> Tensor:
        chosen.append(inputs[0][sources[0], sources[1]])
        return chosen[0].unsqueeze(0)

    with model.get_output_embeddings().register_forward_pre_hook(select):
        output = model(**arguments, use_cache=False, output_hidden_states=states)
    layers = output.get("encoder_hidden_states") or output.get("hidden_states")
    return chosen[0], output.logits[0], layers


def _answers_in_a_row(
    model: Any, answers: Answers, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    """The ids fed to T5's decoder, which of them each sees, and the places that are no padding.

    Positions are relative, so each answer scores as it would alone.
    """
    start = model.config.decoder_start_token_id
    fed = _stack([torch.tensor([t for ids in row for t in (start, *ids[:-1])]) for row in answers])
    owners = [[number for number, ids in enumerate(row) for _ in ids] for row in answers]
    owner = _stack([torch.tensor(row) for row in owners], _PADDING)
    visible = (owner.unsqueeze(2) == owner.unsqueeze(1)).tril()
    return fed.to(device), visible.to(device), (owner != _PADDING).nonzero().T.to(device)


def _for_decoder(
    model: Any, prompts: Sequence[Embedded], answers: Answers, rows: list[list[int]]
) -> tuple[dict[str, Any], Tensor]:
    """A prompt is followed by all its answers. A token sees its own prompt and its own answer."""
    fed = [[token for ids in row for token in ids[:-1]] for row in answers]
    whole = prompts[0].positions.new_tensor(list(chain(*fed)))
    tails = model.get_input_embeddings()(whole).split([len(tokens) for tokens in fed])
    vectors, positions, labels = [], [], []
    sources: list[list[tuple[int, int]]] = [[] for _ in prompts]
    for row, members in enumerate(rows):
        places, owners = [], list[tuple[int, int]]()
        for index in members:
            prompt = prompts[index]
            owners += [(index, 0)] * len(prompt.vectors)
            last = len(owners) - 1  # The prompt's last position predicts every first token.
            for number, ids in enumerate(answers[index], 1):
                columns = [last, *range(len(owners), len(owners) + len(ids) - 1)]
                sources[index] += [(row, column) for column in columns]
                owners += [(index, number)] * (len(ids) - 1)
            steps = [step for ids in answers[index] for step in range(len(ids) - 1)]
            places += [prompt.positions, prompt.continued(steps)]
        vectors.append(torch.cat([v for i in members for v in (prompts[i].vectors, tails[i])]))
        positions.append(torch.cat(places))
        labels.append(whole.new_tensor(owners))
    owner, answer = _stack(labels, _PADDING).unbind(-1)  # [rows, tokens]
    mask: Any = torch.ones_like(owner)  # Padding lies to the right, where no real token looks.
    if len(rows) < len(prompts) or any(len(row) > 1 for row in answers):
        same_prompt = owner.unsqueeze(2) == owner.unsqueeze(1)
        same_answer = (answer.unsqueeze(2) == answer.unsqueeze(1)) | (answer == 0).unsqueeze(1)
        visible = (same_prompt & same_answer).tril()
        mask = decoder_masks(model.config, visible, _stack(positions), vectors[0].dtype)
    arguments = {
        "inputs_embeds": _stack(vectors),
        "position_ids": _axes_first(_stack(positions)),
        "attention_mask": mask,
    }
    return arguments, whole.new_tensor(list(chain(*sources))).T


def generate(
    model: Any, prompts: Sequence[Embedded], stop_ids: Collection[int], max_new_tokens: int
) -> list[list[int]]:
    """Greedy decoding, whatever the model's saved settings say. Finished rows leave the batch."""
    causal = not model.config.is_encoder_decoder
    vectors, mask = _unpadded(prompts, "left" if causal else "right")
    live = list(range(len(prompts)))
    if causal:
        positions = _axes_first(_stack([prompt.positions for prompt in prompts], side="left"))
        step = {"inputs_embeds": vectors, "position_ids": positions, "logits_to_keep": 1}
    else:
        encoded = model.get_encoder()(inputs_embeds=vectors, attention_mask=mask)[0]
        start = mask.new_full((len(live), 1), model.config.decoder_start_token_id)
        step = {"encoder_outputs": (encoded,), "decoder_input_ids": start}
    found: list[list[int]] = [[] for _ in prompts]
    cache = None
    for count in range(max_new_tokens):
        output = model(**step, attention_mask=mask, cache=cache, use_cache=True)
        cache, tokens = output.cache, output.logits[:, -1].argmax(-1, keepdim=True)
        for index, token in zip(live, tokens.flatten().tolist(), strict=True):
            found[index].append(token)
        kept = [row for row, index in enumerate(live) if found[index][-1] not in stop_ids]
        if not kept:
            break
        if len(kept) < len(live):
            cache.batch_select_indices(mask.new_tensor(kept))
            live, mask, tokens = [live[row] for row in kept], mask[kept], tokens[kept]
            encoded = None if causal else encoded[kept]
        if causal:
            mask = torch.cat([mask, torch.ones_like(tokens)], 1)
            positions = torch.stack([prompts[index].continued([count]) for index in live])
            step = {"input_ids": tokens, "position_ids": _axes_first(positions)}
        else:
            step = {"encoder_outputs": (encoded,), "decoder_input_ids": tokens}
    return found
