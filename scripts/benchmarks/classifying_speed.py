"""The classifier's speed beside nearest neighbour, and as its examples grow. In CPU seconds.

python scripts/benchmarks/classifying_speed.py GROCERY --model MODEL [--queries 64] [--cold]

Loading models is not timed. Random bytes after an image's end keep the caches from knowing it.
"""

import argparse
import os
import random
import time
from collections.abc import Callable, Sequence
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any, TypeVar

import torch
from PIL import Image
from transformers import AutoModel
from transformers.models.auto.image_processing_auto import AutoImageProcessor

import mmicl
from mmicl.classifier.config import USUAL_ENCODER
from mmicl.classifier.core import Classifier
from mmicl.classifier.examples import Examples
from mmicl.io.images.bank import ImageBank
from mmicl.models.embedding import Embedder
from mmicl.predictors.base import Predictor

T = TypeVar("T")
Pairs = Sequence[tuple[Path, str]]


def unseen(path: Path) -> bytes:
    return path.read_bytes() + os.urandom(8)


def timed(work: Callable[[], T]) -> tuple[T, float]:
    began = time.process_time()
    return work(), time.process_time() - began


def nearest_neighbour(examples: Pairs, queries: Sequence[Path], cold: bool) -> tuple[float, float]:
    """The seconds for the examples, and for the queries."""
    model = AutoModel.from_pretrained(USUAL_ENCODER).eval()
    processor = AutoImageProcessor.from_pretrained(USUAL_ENCODER, backend="pil")

    @torch.no_grad()
    def encode(paths: Sequence[Path]) -> Any:
        images = [Image.open(BytesIO(unseen(path))).convert("RGB") for path in paths]
        batches = (
            processor(images[n : n + 8], return_tensors="pt") for n in range(0, len(paths), 8)
        )
        return torch.nn.functional.normalize(torch.cat([model(**b).pooler_output for b in batches]))

    def recall(paths: Sequence[Path]) -> Any:
        hashes = [*map((bank := ImageBank()).add, paths)]
        return torch.tensor(Embedder(USUAL_ENCODER).images(hashes, bank)).float()

    known, fitting = timed(lambda: (encode if cold else recall)([path for path, _ in examples]))
    encode(queries[:1])
    return fitting, timed(lambda: (encode(queries) @ known.T).argmax(1))[1]


def compare(model: Predictor, examples: Pairs, queries: Sequence[Path], cold: bool) -> None:
    model.classify([unseen(queries[0])], [examples[0], examples[1]])
    pairs = [(unseen(path) if cold else path, label) for path, label in examples]
    classifier, fitting = timed(lambda: Classifier(model, Examples.check(pairs)))
    predictions, asking = timed(lambda: classifier.predict([*map(unseen, queries)]))
    print(classifier.describe())
    print(f"The model was asked about {sum(p.vote is not None for p in predictions)} queries.")
    known, theirs = nearest_neighbour(examples, queries, cold)
    ours, others = len(queries) / asking, len(queries) / theirs
    print(f"{ours:.2f} queries/s, and nearest neighbour {others:.2f}: {ours / others:.2f}×")
    if cold:
        print(f"The examples took {fitting:.1f} s, and nearest neighbour's {known:.1f} s.")


def grow(model: Predictor, examples: Pairs, queries: Sequence[Path]) -> None:
    """Each query is a call of its own, which is handed all the examples again."""
    for count in (100, 1000):
        some = examples[:count]
        model.classify([unseen(queries[0])], some)
        seconds = sum(timed(partial(model.classify, [unseen(q)], some))[1] for q in queries)
        print(f"{len(some)} examples: {1000 * seconds / len(queries):.0f} ms a query", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--queries", type=int, default=64)
    parser.add_argument("--cold", action="store_true", help="Time the examples too.")
    given = parser.parse_args()
    classes = [sorted(folder.iterdir()) for folder in sorted(given.data.iterdir())]
    in_turn = [(path, path.parent.name) for row in zip(*classes, strict=False) for path in row]
    asked = [path for path, _ in random.Random(0).sample(in_turn[1000:], given.queries)]
    predictor = mmicl.load(given.model, device="cpu")
    compare(predictor, in_turn[: 3 * len(classes)], asked, given.cold)
    grow(predictor, in_turn, asked[:16])
