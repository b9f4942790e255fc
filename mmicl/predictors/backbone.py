"""The `Predictor` for every family that can train: cached features, and batches by length."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch

from mmicl.episodes.prompt import Prompt
from mmicl.episodes.replies import Decoding, Listener
from mmicl.io.errors import note
from mmicl.io.files import cache_root, fingerprint
from mmicl.io.images.decoding import ImageLoader
from mmicl.models import weights
from mmicl.models.backbone import Backbone, FrozenEncoder, Inputs
from mmicl.models.checkpoint import read_export, read_info
from mmicl.models.config import THINKING_TOKENS, ModelConfig
from mmicl.models.features import FeatureStore, one_at_a_time, without_features
from mmicl.models.hub import fetch_folder
from mmicl.models.loading import build_model, load_model
from mmicl.models.lora import merge_lora
from mmicl.models.running import cpu_attention, cpu_linear
from mmicl.models.running.decoder import Past
from mmicl.models.running.loop import Arrival, write
from mmicl.models.running.writer import Vocabulary, Writer
from mmicl.outputs.identity import of_model
from mmicl.predictors.base import Representations
from mmicl.predictors.local import LocalPredictor
from mmicl.predictors.prefixes import Spelling, group

BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}
PROMPTS_AT_ONCE = 128
"""So many are tokenised together, so memory does not grow with their number."""
_READERS = 8


class _Batch(NamedTuple):
    rows: list[int]
    prefix: np.ndarray
    """The spelling of its prompts' common start."""
    keys: list[str]
    inputs: Inputs
    """Without the prefix, and without the features that `keys` name."""


def cached(encoder: FrozenEncoder) -> FeatureStore:
    return FeatureStore(encoder, cache_root() / "features")


