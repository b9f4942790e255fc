"""The benchmarks, by the name that `mmicl eval` takes."""

from mmicl.config import suggest
from mmicl.errors import UserError
from mmicl_eval.benchmarks.base import Benchmark
from mmicl_eval.benchmarks.fewshot import FewShot

BENCHMARKS: dict[str, type[Benchmark]] = {"fewshot": FewShot}


def find_benchmark(name: str) -> type[Benchmark]:
    if name not in BENCHMARKS:
        raise UserError(f"Unknown benchmark '{name}'. {suggest(name, BENCHMARKS)}")
    return BENCHMARKS[name]
