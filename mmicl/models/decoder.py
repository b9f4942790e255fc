"""Scoring and generating with a decoder-only model: padded, packed, and after a prefix."""

import copy
import itertools
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from mmicl.models.hardware import send
from mmicl.models.language import Answers, Reading, Steps, run_head_at, stack, total_scores
from mmicl.models.packing import decoder_masks

PREFIX_CHUNK = 4096
"""A long prefix is read this many tokens at a time, so that its masks stay small."""
_PADDING = -1


@dataclass(frozen=True)
class Tokens:
    """A prompt, or a part of one."""

    ids: Tensor
    """[tokens], on the CPU."""
    positions: Tensor
    """[tokens], or [tokens, axes] where images have positions in height and width."""
    images: Sequence[Tensor] = ()
    """Each image's features: [slots, …]."""
    starts: Sequence[int] = ()
    """Where each image's first slot is."""
    supervised: Sequence[int] = ()
    """The tokens whose log-probabilities count towards the first answer's."""
    offset: int = 0
    """How many tokens came before these."""

    def before(self, cut: int) -> "Tokens":
        count = bisect_left(self.starts, cut)
        images, starts = self.images[:count], self.starts[:count]
        return Tokens(self.ids[:cut], self.positions[:cut], images, starts, offset=self.offset)

    def after(self, cut: int) -> "Tokens":
        count = bisect_left(self.starts, cut)
        images, starts = self.images[count:], [start - cut for start in self.starts[count:]]
        return Tokens(self.ids[cut:], self.positions[cut:], images, starts, (), self.offset + cut)

    def followed_by(self, ids: Sequence[int], skipped: int = 0) -> "Tokens":
        """Text that comes after these tokens, and after `skipped` more."""
        places = self.positions.max() + 1 + skipped + torch.arange(len(ids))
        positions = places.view(-1, *[1] * (self.positions.dim() - 1))
        positions = positions.expand(-1, *self.positions.shape[1:])
        offset = self.offset + len(self.ids) + skipped
        return Tokens(self.ids.new_tensor(ids), positions, offset=offset)


@dataclass(frozen=True)
class Past:
    """The keys and values of a prefix."""

    cache: Any
    length: int


Part = tuple[Tokens, int, int]
"""Some tokens, the number of their prompt, and that of their answer or else 0."""


