"""Training jobs on the tiny models, in this process or through the launcher."""

import json
import subprocess
import sys
from pathlib import Path

import torch

from helpers import last_of_each
from mmicl.api.rank.monitoring import train_with_benchmark
from mmicl.models.checkpoint import find_checkpoint
from mmicl.models.loading import read_weights
from mmicl.training.job import prepare_job
from tiny_models import family_settings

ROOT = Path(__file__).parents[2]


def settings(data, out, *more):
    return last_of_each(
        f"data={data}", f"out={out}", "log_to=[]", "steps=4", "precision=fp32", *more
    )


def run(world, data, out, *more, config="tiny-stage2", stop=None):
    train_with_benchmark(prepare_job(config, settings(data, out, *more)), world, stop)
    return out


def command(data, out, *more, config="tiny-stage2", ranks=1):
    words = ["train", "--config", config, "--ranks", str(ranks), *settings(data, out, *more)]
    return [sys.executable, "-m", "mmicl.cli", *words]


def launch(*arguments, **options):
    return subprocess.run(command(*arguments, **options), capture_output=True, text=True)


def weights_of(out):
    return read_weights(find_checkpoint(out))


def log_of(out, key):
    return [json.loads(line).get(key) for line in (out / "metrics.jsonl").read_text().splitlines()]


def assert_same_run(one, other, tolerance=1e-4):
    """Gradient norms are compared too, since Adam hides a wrong scale."""
    for key in ("loss", "grad_norm"):
        torch.testing.assert_close(log_of(one, key), log_of(other, key), rtol=tolerance, atol=0)
    torch.testing.assert_close(weights_of(one), weights_of(other), rtol=0, atol=10 * tolerance)


class StopAfter:
    """Stands for a SIGTERM that arrives during a step."""

    def __init__(self, steps):
        self.left = steps

    def is_set(self):
        self.left -= 1
        return self.left <= 0


def model_words(family, models):
    given = family_settings(family, models)
    start = f"model={given.pop('extends')}" if "extends" in given else "model.assemble=null"
    return [start, *(f"model.{key}={value}" for key, value in given.items())]
