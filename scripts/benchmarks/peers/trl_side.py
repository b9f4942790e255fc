"""TRL's side of `training.py --trl`. It runs in an environment with trl, peft and torchvision."""

import json
import sys
import tempfile
import time
from pathlib import Path

import datasets
import peft
import torch
import transformers
import trl
from PIL import Image

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def main(episodes: Path, out: str) -> None:
    rows = [
        {
            "images": [Image.open(file).convert("RGB") for file in record["files"]],
            "prompt": record["turns"],
            "completion": [
                {"role": "assistant", "content": [{"type": "text", "text": record["target"]}]}
            ],
        }
        for record in json.loads(episodes.read_text())
    ]
    gpu = torch.cuda.is_available()
    dtype = torch.bfloat16 if gpu else torch.float32
    # Its defaults, bf16 and gradient checkpointing, would slow it down on a CPU.
    settings = trl.SFTConfig(
        out,
        num_train_epochs=3,
        per_device_train_batch_size=2,
        gradient_checkpointing=False,
        bf16=gpu,
        use_cpu=not gpu,
        max_length=None,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = trl.SFTTrainer(
        transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=dtype),
        settings,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoProcessor.from_pretrained(
            MODEL, do_image_splitting=False
        ),
        peft_config=peft.LoraConfig(
            r=16, lora_alpha=32, target_modules=r".*text_model.*\.[qv]_proj"
        ),
    )
    began = time.perf_counter()
    trainer.train()
    print(json.dumps({"seconds": time.perf_counter() - began}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), folder)