@dataclass(frozen=True)
class Decoder:
    model: Any
    arguments: Callable[[Tensor, Sequence[Tensor]], dict[str, Any]]
    """From ids and their images' features, to the arguments of `forward` that carry both."""
    pad_id: int
    packs: bool = True
    """Whether a mask keeps the sequences of a row apart. A recurrent layer ignores it."""
    shares: bool = True
    """Whether prompts may go on from a `Past`."""
    two_way: int | None = None
    """The id of the slots, where those of an image see one another in both directions."""

    def start(self, prefix: Tokens) -> Past:
        """Read the common start of some prompts."""
        past = Past(self._cache(None, 1), 0)
        while len(prefix.ids):
            cut = next((n for n in prefix.starts if n >= PREFIX_CHUNK), len(prefix.ids))
            parts, prefix = [[(prefix.before(cut), 0, 0)]], prefix.after(cut)
            self._pass(parts, [(0, cut - 1)], past, past.cache)
            past = replace(past, length=past.length + cut)
        return past

    def read(
        self,
        prompts: Sequence[Tokens],
        answers: Answers,
        rows: list[list[int]] | None = None,
        past: Past | None = None,
        *,
        states: bool = False,
    ) -> Reading:
        """Score each prompt's answers. `rows` has the prompts that share each row.

        Where the model packs, a prompt is read once and followed by all its answers, each of which
        sees only the prompt and itself. Otherwise each answer takes a row.
        """
        every = [[*enumerate(row)] for row in answers]
        if self.packs:
            plan = [
                [(n, every[n]) for n in row] for row in rows or [[n] for n in range(len(every))]
            ]
        else:
            plan = [[(n, [answer])] for n, row in enumerate(every) for answer in row]
        parts: list[list[Part]] = [[] for _ in plan]
        targets = []  # The prompt, the answer and the token, and the row and column predicting it.
        for row, members in enumerate(plan):
            column = 0
            for n, own in members:
                prompt, start = prompts[n], column
                parts[row].append((prompt, n, 0))
                column = end = start + len(prompt.ids)
                for number, ids in own:
                    places = prompt.supervised if number == 0 else ()
                    targets += [(n, 0, int(prompt.ids[p]), row, start + p - 1) for p in places]
                    columns = [end - 1, *range(column, column + len(ids) - 1)]
                    targets += [(n, number, t, row, c) for t, c in zip(ids, columns, strict=True)]
                    parts[row].append((prompt.followed_by(ids[:-1]), n, number + 1))
                    column += len(ids) - 1
        targets.sort(key=lambda target: target[:2])
        cache = self._cache(past, len(parts)) if past else None
        chosen, output, _ = self._pass(parts, [t[3:] for t in targets], past, cache, states=states)
        totals = total_scores(output.logits[0], [target[:3] for target in targets], answers)
        return Reading(totals, chosen, output.get("hidden_states"))

    def steps(self, prompts: Sequence[Tokens], past: Past | None = None) -> Steps:
        """The steps of decoding, for `greedy`.

        After a prefix, the prompts share one row, so that its keys and values are held once. If
        the model cannot pack, they must then be of one length.
        """
        every = list(range(len(prompts)))
        rows = [every] if past and self.packs else [[n] for n in every]
        cache, seen, fed = self._cache(past, len(rows)), None, dict(enumerate(prompts))
        for skipped in itertools.count():
            parts = [[(fed[n], n, 0) for n in row] for row in rows]
            ends = [
                (number, -1 - sum(len(fed[later].ids) for later in row[place + 1 :]))
                for number, row in enumerate(rows)
                for place in range(len(row))
            ]
            _, output, seen = self._pass(parts, ends, past, cache, seen, side="left")
            live = yield [n for row in rows for n in row], output.logits[0]
            fed = {n: prompts[n].followed_by([token], skipped) for n, token in live.items()}
            rows = [[n for n in row if n in live] for row in rows]
            if len(kept := [number for number, row in enumerate(rows) if row]) < len(rows):
                cache.reorder_cache(torch.tensor(kept, device=seen.device))
                rows, seen = [rows[number] for number in kept], seen[kept]

    def _cache(self, past: Past | None, rows: int) -> Any:
        if past is None:  # A cache that knows the sliding window would trim packed rows wrongly.
            return DynamicCache(config=None if self.packs else self.model.config)
        cache = copy.deepcopy(past.cache)
        if rows > 1:
            cache.reorder_cache(torch.zeros(rows, dtype=torch.long))
        return cache

    def _pass(
        self,
        rows: Sequence[Sequence[Part]],
        sources: Sequence[tuple[int, ...]],
        past: Past | None,
        cache: Any,
        seen: Tensor | None = None,
        *,
        side: str = "right",
        states: bool = False,
    ) -> tuple[Tensor, Any, Tensor]:
        """One `forward`, with logits only at `sources`, each a row and a column.

        `seen` has the marks of the tokens that the cache holds after the prefix. Returns the states
        at the sources, the model's output, and the marks of those tokens and these.
        """
        like = self.model.get_input_embeddings().weight

        def joined(of: Callable[[Part], Tensor], padding: int) -> Tensor:
            padded = stack([torch.cat([*map(of, row)]) for row in rows], padding, side)
            return send(padded, like.device)

        ids, positions = (
            joined(lambda p: p[0].ids, self.pad_id),
            joined(lambda p: p[0].positions, 0),
        )
        marks = joined(self._marks, _PADDING)
        keys = marks if seen is None else torch.cat([seen, marks], 1)
        before = past.length if past else 0
        branches = (
            {part[1:] for part in row if len(part[0].ids)} - {(row[0][1], 0)} for row in rows
        )
        alone = all(len(b) <= 1 for b in branches) and all(r[0][1] == r[-1][1] for r in rows)
        if self.packs and (before or self.two_way is not None or not alone):
            mask = decoder_masks(self.model.config, *_visible(marks, keys, before), like.dtype)
        else:  # Padding to the right needs no mask: no real token looks there.
            real = (keys[..., 0] != _PADDING) | (side == "right")
            mask = torch.nn.functional.pad(real.long(), (before, 0), value=1)
        arguments = self.arguments(ids, [i for row in rows for part in row for i in part[0].images])
        arguments |= {
            "position_ids": positions if positions.dim() == 2 else positions.permute(2, 0, 1),
            "attention_mask": mask,
            "cache": cache,
            "use_cache": cache is not None,
            "output_hidden_states": states,
        }
        return *run_head_at(self.model, arguments, send(torch.tensor(sources), ids.device).T), keys

    def _marks(self, part: Part) -> Tensor:
        """[tokens, 4]: each token's prompt, its answer, its place, and the last place it sees."""
        tokens, prompt, answer = part
        places = reach = tokens.offset + torch.arange(len(tokens.ids))
        if self.two_way is not None and tokens.images:
            is_slot = tokens.ids == self.two_way
            runs = torch.unique_consecutive(is_slot, return_counts=True)[1]
            ends = (tokens.offset + runs.cumsum(0) - 1).repeat_interleave(runs)
            reach = torch.where(is_slot, ends, places)
        owner = torch.tensor([prompt, answer]).expand(len(places), -1)
        return torch.cat([owner, torch.stack([places, reach], 1)], 1)


def _visible(queries: Tensor, keys: Tensor, before: int) -> tuple[Tensor, Tensor, Tensor]:
    """Which keys each query sees, [rows, queries, before + keys], and the places of both."""
    prompt, answer, place, reach = queries.unsqueeze(2).unbind(-1)
    its_prompt, its_answer, its_place, _ = keys.unsqueeze(1).unbind(-1)
    visible = (prompt == its_prompt) & ((answer == its_answer) | (its_answer == 0))
    visible = torch.nn.functional.pad(visible & (its_place <= reach), (before, 0), value=True)
    earlier = torch.arange(before, device=keys.device).expand(len(keys), 1, -1)
    return visible, place, torch.cat([earlier, its_place], 2)
