"""Stock transformers and peft on the prompts that `mmicl eval` saved. It imports no mmicl.

python scripts/benchmarks/adapter_side.py ADAPTER PREDICTIONS.jsonl IMAGE_FOLDER [COUNT]
"""

import hashlib
import json
import sys
from pathlib import Path

import peft
import torch
import transformers
from PIL import Image

END = "<end_of_utterance>"


@torch.no_grad()
def main(adapter: Path, predictions: Path, folder: Path, count: int) -> None:
    files = {hashlib.sha256(p.read_bytes()).hexdigest(): p for p in folder.rglob("*.jpg")}
    base = json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"]
    model = transformers.AutoModelForImageTextToText.from_pretrained(base, dtype=torch.float32)
    model = peft.PeftModel.from_pretrained(model, adapter).eval()
    processor = transformers.AutoProcessor.from_pretrained(adapter, backend="pil")
    same = 0
    gap = 0.0
    lines = predictions.read_text().splitlines()[:count]
    for record in map(json.loads, lines):
        images, scores = [Image.open(files[name]).convert("RGB") for name in record["images"]], []
        for answer in record["worded"] or record["candidates"]:
            ending = f" {answer}{END}"
            ids = processor.tokenizer.encode(ending)
            inputs = processor(text=record["prompt"] + ending, images=images, return_tensors="pt")
            logits = model(**inputs, logits_to_keep=len(ids) + 1).logits[0, :-1]
            scores.append(logits.log_softmax(-1)[range(len(ids)), ids].sum())
        theirs, ours = torch.stack(scores), torch.tensor(record["scores"])
        same += int(theirs.argmax() == ours.argmax())
        gap = max(gap, float((theirs - ours).abs().max()))
    tokens = inputs["input_ids"].shape[1]
    print(f"{same} of {len(lines)} answers are equal, within {gap:.2g}, at {tokens} tokens.")


if __name__ == "__main__":
    adapter, predictions, folder = map(Path, sys.argv[1:4])
    main(adapter, predictions, folder, int(sys.argv[4]) if sys.argv[4:] else 10)
