"""BLIP's question-answering model. It takes one image, so several are laid out in a grid."""

import math
import re
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor

from mmicl.episodes.prompt import Prompt
from mmicl.episodes.replies import CutReply
from mmicl.io.files import fingerprint
from mmicl.io.images.decoding import ImageLoader
from mmicl.models import weights
from mmicl.models.backbone import FrozenEncoder, FrozenStage
from mmicl.models.hub import Base
from mmicl.predictors.backbone import cached
from mmicl.predictors.base import Predictor

_DECLARATION = re.compile(r"image \d+ is \. ?")


class BlipVqaPredictor(Predictor):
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

    @torch.no_grad()
    def generate_prompts(
        self, prompts: Sequence[Prompt], images: ImageLoader, max_new_tokens: int = 32
    ) -> list[str]:
        replies, config = [], self._model.config.text_config
        limit = min(max_new_tokens, config.max_position_embeddings)
        for prompt in prompts:
            states, ids = self._read(prompt, images), [config.bos_token_id]
            while len(ids) <= limit and ids[-1] != config.sep_token_id:
                logits = self._logits(torch.tensor([ids], device=states.device), states)
                ids.append(int(logits[0, -1].argmax()))
            reply = self._tokenizer.decode(ids[1:], skip_special_tokens=True).strip()
            replies.append(reply if ids[-1] == config.sep_token_id else CutReply(reply))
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
