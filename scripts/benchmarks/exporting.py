"""The memory that an export adds to that of Python and its libraries, mapped files included.

python scripts/benchmarks/exporting.py RUN
"""

import importlib
import sys
import tempfile
from pathlib import Path

import psutil
import torch

from mmicl.models.hardware import peak_memory
from mmicl.release.export import export

LIBRARIES = ("peft", "transformers.models.instructblip.modeling_instructblip")

if __name__ == "__main__":
    for library in LIBRARIES:
        importlib.import_module(library)
    before = psutil.Process().memory_info().rss
    with tempfile.TemporaryDirectory() as folder:
        export(Path(sys.argv[1]), Path(folder))
        size = sum(file.stat().st_size for file in Path(folder).glob("*.safetensors"))
    added = peak_memory(torch.device("cpu")) - before
    print(f"{size / 1e9:.2f} GB; the peak adds {added / size:.2f}× that to {before / 1e9:.2f} GB.")
