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
from mmicl.models.running import attention
from mmicl.models.running.language import Answers, Reading, Steps, run_head_at, stack
from mmicl.models.running.segments import NONE

PREFIX_CHUNK = 4096
"""A long prefix is read this many tokens at a time, so that its activations stay small."""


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
    """Whether our attention keeps the sequences of a row apart. A recurrent layer would not."""
    shares: bool = True
    """Whether prompts may go on from a `Past`."""
    two_way: int | None = None
    """The id of the slots, where those of an image see one another in both directions."""
    causal_in_full: bool = False
    """Whether they do so only in the layers that have a sliding window."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "packs", self.packs and attention.can_pack(self.model))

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
        tokens = [target[:3] for target in targets]
        return Reading(answers, tokens, output.logits[0], chosen, output.get("hidden_states"))

    def read_in_a_row(self, prompts: Sequence[Tokens], past: Past | None) -> tuple[Tensor, Any]:
        """The logits after each prompt, and a cache with the prefix and the prompts end to end."""
        cache, parts = self._cache(past, 1), [(part, n, 0) for n, part in enumerate(prompts)]
        ends = [(0, end - 1) for end in itertools.accumulate(len(part.ids) for part in prompts)]
        return self._pass([parts], ends, past, cache)[1].logits[0], cache

    def step(
        self,
        ids: Tensor,
        positions: Tensor,
        cache: Any,
        layout: attention.Layout,
        wanted: Sequence[int],
    ) -> Tensor:
        """One pass of decoding over a row of tokens. Returns the logits after the `wanted` ones."""
        arguments = self.arguments(ids[None], ()) | layout.arguments(self.like)
        arguments |= {"position_ids": _by_axis(positions[None]), "cache": cache, "use_cache": True}
        sources = send(torch.tensor([[0] * len(wanted), wanted]), ids.device)
        logits: Tensor = run_head_at(self.model, arguments, sources)[1].logits[0]
        return logits

    def steps(self, prompts: Sequence[Tokens], past: Past | None = None) -> Steps:
        """Decoding where the model cannot pack. After a prefix, the prompts are of one length."""
        live, cache = list(range(len(prompts))), self._cache(past, len(prompts))
        fed, seen, tokens = list(prompts), None, None
        for skipped in itertools.count():
            rows = [[(part, n, 0)] for part, n in zip(fed, live, strict=True)]
            ends = [(row, -1) for row in range(len(rows))]
            _, output, seen = self._pass(rows, ends, past, cache, seen, side="left", ids=tokens)
            tokens, kept = yield output.logits[0]
            if len(kept) < len(live):
                cache.reorder_cache(send(torch.tensor(kept), tokens.device))
                seen = seen[kept]
            live = [live[place] for place in kept]
            fed = [prompts[n].followed_by([self.pad_id], skipped) for n in live]

    def _cache(self, past: Past | None, rows: int) -> Any:
        if past is None:  # A cache that knows the sliding window would trim packed rows wrongly.
            return DynamicCache(config=None if self.packs else self.model.config)
        if self.packs:  # Its layers replace their tensors, where a recurrent one writes in its own.
            cache = copy.copy(past.cache)
            cache.layers = [copy.copy(layer) for layer in cache.layers]
        else:
            cache = copy.deepcopy(past.cache)
        if rows > 1:
            cache.reorder_cache(torch.zeros(rows, dtype=torch.long, device=self.like.device))
        return cache

    @property
    def like(self) -> Tensor:
        """A tensor of the model's type, on its device."""
        weight: Tensor = self.model.get_input_embeddings().weight
        return weight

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
        ids: Tensor | None = None,
    ) -> tuple[Tensor, Any, Tensor]:
        """One `forward`, with logits only at `sources`, each a row and a column.

        `seen` has the marks of the tokens that the cache holds after the prefix. `ids` are on the
        device, and take the place of the parts' own. Returns the states at the sources, the
        model's output, and the marks of the cache's tokens and these.
        """
        device = self.like.device

        def joined(of: Callable[[Part], Tensor], padding: int) -> Tensor:
            return stack([torch.cat([*map(of, row)]) for row in rows], padding, side)

        if ids is None:
            ids = send(joined(lambda part: part[0].ids, self.pad_id), device)
        positions = send(joined(lambda part: part[0].positions, 0), device)
        marks = joined(self._marks, NONE)
        keys = marks if seen is None else torch.cat([seen, marks], 1)
        prefix = past.length if past else 0
        images = [image for row in rows for part in row for image in part[0].images]
        arguments = self.arguments(ids.view(len(rows), -1), images)
        if self.packs:
            attention.take_over(self.model)
            packed = attention.PackedRows(
                keys.numpy(), marks.shape[1], prefix, causal_in_full=self.causal_in_full
            )
            arguments |= packed.arguments(self.like)
        else:  # Padding to the right needs no mask: no real token looks there.
            real = (keys[..., 0] != NONE) | (side == "right")
            mask = torch.nn.functional.pad(real.long(), (prefix, 0), value=1)
            # With neither a mask nor a cache, a stock model takes the positions for packed ones.
            needed = cache is None or not real.all()
            arguments["attention_mask"] = send(mask, device) if needed else None
        arguments |= {
            "position_ids": _by_axis(positions),
            "cache": cache,
            "use_cache": cache is not None,
            "output_hidden_states": states,
        }
        return *run_head_at(self.model, arguments, send(torch.tensor(sources), device).T), keys

    def _marks(self, part: Part) -> Tensor:
        """[tokens, 4]: each token's prompt, its answer, its place, and its image's last place."""
        tokens, prompt, answer = part
        places = tokens.offset + torch.arange(len(tokens.ids))
        reach = torch.full_like(places, NONE)
        if self.two_way is not None and tokens.images:
            is_slot = tokens.ids == self.two_way
            runs = torch.unique_consecutive(is_slot, return_counts=True)[1]
            ends = (tokens.offset + runs.cumsum(0) - 1).repeat_interleave(runs)
            reach = torch.where(is_slot, ends, reach)
        owner = torch.tensor([prompt, answer]).expand(len(places), -1)
        return torch.cat([owner, torch.stack([places, reach], 1)], 1)


def _by_axis(positions: Tensor) -> Tensor:
    """[rows, tokens] or [rows, tokens, axes], as a model takes them."""
    return positions if positions.dim() == 2 else positions.permute(2, 0, 1)
