"""What the benchmarks share: a side runs in its own process, and prints its figures as JSON."""

import base64
import csv
import json
import mimetypes
import os
import platform
import random
import re
import resource
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import psutil

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
MMICL = str(Path(sys.executable).with_name("mmicl"))
THREADS = int(os.environ.get("OMP_NUM_THREADS") or psutil.cpu_count(logical=False) or 1)
"""As many as torch takes."""


def overridden(defaults: Sequence[str], given: Sequence[str]) -> list[str]:
    """Words `key=value`, each key once: mmicl refuses one that is given twice."""
    return list({word.partition("=")[0]: word for word in (*defaults, *given)}.values())


def measure(command: Sequence[object], **variables: str) -> dict[str, Any]:
    """A side's last line of output, with the CPU time and peak memory of all its processes.

    Its cache is cold, unless `variables` name one.
    """
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile() as output:
        began, used, peak = time.perf_counter(), _children_cpu(), 0
        env = os.environ | {"MMICL_CACHE": cache} | variables
        child = psutil.Popen([str(word) for word in command], stdout=output, env=env)
        while child.poll() is None:
            with suppress(psutil.Error):
                family = [child, *child.children(recursive=True)]
                peak = max(peak, sum(process.memory_info().rss for process in family))
            with suppress(psutil.TimeoutExpired):
                child.wait(0.25)
        times = {"seconds": time.perf_counter() - began, "cpu_seconds": _children_cpu() - used}
        if child.returncode:
            raise subprocess.CalledProcessError(child.returncode, child.args)
        output.seek(0)
        lines = [line for line in output.read().splitlines() if line.startswith(b'{"')]
    figures = json.loads(lines[-1]) if lines else {}
    return times | figures | {"peak_gb": peak / 1e9}


def _children_cpu() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


@contextmanager
def serving(command: Sequence[object], **variables: str) -> Iterator[str]:
    """Start `mmicl serve` or `llama-server` on a free port. Gives its URL once it answers."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    url, words = f"http://127.0.0.1:{port}/v1", [*map(str, command), "--port", str(port)]
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile() as log:
        env = os.environ | {"MMICL_CACHE": cache} | variables
        server = subprocess.Popen(words, stdout=log, stderr=log, env=env)
        try:
            while not _answers(f"{url}/models"):
                if server.poll() is not None:
                    log.seek(0)
                    raise SystemExit(f"{words[0]} ended:\n{log.read().decode()[-2000:]}")
                time.sleep(0.1)
            yield url
        finally:
            server.terminate()
            server.wait()


def _answers(url: str) -> bool:
    try:
        return httpx.get(url, trust_env=False).is_success
    except httpx.TransportError:
        return False


def post(url: str, **request: Any) -> Any:
    response = httpx.post(url, timeout=None, trust_env=False, **request)
    if not response.is_success:
        raise SystemExit(f"{url}: {response.status_code} {response.text}")
    return response.json()


def image_part(path: Path) -> dict[str, Any]:
    """An image in OpenAI's chat protocol."""
    kind, data = mimetypes.guess_type(path)[0], base64.b64encode(path.read_bytes()).decode()
    return {"type": "image_url", "image_url": {"url": f"data:{kind};base64,{data}"}}


def describe_machine() -> str:
    info = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    name = re.search(r"model name\s*: (.*)", info)
    flags = [flag for flag in ("avx2", "avx512_vnni", "avx512_bf16", "amx_int8") if flag in info]
    return f"{name[1] if name else platform.processor()} ({', '.join(flags)}), {THREADS} threads"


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
