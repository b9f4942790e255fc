"""BLIP's question-answering model. It takes one image, so several are laid out in a grid."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor

from mmicl.episodes.prompt import Prompt
from mmicl.episodes.replies import Decoding, Listener
from mmicl.io.files import fingerprint
from mmicl.io.images.decoding import ImageLoader
from mmicl.models import weights
from mmicl.models.backbone import FrozenEncoder, FrozenStage
from mmicl.models.hub import Base
from mmicl.models.running.writer import Vocabulary
from mmicl.predictors.backbone import cached
from mmicl.predictors.local import LocalPredictor

_DECLARATION = re.compile(r"image \d+ is \. ?")


class BlipVqaPredictor(LocalPredictor):
    def __init__(self, base: Base, device: torch.device, dtype: torch.dtype) -> None:
        model = weights.load_pretrained(transformers.BlipForQuestionAnswering, base.folder, dtype)
        self._model = model.to(device).eval()
        self._tokenizer = weights.load_tokenizer(base.folder)
        self.parameters = model.num_parameters()
        self.fingerprint = fingerprint(["blip", base.revision, str(dtype)])
        pixels = transformers.BlipImageProcessorPil.from_pretrained(base.folder)
        stage = FrozenStage(
            lambda x: model.vision_model(torch.cat(x).to(device, dtype))[0],
            self.fingerprint,
            (model.vision_model.embeddings.num_positions, model.config.vision_config.hidden_size),
        )
        self.features = cached(
            FrozenEncoder(
                lambda i: pixels(i, return_tensors="pt").pixel_values, [stage], device, dtype
            )
        )

    def _ids(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, split_special_tokens=True, verbose=False))

    def fits(self, prompt: Prompt) -> bool:
        limit: int = self._model.config.text_config.max_position_embeddings
        return len(self._ids(_DECLARATION.sub("", prompt.words))) <= limit

    def _read(self, prompt: Prompt, images: ImageLoader) -> Tensor:
        """The question's states, after it has attended to the images."""
        key = fingerprint(prompt.images)
        grids = self.features.get([key], lambda _: self._grid([*map(images, prompt.images)]))
        features = torch.stack(grids)
        ids = torch.tensor([self._ids(_DECLARATION.sub("", prompt.words))])
        device = self._model.device
        states = self._model.text_encoder(ids.to(device), encoder_hidden_states=features.to(device))
        return torch.as_tensor(states[0])

    def _grid(self, images: list[Image.Image]) -> Image.Image:
        if len(images) == 1:
            return images[0]
        size = self._model.config.vision_config.image_size
        columns = max(1, math.ceil(math.sqrt(len(images))))
        width, height = size // columns, size // max(1, math.ceil(len(images) / columns))
        sheet = Image.new("RGB", (size, size), "white")
        for number, image in enumerate(images):
            row, column = divmod(number, columns)
            sheet.paste(image.resize((width, height)), (column * width, row * height))
        return sheet

    def _logits(self, answers: Tensor, states: Tensor) -> Any:
        shared = states.expand(len(answers), -1, -1)
        return self._model.text_decoder(answers, encoder_hidden_states=shared).logits.float()

    @property
    def vocabulary(self) -> Vocabulary:
        def decode(ids: list[int]) -> str:
            return str(self._tokenizer.decode(ids, skip_special_tokens=True)).strip()

        return Vocabulary(self._tokenizer, {self._model.config.text_config.sep_token_id}, decode)

    def answer_ids(self, answer: str) -> list[int]:
        return self._ids(answer)[1:]

    @torch.no_grad()
    def reply(
        self,
        prompts: Sequence[Prompt],
        images: ImageLoader,
        decodings: Sequence[Decoding],
        listener: Listener | None = None,
    ) -> list[str]:
        replies: list[str] = []
        config = self._model.config.text_config
        for row, (prompt, decoding) in enumerate(zip(prompts, decodings, strict=True)):
            limit = min(decoding.max_new_tokens, config.max_position_embeddings)
            bounded, states = replace(decoding, max_new_tokens=limit), self._read(prompt, images)
            writer = self.writer(row, self._ids(prompt.words), bounded, listener)
            while writer.reply is None:  # Its answers are a word or two, so it has no cache.
                ids = torch.tensor([[config.bos_token_id, *writer.ids]], device=states.device)
                logits, writer.fed = self._logits(ids, states)[:, -1], len(writer.ids)
                writer.advance(logits, logits.argmax(-1).tolist())
            replies.append(writer.reply)
        return replies

    @torch.no_grad()
    def score_prompts(
        self, prompts: Sequence[Prompt], candidates: Sequence[Sequence[str]], images: ImageLoader
    ) -> list[list[float]]:
        scores, start = [], self._model.config.text_config.bos_token_id
        for prompt, texts in zip(prompts, candidates, strict=True):
            states = self._read(prompt, images)
            rows = [torch.tensor([start, *self._ids(text)[1:]]) for text in texts]
            ids = torch.nn.utils.rnn.pad_sequence(rows, True, -100).to(states.device)
            logits = self._logits(ids[:, :-1].clamp(min=0), states).transpose(1, 2)
            losses = torch.nn.functional.cross_entropy(logits, ids[:, 1:], reduction="none")
            scores.append((-losses.sum(1)).tolist())
        return scores
