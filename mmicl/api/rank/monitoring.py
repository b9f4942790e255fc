"""Running a benchmark or a suite during training."""

import threading
from pathlib import Path

from mmicl.io.errors import note
from mmicl.training.config import BenchmarkConfig
from mmicl.training.extensions import Step
from mmicl.training.job import Job
from mmicl.training.loop import train
from mmicl.training.ranks.world import World


def train_with_benchmark(job: Job, world: World, stop: threading.Event | None = None) -> None:
    """Run a job on this rank. Training cannot import evaluation, so it is handed the callback."""
    benchmark = job.config.benchmark
    train(job, world, stop, BenchmarkCallback(benchmark, job, world) if benchmark else None)


class BenchmarkCallback:
    """Evaluates the step's checkpoint, as `mmicl eval` would. The ranks share the questions."""

    def __init__(self, benchmark: BenchmarkConfig, job: Job, world: World) -> None:
        from mmicl.api.evaluate import check_evaluation, evaluate  # Most runs are spared this.

        self._benchmark, self._world, self._evaluate = benchmark, world, evaluate
        trained = job.dataset.training_images()
        check_evaluation(benchmark.name, benchmark.data, benchmark.settings, trained)

    def __call__(self, step: Step) -> dict[str, float]:
        benchmark = self._benchmark
        is_due = step.number % benchmark.every == 0 or step.number >= step.total
        if not step.checkpoint or not is_due:
            return {}
        name = Path(benchmark.name).stem
        out = step.out / "benchmarks" / f"{name}-{step.checkpoint.name}"
        settings = dict(benchmark.settings)
        if self._world.size == 1:
            settings["ranks"] = 1  # It starts no copies.
        result = self._evaluate(benchmark.name, step.checkpoint, benchmark.data, out, **settings)
        shares = self._world.gather((result.metrics, str(result)) if result.finished else None)
        metrics, text = next(filter(None, shares))  # The last rank to end has the figures.
        if step.rank == 0:
            note(f"Step {step.number}: {name}\n{text}")
        return {f"{name}/{metric}": value for metric, value in metrics.items()}
