"""Training under strain: kill -9 at random moments, a long run, and slow storage.

python scripts/benchmarks/enduring.py CLASS_FOLDERS [kills] [memory] [latency]
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem
from measuring import naming_table

from mmicl.models.checkpoint import WEIGHTS, find_checkpoint
from mmicl_data.build.inputs import load_data_config
from mmicl_data.build.pipeline import build

ONE_RANK = {
    "RANK": "0",
    "LOCAL_RANK": "0",
    "WORLD_SIZE": "1",
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "0",
}
KILLS, DELAY, EPISODES = 10, 0.02, 20_000


class SlowFiles(LocalFileSystem):  # type: ignore[misc]
    protocol = "slow"

    @classmethod
    def _strip_protocol(cls, path: str) -> Any:
        return super()._strip_protocol(path.removeprefix("slow://"))

    def cat_file(self, *arguments: Any, **options: Any) -> Any:
        time.sleep(DELAY)
        return super().cat_file(*arguments, **options)


def start(out: Path, *settings: str) -> "subprocess.Popen[bytes]":
    words = [
        sys.executable,
        __file__,
        "--config",
        "tiny-stage2",
        f"out={out}",
        "log_to=[]",
        *settings,
    ]
    return subprocess.Popen(words, env=os.environ | ONE_RANK | {"MMICL_CACHE": f"{out}-cache"})


def finished(out: Path, *settings: str) -> list[dict[str, Any]]:
    if start(out, *settings).wait():
        raise SystemExit(f"{out} failed")
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def kills(work: Path) -> None:
    """Every second kill waits for a checkpoint that is being written."""
    settings = [f"data={work / '1'}", "steps=120", "save_every=3"]
    out = work / "killed"
    rng = random.Random(0)
    during = 0
    log, reached = out / "metrics.jsonl", 0
    for number in range(KILLS):
        with start(out, *settings) as child:
            reached += rng.randint(4, 10)
            while not log.exists() or log.read_bytes().count(b"\n") < reached:
                time.sleep(0.005)
            time.sleep(rng.uniform(0, 0.03))
            while number % 2 and not any(out.glob(".step-*.partial")):
                pass
            child.kill()
        during += any(out.glob(".step-*.partial"))
    finished(out, *settings)
    finished(work / "alone", *settings)
    same = (
        len({(find_checkpoint(run) / WEIGHTS).read_bytes() for run in (out, work / "alone")}) == 1
    )
    print(
        f"{KILLS} kills, {during} during a save. "
        f"The weights are {'the same' if same else 'DIFFERENT'}."
    )


def memory(work: Path) -> None:
    for times in (1, 10):
        settings = f"data={work / str(times)}", "steps=1200", "batch_size=2"
        log = finished(work / f"long-{times}", *settings)
        peaks = [log[step - 1]["peak_memory_gb"] for step in (100, 600, 1200)]
        print(f"{EPISODES * times:,} episodes: peak GB after 100, 600 and 1,200 steps: {peaks}")


def latency(work: Path) -> None:
    """With the small model and a cold cache, so that every image is read too."""
    settings = f"data=slow://{work / '1'}", "model=small", "batch_size=16", "steps=16"
    log = finished(work / "slow", *settings)
    share = sum(step["data_wait_seconds"] for step in log) / sum(step["seconds"] for step in log)
    print(f"With {DELAY * 1000:.0f} ms on every read, steps wait {share:.1%} of their time.")


def main(folder: Path, work: Path, parts: list[str]) -> None:
    table = naming_table(folder, None, work)
    for times in (1, 10) if not parts or "memory" in parts else (1,):
        settings = ["shots=1", f"episodes={EPISODES * times}"]
        build(load_data_config(str(table), settings), work / str(times))
    for part in (kills, memory, latency):
        if not parts or part.__name__ in parts:
            part(work)


if __name__ == "__main__":
    if sys.argv[1] == "--config":
        from mmicl.api.rank import main as train

        fsspec.register_implementation("slow", SlowFiles)
        train()
    else:
        with tempfile.TemporaryDirectory() as name:
            main(Path(sys.argv[1]), Path(name), sys.argv[2:])
