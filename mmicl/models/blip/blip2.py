"""BLIP-2: InstructBLIP's image path, with a Q-Former that reads no text."""

from typing import Any, ClassVar

from torch import Tensor

from mmicl.io.errors import UserError
from mmicl.models.blip.instructblip import InstructBlip


class Blip2(InstructBlip):
    stock_class: ClassVar[str] = "Blip2ForConditionalGeneration"

    def _instruction_tokenizer(self) -> None:
        if self.config.qformer_text != "none" or self.config.assemble:
            raise UserError("A BLIP-2 model is pretrained, and takes only model.qformer_text=none.")

    def query(self, qformer: Any, queries: Tensor, features: Tensor, texts: list[str]) -> Tensor:
        hidden: Tensor = qformer(
            query_embeds=queries.expand(len(features), -1, -1),
            encoder_hidden_states=features.to(queries),
        )[0]
        return hidden
