"""What a step changes, and that each fast path equals the plain one."""

import re
import shutil
from contextlib import ExitStack

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mmicl
from helpers import built, image, question_rows, save_table
from jobs import StopAfter, assert_same_run, log_of, model_words, run, settings, weights_of
from mmicl.io.errors import TrainingError, UserError
from mmicl.models import backbone as backbones
from mmicl.models.checkpoint import find_checkpoint, list_checkpoints, read_info
from mmicl.models.loading import build_model, read_weights
from mmicl.models.weights import named_weights
from mmicl.shards.reader import Dataset
from mmicl.training import saving
from mmicl.training.config import load_training
from mmicl.training.damage import read_log
from mmicl.training.data.plan import BatchPlan
from mmicl.training.job import prepare_job
from mmicl.training.loop import Trainer
from tiny_models import FAMILIES

T5_ATTENTION = r"language_model\.(en|de)coder\.block\.\d\.layer\.\d\.\w+Attention"
LORA = ["model.lora.rank=2", "trainable=lora,projection"]


def changed_by_steps(world, data, out, *more, config="tiny-stage2"):
    """The names of all the tensors that differ after two steps, frozen ones included."""
    job = prepare_job(config, settings(data, out, "batch_size=16", *more))
    before = named_weights(build_model(job.config.model, torch.float32).backbone)
    with ExitStack() as stack:
        trainer = Trainer(job, world, stack)
        stream = trainer.stream(0, 2)
        for step in range(2):
            trainer.step(step, stream, 1e-2)
    after = named_weights(trainer.engine.backbone)
    return {name for name in after if not torch.equal(after[name], before[name])}, set(before)


@pytest.mark.parametrize("more", [[], ["gradient_checkpointing=true"]])
def test_stage_2_changes_the_projection_and_every_query_and_value(world, data, tmp_path, more):
    changed, names = changed_by_steps(world, data, tmp_path, *more)
    pattern = rf"language_projection\..*|{T5_ATTENTION}\.[qv]\.weight"
    assert changed == {name for name in names if re.fullmatch(pattern, name)}
    assert len(changed) == 2 + 2 * 6


def test_the_originals_training_changes_only_self_attentions_queries(world, data, tmp_path):
    changed, names = changed_by_steps(world, data, tmp_path, "trainable=self_attention_query")
    assert changed == {name for name in names if name.endswith("SelfAttention.q.weight")}
    assert len(changed) == 4


@pytest.mark.cuda
def test_stage_1_changes_the_qformer_and_the_projection(world, data, tmp_path):
    changed, names = changed_by_steps(world, data, tmp_path, config="tiny-stage1")
    wanted = {n for n in names if n.startswith(("query_tokens", "qformer", "language_projection"))}
    text_branch = r"qformer\.(embeddings\.\w+_embeddings|.*\d\.(intermediate|output)\.).*"
    assert changed == {name for name in wanted if not re.fullmatch(text_branch, name)}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.cuda
def test_lora_changes_only_its_adapters_and_the_projection(world, data, tmp_path, models, family):
    changed, names = changed_by_steps(world, data, tmp_path, *model_words(family, models), *LORA)
    assert changed == {n for n in names if re.search(r"lora_|_project(ion|or)\.|merger", n)} - {
        name for name in names if "vision" in name
    }


@pytest.mark.parametrize(
    "more",
    [
        ["micro_batch_size=1"],
        ["micro_batch_tokens=250"],
        ["pack=false"],
        ["compile=eager"],
        ["cache.enabled=false", "readers=1"],
        ["deepspeed=zero0", "micro_batch_size=3"],
        ["deepspeed=zero1", "micro_batch_size=3"],
        ["deepspeed=zero2-offload", "micro_batch_size=3"],
        ["deepspeed=zero3", "micro_batch_size=3"],
        ["deepspeed=zero3-offload", "micro_batch_size=3"],
        ["gradient_checkpointing=true"],
        ["gradient_checkpointing=true", "deepspeed=zero3"],
        ["validation.every=2"],
    ],
    ids=" ".join,
)
@pytest.mark.cuda
def test_another_way_to_compute_gives_the_same_run(world, data, trained, tmp_path, more):
    assert_same_run(run(world, data, tmp_path, *more), trained)


def test_packed_and_compiled_runs_equal_the_plain_one(world, data, tmp_path):
    common = "model=tiny-decoder", "batch_size=16", "model.assemble.language_config={head_dim: 16}"
    plain = run(world, data, tmp_path / "plain", *common, "pack=false")
    packed = run(world, data, tmp_path / "packed", *common)
    assert_same_run(packed, plain)
    assert max(log_of(packed, "padding_share")) == 0 < min(log_of(plain, "padding_share"))
    for name, more in {"c": "compile=eager", "d": "gradient_checkpointing=true"}.items():
        assert_same_run(run(world, data, tmp_path / name, *common, more), plain)


