"""The parts of the GPU check. Each raises if it fails, and records its figures as it gets them."""

import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
import training as timing
from gpu import inputs
from gpu.stock import train_stock
from torch.utils.flop_counter import FlopCounterMode

import mmicl
from mmicl.io.files import to_json, write_bytes
from mmicl.models.checkpoint import RUN_INFO
from mmicl.models.hardware import choose_device, peak_memory
from mmicl.models.hub import fetch_base
from mmicl.release.export import export
from mmicl.shards.reader import Dataset
from mmicl.training.damage import read_log
from mmicl.training.job import METRICS, Job, prepare_job
from mmicl.training.loop import Trainer, train

STEPS, STOP_AFTER = 5, 2
TOLERANCE = 0.03
"""How far two bf16 computations of a loss may differ, as a share of the untrained model's."""
LEAST_SPEED_UP, LEAST_SHARE_OF_PEAK = 3.0, 0.4
OTHER_SIDE = {"xl": "xl-original", "chat": "chat-stock"}
PEAK_TFLOPS = {"H100 PCIe": 756.0, "H100 NVL": 835.0, "H200 NVL": 835.0}
PEAK_TFLOPS |= {"H100": 989.4, "H200": 989.4, "A100": 312.0}
"""Dense bf16, by the first of these that the card's name holds."""
_BRIEF = "batch_size=4", "micro_batch_size=2", f"steps={STEPS}"
_AVERAGED = ("episodes_per_second", "seconds", "data_wait_seconds", "encoding_seconds", "tokens")


@dataclass(frozen=True)
class Load:
    episodes: int
    batch: int
    micro_batch: int
    """Of the other side. Ours follows from the device's memory, as it does by default."""


TIMED = {
    "full": {"xl": Load(1152, 144, 16), "chat": Load(288, 48, 12)},
    "tiny": {"xl": Load(8, 4, 2), "chat": Load(8, 4, 2)},
}


class _StopAfter(threading.Event):
    """Stands for a SIGTERM during a step."""

    def __init__(self, steps: int) -> None:
        self._left = steps

    def is_set(self) -> bool:
        self._left -= 1
        return self._left <= 0


