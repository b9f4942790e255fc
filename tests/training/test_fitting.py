"""Episodes that do not fit the model are found before step 1, and the seed reaches new weights."""

import re

import pytest
import torch

from helpers import built, question_rows, save_table
from jobs import log_of, run, weights_of
from mmicl.io.errors import UserError
from mmicl.models.checkpoint import find_checkpoint, read_info
from mmicl.training.data.fitting import Fitting
from mmicl.training.data.plan import BatchPlan

LIMIT = "model.max_tokens=300"


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """Of 20 queries, two take 400 tokens by themselves."""
    root, rows = tmp_path_factory.mktemp("uneven"), question_rows(20)
    for number in (3, 17):
        rows[number]["question"] = f"{number} " + "long " * 80
    return built(save_table(root / "t.csv", rows), root / "set", "shots=1", "shard_episodes=6")


def test_long_queries_are_refused_before_the_first_step(world, uneven, tmp_path):
    with pytest.raises(UserError, match="2 of 20 training episodes are too long") as refusal:
        run(world, uneven.folder, tmp_path, LIMIT, "steps=5")
    assert all(word in str(refusal.value) for word in ("'r3'", "'r17'", "too_long=skip"))
    assert not (tmp_path / "metrics.jsonl").exists()
    run(world, uneven.folder, tmp_path, LIMIT, "steps=5", "too_long=skip")
    assert len(log_of(tmp_path, "loss")) == 5


def test_a_refused_run_leaves_its_folder_free_for_a_higher_limit(world, uneven, tmp_path):
    with pytest.raises(UserError, match=r"Raise model\.max_tokens"):
        run(world, uneven.folder, tmp_path, LIMIT, "steps=5")
    run(world, uneven.folder, tmp_path, "model.max_tokens=1000", "steps=1")


def test_lost_demonstrations_are_counted_or_refused(world, data, tmp_path, capfd):
    given = "model.max_images=1", "steps=1", "batch_size=32"
    run(world, data, tmp_path / "a", *given)
    shortened = re.search(r"(\d+) of .* lose demonstrations", capfd.readouterr().err)[1]
    assert int(shortened) > 0
    with pytest.raises(UserError, match=f"^{shortened} of .* too long"):
        run(world, data, tmp_path / "b", *given, "keep_demonstrations=true")


def test_a_long_answer_is_trained_whole_or_refused(world, tmp_path):
    rows = [row | {"answer": "x" * 200} for row in question_rows(2)]
    data = built(save_table(tmp_path / "t.csv", rows), tmp_path / "set", "shots=0").folder
    out = run(world, data, tmp_path / "a", "steps=1", "batch_size=2")
    assert log_of(out, "target_tokens") == [2 * 201]  # It reads bytes, and each has its end token.
    with pytest.raises(UserError, match=r"takes 201 tokens, and model\.max_target_tokens is 128"):
        run(world, data, tmp_path / "b", "model.max_target_tokens=128")
    context = "model=tiny-decoder", "model.assemble.language_config={max_position_embeddings: 128}"
    with pytest.raises(UserError, match="2 of 2 training episodes are too long"):
        run(world, data, tmp_path / "c", *context)


def test_answers_that_the_tokenizer_cannot_spell_are_refused(world, tmp_path):
    rows = question_rows(4)
    rows[2]["answer"] = "猫"
    data = built(save_table(tmp_path / "t.csv", rows), tmp_path / "set", "shots=0").folder
    with pytest.raises(UserError, match=r"(?s)1 of 4 .* cannot spell.*'r2'.*猫.*unspellable=skip"):
        run(world, data, tmp_path / "a", "model=small")
    out = run(world, data, tmp_path / "a", "model=small", "unspellable=skip", "steps=1")
    assert len(log_of(out, "loss")) == 1


def test_a_restart_does_not_measure_again(world, uneven, tmp_path, monkeypatch):
    made, make = [], Fitting._measure
    monkeypatch.setattr(Fitting, "_measure", lambda f, some: made.extend(some) or make(f, some))
    for name in "ab":
        made.clear()
        run(
            world,
            uneven.folder,
            tmp_path / name,
            "steps=1",
            "batch_size=20",
            "model.max_tokens=999",
        )
    assert len(made) == 4  # One of each shard.


def test_skipping_changes_only_the_skipped_places(uneven):
    plain, skipping = (BatchPlan(uneven, 4, 3, seed=0, slots=2) for _ in range(2))
    before = [place for step in range(3) for place in plain.batch(step)]
    assert {(s, p) for s, some in plain.episodes().items() for p in some} == set(before)
    skipping.skip(skipped := set(before[:7]))
    after = [place for step in range(3) for place in skipping.batch(step)]
    assert after[7:] == before[7:] and set(after) == set(before) - skipped


def test_the_seed_decides_how_adapters_and_assembled_parts_start(world, data, tmp_path):
    def start(name, *more):
        lora = "model.lora.rank=2", "trainable=lora", "steps=1", "optimizer.lr=1e-9"
        weights = weights_of(run(world, data, tmp_path / name, *lora, *more))
        return weights["query_tokens"], next(w for n, w in sorted(weights.items()) if "lora_A" in n)

    first, second = start("a"), start("b", "seed=1")
    pinned = start("c", "seed=1", "model.assemble.seed=0")
    assert not any(torch.allclose(a, b, atol=1e-3) for a, b in zip(first, second, strict=True))
    torch.testing.assert_close(pinned, (first[0], second[1]))
    assert read_info(find_checkpoint(tmp_path / "b")).model.assemble.seed == 1