@pytest.mark.parametrize("stage", ["zero1", "zero2", "zero2-offload", "zero3"])
@pytest.mark.cuda
def test_bf16_follows_fp32_and_saves_fp32_weights(world, data, trained, tmp_path, stage):
    out = run(world, data, tmp_path, "precision=bf16", f"deepspeed={stage}", "micro_batch_size=2")
    assert log_of(out, "grad_norm") == pytest.approx(log_of(trained, "grad_norm"), rel=0.2)
    assert log_of(out, "loss") == pytest.approx(log_of(trained, "loss"), rel=0.05)
    assert {tensor.dtype for tensor in weights_of(out).values()} == {torch.float32}


@pytest.mark.cuda
def test_zero3_keeps_no_gathered_weight_for_the_backward_pass(world, data, tmp_path, monkeypatch):
    forward, layers = backbones.Backbone.forward, set()

    def watched(*arguments):
        pending, seen = [(scores := forward(*arguments)).grad_fn], set()
        while pending:
            seen.add(node := pending.pop())
            pending += [n for n, _ in node.next_functions if n is not None and n not in seen]
        layers.update(type(node).__name__ for node in seen)
        return scores

    monkeypatch.setattr(backbones.Backbone, "forward", watched)
    stock = torch.nn.functional.linear
    run(world, data, tmp_path, "deepspeed=zero3", "steps=1")
    assert not layers & {"MmBackward0", "AddmmBackward0"}  # These would hold the weight itself.
    assert any("ZeroStage3" in name for name in layers) and torch.nn.functional.linear is stock


def test_epochs_take_the_place_of_a_presets_steps():
    given = ["data=d", "out=o", "batch_size=4", "epochs=3"]
    assert load_training("tiny-stage2", given).total_steps(8) == 6
    with pytest.raises(UserError, match="epochs has no effect"):
        load_training("tiny-stage2", ["steps=5", *given])


@pytest.mark.parametrize("given", ["bf16.enabled=false", "gradient_clipping=0"])
def test_a_deepspeed_setting_that_would_be_overruled_is_refused(given):
    with pytest.raises(UserError, match="from the DeepSpeed settings"):
        load_training("tiny-stage2", ["data=d", "out=o", f"deepspeed.{given}"])


def test_the_loss_falls(world, data, tmp_path):
    losses = log_of(run(world, data, tmp_path, "steps=30", "optimizer.lr=0.01"), "loss")
    assert sum(losses[-5:]) < 0.7 * sum(losses[:5])


@pytest.mark.parametrize(
    "more", [[], ["deepspeed=zero0"], ["deepspeed=zero3"], ["precision=bf16"], LORA], ids=str
)
def test_a_stopped_run_resumes_bit_for_bit(world, data, tmp_path, more):
    with pytest.raises(SystemExit, match="143"):
        run(world, data, tmp_path / "a", *more, stop=StopAfter(2))
    assert mmicl.load(list_checkpoints(tmp_path / "a")[-1]).score([[image(1)]], [["x"]])[0][0] < 0
    resumed, whole = (run(world, data, tmp_path / name, *more) for name in "ab")
    assert_same_run(resumed, whole, tolerance=0)


def test_a_half_written_checkpoint_is_passed_over(world, data, trained, tmp_path):
    more = "save_every=1", "keep_checkpoints=3"
    with pytest.raises(SystemExit):
        run(world, data, tmp_path, *more, stop=StopAfter(3))
    path = list_checkpoints(tmp_path)[-1] / "weights.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    assert_same_run(run(world, data, tmp_path, *more), trained, tolerance=0)


def test_resuming_with_other_data_or_settings_is_refused(trained, data, tmp_path):
    other = built(save_table(tmp_path / "t.csv", question_rows(5)), tmp_path / "set")
    with pytest.raises(UserError, match="data was"):
        prepare_job("tiny-stage2", settings(other.folder, trained))
    with pytest.raises(UserError, match=r"model\.qformer_text was the default, is now 'empty'"):
        prepare_job("tiny-stage2", settings(data, trained, "model.qformer_text=empty"))


@pytest.mark.parametrize("fault", ["loss", "gradient"])
@pytest.mark.parametrize("more", [[], ["deepspeed=zero0"], ["precision=bf16"]], ids=str)
@pytest.mark.cuda
def test_numbers_that_are_not_finite_stop_the_run(world, data, tmp_path, monkeypatch, fault, more):
    forward, calls = backbones.Backbone.forward, []

    def spoiled(*arguments):
        calls.append(scores := forward(*arguments))
        if len(calls) > 1 and fault == "gradient":
            scores.register_hook(lambda gradient: gradient * torch.inf)
        return scores * torch.nan if len(calls) > 1 and fault == "loss" else scores

    monkeypatch.setattr(backbones.Backbone, "forward", spoiled)
    with pytest.raises(TrainingError, match=fault):
        run(world, data, tmp_path, "save_every=1", "steps=9", *more)
    assert len(log_of(tmp_path, "loss")) == 1
    assert all(t.isfinite().all() for t in read_weights(list_checkpoints(tmp_path)[-1]).values())


