"""Peak memory of preparing 50 questions of VQAv2's Hugging Face form, at ten times the rows.

python scripts/benchmarks/hub_memory.py [ROWS]
"""

import io
import json
import os
import sys
import tempfile
from pathlib import Path

from measuring import measure

IMAGE_BYTES = 100_000


def write(count: int, work: Path) -> None:
    """The rows as `datasets` saves them, and as Parquet with a single row group."""
    import datasets
    import pyarrow.parquet
    from PIL import Image

    start = io.BytesIO()
    Image.new("RGB", (64, 64)).save(start, "PNG")
    columns = {
        "question_id": range(count),
        "question": [f"What is number {n}?" for n in range(count)],
        "answers": [[{"answer": f"word {n}"}] * 10 for n in range(count)],
        "image": [{"bytes": start.getvalue() + os.urandom(IMAGE_BYTES)} for _ in range(count)],
    }
    rows = datasets.Dataset.from_dict(columns)
    datasets.DatasetDict(validation=rows).save_to_disk(work / "saved")
    (work / "parquet").mkdir()
    pyarrow.parquet.write_table(rows.data.table, work / "parquet" / "validation.parquet")


def prepare(data: str) -> None:
    from mmicl.io.images.bank import ImageBank
    from mmicl_eval.benchmarks import find_benchmark

    find_benchmark("vqav2")(data=data, limit=50).trials(ImageBank())
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    print(json.dumps({"mb": int(status["VmHWM"].split()[0]) / 1000}))


def main(rows: int) -> None:
    for count in (rows, 10 * rows):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["HF_DATASETS_CACHE"] = str((work := Path(folder)) / "cache")
            write(count, work)
            for form in ("saved", "parquet"):
                peak = measure([sys.executable, __file__, "--prepare", work / form])["mb"]
                print(f"{count:>8,} rows, {form:<8}{peak:>8,.0f} MB", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--prepare"]:
        prepare(sys.argv[2])
    else:
        main(int(sys.argv[1]) if sys.argv[1:] else 1000)
