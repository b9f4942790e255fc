"""`mmicl compare`: which questions are paired, and the tables that it writes."""

import csv
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from fakes import Fake, configured, evaluated
from helpers import question_rows, save_table
from mmicl.episodes.formats import Format, family_wording
from mmicl.io.errors import UserError
from mmicl_eval.audits.runner import run_audit
from mmicl_eval.compare.arms import compare_arms
from mmicl_eval.compare.pairing import pair
from mmicl_eval.metrics import statistics
from mmicl_eval.metrics.questions import Prediction, prediction_lines
from mmicl_eval.running.suites import Suite, run_suite

ASKED = Prediction(
    "q", ["blue"], candidates=["red", "blue"], question="Which?", images=["x"], query_images=1
)
LISTED = "Which?\nA. red\nB. blue"


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr(statistics, "RESAMPLES", 50)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    rows = [row | {"options": "a0|a1|a2"} for row in question_rows(30)]
    rows = [row | {"category": "all" if n < 12 else "other"} for n, row in enumerate(rows)]
    return save_table(tmp_path_factory.mktemp("compared") / "t.csv", rows)


def knowing(count):
    """A model that is right on the first `count` questions, and wrong on the rest."""

    def rule(prompt, candidates):
        number = int(re.findall(r"Q(\d+)", prompt.text)[-1])
        return candidates[(number if number < count else number + 1) % 3]

    return Fake(rule, f"knows {count}")


def paired(first, second, benchmark="table"):
    return pair(
        configured(benchmark, "").text_is_labels, [("one", [[first]]), ("other", [[second]])]
    )


@pytest.mark.parametrize(
    "change",
    [
        {"question": LISTED, "candidates": ["A", "B"], "truths": ["B"], "options": ["red", "blue"]},
        {"prompt": f"Question: {LISTED}", "worded": ["Answer: A", "Answer: B"]},
        {"candidates": ["Red.", "Blue.", "I don't know"], "truths": ["Blue."]},
        {"images": ["shown", "x"], "demonstrations": ["d"], "prompt": "Any other words"},
    ],
)
def test_a_question_in_other_wording_is_the_same(change):
    other = replace(ASKED, **change)
    assert paired(ASKED, other) == [[[ASKED]], [[other]]]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"question": "Which not?"}, "text"),
        ({"images": ["y"]}, "images"),
        ({"truths": ["red"]}, "answers"),
        ({"candidates": ["green", "blue"]}, "options"),
        (
            {"question": "Which?\nA. blue\nB. red", "candidates": ["A", "B"], "truths": ["B"]}
            | {"options": ["blue", "red"]},
            "answ",
        ),
    ],
)
def test_another_question_under_the_same_id_is_refused(change, cause):
    with pytest.raises(UserError, match=f"under the id 'q': one has the {cause}"):
        paired(ASKED, replace(ASKED, **change))


def test_names_of_images_and_made_up_labels_may_differ():
    none = replace(ASKED, candidates=["image 0", "image 1"], truths=["image 1"])
    assert paired(none, replace(none, candidates=["image 4", "image 5"], truths=["image 5"]))
    assert paired(ASKED, replace(ASKED, candidates=["dax", "wug"], truths=["dax"]), "fewshot")


def test_a_chat_model_in_its_own_wording_is_paired_with_any_other(cli, table, tmp_path):
    chat = Fake(lambda *_: "<think>A?</think> Answer: B. a1", "chat")
    chat.format = Format(turns=True, wording=family_wording("smolvlm"))
    shown = {"shots": 1, "demonstrations": str(table)}
    evaluated("table", table, chat, tmp_path / "chat", answer_by="generation", **shown)
    evaluated("table", table, knowing(30), tmp_path / "flat", letters=True)
    assert "Choices:\nA. a0" in chat.asked[0].text
    assert "33.33 → 100.00" in cli("compare", tmp_path / "chat", tmp_path / "flat").out


