"""Any Hugging Face chat model, one prompt at a time through its own processor and `forward`."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from mmicl.episodes.prompt import Prompt
from mmicl.episodes.replies import Decoding, Listener
from mmicl.io.errors import UserError
from mmicl.io.files import fingerprint
from mmicl.io.images.decoding import ImageLoader
from mmicl.models import weights
from mmicl.models.chat.backbone import load_stock
from mmicl.models.chat.processor import Processor
from mmicl.models.chat.template import ChatTemplate
from mmicl.models.checkpoint import exported_config, read_export
from mmicl.models.config import THINKING_TOKENS, ModelConfig
from mmicl.models.hub import fetch_base, fetch_folder
from mmicl.models.running.writer import Vocabulary, Writer
from mmicl.outputs.identity import of_model
from mmicl.predictors.local import LocalPredictor


class StockPredictor(LocalPredictor):
    """Counting a prompt's tokens takes its pixels here, so `max_tokens` has no default."""

    def __init__(
        self,
        config: ModelConfig,
        device: torch.device,
        dtype: torch.dtype,
        *,
        remote_code: bool = False,
    ) -> None:
        config.refuse_without_effect("chat")
        base, self._max_tokens = fetch_base(str(config.pretrained)), config.max_tokens
        if config.lora:
            raise UserError("model.lora needs a model that can train. This one runs as it is.")
        if export := read_export(base.folder):
            config = exported_config(export, config)
        if remote_code:
            fetch_folder(str(config.pretrained), base.revision, ["*"])
        self._processor = processor = Processor(base, config, remote_code=remote_code)
        if processor.follows_shape:
            raise UserError(
                "From pixels, all images are laid out alike: set model.tiling to true or false."
            )
        self._template = ChatTemplate(processor.stock, think=config.think)
        model = load_stock(processor, dtype, trust_remote_code=remote_code)
        self._model, self.parameters = model.to(device).eval(), weights.count(model)
        if dtype == torch.int8:
            weights.cast(model, device, dtype)
        self.format, self._sizes = processor.config.prompt_format, dict[str, tuple[int, int]]()
        self.thinks, self.scores_any_text = bool(config.think), not config.think
        self.least_new_tokens = THINKING_TOKENS if config.think else 0
        self.config = processor.config.model_copy(update={"max_tokens": self._max_tokens})
        settings = of_model(processor.config) | {"max_tokens": self._max_tokens}
        more = {
            k: v
            for k, v in settings.items()
            if v and k not in ("family", "processor", "max_images")
        }
        mark = ["stock", base.revision, config.processor, str(dtype)]
        self.fingerprint = fingerprint([*mark, more] if more else mark)

    def measure(self, hashes: Iterable[str], images: ImageLoader) -> None:
        if self._max_tokens:
            self._sizes |= {h: images(h).size for h in hashes if h not in self._sizes}

    def fits(self, prompt: Prompt) -> bool:
        if len(prompt.images) > self._processor.config.max_images:
            return False
        if not self._max_tokens:
            return True
        inputs = self._inputs(prompt, lambda h: Image.new("RGB", self._sizes.get(h, (64, 64))))
        return bool(inputs["input_ids"].shape[1] <= self._max_tokens)

    def prompt_text(self, prompt: Prompt) -> str:
        return self._template.text(prompt)

    def _inputs(self, prompt: Prompt, images: ImageLoader, answer: str = "") -> Any:
        shown = [self._processor.squash(images(digest)) for digest in prompt.images]
        inputs = self._template.stock_inputs(prompt, shown, answer)
        return inputs.to(self._model.device, self._model.dtype)

    @property
    def vocabulary(self) -> Vocabulary:
        processor, template = self._processor, self._template
        tokenizer, slot_id = processor.stock.tokenizer, processor.slot_id
        return Vocabulary(tokenizer, template.stop_ids, template.reply, slot_id, processor.context)

    def answer_ids(self, answer: str) -> list[int]:
        return self._template.answer_ids(answer)

    @torch.no_grad()
    def reply(
        self,
        prompts: Sequence[Prompt],
        images: ImageLoader,
        decodings: Sequence[Decoding],
        listener: Listener | None = None,
    ) -> list[str]:
        replies: list[str] = []
        for row, (prompt, decoding) in enumerate(zip(prompts, decodings, strict=True)):
            inputs = self._inputs(prompt, images)
            writer = self.writer(row, inputs["input_ids"][0].tolist(), decoding, listener)
            writer.tell()
            if writer.reply is None:
                self._write(inputs, writer)
            replies.append(writer.result())
        return replies

    def _write(self, inputs: Any, writer: Writer) -> None:
        """Only the model's own `generate` knows its cache. The writer picks each token for it."""

        def pick(_ids: Tensor, logits: Tensor) -> Tensor:
            writer.advance(logits, logits.argmax(-1).tolist())
            only = torch.full_like(logits, -torch.inf)
            only[0, writer.ids[writer.fed]] = 0
            writer.fed += 1
            return only

        def has_ended(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            return ids.new_full((1,), writer.reply is not None, dtype=torch.bool)

        with weights.quietly():
            self._model.generate(
                **inputs,
                max_new_tokens=writer.limit,
                do_sample=False,
                num_beams=1,
                eos_token_id=list(self._template.stop_ids),
                logits_processor=[pick],
                stopping_criteria=[has_ended],
            )

    @torch.no_grad()
    def score_prompts(
        self, prompts: Sequence[Prompt], candidates: Sequence[Sequence[str]], images: ImageLoader
    ) -> list[list[float]]:
        pairs = zip(prompts, candidates, strict=True)
        return [[self._score(prompt, text, images) for text in row] for prompt, row in pairs]

    def _score(self, prompt: Prompt, answer: str, images: ImageLoader) -> float:
        ids = self._template.answer_ids(answer)
        inputs = self._inputs(
            prompt, images, self._template.opening + self._template.escape(answer)
        )
        logits = self._model(**inputs).logits[0, -len(ids) :].float()
        return float(logits.log_softmax(-1)[range(len(ids)), ids].sum())
