"""What the benchmarks share: a side runs in its own process, and prints its figures as JSON."""

import csv
import json
import os
import random
import subprocess
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def overridden(defaults: Sequence[str], given: Sequence[str]) -> list[str]:
    """Words `key=value`, each key once: mmicl refuses one that is given twice."""
    return list({word.partition("=")[0]: word for word in (*defaults, *given)}.values())


def measure(command: Sequence[object], **variables: str) -> dict[str, Any]:
    """A side's last line of output, with the peak memory of all its processes and a cold cache."""
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile() as output:
        began, peak = time.perf_counter(), 0
        env = os.environ | {"MMICL_CACHE": cache} | variables
        child = psutil.Popen([str(word) for word in command], stdout=output, env=env)
        while child.poll() is None:
            with suppress(psutil.Error):
                family = [child, *child.children(recursive=True)]
                peak = max(peak, sum(process.memory_info().rss for process in family))
            time.sleep(0.25)
        if child.returncode:
            raise subprocess.CalledProcessError(child.returncode, child.args)
        output.seek(0)
        lines = [line for line in output.read().splitlines() if line.startswith(b'{"')]
    figures = json.loads(lines[-1]) if lines else {}
    return {"seconds": time.perf_counter() - began} | figures | {"peak_gb": peak / 1e9}


def show(title: str, sides: Mapping[str, Mapping[str, Any]], count: int, unit: str) -> None:
    """The first side is ours. The last column says how many times as fast it is."""
    ours = next(iter(sides.values()))["seconds"]
    print(f"\n{title}\n{'':<28}{unit + '/s':>14}{'peak GB':>10}{'ours is':>10}")
    for name, figures in sides.items():
        speed, ratio = count / figures["seconds"], figures["seconds"] / ours
        print(f"{name:<28}{speed:>14.3f}{figures['peak_gb']:>10.2f}{ratio:>9.2f}×", flush=True)


def photographs(folder: Path, count: int | None = None) -> list[Path]:
    paths = sorted(folder.absolute().glob("*/*.jpg"))
    return random.Random(0).sample(paths, count or len(paths))


def write_table(path: Path, rows: Iterable[Sequence[object]]) -> Path:
    with path.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.writer(stream)
        writer.writerow(["image", "question", "answer"])
        writer.writerows(rows)
    return path


def naming_table(folder: Path, count: int | None, work: Path) -> Path:
    """One question for each photograph of some class folders: what it shows."""
    rows = (
        (p, "What is this?", p.parent.name.replace("_", " ")) for p in photographs(folder, count)
    )
    return write_table(work / "table.csv", rows)
