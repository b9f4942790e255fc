"""Queries that share their demonstrations, on SmolVLM with warm features, against another checkout.

python scripts/benchmarks/sharing.py CALTECH101 --released CHECKOUT [--queries 64] [--shots 32]

Both sides score the same prompts, in the `mic` format, through the public `Predictor`. Loading the
model and filling the feature cache are not timed. `--more` repeats our side with more queries.
"""

import argparse
import json
import os
import random
import sys
import time
from pathlib import Path
from typing import Any

from measuring import SMOLVLM, measure, show
from wording import CLASSES


def label_probabilities(
    model: Any, images: list[Path], examples: list[tuple[Path, str]]
) -> list[dict[str, float]]:
    """Each image's probabilities, with all the examples before it in one prompt."""
    if hasattr(model, "label_probabilities"):  # The other checkout makes these prompts itself.
        return [row for row, _ in model.label_probabilities(images, examples)]
    from mmicl.episodes.prompt import render_answers
    from mmicl.episodes.records import Episode, ImageRef, Sample
    from mmicl.episodes.templates import builtin_templates
    from mmicl.io.images.bank import ImageBank
    from mmicl.predictors.base import probabilities

    def sample(image: Path, *answers: str) -> Sample:
        return Sample("image", "classification", (ImageRef(bank.add(image)),), answers=answers)

    bank, labels = ImageBank(), sorted({label for _, label in examples})
    shown = [sample(image, label) for image, label in examples]
    random.Random(0).shuffle(shown)
    template = builtin_templates()["classification"][0]
    fitted = [model.fitted(Episode(sample(i), tuple(shown), template), bank) for i in images]
    candidates = [render_answers(episode, labels, model.format) for episode, _ in fitted]
    scores = model.score_prompts([prompt for _, prompt in fitted], candidates, bank)
    return [dict(zip(labels, probabilities(row), strict=True)) for row in scores]


def run_side(data: Path, queries: int, shots: int) -> dict[str, Any]:
    import mmicl

    has_formats = hasattr(mmicl.Predictor, "format")
    settings: dict[str, Any] = {"format": "mic"} if has_formats else {}
    model = mmicl.load(SMOLVLM, **settings)
    classes = [data / name for name in CLASSES]
    files = [
        path for row in zip(*(sorted(c.iterdir()) for c in classes), strict=False) for path in row
    ]
    examples, rest = [(path, path.parent.name) for path in files[:shots]], files[shots:]
    asked = [rest[number % len(rest)] for number in range(queries)]
    if os.environ.get("WARM_UP"):
        model.score([[path] for path in files], [["a"]] * len(files))
        return {}
    label_probabilities(model, asked[:1], examples[-2:])
    began = time.perf_counter()
    rows = label_probabilities(model, asked, examples)
    seconds = time.perf_counter() - began
    right = [
        max(row, key=row.__getitem__) == p.parent.name for row, p in zip(rows, asked, strict=True)
    ]
    return {"seconds": seconds, "rows": [[*row.values()] for row in rows], "right": sum(right)}


def compare(given: argparse.Namespace) -> None:
    import numpy as np

    from mmicl.io.files import cache_root

    def side(queries: int, **env: str) -> dict[str, Any]:
        words = [given.data, "--queries", queries, "--shots", given.shots, "--side"]
        return measure([sys.executable, __file__, *words], MMICL_CACHE=str(cache_root()), **env)

    side(1, WARM_UP="1")
    sides = {"mmicl": side(given.queries)}
    if given.released:
        side(1, WARM_UP="1", PYTHONPATH=str(given.released))
        sides["released"] = side(given.queries, PYTHONPATH=str(given.released))
    show(
        f"{given.queries} queries after {given.shots} demonstrations",
        sides,
        given.queries,
        "queries",
    )
    if given.released:
        ours, theirs = (np.array(figures["rows"]) for figures in sides.values())
        same = (ours.argmax(1) == theirs.argmax(1)).sum()
        gap = np.abs(ours - theirs).max()
        print(f"{same} answers are equal, and the probabilities within {gap:.1g}.")
    print(f"{sides['mmicl']['right']} are right.")
    if given.more:
        show(f"{given.more} queries", {"mmicl": side(given.more)}, given.more, "queries")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--released", type=Path)
    parser.add_argument("--queries", type=int, default=64)
    parser.add_argument("--shots", type=int, default=32)
    parser.add_argument("--more", type=int)
    parser.add_argument("--side", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.side:
        print(json.dumps(run_side(arguments.data, arguments.queries, arguments.shots)))
    else:
        compare(arguments)