def test_any_number_of_evaluations_in_each_format(cli, table, tmp_path):
    folders = [tmp_path / name for name in ("base", "=50%_a|b", "letters")]
    for folder, count in zip(folders, (15, 15, 24), strict=True):
        evaluated("table", table, knowing(count), folder, letters=count == 24)
    rows = list(csv.DictReader(cli("compare", *folders, "--format", "csv").out.splitlines()))
    assert [(row["run"], row["value"], row["difference"]) for row in rows] == [
        ("base", "50.0", ""),
        ("'=50%_a|b", "50.0", "0.0"),
        ("letters", "80.0", "30.0"),
    ]
    assert float(rows[2]["p"]) == pytest.approx(0.0027, abs=1e-4)  # z = 9 / √9
    head, rule, row = cli("compare", *folders, "--format", "markdown").out.splitlines()
    assert r"=50%\_a\|b - base" in head and rule.count("|") == row.count("|") == 8
    latex = cli("compare", *folders, "--format", "latex").out
    assert latex.startswith(r"\begin{tabular}{lrrrrrr}") and r"=50\%\_a\textbar{}b $-$" in latex
    assert "+0.0 (+0.0 to +0.0)  +30.0 (" in cli("compare", *folders).out
    assert json.loads(cli("compare", *folders, "--json").out)["names"][2] == "letters"
    assert "two or more" in cli("compare", folders[0], status=2).err


def test_draws_count_whichever_run_has_them(cli, tmp_path):
    def saved(name, right, draws):
        predictions = [
            Prediction(str(n), ["a"], "a" if n % 10 < right else "b", draw=draws and f"d{n % 2}")
            for n in range(400)
        ]
        (path := tmp_path / f"{name}.jsonl").write_bytes(prediction_lines("table", predictions))
        return path

    alone, shared = (
        cli("compare", saved("a", 5, ""), saved("b", 6, draws), "--json") for draws in ("", "yes")
    )
    assert json.loads(alone.out)["p"] < 1e-6 and json.loads(shared.out)["p"] > 0.4
    assert json.loads(shared.out)["metrics"]["accuracy"]["interval"][0] < -50
    assert "only 2 draws" in shared.err


def test_suites_arms_and_audits_give_the_same_interval(cli, table, tmp_path):
    lines = {"Whole": {"run": "t"}, "Part": {"run": "t", "category": "all"}, "Gone": {"run": "u"}}
    runs = {"t": {"benchmark": "table", "data": "t.csv"}, "u": {"benchmark": "table"}}
    suite = Suite(runs=runs, tables={"All": {"lines": lines}})
    for name, count in (("a", 6), ("b", 21)):
        run_suite(suite, table.parent, {}, lambda n=count: knowing(n), tmp_path / name / "test")
    folders = tmp_path / "a/test", tmp_path / "b/test"
    comparison = json.loads(cli("compare", *folders, "--json").out)
    assert comparison["names"] == ["a/test", "b/test"]
    cells = {row["line"]: row["cells"][1] for row in comparison["rows"]}
    assert {name: cell["value"] for name, cell in cells.items()} == {"Whole": 70, "Part": 100}
    arms = {name: {"evaluations": [f"{name}/test"], "paper": None} for name in "ab"}
    for name, task in compare_arms(tmp_path, arms)["tasks"]["All (table)"].items():
        interval = task["arms"]["b"]["difference"]["interval"]
        assert cells[name]["difference_interval"] == pytest.approx(interval)
    assert "is a suite" in cli("compare", folders[0], folders[1] / "t", status=2).err

    benchmark, models = configured("table", table, shots=2), {"m": lambda: Fake(copying)}
    gains = run_audit("demos", "table", benchmark, models, tmp_path / "audit")["gains"]
    files = (tmp_path / f"audit/predictions/{name}.jsonl" for name in ("reordered", "standard"))
    row = json.loads(cli("compare", *files, "--json").out)["metrics"]["accuracy"]
    assert row["interval"] == pytest.approx(gains["standard - reordered"]["interval"])
    assert row["interval"][1] - row["interval"][0] >= 20


def copying(prompt, candidates):
    return (re.findall(r"Answer: (\w+)", prompt.text) or candidates)[-1]


def test_a_category_named_all_has_a_row_of_its_own(table, tmp_path):
    run_audit("shuffle", "table", configured("table", table), {"m": lambda: knowing(9)}, tmp_path)
    page = (tmp_path / "report.html").read_text()
    rows = re.findall(r'<tr><td>(all|other)</td><td class="number">(\d+)', page)
    assert rows == [("all", "30"), ("all", "12"), ("other", "18")]


def test_stored_suites_are_compared(cli):
    stored = Path(__file__).parents[1] / "stored/v1/recipe/arms"
    rows = json.loads(cli("compare", *sorted(stored.glob("*/eval")), "--json").out)["rows"]
    assert rows and all(row["metric"] and row["cells"][1]["difference_interval"] for row in rows)
