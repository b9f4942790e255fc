"""Jobs under the real DeepSpeed launcher: several ranks, signals and dying processes."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import mmicl
from helpers import question_rows, save_table, save_text
from jobs import ROOT, StopAfter, assert_same_run, command, launch, log_of, run, settings
from mmicl.io.errors import TrainingError, UserError
from mmicl.models.checkpoint import list_checkpoints, read_info
from mmicl.training.job import prepare_job
from mmicl.training.ranks.launch import free_port
from mmicl.training.ranks.meeting import JOIN_SECONDS, Meeting

ENDLESS = "steps=100000"


def wait_for_steps(child, out, steps):
    log = out / "metrics.jsonl"
    while not log.exists() or log.read_bytes().count(b"\n") < steps:
        assert child.poll() is None
        time.sleep(0.01)


def last_saved(out):
    return read_info(list_checkpoints(out)[-1]).step


def ranks_of(child):
    below = psutil.Process(child.pid).children(recursive=True)
    return [p for p in below if any(word.startswith("--local_rank=") for word in p.cmdline())]


@pytest.mark.parametrize(("stage", "ranks"), [("zero2", 2), ("zero3", 3)])
def test_ranks_resume_one_ranks_run_with_uneven_shares(world, data, tmp_path, stage, ranks):
    """Some micro-batches have no image, a rank gets fillers, and the cache is half filled.

    Three ranks do not divide the weights' sizes.
    """
    more = [f"batch_size={ranks + 1}", "steps=8", "trainable=qformer,projection,attention_value"]
    dropouts = "{hidden_dropout_prob: 0, attention_probs_dropout_prob: 0}"
    more += [f"model.assemble.qformer_config={dropouts}"]
    more += ["validation.every=4", f"cache.folder={tmp_path / 'cache'}"]
    with pytest.raises(SystemExit):
        run(world, data, tmp_path / "two", *more, stop=StopAfter(2))
    spread = f"deepspeed={stage}", "micro_batch_size=1"
    ended = launch(data, tmp_path / "two", *more, *spread, ranks=ranks)
    assert ended.returncode == 0, ended.stderr
    assert f"on {ranks} × cpu" in ended.stderr and "Resuming after step 2" in ended.stderr
    one = run(world, data, tmp_path / "one", *more)
    assert_same_run(tmp_path / "two", one, tolerance=1e-3)
    losses = [log_of(out, "validation_loss")[-1] for out in (one, tmp_path / "two")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


def test_two_ranks_share_a_benchmark_and_each_calls_back(data, tmp_path, monkeypatch):
    code = "def mark(step):\n    (step.out.parent / f'{step.rank}-{step.number}').touch()\n"
    save_text(tmp_path / "own_code.py", code)
    monkeypatch.chdir(tmp_path)
    rows = [row | {"image": "", "options": "a0|a1|a2"} for row in question_rows(9)]
    table = save_table(tmp_path / "held" / "t.csv", rows)
    words = ["benchmark.name=table", f"benchmark.data={table}", "benchmark.every=2", "steps=2"]
    ended = launch(data, out := tmp_path / "run", *words, "callbacks=own_code:mark", ranks=2)
    assert ended.returncode == 0, ended.stderr
    assert sorted(path.name for path in tmp_path.glob("?-?")) == ["0-1", "0-2", "1-1", "1-2"]
    alone = mmicl.evaluate("table", out, table, tmp_path / "alone").metrics["accuracy"]
    assert log_of(out, "table/accuracy") == [None, alone]


def test_sigterm_saves_on_two_ranks_and_one_rank_carries_on(world, data, tmp_path, monkeypatch):
    with subprocess.Popen(command(data, tmp_path / "a", ENDLESS, ranks=2)) as child:
        wait_for_steps(child, tmp_path / "a", 2)
        child.terminate()
    assert child.returncode == 143
    saved = last_saved(tmp_path / "a")
    for name, steps in (("a", 2), ("b", saved + 2)):
        with pytest.raises(SystemExit):
            run(world, data, tmp_path / name, ENDLESS, stop=StopAfter(steps))
    monkeypatch.setattr("jobs.find_checkpoint", lambda out: list_checkpoints(out)[-1])
    assert_same_run(tmp_path / "a", tmp_path / "b")


def test_a_dead_rank_ends_the_job_and_the_checkpoint_stays_good(data, tmp_path):
    port = free_port()
    words = [Path(sys.executable).with_name("deepspeed"), "--num_gpus=2", f"--master_port={port}"]
    words += [
        "train.py",
        "--config",
        "tiny-stage2",
        *settings(data, tmp_path, ENDLESS, "save_every=1"),
    ]
    with subprocess.Popen(words, cwd=ROOT, stderr=subprocess.PIPE, text=True) as child:
        wait_for_steps(child, tmp_path, 3)
        ranks_of(child)[1].kill()
        message = child.communicate(timeout=100)[1]
    assert child.returncode != 0
    assert "Another rank has stopped" in message
    assert last_saved(tmp_path) >= 2


def test_the_slurm_script_requeues_a_job_that_saved(data, tmp_path):
    """Slurm's three commands are stand-ins here: srun starts one task in its own place."""
    commands = {
        "srun": 'shift; SLURM_PROCID=0 SLURM_NTASKS=1 SLURM_LOCALID=0 exec "$@"',
        "squeue": "echo RUNNING",
        "scontrol": f'[ "$1" = show ] && echo 127.0.0.1 || echo "$@" > {tmp_path / "asked"}',
    }
    for name, text in commands.items():
        save_text(tmp_path / "bin" / name, f"#!/bin/bash\n{text}\n").chmod(0o755)
    path = f"{tmp_path / 'bin'}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "here"}
    words = ["bash", ROOT / "scripts/slurm/train.sbatch", "--config", "tiny-stage2"]
    with subprocess.Popen([*words, *settings(data, tmp_path / "run", ENDLESS)], env=env) as child:
        wait_for_steps(child, tmp_path / "run", 1)
        psutil.Process(child.pid).children()[0].send_signal(signal.SIGTERM)
    assert (child.returncode, (tmp_path / "asked").read_text()) == (143, "requeue 7\n")
    assert last_saved(tmp_path / "run") >= 1


