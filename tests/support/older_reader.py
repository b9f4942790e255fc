"""Run under transformers 4.57: `older_reader.py EXPORT…` runs the example of each one's card.

What the model was given, and its logits, go to `EXPORT.pt`. It imports nothing of mmicl.
"""

import re
import sys
from pathlib import Path

import torch
import transformers as hf

assert hf.__version__.startswith("4.57."), hf.__version__


class NoVideo:
    """Stands for the part of a processor that needs torchvision."""

    num_frames = fps = None

    @classmethod
    def from_pretrained(cls, *_, **__):
        return cls()

    def to_dict(self):
        return {}


if not hf.utils.is_torchvision_available():
    find = hf.ProcessorMixin.get_possibly_dynamic_module
    hf.ProcessorMixin.get_possibly_dynamic_module = staticmethod(
        lambda name: NoVideo if name.endswith("VideoProcessor") else find(name)
    )

for name in sys.argv[1:]:
    print(name, file=sys.stderr)
    code = re.search(r"```python\n(.*?)```", Path(name, "README.md").read_text(), re.DOTALL)[1]
    exec(code.replace('name = "."', f"name = {name!r}"), card := {})
    model, inputs = card["model"], dict(card["inputs"])
    text = model.config.get_text_config()
    start = {"decoder_input_ids": torch.tensor([[0]])} if text.is_encoder_decoder else {}
    with torch.no_grad():
        torch.save(inputs | {"logits": model(**inputs, **start).logits[0, -1]}, f"{name}.pt")
