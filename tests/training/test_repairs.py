"""A run or an export that is damaged, or cannot be written."""

import re
import shutil

import pytest
import torch
from safetensors.torch import save_file

from damage import alter, cut, file_size_limit, remove
from helpers import save_json
from jobs import assert_same_run, run, settings
from mmicl.models import embedding
from mmicl.models.checkpoint import read_info
from mmicl.models.weights import tensor_fingerprint
from mmicl.release.export import export
from mmicl.training.damage import checkpoint_damage
from mmicl.training.job import prepare_job

LAST = "checkpoints/step-00000004"


@pytest.fixture
def copy(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def is_finished(data, out):
    return prepare_job("tiny-stage2", settings(data, out)).report_if_finished()


@pytest.mark.parametrize("damage", [cut, alter, remove])
@pytest.mark.parametrize("name", ["weights.safetensors", "mmicl.json"])
def test_a_run_with_a_damaged_last_checkpoint_is_not_finished(data, copy, name, damage):
    assert is_finished(data, copy)
    damage(copy / LAST / name)
    assert not is_finished(data, copy)


def test_damaged_weights_are_named_and_trained_again(world, data, trained, copy, capsys):
    cut(copy / LAST / "weights.safetensors")
    cut(copy / "metrics.jsonl")
    assert_same_run(run(world, data, copy), trained)
    assert f"{LAST}/weights.safetensors is damaged" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["metrics.jsonl", "run.json"])
def test_damage_beside_whole_weights_is_named(data, copy, capsys, name):
    cut(copy / name)
    assert is_finished(data, copy)
    assert re.search(f"{name} is (missing or )?damaged", capsys.readouterr().err)


def test_weights_of_every_type_are_checked_without_torch(trained, tmp_path):
    kinds = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
    tensors = {f"w{n}": torch.arange(6).view(2, 3).to(kind) for n, kind in enumerate(kinds)}
    save_file(tensors := tensors | {"a": torch.tensor(1.0)}, tmp_path / "weights.safetensors")
    info = read_info(trained / LAST).model_dump(mode="json")
    save_json(tmp_path / "mmicl.json", info | {"fingerprint": tensor_fingerprint(tensors)})
    assert checkpoint_damage(tmp_path) is None


def test_a_checkpoint_that_cannot_be_written_is_named_and_gone(world, data, tmp_path):
    with pytest.raises(OSError) as raised, file_size_limit(20_000):
        run(world, data, tmp_path, "cache.enabled=false")
    expected = f"{tmp_path}/{LAST}/weights.safetensors cannot be written: File too large."
    assert str(raised.value) == expected
    assert not [*tmp_path.rglob("*partial")] and not [*tmp_path.glob("checkpoints/*")]


@pytest.mark.parametrize("form", ["full", "small"])
def test_an_export_that_cannot_be_written_is_named_and_gone(trained, tmp_path, form):
    expected = re.escape(f"{tmp_path}/m/") + r"\S+\.safetensors cannot be written: File too large"
    with pytest.raises(OSError, match=expected), file_size_limit(20_000):
        export(trained, tmp_path / "m", form)
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize("blocked", ["embeddings", "embeddings/x.sqlite"])
def test_embeddings_are_computed_without_their_cache(tmp_path, monkeypatch, capsys, blocked):
    monkeypatch.setenv("MMICL_CACHE", str(tmp_path))
    save_json(tmp_path / blocked, "neither a folder nor a database" * 9)
    embedder = object.__new__(embedding.Embedder)
    embedder._name = embedder.fingerprint = "x"
    embedder._texts = lambda texts: torch.tensor([[len(text) - 1.0, 0, 0] for text in texts])
    assert embedder.texts(["abc", "", "abc"]).tolist() == [[1, 0, 0], [-1, 0, 0], [1, 0, 0]]
    assert "MMICL_CACHE" in capsys.readouterr().err
