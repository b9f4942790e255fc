"""Evaluation of SmolVLM from a cold cache, against lmms-eval and a plain loop.

python scripts/benchmarks/evaluating.py CLASS_FOLDERS --lmms PYTHON_WITH_LMMS_EVAL

Loading a model is not timed. Our time includes reading the table, scoring and the report.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from measuring import SMOLVLM, measure, photographs, show, write_table

BRIEFLY = "\nAnswer the question using a single word or phrase."
QUESTIONS = (
    "What is this?",
    "What colour is the main object?",
    "Is there a person in the picture?",
    "How many objects are there?",
    "Was this taken indoors or outdoors?",
)


def run_side(side: str, table: Path, shots: int) -> dict[str, Any]:
    """The plain loop is the stock processor and `generate`, one prompt at a time."""
    import mmicl
    from mmicl_eval.benchmarks.scoring import read_predictions
    from mmicl_eval.benchmarks.table import Table
    from mmicl_eval.running.runner import evaluate

    model = mmicl.load(SMOLVLM, family="stock" if side == "plain" else None)
    settings: dict[str, Any] = {"template": "{question}", "max_new_tokens": 16}  # As in lmms-eval.
    if shots:  # Every row is asked, and none is set aside.
        settings["demonstrations"] = str(table)
    benchmark = Table(data=str(table), shots=[shots], **settings)
    began = time.perf_counter()
    out = table.with_name(f"{table.stem}-{side}-{shots}")
    evaluate("table", benchmark, lambda: model, out)
    seconds = time.perf_counter() - began
    predictions = read_predictions(out / "predictions" / f"{shots}-shot.jsonl")[1]
    return {"seconds": seconds, "replies": [prediction.reply for prediction in predictions]}


def compare(given: argparse.Namespace, work: Path) -> None:
    def side(name: str, table: Path, shots: int = 0) -> dict[str, Any]:
        return measure([sys.executable, __file__, table, "--side", name, "--shots", shots])

    def report(title: str, sides: dict[str, dict[str, Any]]) -> None:
        ours, theirs = (figures["replies"] for figures in sides.values())
        show(title, sides, len(ours), "questions")
        print(f"{sum(a == b for a, b in zip(ours, theirs, strict=True))} answers are equal.")

    images = photographs(given.data, given.photographs)
    for each in (5, 1):
        rows = [(p, text + BRIEFLY, p.parent.name) for p in images for text in QUESTIONS[:each]]
        table = write_table(work / f"{each}.csv", rows)
        rival = [given.lmms, Path(__file__).parent / "peers/lmms_side.py", table, SMOLVLM, 5]
        report(
            f"{each} questions to an image",
            {"mmicl": side("ours", table), "lmms-eval": measure(rival)},
        )
    rows = [(p, text + BRIEFLY, p.parent.name) for p in images[:3] for text in QUESTIONS[:3]]
    table = write_table(work / "shots.csv", rows)
    report("4 shots", {"mmicl": side("ours", table, 4), "plain loop": side("plain", table, 4)})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--lmms")
    parser.add_argument("--photographs", type=int, default=10)
    parser.add_argument("--side", help=argparse.SUPPRESS)
    parser.add_argument("--shots", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.side:
        print(json.dumps(run_side(arguments.side, arguments.data, arguments.shots)))
    else:
        with tempfile.TemporaryDirectory() as folder:
            compare(arguments, Path(folder))
