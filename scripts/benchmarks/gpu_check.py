"""Whether training, evaluation and export work on a GPU, and how fast. It downloads nothing.

python scripts/benchmarks/gpu_check.py --out FOLDER [--only PATTERN ...] [--size tiny]

`xl` is a random InstructBLIP of Flan-T5-XL's size, and `chat` a random Qwen3-VL-2B, both in bf16.
The full size needs an 80 GB GPU and 50 GB under TMPDIR. The tiny one runs on a CPU too.
A part that fails is reported, and the rest go on. FOLDER gets `figures.json` and `log.txt`.
`*-speedup` and `*-peak` hold the targets, at the full size: three times the original method and
stock transformers with peft, and 40% of the card's peak in a warm step.
`--only '*'` adds the parts that time `compile=true`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from mmicl.io.files import to_json, write_bytes
from mmicl.io.processes import follow_supervisors, name_accelerator

# The lanes of a phase run side by side. Timed parts have the GPU to themselves.
PHASES = [
    ["xl-model", "chat-model chat-zero1"],
    [
        "tests",
        "xl-zero1 xl-evaluate xl-export xl-zero2-offload",
        "xl-stop xl-resume xl-zero2 xl-zero3",
        "chat-evaluate chat-export chat-qlora",
        "chat-stop chat-resume chat-zero2 chat-zero3",
    ],
    ["xl-agreement", "chat-agreement"],
    ["xl-speed xl-original chat-speed chat-stock xl-compiled chat-compiled"],
    ["xl-speedup xl-peak", "chat-speedup chat-peak"],
]
PARTS = [name for phase in PHASES for lane in phase for name in lane.split()]
USUAL = [name for name in PARTS if not name.endswith("compiled")]
PART_SECONDS = 180


def chosen_parts(patterns: Sequence[str]) -> set[str]:
    """Those that match, and those whose files they need."""
    chosen = {name for name in PARTS if any(fnmatch(name, pattern) for pattern in patterns)}
    for family, _, action in (name.partition("-") for name in chosen - {"tests"}):
        chosen.add(f"{family}-model")
        if action in ("evaluate", "export", "agreement"):
            chosen.add(f"{family}-zero1")
        if action == "resume":
            chosen.add(f"{family}-stop")
        if action in ("speedup", "peak"):
            chosen.add(f"{family}-speed")
        if action == "speedup":
            chosen.add("xl-original" if family == "xl" else "chat-stock")
    return chosen


def run_here(name: str, work: Path, given: argparse.Namespace) -> bool:
    try:
        name_accelerator()
        from gpu.parts import Part

        Part(name, work, given.size, given.profile, given.peak_tflops).run()
    except Exception:
        traceback.print_exc()
        return False
    return True


def run_apart(name: str, work: Path, given: argparse.Namespace, log: Any) -> bool:
    """In a process of its own, so that its peak memory is its own and a CUDA error ends only it."""
    command = [sys.executable, "-u", __file__, "--part", name, "--out", str(work)]
    command += ["--size", given.size, *(["--profile"] if given.profile else [])]
    if given.peak_tflops:
        command.append(f"--peak-tflops={given.peak_tflops}")
    env = os.environ | {"MMICL_CACHE": str(work / "cache"), "HF_HUB_OFFLINE": "1"}
    try:
        ended = subprocess.run(command, stdout=log, stderr=log, env=env, timeout=PART_SECONDS)
    except subprocess.TimeoutExpired as error:
        print(error, file=log)
        return False
    return ended.returncode == 0


def summary(figures: dict[str, Any]) -> dict[str, float]:
    """What the parts that have a target reached."""
    return {name: own["reached"] for name, own in figures.items() if "reached" in own}


def check(given: argparse.Namespace, work: Path) -> bool:
    chosen = chosen_parts(given.only)
    figures = dict[str, Any]()
    lock = threading.Lock()
    given.out.mkdir(parents=True, exist_ok=True)
    (given.out / "log.txt").write_text("")
    start = time.perf_counter()

    def run_lane(lane: str) -> None:
        for name in filter(chosen.__contains__, lane.split()):
            began, own = time.perf_counter(), work / f"{name}.json"
            with (work / f"{name}.log").open("a") as log:
                if given.one_process:
                    with redirect_stdout(log), redirect_stderr(log):
                        passed = run_here(name, work, given)
                else:
                    passed = run_apart(name, work, given, log)
            seconds = round(time.perf_counter() - began)
            output = Path(log.name).read_text()
            line = f"{name}: {'passed' if passed else 'FAILED'} in {seconds} s"
            with lock, (given.out / "log.txt").open("a") as whole:
                print(f"==== {line}\n{output}", file=whole)
                print(line + ("" if passed else f"\n{output[-2000:]}"), flush=True)
                figures[name] = {"passed": passed, "seconds": seconds}
                figures[name] |= json.loads(own.read_bytes()) if own.exists() else {}
                totals = summary(figures)
                totals["seconds"] = round(time.perf_counter() - start)
                write_bytes(given.out / "figures.json", to_json(totals | {"parts": figures}))

    for phase in PHASES:
        with ThreadPoolExecutor(len(phase)) as lanes:
            list((map if given.one_process else lanes.map)(run_lane, phase))
    print(json.dumps(summary(figures)))
    return all(own["passed"] for own in figures.values())


def main(words: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--size", choices=["tiny", "full"], default="full")
    parser.add_argument("--only", nargs="+", default=USUAL, help=f"of {', '.join(PARTS)}")
    parser.add_argument("--peak-tflops", type=float, help="dense bf16; default: by the card's name")
    parser.add_argument("--profile", action="store_true", help="log a warm step's costliest calls")
    parser.add_argument("--one-process", action="store_true", help="quicker at the tiny size")
    parser.add_argument("--part", help=argparse.SUPPRESS)
    given = parser.parse_args(words)
    if given.part:
        follow_supervisors(os.getppid())
        return int(not run_here(given.part, given.out, given))
    if unknown := [pattern for pattern in given.only if not chosen_parts([pattern])]:
        parser.error(f"no part matches '{unknown[0]}'. There are: {', '.join(PARTS)}.")
    with tempfile.TemporaryDirectory() as work:
        return int(not check(given, Path(work)))


if __name__ == "__main__":
    sys.exit(main())
