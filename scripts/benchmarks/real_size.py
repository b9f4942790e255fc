"""A step, a checkpoint, a resume and an export at real size, beside the dry run's estimate.

    python scripts/benchmarks/real_size.py WORK_FOLDER [small smolvlm qwen3-vl-2b instructblip-xl]

The last two have random weights of the true architecture. All four take 24 GB of memory on a CPU,
and 40 GB in the folder.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

STOPPED = 143
JOBS = {
    "small": ["--config", "small-stage2", "model=small"],
    "smolvlm": ["--config", "lora", "model=smolvlm", "batch_size=2"],
    "qwen3-vl-2b": ["--config", "lora", "batch_size=1"],
    "instructblip-xl": ["--config", "xl-stage2", "batch_size=1"],
}


def stop_after_the_first(step: Any) -> None:
    if step.number == 1:
        raise SystemExit(STOPPED)


def write_inputs(work: Path, name: str) -> None:
    import torch
    from gpu import inputs

    episodes, cpu = work / "data" / "episodes", torch.device("cpu")
    if not episodes.exists():
        inputs.write_episodes(episodes.parent, 8, (320, 240))
    torch.set_default_dtype(torch.bfloat16)  # In fp32 the models would not fit.
    if name == "qwen3-vl-2b" and not (work / name).exists():
        inputs.write_chat(work / name, "full", episodes, cpu)
    if name == "instructblip-xl" and not (work / name).exists():
        inputs.write_xl(work / "without-dropout", "full", episodes, cpu)
        inputs.copy_with_dropout(work / "without-dropout", work / name)


def peak_of(*words: object, status: int = 0) -> float:
    """Run a command. Returns the most gigabytes that one of its processes held."""
    child = subprocess.Popen(["mmicl", *map(str, words)], cwd=Path(__file__).parent)
    _, ended, usage = os.wait4(child.pid, 0)
    if (code := os.waitstatus_to_exitcode(ended)) != status:
        raise subprocess.CalledProcessError(code, child.args)
    return round(usage.ru_maxrss * 1024 / 1e9, 2)


def check(work: Path, name: str) -> dict[str, Any]:
    run = work / f"run-{name}"
    words = ["train", *JOBS[name], f"data={work / 'data/episodes'}", f"out={run}", "--ranks=1"]
    words += ["steps=2", "save_every=1", "precision=bf16", f"cache.folder={run}-features"]
    if (work / name).exists():
        words.append(f"model.pretrained={work / name}")
    job = json.loads(subprocess.check_output(["mmicl", *words, "--dry-run", "--json"]))
    first = peak_of(*words, "callbacks=real_size:stop_after_the_first", status=STOPPED)
    resumed, exported = peak_of(*words), peak_of("export", run, "--out", f"{run}-export")
    log = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return {
        "model": name,
        "estimate_gb": round(sum(job["memory_gb"].values()), 2),
        "peak_gb": {"first": first, "resumed": resumed, "export": exported},
        "losses": [step["loss"] for step in log],
        "estimated_seconds": job["seconds"],
        "seconds": round(sum(step["seconds"] for step in log)),
        "parts_gb": job["memory_gb"],
    }


if __name__ == "__main__":
    from multiprocessing import get_context

    folder = Path(sys.argv[1]).absolute()
    for each in sys.argv[2:] or JOBS:
        writer = get_context("spawn").Process(target=write_inputs, args=(folder, each))
        writer.start()  # Apart, since a child's peak starts at its parent's.
        writer.join()
        print(json.dumps(check(folder, each)), flush=True)
