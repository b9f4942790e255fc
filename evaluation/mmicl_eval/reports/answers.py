"""Saved predictions as the rows of a table."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mmicl_eval.benchmarks.base import Benchmark
from mmicl_eval.benchmarks.scoring import read_predictions
from mmicl_eval.metrics.questions import as_items


def answer_rows(benchmark: Benchmark, path: Path) -> Iterator[dict[str, Any]]:
    """A row for each question of a predictions file. Made-up words give way to their labels.

    The parts of an item, such as Winoground's four pairings, share its `correct` and `score`.
    """
    items = as_items(read_predictions(path)[1])
    known = all(part.truths for item in items for part in item)
    scores = benchmark.score(items) if known else None
    for number, item in enumerate(items):
        score = float(scores.values[number]) if scores else None
        for part in item:
            labels: dict[str | None, str] = dict(zip(part.candidates, part.labels, strict=False))
            answer = scores.answers[number] if scores and len(item) == 1 else part.answer
            truth = part.truths[0] if part.truths else None
            yield {
                "id": part.id,
                **({"part": part.part} if part.part else {}),
                "repeat": part.repeat,
                "category": part.category,
                "question": part.question,
                "label": labels.get(truth, truth),
                "prediction": labels.get(answer, answer),
                "correct": bool(scores.right[number]) if scores else None,
                "score": score,
                "reply": part.reply,
                "prompt": part.prompt,
            }


def audit_rows(
    benchmark: Benchmark, results: Mapping[str, Any], out: Path
) -> Iterator[dict[str, Any]]:
    """The answers under each condition of an audit, or the information audit's layers."""
    if results["kind"] == "pid":
        for layer, of_layer in results["layers"].items():
            shares = {
                "text_share": 100 * of_layer["share1"],
                "image_share": 100 * of_layer["share2"],
            }
            yield {
                "layer": int(layer),
                **shares,
                "verdict": of_layer["verdict"],
                **of_layer["parts"],
            }
        return
    models = list(results.get("models", ()))
    voters = {f"model-{n}-": {"model": name} for n, name in enumerate(models, 1)}
    for prefix, model in (voters if len(models) > 1 else {"": {}}).items():
        for condition in results["metrics"]:
            rows = answer_rows(benchmark, out / "predictions" / f"{prefix}{condition}.jsonl")
            yield from (model | {"condition": condition} | row for row in rows)