class BackbonePredictor(LocalPredictor):
    def __init__(self, backbone: Backbone, device: torch.device, dtype: torch.dtype) -> None:
        self.parameters = weights.count(backbone)
        if not backbone.config.quantization:
            merge_lora(backbone)
        self.features = cached(backbone.freeze([], device, dtype))
        self.backbone = weights.cast(backbone, device, dtype).eval()
        if dtype == torch.bfloat16 and cpu_attention.suits(device):
            cpu_linear.pack(backbone.language_model, cpu_linear.DECODER_LAYERS)
        self.format, self.thinks = backbone.config.prompt_format, bool(backbone.config.think)
        self.scores_any_text = not self.thinks
        self.least_new_tokens = THINKING_TOKENS if self.thinks else 0
        self._budget = BATCH_TOKENS.get(device.type, BATCH_TOKENS["cuda"])
        self._packs = backbone.packs
        self._shares = backbone.is_causal and backbone.decoder.shares
        self._kept: tuple[np.ndarray, Past] | None = None
        """The last prefix that was read, for the next prompts that start with it."""
        for off in backbone.slow_paths():
            note(off)

    @classmethod
    def load(
        cls, config: ModelConfig, checkpoint: Path | None, device: torch.device, dtype: torch.dtype
    ) -> Self:
        model = load_model(checkpoint, dtype, config) if checkpoint else build_model(config, dtype)
        predictor = cls(model.backbone, device, dtype)
        trained = read_info(checkpoint) if checkpoint else None
        settings = of_model(model.backbone.config)
        predictor.fingerprint = fingerprint(
            [trained and trained.fingerprint, [*model.revisions.values()], settings, str(dtype)]
        )
        exported = read_export(fetch_folder(config.pretrained)) if config.pretrained else None
        if info := trained or exported:
            predictor.trained_weights = info.fingerprint
            predictor.made_up_labels = info.made_up_labels
            predictor.trained_classes = frozenset(info.trained_classes)
        return predictor

    def fits(self, prompt: Prompt) -> bool:
        return self.backbone.tokens.fits(prompt)

    def measure(self, hashes: Iterable[str], images: ImageLoader) -> None:
        self.backbone.tokens.measure(hashes, images)

    def prompt_text(self, prompt: Prompt) -> str:
        return self.backbone.tokens.text(prompt)

    @property
    def vocabulary(self) -> Vocabulary:
        own = self.backbone.tokens
        return Vocabulary(own.tokenizer, own.stop_ids, own.decode, own.slot_id, own.context)

    def answer_ids(self, answer: str) -> list[int]:
        return self.backbone.tokens.answer_ids(answer)

    @torch.no_grad()
    def reply(
        self,
        prompts: Sequence[Prompt],
        images: ImageLoader,
        decodings: Sequence[Decoding],
        listener: Listener | None = None,
    ) -> list[str]:
        for decoding in decodings:
            self.check(decoding)
        batch, writers = self.backbone.batch(), dict[int, Writer]()
        # Only rows that decode in step need room for their replies while they are read.
        lengths = [[1 if batch.ragged else each.max_new_tokens] for each in decodings]

        def arrivals() -> Generator[Arrival, None, None]:
            for rows, inputs in self._batches(prompts, images, lengths):
                for row, ids in zip(rows, inputs.prompts, strict=True):
                    writers[row] = self.writer(row, ids, decodings[row], listener)
                own = {row: writers[row] for row in rows}
                yield Arrival(own, self.backbone.embed(inputs), inputs.past)

        with closing(arrivals()) as coming:
            write(batch, coming)
        return [writers[row].result() for row in range(len(prompts))]

    @torch.no_grad()
    def score_prompts(
        self, prompts: Sequence[Prompt], candidates: Sequence[Sequence[str]], images: ImageLoader
    ) -> list[list[float]]:
        answers = [[self.backbone.tokens.answer_ids(text) for text in row] for row in candidates]
        computed, lengths = [], [[len(ids) for ids in row] for row in answers]
        for rows, inputs in self._batches(prompts, images, lengths):
            packed = replace(inputs, rows=[list(range(len(rows)))])
            computed.append((rows, self.backbone(packed, [answers[row] for row in rows])))
        scores: dict[int, list[float]] = {}
        for rows, table in computed:  # Only now does the host wait for a GPU.
            scores.update(zip(rows, table.tolist(), strict=True))
        return [scores[row][: len(answers[row])] for row in range(len(prompts))]

    @torch.no_grad()
    def represent(self, prompts: Sequence[Prompt], images: ImageLoader) -> Representations:
        backbone, by_row = self.backbone, {}
        slot = backbone.tokens.slot_id
        targets = [backbone.tokens.answer_ids(prompt.target) for prompt in prompts]
        lengths = [[len(ids)] for ids in targets]
        for rows, inputs in self._batches(prompts, images, lengths, whole=True):
            reading = backbone.read(inputs, [[targets[row]] for row in rows], states=True)
            outputs = torch.split(reading.answer_states, [len(targets[row]) for row in rows])
            for place, (row, ids) in enumerate(zip(rows, inputs.prompts, strict=True)):
                layers = [layer[place, : len(ids)] for layer in reading.prompt_states or ()]
                states = torch.stack(layers).float()
                is_slot = torch.tensor(ids, device=states.device) == slot
                is_text = ~is_slot
                is_text[-1] = False  # In a decoder, this position belongs to the output.
                output = outputs[place].float().mean(0)
                by_row[row] = states[:, is_text].mean(1), states[:, is_slot].mean(1), output
        parts = zip(*(by_row[row] for row in range(len(prompts))), strict=True)
        return Representations(*(torch.stack(part).cpu().numpy() for part in parts))

    def image_features(self, hashes: Sequence[str], images: ImageLoader) -> np.ndarray:
        parts = (hashes[n : n + PROMPTS_AT_ONCE] for n in range(0, len(hashes), PROMPTS_AT_ONCE))
        features = (each for some in parts for each in self.features.get(some, images))
        return np.stack([self.backbone.pool(each.float()).numpy() for each in features])

    def _batches(
        self,
        prompts: Sequence[Prompt],
        images: ImageLoader,
        answers: Sequence[Sequence[int]],
        *,
        whole: bool = False,
    ) -> Iterator[tuple[list[int], Inputs]]:
        """Prompts in batches, after their common start unless they are wanted `whole`.

        `answers` has the lengths of each prompt's answers.
        """
        images = one_at_a_time(images)
        with ThreadPoolExecutor(1) as loader, ThreadPoolExecutor(_READERS) as readers:
            for first in range(0, len(prompts), PROMPTS_AT_ONCE):
                some = prompts[first : first + PROMPTS_AT_ONCE]
                batches = self._plan(some, images, answers[first:], whole=whole)
                fetch = partial(self.features.fetch, images=images, mapper=readers.map)
                coming = loader.submit(fetch, batches[0].keys)
                for batch, following in zip_longest(batches, batches[1:]):
                    fetched = coming.result()
                    if following:  # Its images are read while this one computes.
                        coming = loader.submit(fetch, following.keys)
                    past = self._read_prefix(some[batch.rows[0]], batch.prefix, images)
                    features = self.features.finish(fetched)
                    ordered = [features[key] for key in batch.keys]
                    inputs = replace(batch.inputs, features=ordered, past=past)
                    yield [first + row for row in batch.rows], inputs
        self.features.flush()

    def _plan(
        self,
        prompts: Sequence[Prompt],
        images: ImageLoader,
        answers: Sequence[Sequence[int]],
        *,
        whole: bool,
    ) -> list[_Batch]:
        tokens, batches = self.backbone.tokens, []
        tokens.measure((digest for prompt in prompts for digest in prompt.images), images)
        spelt = [Spelling.of(prompt, tokens) for prompt in prompts]
        groups = [(0, list(range(len(prompts))))]
        if self._shares and not whole:
            groups = self._groups(spelt, answers)
        for cut, members in groups:
            first = spelt[members[0]]
            sizes = {row: (len(spelt[row].ids) - cut, answers[row]) for row in members}
            for rows in self._divide(sizes, cut):
                chosen = [prompts[row] for row in rows]
                keys, inputs = without_features(chosen, tokens, first.images_before(cut))
                batches.append(_Batch(rows, first.ids[:cut], keys, inputs))
        return batches

    def _groups(
        self, spelt: Sequence[Spelling], answers: Sequence[Sequence[int]]
    ) -> list[tuple[int, list[int]]]:
        """Where each group of prompts is cut. Those that go on from the kept prefix come first."""
        kept, least = self._kept[0] if self._kept else np.zeros(0), self._budget // 8
        going_on, groups, alone = [], [], []
        for cut, rows in group(spelt, least):
            first = spelt[rows[0]]
            no_longer = (cut - len(kept)) * len(rows) < len(kept)
            if len(kept) and no_longer and all(spelt[row].continues(kept) for row in rows):
                going_on += rows
            elif cut:
                groups.append((cut, rows))
            elif (
                len(first.ids) > 2 * self._budget or self._repeats(first, answers[rows[0]]) > least
            ):
                groups.append((first.cut(len(first.ids)), rows))
            else:
                alone += rows
        return [pair for pair in ((len(kept), going_on), (0, alone), *groups) if pair[1]]

    def _repeats(self, prompt: Spelling, answers: Sequence[int]) -> int:
        """The tokens that are read again where each answer takes a row of its own."""
        return 0 if self._packs else len(prompt.ids) * (len(answers) - 1)

    def _read_prefix(self, prompt: Prompt, prefix: np.ndarray, images: ImageLoader) -> Past | None:
        if not len(prefix):
            return None
        if not self._kept or not np.array_equal(self._kept[0], prefix):
            self._kept = None
            inputs = self.features.inputs([prompt], self.backbone.tokens, images)
            start = self.backbone.embed(inputs)[0].before(len(prefix))
            self._kept = prefix, self.backbone.decoder.start(start)
        return self._kept[1]

    def _divide(self, sizes: dict[int, tuple[int, Sequence[int]]], cut: int) -> Iterator[list[int]]:
        """Prompts of like length together, up to a budget of tokens.

        `sizes` has each prompt's length after the `cut`, and the lengths of its answers.
        """

        def cost(row: int) -> int:
            length, answers = sizes[row]
            if self._packs:
                return length + sum(answers)
            return (length + max(answers) + cut // 8) * len(answers)

        waiting = sorted(sizes, key=lambda row: (-sizes[row][0], -cost(row)))
        while waiting:
            rows = waiting[: max(1, self._budget // cost(waiting[0]))]
            if cut and not self._packs:  # A recurrent layer would take padding for a pause.
                rows = [row for row in rows if sizes[row][0] == sizes[rows[0]][0]]
            waiting = waiting[len(rows) :]
            yield rows
