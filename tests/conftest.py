import gc
import os
import runpy
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

from helpers import built, class_folders, question_rows, save_table
from mmicl.cli.main import main
from mmicl.io.processes import name_accelerator

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")

SITE = Path(__file__).parent / "support" / "site"
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")]))
runpy.run_path(str(SITE / "sitecustomize.py"))


def pytest_configure(config):
    if config.option.markexpr == "cuda":
        import torch

        torch.backends.cudnn.allow_tf32 = False  # Results in fp32 are compared with a CPU's.
    else:
        os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
    if config.option.markexpr != "bf16":
        os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"  # So `precision=auto` is fp32 on every CPU.


def pytest_collection_finish():
    gc.freeze()  # Later collections then pass over the libraries' millions of objects.


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MMICL_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("MMICL_ENCODER", "model")  # The classifier's tests choose their own.
        patch.setenv("HF_DATASETS_CACHE", str(tmp_path_factory.mktemp("datasets")))
        yield


@pytest.fixture(scope="session")
def samples():
    if not os.environ.get("MMICL_SAMPLE_DATA"):
        pytest.skip("MMICL_SAMPLE_DATA is not set")
    return Path(os.environ["MMICL_SAMPLE_DATA"])


@pytest.fixture(scope="session")
def classes(tmp_path_factory):
    return class_folders(tmp_path_factory.mktemp("classes"), classes=12, pictures=4)


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(monkeypatch, capfd):
    """Runs the `mmicl` command in this process, and checks its exit status."""

    def run(*words, status=0):
        capfd.readouterr()
        monkeypatch.setattr(sys, "argv", ["mmicl", *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            main()
        outcome = Outcome(ended.value.code or 0, *capfd.readouterr())
        assert outcome.status == status, outcome.err
        assert "Traceback" not in outcome.err
        return outcome

    return run


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Where `tiny_models` keeps the stock models that it has saved."""
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Episodes of uneven length, from none to several images, with options."""
    root = tmp_path_factory.mktemp("data")
    rows = [row | {"options": "a0|a1|a2"} for row in question_rows(27)]
    for row in rows[::3]:
        row["image"] = ""
    built(save_table(root / "t.csv", rows), root / "set", "shots=0,0,1,2", "holdout.validation=0.2")
    return root / "set"


@pytest.fixture(scope="session")
def world():
    """One rank in this process."""
    name_accelerator()
    from mmicl.training.ranks.world import World

    with pytest.MonkeyPatch.context() as patch:
        values = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_PORT": "0"}
        for name, value in (values | {"MASTER_ADDR": "127.0.0.1"}).items():
            patch.setenv(name, value)
        yield World.join()


@pytest.fixture
def in_process(world, monkeypatch):
    """Workflows train in this process, which spares each training the launcher and its imports.

    Their random models never end a reply, so those are not asked again with more room.
    """
    from mmicl.api.rank.monitoring import train_with_benchmark
    from mmicl.training.job import prepare_job

    def run(config, overrides, ranks):
        train_with_benchmark(prepare_job(config, overrides), world)

    monkeypatch.setattr("mmicl.api.train._launch", run)
    monkeypatch.setattr("mmicl_eval.running.writing.USUAL_MOST_TOKENS", 0)


@pytest.fixture(scope="session")
def trained(world, data, tmp_path_factory):
    """A finished run of the tiny model."""
    from jobs import run

    return run(world, data, tmp_path_factory.mktemp("trained") / "run")
