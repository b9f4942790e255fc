"""The classifier's accuracy, calibration and familiarity, beside nearest class mean on DINOv2.

python scripts/benchmarks/classifying.py DATA --model MODEL [--draws 6] [--queries 200] [KEY=VALUE]

DATA holds grocery, caltech101, sign_digits, fashion_mnist and mednist as class folders. The
classifier's constants were chosen on fashion_mnist, on every third grocery class, and on data that
is not used here. Grocery at 5 and 20 classes draws from its other classes.

Nearest class mean takes the class token at 224 px: `cropped` after the stock processor, and
`squashed` from the whole image. `context` is the model's own choice among the shortlist. It is
asked about the first `--asked` queries of each draw, and `(features)` is for those same queries.
`ECE` pools the draws, and `(each)` is the mean of each draw's own, which few queries inflate.
`kept` of the queries, and `refused` of the other sets' images, are what --reject does.
"""

import argparse
import json
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score

import mmicl
from mmicl.classifier.config import USUAL_ENCODER, ClassifierConfig
from mmicl.classifier.core import Classifier, Prediction
from mmicl.classifier.examples import Examples
from mmicl.classifier.features import choose_features
from mmicl.io.config import parse_overrides
from mmicl.io.images.bank import ImageBank
from mmicl.layouts.splits import ClassSplit
from mmicl.models.embedding import Embedder
from mmicl.predictors.base import Predictor
from mmicl_eval.metrics.calibration import calibration_error

IMAGES = {"grocery": 12, "caltech101": 16, "sign_digits": 25, "fashion_mnist": 25, "mednist": 25}
"""How many of each class are used."""
WAYS = {"grocery": (5, 20, 81)}
COLUMNS = (
    "cropped squashed features both gain context (features) share asked ECE (each) "
    "AUROC kept refused"
)
Classes = Mapping[str, list[Path]]


def read_classes(data: Path, name: str) -> Classes:
    folders = {path.name: path for path in sorted((data / name).iterdir()) if path.is_dir()}
    splits = ClassSplit().assign(folders)
    used = [label for label in folders if name != "caltech101" or splits[label] == "test"]
    return {label: sorted(folders[label].iterdir())[: IMAGES[name]] for label in used}


