"""Stock transformers from pixels, with nothing of mmicl: what our results must equal."""

import torch
import transformers as hf
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING


def processor_of(folder, base=None):
    """The stock processor. Its video part would need torchvision, and is left out."""
    stock = PROCESSOR_MAPPING[type(hf.AutoConfig.from_pretrained(base or folder))]
    if "video_processor" not in (parts := stock.get_attributes()):
        return hf.AutoProcessor.from_pretrained(folder, backend="pil")
    kept = [name for name in parts if name != "video_processor"]
    members = {"get_attributes": classmethod(lambda _: kept)}
    members["apply_chat_template"] = hf.ProcessorMixin.apply_chat_template
    stills = type(stock.__name__, (stock,), members)
    return stills.from_pretrained(folder, video_processor=None, backend="pil")


class Stock:
    """A conversation is a list of `(role, part, …)`, where a part is text or a PIL image."""

    def __init__(self, folder, processor=None, model=None, end="<|end|>", space="", **settings):
        self.processor, self.settings = processor or processor_of(folder), settings
        loader = hf.AutoModelForImageTextToText
        self.model = (model or loader.from_pretrained(folder, dtype=torch.float32)).eval()
        self.end, self.space = end, space

    def text(self, conversation):
        def part(item):
            return {"type": "text", "text": item} if isinstance(item, str) else {"type": "image"}

        turns = [{"role": role, "content": [*map(part, parts)]} for role, *parts in conversation]
        quick = {"enable_thinking": False} if "think" in self.processor.chat_template else {}
        return self.processor.apply_chat_template(turns, add_generation_prompt=True, **quick)

    def inputs(self, conversation, ending=""):
        images = [p for _, *parts in conversation for p in parts if not isinstance(p, str)]
        return self.processor(
            text=[self.text(conversation) + ending],
            images=[images] if images else None,
            return_tensors="pt",
            **self.settings,
        ).to(self.model.dtype)

    @torch.no_grad()
    def score(self, conversation, answer):
        inputs = self.inputs(conversation, self.space + answer + self.end)
        count = len(self.processor.tokenizer.encode(self.space + answer + self.end))
        logits = self.model(**inputs).logits[0, -count - 1 : -1].float()
        return float(logits.log_softmax(-1)[range(count), inputs["input_ids"][0, -count:]].sum())

    @torch.no_grad()
    def reply(self, conversation, length):
        inputs, tokenizer = self.inputs(conversation), self.processor.tokenizer
        ends = [tokenizer.convert_tokens_to_ids(self.end), tokenizer.eos_token_id]
        ids = self.model.generate(
            **inputs, max_new_tokens=length, do_sample=False, eos_token_id=ends
        )
        new = ids[0, inputs["input_ids"].shape[1] :]
        return tokenizer.decode(new, skip_special_tokens=True).strip()
