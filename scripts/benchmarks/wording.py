"""SmolVLM under `mmicl eval` with no settings, against a plain transformers loop in its own words.

python scripts/benchmarks/wording.py FOLDER_OF_DATA_SETS [--images N] [--out DIR]

The folder holds `caltech101`, `scienceqa` and `iconqa`. The loop reads their files itself, and
generates its replies; mmicl scores the candidates.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from measuring import SMOLVLM

Item = tuple[Path, str, list[str], int]
"""An image, a question, its options, and which is right."""
CLASSES = ["airplanes", "Motorbikes", "sunflower", "elephant"]


def caltech(root: Path, count: int) -> Iterator[Item]:
    rng = random.Random(0)
    for name in CLASSES:
        for path in sorted((root / name).glob("*.jpg"))[: count // len(CLASSES)]:
            options = [each.lower() for each in rng.sample(CLASSES, len(CLASSES))]
            yield path.absolute(), "What is in the image?", options, options.index(name.lower())


def scienceqa(root: Path) -> Iterator[Item]:
    for name, problem in json.loads((root / "problems.json").read_text()).items():
        if problem["split"] == "test" and problem["image"]:
            image = next(root.glob(f"**/{name}/{problem['image']}"))
            text = " ".join(filter(None, (problem["hint"], problem["question"])))
            yield image, text, problem["choices"], problem["answer"]


def iconqa(root: Path) -> Iterator[Item]:
    for path in sorted(root.glob("**/choose_txt/*/data.json")):
        problem = json.loads(path.read_text())
        yield (
            path.with_name("image.png"),
            problem["question"],
            problem["choices"],
            problem["answer"],
        )


def plain_loop(items: list[Item]) -> float:
    import torch
    import transformers
    from PIL import Image

    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False)
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    right = 0
    for path, question, options, answer in items:
        lines = "".join(f"{chr(65 + number)}. {text}\n" for number, text in enumerate(options))
        text = f"Question: {question}\nChoices:\n{lines}Answer with the letter."
        turns = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}]
        prompt = processor.apply_chat_template(turns, add_generation_prompt=True)
        inputs = processor(text=prompt, images=[Image.open(path)], return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=6, do_sample=False)
        reply = processor.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        letters = re.findall(r"\b[A-Z]\b", reply)
        right += int(letters[:1] == [chr(ord("A") + answer)])
    return 100 * right / len(items)


def ours(benchmark: str, data: Path, out: Path, *more: str) -> Any:
    words = ["eval", benchmark, "--model", SMOLVLM, "--data", data, "--out", out, "--json", *more]
    printed = subprocess.check_output([sys.executable, "-m", "mmicl.cli", *map(str, words)])
    return json.loads(printed)["trials"][0]


def compare(root: Path, count: int, out: Path) -> None:
    easy, table = list(caltech(root / "caltech101", count)), out / "four-way.jsonl"
    rows = ({"image": str(p), "question": q, "options": o, "answer": o[a]} for p, q, o, a in easy)
    out.mkdir(parents=True, exist_ok=True)
    table.write_text("".join(json.dumps(row) + "\n" for row in rows))
    for name, data, items, *more in (
        ("table", table, easy),
        ("scienceqa", root / "scienceqa", [*scienceqa(root / "scienceqa")], "pictured=true"),
        ("iconqa", root / "iconqa", [*iconqa(root / "iconqa")], "categories=choose_txt"),
    ):
        results = ours(name, data, out / name, *more)
        print(
            f"{name}: mmicl {results['metrics']['accuracy']:.1f} on {results['n']} questions, "
            f"the plain loop {plain_loop(items):.1f} on {len(items)}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--images", type=int, default=48)
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        compare(arguments.data, arguments.images, arguments.out or Path(folder))
