"""An evaluation or audit that is run again writes damaged files from its saved answers."""

import pytest

from damage import alter, cut, remove
from fakes import Fake, configured, guess
from helpers import digests, question_rows, save_table
from mmicl.io.errors import UserError
from mmicl_eval.audits.runner import run_audit
from mmicl_eval.metrics import statistics
from mmicl_eval.running.runner import evaluate
from mmicl_eval.running.suites import Suite, run_suite

RECEIPT = ".mmicl-files.json"


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr(statistics, "RESAMPLES", 20)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    rows = [row | {"options": "a0|a1|a2"} for row in question_rows(12)]
    return save_table(tmp_path_factory.mktemp("table") / "t.csv", rows)


def run(kind, table, out):
    """Returns how many models were loaded, and how many prompts they were asked."""
    loaded, benchmark = [], configured("table", table)

    def load():
        loaded.append(Fake(guess))
        return loaded[-1]

    if kind == "audit":
        run_audit("shuffle", "table", benchmark, {"m": load}, out, weights=["w"])
    elif kind == "suite":
        suite = Suite(runs={"t": {"benchmark": "table", "data": table.name}})
        run_suite(suite, table.parent, {}, load, out, "w")
    else:
        evaluate("table", benchmark, load, out, "w")
    return len(loaded), sum(len(model.asked) for model in loaded)


@pytest.mark.parametrize(
    ("kind", "pattern", "damage"),
    [
        ("eval", "predictions/*", cut),
        ("eval", "submission/*/*", cut),
        ("eval", "report.html", remove),
        ("eval", "results.json", cut),
        ("eval", RECEIPT, cut),
        ("suite", "t/predictions/*", remove),
        ("audit", "plots/*.png", cut),
    ],
)
def test_a_damaged_output_is_named_and_written_again(
    table, tmp_path, capsys, kind, pattern, damage
):
    run(kind, table, tmp_path)
    assert run(kind, table, tmp_path) == (0, 0)
    path = min(tmp_path.glob(pattern))
    whole = path.read_bytes()
    damage(path)
    assert run(kind, table, tmp_path) == (1, 0)
    assert path.read_bytes() == whole and str(path) in capsys.readouterr().err
    assert run(kind, table, tmp_path) == (0, 0)


def test_an_altered_output_is_left_as_it_is(table, tmp_path):
    run("eval", table, tmp_path)
    path = min(tmp_path.glob("submission/*/*"))
    whole = path.read_bytes()
    alter(path)
    altered = path.read_bytes()
    with pytest.raises(UserError, match="was edited or altered"):
        run("eval", table, tmp_path)
    assert path.read_bytes() == altered
    path.unlink()
    assert run("eval", table, tmp_path) == (1, 0) and path.read_bytes() == whole


def test_a_folder_without_a_receipt_gets_one_from_its_saved_answers(table, tmp_path):
    run("eval", table, tmp_path)
    whole = digests(tmp_path)
    remove(tmp_path / RECEIPT)
    cut(tmp_path / "predictions/0-shot.jsonl")
    assert run("eval", table, tmp_path) == (1, 0)
    assert digests(tmp_path) == whole
