"""What only a GPU can show, and the GPU check itself at its tiny size."""

import json
import subprocess

import pytest
import torch

from helpers import save_json
from jobs import ROOT, StopAfter, assert_same_run, launch, run
from mmicl.training.ranks import launch as launching

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.mark.cuda
@needs_gpu
def test_a_gpu_named_by_uuid_resumes_a_run(world, data, trained, tmp_path, monkeypatch):
    with pytest.raises(SystemExit):
        run(world, data, tmp_path, stop=StopAfter(2))
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", subprocess.check_output(query, text=True).split()[0])
    ended = launch(data, tmp_path)
    assert ended.returncode == 0 and "1 × cuda" in ended.stderr, ended.stderr
    assert_same_run(tmp_path, trained)


@pytest.mark.cuda
@needs_gpu
@pytest.mark.parametrize("model", ["tiny", "tiny-decoder"])
def test_attention_is_a_fused_kernel_but_not_cudnns(world, data, tmp_path, model):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        run(world, data, tmp_path, f"model={model}", "precision=bf16", "steps=1")
    used = {event.key for event in profiler.key_averages() if "_scaled_dot_product" in event.key}
    assert used and not [name for name in used if "cudnn" in name or "math" in name]


def test_ranks_get_the_gpus_by_the_names_that_they_were_given(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-8f6d, MIG-41b3,2,-1,0")
    assert launching._devices(0) == ["GPU-8f6d", "MIG-41b3", "2"]
    assert launching._devices(1) == ["GPU-8f6d"]


def test_the_gpu_check_passes_and_goes_on_after_a_part_that_fails(world, tmp_path, monkeypatch):
    """The part `tests` would run this suite's own tests again, so it is the one that fails."""
    monkeypatch.syspath_prepend(ROOT / "scripts/benchmarks")
    monkeypatch.setattr("gpu.parts.Part.tests", lambda _: 1 / 0)
    import gpu_check

    assert gpu_check.main(["--size", "tiny", "--one-process", "--out", str(tmp_path)]) == 1
    figures, log = json.loads((tmp_path / "figures.json").read_text()), tmp_path / "log.txt"
    failed = [name for name, part in figures["parts"].items() if not part["passed"]]
    assert failed == ["tests"] and "ZeroDivisionError" in log.read_text(), log.read_text()
    assert len(figures["parts"]["xl-agreement"]["loss_gaps"]) == 5
    assert figures["xl-speedup"] > 0 and figures["chat-speedup"] > 0


def test_the_gpu_check_fails_below_its_targets(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts/benchmarks")
    from gpu.parts import Part

    save_json(tmp_path / "chat-model.json", {"device": "NVIDIA H100 80GB HBM3"})
    save_json(tmp_path / "chat-stock.json", {"episodes_per_second": 10})
    for name, key, short, enough in [
        ("chat-speedup", "episodes_per_second", 29.9, 30.1),
        ("chat-peak", "warm_tflops", 395, 396),
    ]:
        part = Part(name, tmp_path, "full", False, None)
        save_json(tmp_path / "chat-speed.json", {key: enough})
        part.run()
        save_json(tmp_path / "chat-speed.json", {key: short})
        with pytest.raises(AssertionError, match="the target is"):
            part.run()
