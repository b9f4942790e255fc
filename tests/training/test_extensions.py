"""A researcher's own loss and callbacks, and a benchmark during training."""

import json
import sys

import pytest

import mmicl
from helpers import question_rows, save_table
from jobs import assert_same_run, log_of, run
from mmicl.io.errors import UserError
from mmicl.io.hooks import HookError
from mmicl.models.checkpoint import list_checkpoints

CODE = """
from torch.nn.functional import cross_entropy

def doubled(targets):
    assert int(targets.rows.max()) == len(targets.episodes) - 1
    return 2 * cross_entropy(targets.logits, targets.labels, reduction="none")

def mean(targets):
    return cross_entropy(targets.logits, targets.labels)

class Total:
    sum = 0
    def __call__(self, step):
        self.sum += step.metrics["loss"]
        return {"total": self.sum, "saved": step.checkpoint is not None}

def fails(step):
    return {"share": 1 / (step.number - 3)}
"""


@pytest.fixture(autouse=True)
def own_code(tmp_path, monkeypatch):
    (tmp_path / "own_code.py").write_text(CODE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("own_code", None)


def test_an_own_loss_is_what_trains(world, data, trained, tmp_path):
    out = run(world, data, tmp_path / "a", "loss=own_code:doubled")
    for key in ("loss", "grad_norm"):
        assert log_of(out, key)[0] == pytest.approx(2 * log_of(trained, key)[0])
    assert_same_run(
        run(world, data, tmp_path / "b", "loss=own_code:doubled", "micro_batch_size=1"), out
    )
    with pytest.raises(HookError, match=r"(?s)loss=own_code:mean.*one loss for each token"):
        run(world, data, tmp_path / "c", "loss=own_code:mean")


def test_a_callbacks_figures_are_logged_beside_the_loss(world, data, trained, tmp_path):
    out = run(world, data, tmp_path / "a", "callbacks=own_code:Total", "save_every=3")
    assert_same_run(out, trained)
    assert log_of(out, "total")[-1] == pytest.approx(sum(log_of(trained, "loss")))
    assert log_of(out, "saved") == [0, 0, 1, 1]


def test_a_hooks_error_is_named_with_its_traceback(world, data, trained, tmp_path):
    trace = r'(?s)callbacks=own_code:fails .*own_code\.py", line \d+, in fails.*ZeroDivisionError'
    with pytest.raises(HookError, match=trace):
        run(world, data, tmp_path / "a", "callbacks=own_code:fails", "save_every=1")
    assert_same_run(run(world, data, tmp_path / "a"), trained)


@pytest.mark.parametrize(
    ("name", "message"),
    [("absent:f", "no module 'absent'"), ("own_code:f", "has no 'f'"), ("own_code", "module:name")],
)
def test_a_hook_that_is_not_there_is_refused(world, data, tmp_path, name, message):
    with pytest.raises(UserError, match=message):
        run(world, data, tmp_path / "a", f"loss={name}")


def test_a_benchmark_is_run_every_few_steps(world, data, trained, tmp_path):
    rows = [row | {"image": "", "options": "a0|a1|a2"} for row in question_rows(9)]
    table = save_table(tmp_path / "held" / "t.csv", rows)
    words = "benchmark.name=table", f"benchmark.data={table}", "benchmark.every=3"
    with pytest.raises(UserError, match="limt"):
        run(world, data, tmp_path / "a", *words, "benchmark.settings.limt=3")
    out = run(world, data, tmp_path / "a", *words, "keep_checkpoints=2")
    assert_same_run(out, trained)
    third, last = (
        mmicl.evaluate("table", checkpoint, table, tmp_path / checkpoint.name)
        for checkpoint in list_checkpoints(out)
    )
    expected = [None, None, third.metrics["accuracy"], last.metrics["accuracy"]]
    assert log_of(out, "table/accuracy") == expected
    stored = out / "benchmarks/table-step-00000004/results.json"
    assert json.loads(stored.read_text())["metrics"] == last.metrics
