"""A data set depends on its data and settings, not on how or in how many tries it was built."""

import subprocess
import sys
import tarfile
import time

import pytest

from helpers import built, digests, question_rows, save_table
from mmicl.shards.writer import tar_blocks

SETTINGS = ["shots=0,2,4", "episodes=6000", "shard_episodes=200", "shard_megabytes=0.05"]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return save_table(tmp_path_factory.mktemp("table") / "t.csv", question_rows(300, 150))


@pytest.fixture(scope="module")
def expected(table):
    built(table, table.parent / "one", *SETTINGS)
    return digests(table.parent / "one")


def command(table, out, *more):
    return [sys.executable, "-m", "mmicl.cli", "build", table, "--out", out, *SETTINGS, *more]


@pytest.mark.parametrize("executor", ["local", "ray"])
def test_two_workers(table, expected, tmp_path, executor, monkeypatch):
    monkeypatch.setenv("MMICL_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    subprocess.run(command(table, tmp_path / "o", "workers=2", f"executor={executor}"), check=True)
    assert digests(tmp_path / "o") == expected


def test_a_rerun_after_kill_9(table, expected, tmp_path):
    out = tmp_path / "out"
    with subprocess.Popen(command(table, out, "workers=2")) as child:
        while child.poll() is None and not (out / "episodes-train-000002.tar").exists():
            time.sleep(0.002)
        child.kill()
    assert not (out / "manifest.json").exists()
    subprocess.run(command(table, out), check=True)
    assert digests(out) == expected


def test_another_seed_gives_other_episodes(table, expected, tmp_path):
    built(table, tmp_path / "out", *SETTINGS, "seed=1")
    name = "episodes-train-000000.tar"
    assert digests(tmp_path / "out")[name] != expected[name]


@pytest.mark.parametrize(
    ("name", "size"), [("a.json", 0), ("f" * 64 + ".webp", 70_001), ("ž", 512)]
)
def test_a_members_header_is_the_one_that_tarfile_writes(name, size):
    member = tarfile.TarInfo(name)
    member.size = size
    assert next(tar_blocks([(name, bytes(size))]))[:512] == member.tobuf(tarfile.USTAR_FORMAT)
