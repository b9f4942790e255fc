"""Scoring again, suites' lines and earlier runs: the right figure, or advice that works."""

import json
import shutil
from pathlib import Path

import pytest

import mmicl
from fakes import Fake
from helpers import question_rows, save_lines, save_table, save_text
from mmicl.io.errors import UserError
from mmicl.io.images.bank import ImageBank
from mmicl.models.checkpoint import read_training_images
from mmicl.predictors.loading import training_images_of
from mmicl_eval.metrics import statistics
from mmicl_eval.reports import plots

FIRST = Path(__file__).parents[1] / "stored" / "v1-commands"
ROWS = question_rows(21)
ALWAYS_A0 = Fake(lambda *_: "a0")


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path):
    monkeypatch.setattr(statistics, "RESAMPLES", 20)
    monkeypatch.setattr(plots, "evaluation_figures", lambda _: {})
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def table(tmp_path):
    return save_table(tmp_path / "t.csv", ROWS)


@pytest.fixture
def earlier(tmp_path):
    """A first release's run on six rows of `in/t.csv`, moved together with its data."""
    for name in ("run", "data", "in"):
        shutil.copytree(FIRST / name, tmp_path / "moved" / name)
    return tmp_path / "moved"


def accuracy(*given, **settings):
    return mmicl.score("table", *given, **settings).to_dict()["metrics"]["accuracy"]


@pytest.mark.parametrize("given", [str, mmicl.load])
def test_a_run_without_a_list_is_not_asked_about_its_data_sets_images(earlier, given):
    questions = earlier / "in" / "t.csv"
    result = mmicl.evaluate("table", given(earlier / "run"), questions, "out")
    (trial,) = result.to_dict()["trials"]
    rows = len(questions.read_text().splitlines()) - 1
    assert (trial["left_out_as_trained"], trial["n"]) == (6, rows - 6)


@pytest.mark.parametrize("form", ["full", "small"])
def test_the_export_of_such_a_run_lists_them(earlier, form):
    mmicl.export(earlier / "run", "export", form=form)
    listed, bank = read_training_images(Path("export")), ImageBank()
    assert sum(listed.holds(bank, bank.add(p)) for p in (earlier / "in").glob("*.png")) == 6


def test_another_data_set_in_its_place_is_not_taken_for_it(earlier, capsys):
    shutil.rmtree(earlier / "data")
    shutil.copytree(FIRST / "classes", earlier / "data")
    assert not training_images_of(str(earlier / "run"))
    assert "its data set is gone" in capsys.readouterr().err


def test_answers_without_a_runs_training_images_are_scored_again(earlier):
    questions, run = earlier / "in" / "t.csv", str(earlier / "run")
    result = mmicl.evaluate("table", ALWAYS_A0, questions, "out", unseen_by=run)
    answers = "out/submission/0-shot/answers.jsonl"
    with pytest.raises(UserError, match="unseen_by=RUN"):
        accuracy(answers, questions)
    assert accuracy(answers, questions, unseen_by=run) == result.to_dict()["metrics"]["accuracy"]
    with pytest.raises(UserError, match="unseen_by has no effect"):
        accuracy(answers, questions, unseen_by=str(earlier / "in"))


def test_corrected_data_is_not_passed_over(table, tmp_path):
    mmicl.evaluate("table", ALWAYS_A0, table, "out")
    assert accuracy("out", table) == pytest.approx(100 / 3)
    corrected = save_table(tmp_path / "new.csv", [row | {"answer": "a0"} for row in ROWS])
    with pytest.raises(UserError, match=r"'r1' is .*submission"):
        accuracy("out", corrected)
    assert accuracy("out/submission/0-shot/answers.jsonl", corrected) == 100


def test_the_true_answers_are_not_scored_as_replies(table):
    with pytest.raises(UserError, match="--data too"):
        accuracy(table, table)


def test_places_as_floats_and_from_one_without_the_last(tmp_path):
    questions = save_table(tmp_path / "t.csv", [r | {"options": "a0|a1|a2|b"} for r in ROWS])

    def places(first):
        lines = [{"id": f"r{n}", "prediction": n % 3 + first} for n in range(len(ROWS))]
        return save_lines(tmp_path / "p.jsonl", lines)

    assert accuracy(places(0.0), questions) == 100
    with pytest.raises(UserError, match="--numbered-from"):
        accuracy(places(1), questions)
    assert accuracy(places(1), questions, numbered_from=1) == 100


def test_demonstrations_that_copy_the_queries_get_advice_that_works(table):
    copy = str(shutil.copy(table, table.with_name("copy.csv")))
    with pytest.raises(UserError, match=f"set demonstrations={table}"):
        mmicl.evaluate("table", ALWAYS_A0, table, "out", shots=2, demonstrations=copy)
    result = mmicl.evaluate("table", ALWAYS_A0, table, "out", shots=2, demonstrations=str(table))
    assert result.to_dict()["trials"][0]["n"] == len(ROWS)


def test_no_figure_rests_on_demonstrations_that_did_not_fit(table, monkeypatch):
    monkeypatch.setattr(plots, "audit_figures", lambda _: {})
    none, one, two = (Fake(lambda *_: "a0", most_images=count) for count in (1, 2, 3))
    with pytest.raises(UserError, match="with even 1 of their demonstrations"):
        mmicl.evaluate("table", none, table, "out", shots=4)
    with pytest.raises(UserError, match="with even 2 of their demonstrations"):
        mmicl.audit("demos", "table", one, table, "out", shots=4)
    results = mmicl.audit("demos", "table", two, table, "out", shots=4).to_dict()
    assert results["truncated"] == results["n"] == len(ROWS) - 4


@pytest.mark.parametrize("named", [{"metric": "acuracy"}, {"shots": 4}, {"category": "total"}])
def test_a_suites_line_that_names_nothing_is_refused_at_once(table, named):
    runs = {"own": {"benchmark": "table", "data": table.name}}
    tables = {"Ours": {"lines": {"Receipts": {"run": "own"} | named}}}
    suite = save_text(table.with_name("suite.yaml"), json.dumps({"runs": runs, "tables": tables}))
    with pytest.raises(UserError, match=f"'Receipts' has {next(iter(named))}"):
        mmicl.evaluate(suite, ALWAYS_A0, table.parent, "out")
    assert not Path("out").exists()