def test_no_gpu_outside_the_visible_ones_is_taken(cli, data, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    assert "need as many GPUs" in cli(*command(data, tmp_path, ranks=2)[3:], status=2).err


def start_node(number, port, data, out, *more, seconds=100):
    """One of two nodes, both on loopback, under DeepSpeed's own launcher."""
    hosts = save_text(out.with_name(f"hosts{number}"), "first slots=1\nsecond slots=1\n")
    words = [Path(sys.executable).with_name("deepspeed"), f"--hostfile={hosts}", "--no_ssh"]
    words += [f"--node_rank={number}", "--master_addr=127.0.0.1", f"--master_port={port}"]
    words += ["train.py", "--config", "tiny-stage2", *settings(data, out, *more)]
    env = os.environ | {JOIN_SECONDS: str(seconds)}
    return subprocess.Popen(words, cwd=ROOT, env=env, stderr=subprocess.PIPE, text=True)


def test_a_node_that_never_joins_ends_the_job_with_a_message(data, tmp_path):
    with start_node(0, free_port(), data, tmp_path / "run", seconds=1) as node:
        message = node.communicate(timeout=200)[1]
    assert node.returncode == 1 and "Traceback" not in message
    assert "error: Rank 1 has not joined the job of 2 ranks at 127.0.0.1:" in message
    assert not (tmp_path / "run").exists()


def meet(monkeypatch, jobs, seconds=100, stop=None):
    """Hold a meeting of two ranks, of which those in `jobs` come. Returns their errors."""
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", str(free_port()))
    monkeypatch.setenv("WORLD_SIZE", "2")
    meetings = []
    for rank in jobs:
        monkeypatch.setenv("RANK", str(rank))
        meetings.append(Meeting(seconds, stop))
    with ThreadPoolExecutor() as threads:
        held = [threads.submit(m.hold, job) for m, job in zip(meetings, jobs.values(), strict=True)]
    return [each.exception() for each in held]


def test_a_node_does_not_wait_for_ever_for_the_first(monkeypatch):
    (error,) = meet(monkeypatch, {1: None}, seconds=0.2)
    assert isinstance(error, TrainingError) and "Rank 0 has not joined" in str(error)
    (stop := threading.Event()).set()
    assert meet(monkeypatch, {1: None}, stop=stop)[0].code == 143


def test_nodes_must_have_one_job_and_see_the_same_checkpoints(data, trained, tmp_path, monkeypatch):
    def job(out, *more):
        return prepare_job("tiny-stage2", settings(data, out, *more))

    own_cache = job(tmp_path, f"cache.folder={tmp_path}")
    assert meet(monkeypatch, {0: job(tmp_path), 1: own_cache}) == [None, None]
    for first, other, cause in [
        (job(tmp_path), job(tmp_path, "seed=1"), "seed was 0, is now 1"),
        (job(tmp_path), job(tmp_path, "precision=auto"), "precision was 'fp32', is now 'auto'"),
        (job(trained), job(tmp_path), "other checkpoints (none) than rank 0 (step-00000004)"),
    ]:
        for error in meet(monkeypatch, {0: first, 1: other}):
            assert isinstance(error, UserError) and cause in str(error)
