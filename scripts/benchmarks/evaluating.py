"""Evaluation of SmolVLM from a cold cache, against lmms-eval and a plain loop.

python scripts/benchmarks/evaluating.py CLASS_FOLDERS --lmms PYTHON_WITH_LMMS_EVAL [--shots 4]

Every side sees an image as one tile. Loading a model is not timed. Our time includes reading the
table, scoring and the report.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from measuring import SMOLVLM, describe_machine, measure, photographs, show, write_table

BATCH = 5
BRIEFLY = "\nAnswer the question using a single word or phrase."
QUESTIONS = (
    "What is this?",
    "What colour is the main object?",
    "Is there a person in the picture?",
    "How many objects are there?",
    "Was this taken indoors or outdoors?",
)


def run_side(table: Path, precision: str, shots: int, *, plain: bool) -> dict[str, Any]:
    """The plain loop is the stock processor and `generate`, one prompt at a time."""
    import mmicl

    family = "stock" if plain else None
    model = mmicl.load(SMOLVLM, precision=precision, family=family, tiling=False)
    settings: dict[str, Any] = {"template": "{question}", "max_new_tokens": 16}  # As in lmms-eval.
    if shots:  # Every row is asked, and none is set aside.
        settings["demonstrations"] = str(table)
    evaluate = mmicl.evaluate  # Its modules are imported here. No side's imports are timed.
    with tempfile.TemporaryDirectory() as out:
        began = time.perf_counter()
        result = evaluate("table", model=model, data=table, out=out, shots=shots, **settings)
        seconds, replies = time.perf_counter() - began, list(result.to_pandas()["reply"])
    return {"seconds": seconds, "replies": replies, "precision": model.settings["precision"]}


def side(table: Path, *words: object) -> dict[str, Any]:
    return measure([sys.executable, __file__, table, "--side", *words])


def report(title: str, sides: dict[str, dict[str, Any]]) -> None:
    first, *others = sides
    show(title, sides, len(sides[first]["replies"]), "questions")
    for name in others:
        pairs = zip(sides[first]["replies"], sides[name]["replies"], strict=True)
        print(f"{name}: {sum(ours == theirs for ours, theirs in pairs)} answers are equal.")


def against_lmms(table: Path, python: str, title: str) -> None:
    """lmms-eval's default is bf16 on any CPU, and ours only where the hardware has it."""
    ours, script = side(table, "auto"), Path(__file__).parent / "peers/lmms_side.py"
    sides = {f"mmicl, default: {ours['precision']}": ours, "mmicl, int8": side(table, "int8")}
    for precision in dict.fromkeys(["bf16", ours["precision"]]):
        name = "default: bf16" if precision == "bf16" else precision
        sides[f"lmms-eval, {name}"] = measure([python, script, table, SMOLVLM, BATCH, precision])
    report(title, sides)


def compare(given: argparse.Namespace, work: Path) -> None:
    def table(images: list[Path], questions: int) -> Path:
        rows = [(p, q + BRIEFLY, p.parent.name) for p in images for q in QUESTIONS[:questions]]
        return write_table(work / "table.csv", rows)

    print(describe_machine())
    images = photographs(given.data, given.photographs)
    for each in given.questions if given.lmms else ():
        against_lmms(table(images, each), given.lmms, f"Questions to an image: {each}")
    if given.shots:
        words = table(images[:3], 3), "auto", "--shots", given.shots
        sides = {"mmicl": side(*words), "plain loop": side(*words, "--plain")}
        report(f"{given.shots} shots", sides)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--lmms")
    parser.add_argument("--photographs", type=int, default=10)
    parser.add_argument("--questions", type=int, nargs="+", default=[5, 1], help="To an image.")
    parser.add_argument("--shots", type=int, default=0, help="Time the plain loop with so many.")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    parser.add_argument("--plain", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.side:
        print(json.dumps(run_side(given.data, given.side, given.shots, plain=given.plain)))
    elif not given.lmms and not given.shots:
        parser.error("give --lmms, or --shots")
    else:
        with tempfile.TemporaryDirectory() as folder:
            compare(given, Path(folder))
