"""Whether the audits find a truth that was planted in real models, and claim none that was not.

python scripts/benchmarks/planted.py CLASS_FOLDERS OUT

Every question shows an image of one class and names a class. Three models are trained: to say the
class shown, to say the class named, and to say whether the two agree. They are audited on images
that training never saw. The same command carries on after an interruption.
"""

import argparse
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import mmicl
from mmicl.episodes.prompt import Prompt
from mmicl.io.errors import note
from mmicl.io.files import to_json_lines, write_bytes
from mmicl.io.images.decoding import ImageLoader
from mmicl.predictors.base import Predictor, Representations
from mmicl_eval.audits import information, shuffle
from mmicl_eval.audits.conditions import Audit
from mmicl_eval.benchmarks.table import Table
from mmicl_eval.metrics import statistics

CLASSES, TRAINING_IMAGES, QUESTIONS = 4, 8, 160
STEPS = {"image": 30, "text": 30, "both": 150}
WORDINGS = ("Is it a {}?", "A {}?", "Is this a {}?", "Maybe a {}?", "Do you see a {}?", "Any {}?")
TRAINING = [
    "model=small",
    "model.image_size=112",
    "trainable=qformer,projection,attention_query,attention_value",
    "optimizer.lr=1.5e-4",
    "optimizer.lr_scale.projection=200",
    "optimizer.lr_scale.attention_value=20",
    "log_to=[]",
]


def questions(
    images: dict[str, list[Path]],
    truth: str,
    each: int,
    seed: int = 0,
    wordings: Sequence[str] = WORDINGS,
    scrambled: bool = False,
) -> Iterator[dict[str, Any]]:
    """`each` questions on every image. If `scrambled`, an image's answer is one drawn at random."""
    rng, names = random.Random(seed), list(images)
    options = ["yes", "no"] if truth == "both" else names
    for shown, paths in images.items():
        for path in paths * each:
            named = rng.choice(names)
            if truth == "both":  # Yes and no are equally common, for each image and each name.
                named = rng.choice([shown, rng.choice([n for n in names if n != shown])])
            answers = {"image": shown, "text": named, "both": "yes" if named == shown else "no"}
            answer = answers[truth]
            if scrambled:
                answer = random.Random(f"{seed} {shown} {path.name}").choice(options)
            question = rng.choice(wordings).format(named)
            yield {"image": str(path), "question": question, "answer": answer, "options": options}


def train_model(images: dict[str, list[Path]], truth: str, out: Path) -> Path:
    rows = (row | {"options": ()} for row in questions(images, truth, 24))
    table = out / "train.jsonl"
    write_bytes(table, to_json_lines(rows))
    data = mmicl.build(table, out / "data", workers=1, shots=0)
    settings = {"steps": STEPS[truth], "data": data.path, "out": out / "run"}
    return mmicl.train("stage2", ranks=1, overrides=TRAINING, **settings).path


def split(folder: Path) -> tuple[dict[str, list[Path]], dict[str, list[Path]]]:
    """The images of the first few classes: those to train on, and the rest."""
    classes = sorted(path for path in folder.absolute().iterdir() if path.is_dir())[:CLASSES]
    images = {path.name.replace("_", " "): sorted(path.glob("*.jpg")) for path in classes}
    return (
        {name: paths[:TRAINING_IMAGES] for name, paths in images.items()},
        {name: paths[TRAINING_IMAGES:] for name, paths in images.items()},
    )


class Remembering(Predictor):
    """A model that reads each prompt's states once, since the seeds share most prompts."""

    def __init__(self, model: Predictor) -> None:
        self.model, self.fingerprint = model, model.fingerprint
        self._states: dict[Prompt, tuple[np.ndarray, ...]] = {}

    def generate_prompts(self, *arguments: Any, **named: Any) -> list[str]:
        return self.model.generate_prompts(*arguments, **named)

    def score_prompts(self, *arguments: Any, **named: Any) -> list[list[float]]:
        return self.model.score_prompts(*arguments, **named)

    def represent(self, prompts: Sequence[Prompt], images: ImageLoader) -> Representations:
        if new := [prompt for prompt in dict.fromkeys(prompts) if prompt not in self._states]:
            states = self.model.represent(new, images) or ()
            self._states.update(zip(new, zip(*states, strict=True), strict=True))
        return Representations(
            *map(np.stack, zip(*map(self._states.__getitem__, prompts), strict=True))
        )


def audit_model(run: Path, images: dict[str, list[Path]], truth: str, seeds: int) -> None:
    model, out = Remembering(mmicl.load(run)), run.parent
    tallies: dict[str, Counter[str]] = {}

    def audit(kind: str, seed: int, scrambled: bool = False) -> dict[str, Any]:
        rows = questions(images, truth, 6, seed, WORDINGS[:3], scrambled)
        name = f"{'scrambled' if scrambled else 'planted'}-{seed}"
        table = out / f"{name}.jsonl"
        write_bytes(table, to_json_lines(rows))
        benchmark = Table(
            data=str(table), limit=QUESTIONS, seed=seed, show_options=False, answers=out / "answers"
        )
        ready = Audit.prepare(kind, "table", benchmark, out / f"{kind}-{name}")
        with ready.claim():
            if kind == "pid":
                return information.run(ready, lambda: model)
            return shuffle.run(ready, {truth: lambda: model})

    for seed in range(seeds):
        decomposed = audit("pid", seed)
        results = {
            "shuffle": audit("shuffle", seed),
            "shuffle, random answers": audit("shuffle", seed, scrambled=True),
            "information": decomposed,
            "  by the published pipeline": decomposed["layers"]["0"],
            **{f"information, {n} swapped": f for n, f in decomposed["unique_swapped"].items()},
        }
        for name, result in results.items():
            tallies.setdefault(name, Counter())[result["verdict"]] += 1
        note(f"{truth}, seed {seed}: {' '.join(each['verdict'] for each in results.values())}")
    print(f"The answer lies in: {truth} (x1 is the text, and x2 the image)")
    for name, verdicts in tallies.items():
        print(f"  {name:<32}{dict(verdicts)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, default=10)
    given = parser.parse_args()
    statistics.RESAMPLES, information.MAX_LAYERS = 20, 1  # No verdict depends on either.
    training, held_out = split(given.folders)
    for truth in STEPS:
        audit_model(train_model(training, truth, given.out / truth), held_out, truth, given.seeds)
