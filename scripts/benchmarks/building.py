"""Building against pixel arrays in each record, at scale, and with ten times the rows.

python scripts/benchmarks/building.py CLASS_FOLDERS [--cpu-time] [--scale 100000 1000000]
python scripts/benchmarks/building.py --growth 1000
"""

import argparse
import csv
import io
import json
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from measuring import measure, naming_table, write_table
from PIL import Image

SHOTS, WORKERS, ROWS_PER_IMAGE = 4, 2, 10


def cpu_time() -> float:
    """Of this process and its finished workers. Unlike the clock, it holds on a busy machine."""
    return sum(os.times()[:4])


def ours(table: Path, out: Path, clock: Callable[[], float]) -> float:
    from mmicl_data.build.inputs import load_data_config
    from mmicl_data.build.pipeline import build

    began = clock()
    build(load_data_config(str(table), [f"shots={SHOTS}", f"workers={WORKERS}"]), out)
    return clock() - began


def pixel_arrays(table: Path, out: Path, clock: Callable[[], float]) -> float:
    """As the original: each record's images go through the image processor, and into Arrow."""
    import datasets
    from transformers import BlipImageProcessorPil

    processor = BlipImageProcessorPil(size={"height": 224, "width": 224})
    datasets.disable_progress_bars()
    began = clock()
    with table.open() as stream:
        rows = list(csv.DictReader(stream))

    def record(row: dict[str, str], number: int) -> dict[str, Any]:
        shown = [*random.Random(number).sample(rows, SHOTS), row]
        images = [Image.open(entry["image"]).convert("RGB") for entry in shown]
        text = " ".join(
            f"image {n} is 图. {e['question']} {e['answer']}" for n, e in enumerate(shown)
        )
        return {"text": text, "pixels": np.stack(processor(images).pixel_values)}

    pixels = datasets.Array4D((SHOTS + 1, 3, 224, 224), "float32")
    out.mkdir()
    datasets.Dataset.from_list(rows).map(
        record,
        with_indices=True,
        remove_columns=list(rows[0]),
        features=datasets.Features(text=datasets.Value("string"), pixels=pixels),
        cache_file_name=str(out / "records.arrow"),
        writer_batch_size=16,
        num_proc=WORKERS,
    )
    return clock() - began


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def compare(folder: Path, work: Path, options: list[str]) -> None:
    table = naming_table(folder, None, work)
    count, source = len(list(folder.glob("*/*.jpg"))), size_of(folder)
    print(f"{count} episodes; the limit on disk is {(1.1 * source + 4096 * count) / 1e6:.1f} MB")
    for side in ("ours", "pixel_arrays"):
        words = [table, "--side", side, "--out", work / side, *options]
        figures = measure([sys.executable, __file__, *words])
        speed, size = count / figures["seconds"], size_of(work / side) / 1e6
        print(
            f"{side:<14}{speed:>9.1f} episodes/s{size:>10.1f} MB{figures['peak_gb']:>6.2f} GB peak"
        )


def scale(count: int, work: Path) -> None:
    """One row for each episode, over small generated images."""
    rng = np.random.default_rng(0)
    images = count // ROWS_PER_IMAGE
    for number in range(images):
        Image.fromarray(rng.integers(256, size=(16, 16, 3), dtype=np.uint8)).save(
            work / f"{number}.jpg"
        )
    rows = (
        (f"{n % images}.jpg", f"What is in place {n}?", f"thing {n % 997}") for n in range(count)
    )
    table = write_table(work / "table.csv", rows)
    figures = measure([sys.executable, __file__, table, "--side", "ours", "--out", work / "out"])
    size = size_of(work / "out") / 1e9
    print(
        f"{count:>10,} episodes{figures['seconds']:>8.1f} s{size:>7.2f} GB"
        f"{figures['peak_gb']:>6.2f} GB peak"
    )


def grouped_table(count: int, work: Path, groups: int) -> Path:
    """Questions with five answers. With five groups, each answer lies within one."""
    rows = (f"Is it {n}?,a{n % 5},g{n % groups}\n" for n in range(count))
    (path := work / "table.csv").write_text("question,answer,group\n" + "".join(rows))
    return path


def nearly_one_group(count: int, work: Path, outside: int, answers: int) -> Path:
    """All rows but a few are in one group, so they must all be shown those few."""
    rows = (f"Is it {n}?,a{n % answers},g{min(n, outside)}\n" for n in range(count))
    (path := work / "table.csv").write_text("question,answer,group\n" + "".join(rows))
    return path


def small_classes(count: int, work: Path) -> Path:
    """A class for every two images."""
    for number in range(count):
        (folder := work / "classes" / f"k{number // 2}").mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.ppm").write_bytes(b"P6 2 2 255\n%012d" % number)
    return work / "classes"


GROWTH: dict[str, tuple[Callable[[int, Path], Path], list[str]]] = {
    "no shared groups": (lambda count, work: grouped_table(count, work, count), []),
    "one group": (partial(grouped_table, groups=1), []),
    "balanced, an answer to a group": (partial(grouped_table, groups=5), ["selection=balanced"]),
    "balanced, one group, all unlike": (
        partial(nearly_one_group, outside=0, answers=10**9),
        ["selection=balanced"],
    ),
    "a few rows outside one group": (partial(nearly_one_group, outside=5, answers=5), []),
    "many classes": (small_classes, []),
}


def cpu_seconds(case: str, count: int) -> float:
    """Of one build in this process, with a cold cache."""
    from mmicl_data.build.inputs import load_data_config
    from mmicl_data.build.pipeline import build

    make, settings = GROWTH[case]
    with tempfile.TemporaryDirectory() as name, redirect_stderr(io.StringIO()):
        os.environ["MMICL_CACHE"] = f"{name}/cache"
        source, began = make(count, Path(name)), time.process_time()
        build(load_data_config(str(source), ["workers=1", *settings]), f"{name}/out")
        return time.process_time() - began


def growth(count: int) -> None:
    print(f"{'CPU seconds':<32}{count:>8,}{10 * count:>10,} rows")
    for case in GROWTH:
        _, few, many = (cpu_seconds(case, rows) for rows in (100, count, 10 * count))  # Warm first.
        print(f"{case:<32}{few:>8.2f}{many:>10.2f}{many / few:>7.1f}×", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument(
        "--growth", type=int, metavar="ROWS", help="Time these, and ten times them."
    )
    parser.add_argument("--scale", type=int, nargs="*", default=[])
    parser.add_argument("--cpu-time", action="store_true", help="Count CPU seconds.")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    parser.add_argument("--out", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.side:
        run = ours if given.side == "ours" else pixel_arrays
        clock = cpu_time if given.cpu_time else time.perf_counter
        print(json.dumps({"seconds": run(given.data, given.out, clock)}))
    elif given.growth:
        growth(given.growth)
    elif not given.data:
        parser.error("give class folders, or --growth")
    else:
        for episodes in [0, *given.scale]:
            with tempfile.TemporaryDirectory() as name:
                if episodes:
                    scale(episodes, Path(name))
                else:
                    compare(given.data, Path(name), ["--cpu-time"] if given.cpu_time else [])
