"""Any Hugging Face chat model, one prompt at a time through its own processor and `forward`."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers

from mmicl.files import fingerprint
from mmicl.media import ImageLoader
from mmicl.models import weights
from mmicl.models.chat_tokens import ChatFormat, load_processor
from mmicl.models.config import ModelConfig
from mmicl.models.hub import fetch_base, fetch_folder
from mmicl.predict import Predictor
from mmicl.prompt import Prompt


class StockPredictor(Predictor):
    """Pictures keep their own size here, so only `max_images` limits a prompt."""

    def __init__(
        self,
        config: ModelConfig,
        device: torch.device,
        dtype: torch.dtype,
        *,
        remote_code: bool = False,
    ) -> None:
        base, self._config = fetch_base(str(config.pretrained)), config
        if remote_code:
            fetch_folder(str(config.pretrained), base.revision, ["*"])
            processor = transformers.AutoProcessor.from_pretrained(
                base.folder, trust_remote_code=True, **config.processor
            )
        else:
            processor = load_processor(base.folder, config.processor)
        model_class = transformers.AutoModelForImageTextToText
        model = weights.load_pretrained(
            model_class, base.folder, dtype, trust_remote_code=remote_code
        )
        self._model, self._format = model.to(device).eval(), ChatFormat(processor)
        self.parameters = model.num_parameters()
        self.fingerprint = fingerprint(["stock", base.revision, config.processor, str(dtype)])

    def fits(self, prompt: Prompt) -> bool:
        return len(prompt.images) <= self._config.max_images

    def _inputs(self, prompt: Prompt, images: ImageLoader, answer: str = "") -> Any:
        inputs = self._format.stock_inputs(prompt, [*map(images, prompt.images)], answer)
        return inputs.to(self._model.device, self._model.dtype)

    @torch.no_grad()
    def generate_prompts(
        self, prompts: Sequence[Prompt], images: ImageLoader, max_new_tokens: int = 32
    ) -> list[str]:
        replies, tokenizer = [], self._format.processor.tokenizer
        for prompt in prompts:
            inputs = self._inputs(prompt, images)
            with weights.quietly():
                ids = self._model.generate(
                    **inputs,
                    max_new_tokens=max_new_tokens,
                    do_sample=False,
                    eos_token_id=list(self._format.stop_ids),
                )
            new = ids[0, inputs["input_ids"].shape[1] :]
            replies.append(tokenizer.decode(new, skip_special_tokens=True).strip())
        return replies

    @torch.no_grad()
    def score_prompts(
        self, prompts: Sequence[Prompt], candidates: Sequence[Sequence[str]], images: ImageLoader
    ) -> list[list[float]]:
        pairs = zip(prompts, candidates, strict=True)
        return [[self._score(prompt, text, images) for text in row] for prompt, row in pairs]

    def _score(self, prompt: Prompt, answer: str, images: ImageLoader) -> float:
        ids = self._format.answer_ids(answer)
        inputs = self._inputs(prompt, images, self._format.opening + self._format.escape(answer))
        logits = self._model(**inputs).logits[0, -len(ids) :].float()
        return float(logits.log_softmax(-1)[range(len(ids)), ids].sum())
