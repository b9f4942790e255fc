"""The user's own demonstration selector, in building and in evaluation."""

import json
import re
import sys
from pathlib import Path

import pytest

from helpers import built, episodes_by_id, question_rows, save_table, save_text
from mmicl.io.errors import UserError
from mmicl.io.hooks import HookError

MANUAL = Path(__file__).parents[2] / "docs" / "extending.md"
CODE = """
def in_order(pool, images):
    assert images(pool[0].images[0].hash).size == (48, 32)
    def rank(query, shots, rng):
        assert bool(query.answers) == (query.id in {sample.id for sample in pool})
        return sorted(range(len(pool)), key=lambda position: pool[position].question)
    return rank

def failing(pool, images):
    return lambda query, shots, rng: [1 / 0]

def outside(pool, images):
    return lambda query, shots, rng: [-1]
"""


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    save_text(tmp_path / "mine.py", CODE)
    rows = question_rows(7)
    rows[1]["image"], rows[6]["split"] = "0.png", "test"
    yield save_table(tmp_path / "t.csv", rows)
    sys.modules.pop("mine", None)


def shown(episode):
    return [sample.id for sample in episode.demonstrations]


def test_its_best_come_last_and_the_guard_still_holds(table):
    dataset = built(table, "out", "shots=2", "selection=mine:in_order")
    assert shown(episodes_by_id(dataset)["r0"]) == ["r3", "r2"]
    assert shown(episodes_by_id(dataset, "test")["r6"]) == ["r1", "r0"]
    save_text(Path("mine.py"), CODE + "# An edit.")
    with pytest.raises(UserError, match="selectors' code was"):
        built(table, "out", "shots=2", "selection=mine:in_order")


def test_evaluation_takes_the_same_selector(cli, table):
    words = "eval", "table", "--model", "tiny", "--data", table, "--shots", "2", "--out", "eval"
    cli(*words, "selection=mine:in_order")
    prediction = json.loads(Path("eval/predictions/2-shot.jsonl").read_text())
    assert re.findall(r"Q\d", json.dumps(prediction["prompt"])) == ["Q1", "Q0", "Q6"]


@pytest.mark.parametrize(
    ("name", "trace"), [("failing", r"mine\.py.*ZeroDivisionError"), ("outside", "position -1")]
)
def test_its_error_is_named_before_anything_is_written(table, name, trace):
    with pytest.raises(HookError, match=f"(?s)selection=mine:{name} raised an error.*{trace}"):
        built(table, "out", f"selection=mine:{name}")
    assert not Path("out").exists()


def test_the_manuals_selector_runs(table):
    blocks = re.findall("```python\n(.*?)```", MANUAL.read_text(), re.S)
    (code,) = (block for block in blocks if "SharedWords" in block)
    save_text(Path("mine.py"), code)
    episodes = episodes_by_id(built(table, "out", "shots=2", "selection=mine:SharedWords"))
    assert {len(episode.demonstrations) for episode in episodes.values()} == {2}
