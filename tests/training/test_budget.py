"""Micro-batches by tokens, what fits a device, and what a dry run says."""

import json
import re
from contextlib import ExitStack

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import built, question_rows, save_table
from jobs import assert_same_run, log_of, run, settings
from mmicl.io.errors import TrainingError, UserError
from mmicl.models.backbone import Backbone
from mmicl.training.costs import Costs
from mmicl.training.data.division import Division
from mmicl.training.job import prepare_job
from mmicl.training.loop import Trainer

WIDE = "model=tiny-decoder", "model.assemble.language_config={hidden_size: 128, head_dim: 64}"


@given(
    st.lists(st.integers(1, 90), min_size=1, max_size=20),
    st.builds(
        Division,
        st.integers(1, 200),
        st.none() | st.integers(1, 4),
        st.booleans(),
        st.integers(1, 4),
    ),
)
def test_ranks_share_a_batch_within_the_budget_in_equally_many_parts(lengths, division):
    shares = division.divide(lengths)
    batches = [batch for share in shares for batch in share]
    assert sorted(row for batch in batches for row in batch) == list(range(len(lengths)))
    assert len(shares) == division.ranks and len(set(map(len, shares))) == 1
    for batch in (batch for batch in batches if len(batch) > 1):
        own = [lengths[row] for row in batch]
        assert (max(own) * len(own) if division.padded else sum(own)) <= division.tokens
        assert len(own) <= (division.episodes or 99)
    loads = [sum(lengths[row] for batch in share for row in batch) for share in shares]
    assert max(loads) - min(loads) <= max(lengths)


def test_little_memory_cuts_smaller_and_recomputes_for_the_same_result(
    world, data, trained, tmp_path, monkeypatch
):
    monkeypatch.setattr("mmicl.training.budget._RUNTIME", {"cpu": 0, "cuda": 0})
    out = run(world, data, tmp_path, "memory_gb=0.005")
    assert_same_run(out, trained)
    assert max(log_of(trained, "micro_batches")) == 1 < max(log_of(out, "micro_batches"))
    recorded = [json.loads((each / "run.json").read_text()) for each in (trained, out)]
    assert [record["gradient_checkpointing"] for record in recorded] == [False, True]


def test_a_run_that_cannot_fit_says_so_before_step_1(world, data, tmp_path):
    with pytest.raises(UserError, match=r"needs about .* GB on each rank .* and has 0\.5"):
        run(world, data, tmp_path, "memory_gb=0.5")
    assert not (tmp_path / "metrics.jsonl").exists()


def test_running_out_names_the_episode_and_a_setting_that_carries_on(
    world, data, trained, tmp_path, monkeypatch
):
    forward, calls = Backbone.forward, []

    def fills_up(*arguments):
        calls.append(None)
        if len(calls) == 3:
            raise torch.OutOfMemoryError
        return forward(*arguments)

    monkeypatch.setattr(Backbone, "forward", fills_up)
    with pytest.raises(TrainingError, match=r"Step 3 .*\.tar, episode \d+") as raised:
        run(world, data, tmp_path, "save_every=1")
    advice = re.search(r"micro_batch_tokens=\d+", str(raised.value))[0]
    assert_same_run(run(world, data, tmp_path, advice), trained)


@pytest.mark.parametrize("trainable", [[], ["model.lora={depth: 0.5}", "trainable=lora"]])
def test_the_estimate_is_near_what_autograd_keeps(world, data, tmp_path, monkeypatch, trainable):
    monkeypatch.setattr("mmicl.training.costs._WORKING_LAYERS", 0)
    costs, of, kept = [], Costs.of, {}
    monkeypatch.setattr(Costs, "of", lambda backbone: costs.append(of(backbone)) or costs[0])
    with ExitStack() as stack:
        job = prepare_job("tiny-stage2", settings(data, tmp_path, *WIDE, *trainable))
        trainer = Trainer(job, world, stack)
        fetched, backbone = next(trainer.stream(0, 1)), trainer.engine.backbone
        (batch,) = trainer.batches.finish(fetched)

        def keep(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            backbone(batch.inputs, batch.answers)
    weights = {weight.untyped_storage().data_ptr() for weight in backbone.parameters()}
    measured = sum(storage.nbytes() for key, storage in kept.items() if key not in weights)
    estimate = costs[0].activations(fetched.sizes, 4, checkpointing=False, on_cpu=True).sum()
    assert estimate == pytest.approx(measured, rel=0.25)


def test_a_dry_run_follows_the_episodes_the_ranks_and_the_stage(cli, tmp_path):
    def dry(length, *more):
        rows = [row | {"answer": "x" * length} for row in question_rows(8, pictures=8)]
        folder = tmp_path / str(length)
        built(save_table(folder / "t.csv", rows), folder / "set", "shots=0")
        large = "model.assemble.language_config={hidden_size: 4096, head_dim: 2048}"
        words = f"data={folder / 'set'}", "model=tiny-decoder", large, "--gpu-gb", 80, *more
        return json.loads(cli("train", "--dry-run", "--json", "--config", "stage2", *words).out)

    short, long = dry(100), dry(1100)
    assert long["tokens"] - short["tokens"] == 1000
    assert long["memory_gb"]["activations"] > 3 * short["memory_gb"]["activations"]
    one, four = long["memory_gb"], dry(1100, "--ranks", 4, "deepspeed=zero3")["memory_gb"]
    assert four["optimizer"] == pytest.approx(one["optimizer"] / 4, abs=0.01)
    assert four["activations"] < one["activations"] / 3 and four["weights"] < one["weights"]
    assert long["problem"] is None and {"seconds", "cache_gb"} <= long.keys()