def test_a_full_disk_leaves_the_last_checkpoint_good(world, data, trained, tmp_path, monkeypatch):
    with pytest.raises(SystemExit):
        run(world, data, tmp_path, stop=StopAfter(2))
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left"):
        patch.setattr(saving, "save_file", lambda *_: shutil.copyfile(__file__, "/dev/full"))
        run(world, data, tmp_path)
    assert read_info(list_checkpoints(tmp_path)[-1]).step == 2
    assert_same_run(run(world, data, tmp_path), trained, tolerance=0)


def test_a_corrupt_shard_is_named(world, data, tmp_path):
    shard = shutil.copytree(data, tmp_path / "set") / "episodes-train-000000.tar"
    shard.write_bytes(shard.read_bytes()[:3000])
    with pytest.raises(UserError, match=r"episodes-train-000000\.tar is damaged"):
        run(world, tmp_path / "set", tmp_path / "run")


def test_remote_shards_train_like_local_ones(world, data, trained, tmp_path):
    dataset = Dataset(data)
    remote = type(dataset.folder)(f"memory://{tmp_path.name}")
    for name in ["manifest.json", *(file.name for file in dataset.manifest.files())]:
        remote.write(name, dataset.folder.read(name))
    assert_same_run(run(world, remote, tmp_path, "cache.enabled=false"), trained)


def test_validation_keeps_the_best_checkpoint_and_trackers_get_it(
    world, data, tmp_path, monkeypatch
):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    rising = "optimizer={lr: 300, warmup: 1, weight_decay: 0.02}", "steps=12"
    out = run(world, data, tmp_path, "validation.every=1", "log_to=tensorboard,wandb", *rising)
    losses = log_of(out, "validation_loss")
    best = losses.index(min(losses)) + 1
    assert [read_info(path).step for path in list_checkpoints(out)] == [best, 12]
    assert read_info(find_checkpoint(out / "best")).step == best
    assert all(0 <= accuracy <= 1 for accuracy in log_of(out, "validation_accuracy"))
    events = EventAccumulator(str(out / "tensorboard")).Reload().Scalars("validation_loss")
    initial = read_log(out / "metrics.jsonl")[0]["initial_validation_loss"]
    assert [event.step for event in events] == list(range(13))
    assert [event.value for event in events] == pytest.approx([initial, *losses])
    assert b"validation_loss" in next(out.glob("wandb/offline-*/*.wandb")).read_bytes()


def test_an_epoch_shows_every_episode_once(tmp_path):
    path = save_table(tmp_path / "t.csv", question_rows(60, pictures=10))
    plan = BatchPlan(built(path, tmp_path / "set", "shard_episodes=3"), 5, 24, seed=0, slots=2)
    first, second = (
        [e for s in steps for e in plan.batch(s)] for steps in (range(12), range(12, 24))
    )
    assert len(set(first)) == 60 and set(first) == set(second) and first != second


@pytest.mark.parametrize("grouped", [True, False])
def test_no_batch_holds_an_episode_twice(tmp_path, grouped):
    dataset = built(save_table(tmp_path / "t.csv", question_rows(23)), tmp_path / "set")
    for seed in range(20):
        plan = BatchPlan(dataset, 5, 14, seed, slots=2, grouped=grouped)
        batches = [plan.batch(step) for step in range(14)]
        assert {len(set(batch)) for batch in batches} == {5}
        assert len({episode for batch in batches for episode in batch}) == 23


def test_init_keeps_its_adapters_as_they_are(world, data, tmp_path):
    common = "validation.every=9", "steps=2", "optimizer.lr=0.01"
    first = run(
        world, data, tmp_path / "a", "model=tiny", "model.lora.alpha=128", *common, config="lora"
    )
    for number, model in enumerate([[], ["model=tiny"]]):
        second = run(
            world, data, tmp_path / str(number), f"init={first}", *model, *common, config="lora"
        )
        began = log_of(second, "initial_validation_loss")[0]
        assert began == pytest.approx(log_of(first, "validation_loss")[-1], abs=1e-5)
    with pytest.raises(UserError, match=r"model\.lora\.alpha=128, and not 32"):
        prepare_job("lora", settings(data, tmp_path / "b", f"init={first}", "model.lora.alpha=32"))
