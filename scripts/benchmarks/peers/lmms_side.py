"""lmms-eval's side of `evaluating.py`. It runs in an environment with lmms-eval and torchvision.

Only its model's `generate_until` is timed, so its task loading and scoring cost it nothing.
"""

import csv
import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from lmms_eval.api.instance import Instance
from lmms_eval.models.chat import huggingface
from PIL import Image
from transformers import AutoModelForImageTextToText


def messages(row: dict[str, str]) -> list[dict[str, Any]]:
    image = {"type": "image", "url": Image.open(row["image"]).convert("RGB")}
    return [{"role": "user", "content": [image, {"type": "text", "text": row["question"]}]}]


def main(table: Path, name: str, batch_size: str, precision: str) -> None:
    with table.open() as stream:
        rows = list(csv.DictReader(stream))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    # It does not find this model's class, and falls back on one that cannot generate.
    huggingface.AutoModel = AutoModelForImageTextToText
    model = huggingface.Huggingface(name, device=device, device_map=device, batch_size=batch_size)
    if precision == "fp32":  # It always loads bf16.
        model.model.float()
    processor = model.processor
    processor.image_processor.do_image_splitting, processor.tokenizer.padding_side = False, "left"

    class OneImagePerPrompt:
        """It hands over a flat list of images, and empty lists that this processor refuses."""

        apply_chat_template, batch_decode = processor.apply_chat_template, processor.batch_decode

        def __call__(self, text: Any, images: Any, videos: Any, audios: Any, **more: Any) -> Any:
            return processor(text=text, images=[[image] for image in images], **more)

    model.processor, model.task_dict = OneImagePerPrompt(), {"table": {"test": rows}}
    place = {"task": "table", "doc_id": 0, "repeats": 1}
    requests = [
        Instance(
            "generate_until", ("", messages, {"max_new_tokens": 16}, n, "table", "test"), 0, place
        )
        for n in range(len(rows))
    ]
    began = time.perf_counter()
    replies = [reply.text.strip() for reply in model.generate_until(requests)]
    print(json.dumps({"seconds": time.perf_counter() - began, "replies": replies}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
