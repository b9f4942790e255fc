"""Building against pixel arrays in each record, and building at scale.

python scripts/benchmarks/building.py CLASS_FOLDERS [--scale 100000 1000000]
"""

import argparse
import csv
import json
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from measuring import measure, naming_table, write_table
from PIL import Image

SHOTS, WORKERS, ROWS_PER_PICTURE = 4, 2, 10


def ours(table: Path, out: Path) -> float:
    from mmicl_data.build import build
    from mmicl_data.inputs import load_data_config

    began = time.perf_counter()
    build(load_data_config(str(table), [f"shots={SHOTS}", f"workers={WORKERS}"]), out)
    return time.perf_counter() - began


def pixel_arrays(table: Path, out: Path) -> float:
    """As the original: each record's pictures go through the image processor, and into Arrow."""
    import datasets
    from transformers import BlipImageProcessorPil

    processor = BlipImageProcessorPil(size={"height": 224, "width": 224})
    datasets.disable_progress_bars()
    began = time.perf_counter()
    with table.open() as stream:
        rows = list(csv.DictReader(stream))

    def record(row: dict[str, str], number: int) -> dict[str, Any]:
        shown = [*random.Random(number).sample(rows, SHOTS), row]
        pictures = [Image.open(entry["image"]).convert("RGB") for entry in shown]
        text = " ".join(
            f"image {n} is 图. {e['question']} {e['answer']}" for n, e in enumerate(shown)
        )
        return {"text": text, "pixels": np.stack(processor(pictures).pixel_values)}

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
    return time.perf_counter() - began


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def compare(folder: Path, work: Path) -> None:
    table = naming_table(folder, None, work)
    count, source = len(list(folder.glob("*/*.jpg"))), size_of(folder)
    print(f"{count} episodes; the limit on disk is {(1.1 * source + 4096 * count) / 1e6:.1f} MB")
    for side in ("ours", "pixel_arrays"):
        found = measure([sys.executable, __file__, table, "--side", side, "--out", work / side])
        speed, size = count / found["seconds"], size_of(work / side) / 1e6
        print(f"{side:<14}{speed:>9.1f} episodes/s{size:>10.1f} MB{found['peak_gb']:>6.2f} GB peak")


def scale(count: int, work: Path) -> None:
    """One row for each episode, over small generated pictures."""
    rng = np.random.default_rng(0)
    for number in range(pictures := count // ROWS_PER_PICTURE):
        Image.fromarray(rng.integers(256, size=(16, 16, 3), dtype=np.uint8)).save(
            work / f"{number}.jpg"
        )
    rows = (
        (f"{n % pictures}.jpg", f"What is in place {n}?", f"thing {n % 997}") for n in range(count)
    )
    table = write_table(work / "table.csv", rows)
    found = measure([sys.executable, __file__, table, "--side", "ours", "--out", work / "out"])
    size = size_of(work / "out") / 1e9
    print(
        f"{count:>10,} episodes{found['seconds']:>8.1f} s{size:>7.2f} GB"
        f"{found['peak_gb']:>6.2f} GB peak"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--scale", type=int, nargs="*", default=[])
    parser.add_argument("--side", help=argparse.SUPPRESS)
    parser.add_argument("--out", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.side:
        run = ours if given.side == "ours" else pixel_arrays
        print(json.dumps({"seconds": run(given.data, given.out)}))
    else:
        for episodes in [0, *given.scale]:
            with tempfile.TemporaryDirectory() as name:
                scale(episodes, Path(name)) if episodes else compare(given.data, Path(name))
