"""The feature cache has one budget on disk, whoever writes to it."""

import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from jobs import assert_same_run, run
from mmicl.io.feature_cache import FeatureCache


def fill(cache, group, count, spare=False):
    for number in range(count):
        if not cache.read(group, f"{number:03}"):
            cache.write(group, f"The {group}", {f"{number:03}": bytes(100)}, spare=spare)


def kept(folder, group="*"):
    return sorted(int(path.stem) for path in folder.glob(f"v1/{group}/*/*"))


def age(folder, group, days=1):
    """The higher an entry's number, the later it was used."""
    for path in folder.glob(f"v1/{group}/*/*"):
        os.utime(path, (0, time.time() - days * 86400 + int(path.stem)))


def test_writers_share_one_budget(tmp_path):
    caches = [FeatureCache(tmp_path, 1000) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:  # Spare entries cause no recount, which may miss some.
        list(pool.map(fill, caches, "abcd", [8] * 4, [True] * 4))
    assert len(kept(tmp_path)) == 5
    for cache, group in zip(caches, "efgh", strict=True):
        fill(cache, group, 2)
    assert len(kept(tmp_path)) == 10


def test_a_run_that_does_not_fit_keeps_a_part_and_says_so_once(tmp_path, capfd):
    cache = FeatureCache(tmp_path, 500)
    for _ in range(3):
        fill(cache, "a", 9)
    assert kept(tmp_path) == [0, 1, 2, 3, 4]
    assert capfd.readouterr().err.count("has reached its budget") == 1


def test_the_longest_unused_make_room_even_if_an_older_release_wrote_them(tmp_path):
    fill(FeatureCache(tmp_path), "old", 6)
    age(tmp_path, "old")
    (tmp_path / "usage.json").unlink()
    cache = FeatureCache(tmp_path, 700)
    assert cache.read("old", "000")
    fill(cache, "new", 3)
    assert (kept(tmp_path, "old"), kept(tmp_path, "new")) == ([0, 3, 4, 5], [0, 1, 2])


def test_a_smaller_budget_evicts_only_as_much_as_it_writes(tmp_path):
    fill(FeatureCache(tmp_path), "large", 9)
    age(tmp_path, "large")
    fill(FeatureCache(tmp_path, 300), "small", 2)
    assert len(kept(tmp_path, "large")) == 7


def test_files_deleted_by_hand_give_their_room_back_and_spare_ones_take_half(tmp_path):
    fill(FeatureCache(tmp_path, 600), "a", 6)
    shutil.rmtree(tmp_path / "v1")
    fill(cache := FeatureCache(tmp_path, 600), "b", 1)
    fill(cache, "early", 6, spare=True)
    fill(cache, "b", 6)
    assert (len(kept(tmp_path, "early")), len(kept(tmp_path, "b"))) == (2, 4)


def test_a_nearly_full_disk_is_named_and_left_alone(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=1e12, free=2e9))
    fill(FeatureCache(tmp_path), "a", 2)
    assert not kept(tmp_path) and "has only 2.0 GB free" in capfd.readouterr().err


def test_the_command_shows_and_prunes(cli, tmp_path):
    for group, days in (("a", 9), ("b", 1)):
        fill(FeatureCache(tmp_path), group, 4)
        age(tmp_path, group, days)
    (tmp_path / "notes.txt").write_text("mine")
    assert "The a" in cli("cache", "--folder", tmp_path).out
    listing = json.loads(cli("cache", "--folder", tmp_path, "--max-gb", 6.5e-7, "--json").out)
    assert [(e["encoder"], e["images"]) for e in listing["encoders"]] == [
        ("The b", 4),
        ("The a", 2),
    ]
    assert FeatureCache(tmp_path).budget == pytest.approx(650)
    cli("cache", "--folder", tmp_path, "--unused-days", 5)
    assert (kept(tmp_path, "a"), len(kept(tmp_path, "b"))) == ([], 4)
    cli("cache", "--folder", tmp_path, "--unused-days", 0)
    assert not kept(tmp_path) and (tmp_path / "notes.txt").exists()
    assert "--max-gb must be" in cli("cache", "--max-gb", "nan", status=2).err


def test_training_with_a_part_of_its_features_is_the_same_run(world, data, trained, tmp_path):
    small = f"cache.folder={tmp_path / 'cache'}", "cache.max_gb=2e-6"
    assert_same_run(run(world, data, tmp_path / "run", *small), trained, tolerance=0)
    assert 1500 < sum(path.stat().st_size for path in tmp_path.glob("cache/v1/*/*/*")) <= 2000