@dataclass(frozen=True)
class Part:
    """`name` is a model, `xl` or `chat`, and what is done with it."""

    name: str
    work: Path
    size: str
    profile: bool
    peak_tflops: float | None

    def run(self) -> None:
        action = self.name.partition("-")[2] or self.name
        getattr(self, "zero" if action.startswith("zero") else action)()
        self.record(peak_gb=round(peak_memory(choose_device()) / 1e9, 1))

    def record(self, **figures: Any) -> None:
        print(f"{self.name}: {json.dumps(figures)}", flush=True)
        write_bytes(self.work / f"{self.name}.json", to_json(self.figures(self.name) | figures))

    def figures(self, name: str) -> dict[str, Any]:
        path = self.work / f"{name}.json"
        return dict(json.loads(path.read_bytes())) if path.exists() else {}

    @property
    def family(self) -> str:
        return self.name.partition("-")[0]

    @property
    def home(self) -> Path:
        return self.work / self.family

    @property
    def data(self) -> Path:
        return self.home / "data" / "episodes"

    def tests(self) -> None:
        command = [sys.executable, "-m", "pytest", "-q", "-m", "cuda", "--tb=short", "-rf"]
        files = [
            "tests/training/test_gpu.py",
            "tests/training/test_steps.py",
            "tests/models/test_attention.py",
            "tests/models/test_conformance.py",
        ]
        root, env = Path(__file__).parents[3], os.environ | {"OMP_NUM_THREADS": "1"}
        subprocess.run([*command, "-n", "4", *files], cwd=root, env=env, check=True)

    def model(self) -> None:
        device, pixels = choose_device(), (384, 288) if self.size == "full" else (64, 64)
        inputs.write_episodes(self.data.parent, TIMED[self.size][self.family].episodes, pixels)
        write = inputs.write_xl if self.family == "xl" else inputs.write_chat
        self.record(weights=write(self.home / "model", self.size, self.data, device))
        if self.family == "xl":
            inputs.copy_with_dropout(self.home / "model", self.home / "model-dropout")
        with ThreadPoolExecutor() as pool:  # Their digests are kept for the other parts.
            list(pool.map(fetch_base, map(str, self.home.glob("model*"))))
        if device.type == "cuda":
            self.record(device=torch.cuda.get_device_name(), torch=torch.__version__)

    def zero(self) -> None:
        self._train(f"deepspeed={self.name.partition('-')[2]}")

    def stop(self) -> None:
        job = self._job(*_BRIEF, "deepspeed=zero3", f"out={self.work / self.family}-resume")
        with suppress(SystemExit):
            train(job, timing.one_rank(), _StopAfter(STOP_AFTER))
        steps = len(read_log(job.config.out / METRICS))
        self.record(steps=(steps))
        if steps != STOP_AFTER:
            raise AssertionError(f"The run did not stop after step {STOP_AFTER}.")

    def resume(self) -> None:
        """Under another ZeRO stage than it stopped in."""
        before = read_log(self.work / self.name / METRICS)
        if self._train("deepspeed=zero2")[:STOP_AFTER] != before:
            raise AssertionError("The run began again from its start.")

    def qlora(self) -> None:
        self._train("model.quantization=nf4", "deepspeed=zero2")

    def agreement(self) -> None:
        """Every way to train gives ZeRO-1's losses. In 4 bits, they must only fall."""
        reference = self.figures(f"{self.family}-zero1")["losses"]
        names = [path.stem for path in self.work.glob(f"{self.family}-*.json")]
        runs = {name: self.figures(name).get("losses") for name in names if "qlora" not in name}
        gaps = {
            name: round(max(abs(a - b) for a, b in zip(losses, reference, strict=True)), 4)
            for name, losses in sorted(runs.items())
            if losses
        }
        self.record(loss_gaps=gaps)
        if max(gaps.values()) > TOLERANCE * reference[0]:
            raise AssertionError("The runs disagree.")

    def evaluate(self) -> None:
        """The saved model scores a batch as the engine did, and an evaluation runs to its end."""
        run, dataset = self.work / f"{self.family}-zero1", Dataset(self.data)
        trained = self.figures(run.name)
        predictor = mmicl.load(run, precision="bf16")
        episodes = [dataset.episode(*place) for place in trained["first_batch"]]
        prompts = [predictor.fitted(episode, dataset.image)[1] for episode in episodes]
        scores = predictor.score_prompts(prompts, [[p.target] for p in prompts], dataset.image)
        loss = -sum(row[0] for row in scores) / trained["its_tokens"]
        self.record(loss=round(loss, 4), loss_in_training=trained["its_last_loss"])
        if not abs(loss - trained["its_last_loss"]) <= TOLERANCE * trained["losses"][0]:
            raise AssertionError("The saved model is not the one that trained.")
        del predictor
        table, out = self.data.with_name("table.csv"), self.work / self.name
        settings = ["limit=8", "precision=bf16", "ranks=1", "training_images=keep"]
        evaluation = mmicl.evaluate("table", run, table, out, overrides=settings)
        self.record(metrics=dict(evaluation.metrics))

    def export(self) -> None:
        """An export reloads itself, and fails if its scores are not the trained model's."""
        out = self.work / self.name
        self.record(
            log_probability_gap=export(self.work / f"{self.family}-zero1", out, "full", "bf16")
        )
        shutil.rmtree(out)

    def compiled(self) -> None:
        """The first steps include compiling, so only the warm figures count."""
        self.speed(f"compile={'true' if self.size == 'full' else 'eager'}")

    def speed(self, *more: str) -> None:
        """Three epochs from a cold cache, and then some steps again with a warm one."""
        job = self._timed_job(*more)
        with ExitStack() as stack:
            trainer, total = Trainer(job, timing.one_rank(), stack), job.total_steps
            began, stream = timing.now(), trainer.stream(0, total)
            log = [trainer.step(step, stream, 1e-4) for step in range(total)]
            episodes = total * job.config.batch_size
            self.record(
                trained_weights=sum(
                    json.loads((job.config.out / RUN_INFO).read_bytes())["trainable"].values()
                ),
                episodes_per_second=round(episodes / (timing.now() - began), 2),
                tokens_per_episode=round(sum(step["tokens"] for step in log) / episodes),
                first_and_last_loss=[round(log[n]["loss"], 4) for n in (0, -1)],
                step_seconds=[round(step["seconds"], 2) for step in log],
            )
            stream = trainer.batches.stream(
                map(trainer.plan.batch, cycle(range(total))), trainer.maker, trainer.sizes
            )
            warm = [trainer.step(step, stream, 1e-4) for step in range(total // 3 + 1)][1:]
            means = {key: round(statistics.mean(s[key] for s in warm), 4) for key in _AVERAGED}
            self.record(warm=means)
            with (
                torch.compiler.set_stance("force_eager"),
                FlopCounterMode(display=False) as counter,
            ):
                tokens = trainer.step(0, stream, 1e-4)["tokens"]
            flops = counter.get_total_flops() * means["tokens"] / tokens
            self.record(warm_tflops=round(flops / means["seconds"] / 1e12, 4))
            if self.profile:
                with torch.profiler.profile() as profiler:
                    print(trainer.step(0, stream, 1e-4))
                calls = profiler.key_averages()
                for order in ("self_device_time_total", "self_cpu_time_total"):
                    print(calls.table(sort_by=order, row_limit=50, max_name_column_width=90))

    def original(self) -> None:
        job = self._timed_job(f"micro_batch_size={TIMED[self.size]['xl'].micro_batch}")
        self._record_other_side(job, timing.original(job, dynamic=False, steps=4))

    def stock(self) -> None:
        job = self._timed_job()
        self._record_other_side(job, train_stock(job, TIMED[self.size]["chat"].micro_batch, 4))

    def _record_other_side(self, job: Job, figures: dict[str, Any]) -> None:
        """It has no cache, so its steps all cost the same. The first only warms it up."""
        ends = figures.pop("step_ends")
        episodes = (len(ends) - 1) * job.config.batch_size
        self.record(episodes_per_second=round(episodes / (ends[-1] - ends[0]), 2), **figures)

    def speedup(self) -> None:
        """Ours includes filling the cache."""
        ours, theirs = self.figures(f"{self.family}-speed"), self.figures(OTHER_SIDE[self.family])
        for size in {"trained_weights", "tokens_per_episode"} & theirs.keys():
            if not math.isclose(ours[size], theirs[size], rel_tol=0.02):
                raise AssertionError(f"The sides differ in {size}: {ours[size]}, {theirs[size]}.")
        self._hold(ours["episodes_per_second"] / theirs["episodes_per_second"], LEAST_SPEED_UP)

    def peak(self) -> None:
        """The share of the card's bf16 peak in a warm step."""
        card = self.figures(f"{self.family}-model").get("device", "a CPU")
        known = (tflops for name, tflops in PEAK_TFLOPS.items() if name in card)
        usual = PEAK_TFLOPS["H100"] if self.size == "tiny" else None
        if not (peak := self.peak_tflops or next(known, usual)):
            raise AssertionError(f"The peak of {card} is not known. Give --peak-tflops.")
        self._hold(self.figures(f"{self.family}-speed")["warm_tflops"] / peak, LEAST_SHARE_OF_PEAK)

    def _hold(self, reached: float, target: float) -> None:
        """A tiny model's speed says nothing, so only the full size is held to its targets."""
        self.record(reached=round(reached, 3), target=target, held_to_it=self.size == "full")
        if self.size == "full" and reached < target:
            raise AssertionError(f"It reached {reached:.3f}, and the target is {target}.")

    def _job(self, *more: str, model: str = "model") -> Job:
        words = [f"model.pretrained={self.home / model}", f"data={self.data}", "log_to=[]"]
        words += [f"cache.folder={self.work / self.name}-cache", "precision=bf16"]
        rate = {"xl": 1e-4, "chat": 3e-4}[self.family] if self.size == "full" else 1e-2
        words += [f"optimizer.lr={rate}", "optimizer.schedule=constant", *more]
        if not any(word.startswith("out=") for word in more):
            words.append(f"out={self.work / self.name}")
        if self.family == "chat":
            return prepare_job("lora", words)
        return prepare_job("stage2", [*words, "model.qformer_text=none"])  # As in the paper.

    def _timed_job(self, *more: str) -> Job:
        load = TIMED[self.size][self.family]
        return self._job(
            f"batch_size={load.batch}",
            f"steps={timing.EPOCHS * load.episodes // load.batch}",
            "group_by_length=false",  # It would put an episode's epochs in one batch.
            *more,
            model="model" if self.family == "chat" else "model-dropout",
        )

    def _train(self, *more: str) -> list[dict[str, Any]]:
        job = self._job(*_BRIEF, *more)
        with ExitStack() as stack:
            trainer = Trainer(job, timing.one_rank(), stack)
            trainer.run(threading.Event())
            fetched = next(trainer.stream(0, 1))
            scores = sum(trainer.engine.score(b).sum() for b in trainer.batches.finish(fetched))
        log = read_log(job.config.out / METRICS)
        tokens = int(fetched.sizes["target_tokens"].sum())
        losses, after = [round(step["loss"], 4) for step in log], round(-float(scores) / tokens, 4)
        self.record(losses=losses, grad_norms=[step["grad_norm"] for step in log])
        self.record(first_batch=trainer.plan.batch(0), its_tokens=tokens, its_last_loss=after)
        if not self.name.endswith("zero1"):
            shutil.rmtree(job.config.out)
        if not after < (1 - 2 * TOLERANCE) * losses[0]:
            raise AssertionError("The loss of the first batch has not fallen.")
        return log