class Bench:
    def __init__(self, predictor: Predictor, given: argparse.Namespace) -> None:
        self.predictor = predictor
        self.given = given
        self.bank = ImageBank()
        self.config = ClassifierConfig(encoder=given.encoder, **parse_overrides(given.settings))
        self.sets = {name: read_classes(given.data, name) for name in given.sets}
        paths = [path for classes in self.sets.values() for row in classes.values() for path in row]
        self.hashes = {path: self.bank.add(path) for path in paths}
        self.embedder = Embedder(given.encoder)
        self.features = choose_features(given.encoder, predictor, "", self.bank)

    def vectors(self, kind: str, paths: list[Path]) -> np.ndarray:
        hashes = [self.hashes[path] for path in paths]
        if kind == "cropped":
            return self.embedder.images(hashes, self.bank).astype(np.float32)
        return self.features(hashes, self.bank)[:, : self.features.widths["object"]]

    def predict(self, classifier: Classifier, paths: list[Path], **how: bool) -> list[Prediction]:
        return classifier.predict_hashes([self.hashes[path] for path in paths], self.bank, **how)

    def draw(self, name: str, ways: int, shots: int, seed: int) -> Iterator[tuple[str, Any]]:
        """Each column's values for one draw of classes, examples and queries."""
        rng, classes = random.Random(f"{name} {ways} {shots} {seed}"), self.sets[name]
        names = [label for n, label in enumerate(classes) if n % 3 or ways == len(classes)]
        dealt = [rng.sample(classes[n], len(classes[n])) for n in rng.sample(names, ways)]
        shown = [path for paths in dealt for path in paths[:shots]]
        rest = [path for paths in dealt for path in paths[shots:]]
        queries = rng.sample(rest, min(self.given.queries, len(rest)))
        truths = np.array([path.parent.name for path in queries])
        for kind in ("cropped", "squashed"):
            means = self.vectors(kind, shown).reshape(ways, shots, -1).mean(1)
            similarity = self.vectors(kind, queries) @ means.T / np.linalg.norm(means, axis=1)
            yield kind, [dealt[n][0].parent.name for n in similarity.argmax(1)] == truths

        examples = Examples.check([(path, path.parent.name) for path in shown])
        alone = Classifier(self.predictor, examples, self.config.model_copy(update={"context": 0}))
        whole = Classifier(self.predictor, examples, self.config)
        own, both = self.predict(alone, queries), self.predict(whole, queries)
        yield "features", (right := truths == [prediction.label for prediction in own])
        yield "both", [prediction.label for prediction in both] == truths
        yield "confidence", [prediction.confidence for prediction in both]
        confidences = np.array([prediction.confidence for prediction in both])
        yield "(each)", [calibration_error(confidences, truths == [p.label for p in both])]
        yield "share", [whole.share]
        yield "asked", [prediction.vote is not None for prediction in both]
        yield "kept", [prediction.familiar for prediction in both]
        if few := queries[: self.given.asked]:
            votes = [p.vote.shares for p in self.predict(alone, few, explain=True) if p.vote]
            chosen = [examples.labels[max(v, key=v.__getitem__)] if v else "" for v in votes]
            yield "context", chosen == truths[: len(few)]
            yield "(features)", right[: len(few)]
        for other in (classes for key, classes in self.sets.items() if key != name):
            paths = rng.sample([path for row in other.values() for path in row], 25)
            foreign = self.predict(alone, paths)
            familiarity = [prediction.familiarity for prediction in (*own, *foreign)]
            yield "AUROC", [roc_auc_score([1] * len(own) + [0] * len(foreign), familiarity)]
            yield "refused", [not prediction.familiar for prediction in foreign]

    def cell(self, name: str, ways: int, shots: int) -> dict[str, float]:
        """Each column in percent, over all draws."""
        columns: dict[str, list[float]] = defaultdict(list)
        for seed in range(self.given.draws):
            for column, values in self.draw(name, ways, shots, seed):
                columns[column] += [*values]
        row = {column: 100 * float(np.mean(values)) for column, values in columns.items()}
        row["ECE"] = 100 * calibration_error(
            np.array(columns["confidence"]), np.array(columns["both"])
        )
        return row | {"gain": row["both"] - max(row["cropped"], row["squashed"])}


def show(title: str, row: Mapping[str, float]) -> None:
    print(f"{title:<24}", *(f"{row.get(c, np.nan):10.1f}" for c in COLUMNS.split()), flush=True)


def main(given: argparse.Namespace) -> None:
    bench, rows = Bench(mmicl.load(given.model, device=given.device), given), {}
    print(f"{'set, classes, examples':<24}", *(f"{column:>10}" for column in COLUMNS.split()))
    for name, classes in bench.sets.items():
        for ways in WAYS.get(name, [len(classes)]):
            for shots in given.shots:
                title = f"{name} {ways} {shots}"
                rows[title] = bench.cell(name, ways, shots)
                show(title, rows[title])
                if given.out:
                    given.out.write_text(json.dumps(rows, indent=1))
    show("mean", {key: float(np.mean([row[key] for row in rows.values()])) for key in rows[title]})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("settings", nargs="*", help="The classifier's, as KEY=VALUE.")
    parser.add_argument("--model", required=True)
    parser.add_argument("--encoder", default=USUAL_ENCODER)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--sets", nargs="+", choices=IMAGES, default=[*IMAGES])
    parser.add_argument("--shots", nargs="+", type=int, default=[1, 3, 10])
    parser.add_argument("--draws", type=int, default=6)
    parser.add_argument("--queries", type=int, default=200, help="At most, in each draw.")
    parser.add_argument("--asked", type=int, default=20)
    parser.add_argument("--out", type=Path, help="A JSON file, written after each line.")
    main(parser.parse_intermixed_args())
