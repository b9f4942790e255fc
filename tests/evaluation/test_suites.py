import re
from pathlib import Path

import numpy as np
import pytest

from fakes import Fake
from helpers import class_folders, question_rows, save_table, save_text
from mmicl.io.config import load_config, validate
from mmicl.io.errors import UserError
from mmicl_eval.compare.comparing import compare
from mmicl_eval.running.suites import Suite, run_suite, suite_text

RUNS = {name: {"benchmark": "table", "data": f"{name}.csv"} for name in "ab"}


def test_the_last_rank_to_finish_writes_a_suites_tables(tmp_path):
    for name, size in (("a", 6), ("b", 8)):
        save_table(tmp_path / f"{name}.csv", question_rows(size))
    suite = Suite(runs=RUNS, tables={"T": {"lines": {name: {"run": name} for name in RUNS}}})
    out, others = tmp_path / "out", []

    def rank(number, rule):
        return run_suite(suite, tmp_path, {"ranks": 2, "rank": number}, lambda: Fake(rule), out)

    def while_the_other_runs(*_):
        if not others:
            others.append(rank(1, lambda *_: "a0"))
            assert not (out / "results.json").exists()
        return "a0"

    results = rank(0, while_the_other_runs)
    assert others == [None] and all(line["ours"] for line in results["tables"]["T"]["lines"])


def test_a_line_must_name_a_run():
    with pytest.raises(UserError, match="names the run 'c'"):
        validate(Suite, {"runs": RUNS, "tables": {"T": {"lines": {"C": {"run": "c"}}}}})


def test_two_runs_cannot_share_a_folder():
    with pytest.raises(UserError, match="would share a folder"):
        validate(Suite, {"runs": {"a/test": {}, "b/test": {}}})


def test_a_suite_without_tables_gives_each_runs_first_metric(tmp_path):
    save_table(tmp_path / "a.csv", question_rows(6))
    results = run_suite(
        Suite(runs=RUNS), tmp_path, {}, lambda: Fake(lambda *_: "a0"), tmp_path / "o"
    )
    assert suite_text(results).splitlines()[1].split()[:2] == ["a", "33.33"]


def test_the_manuals_suite_runs(tmp_path):
    class Seeing(Fake):
        def image_features(self, hashes, images):
            return np.array([np.asarray(images(h), float).ravel()[::50] for h in hashes])

    page = (Path(__file__).parents[2] / "docs/evaluating.md").read_text()
    path = save_text(tmp_path / "ours.yaml", re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)[0])
    rows = [row | {"category": ["total", "date"][n % 2]} for n, row in enumerate(question_rows(12))]
    save_table(tmp_path / "receipts.csv", rows)
    class_folders(tmp_path / "parts", 3, 3)
    suite, changes = load_config(Suite, str(path), "suites"), {"runs": {"parts": {"limit": 9}}}
    run_suite(suite, tmp_path, changes, lambda: Seeing(lambda *_: "a0"), out := tmp_path / "out")
    cells = {row.line: row.cells[1] for row in compare([out, out]).rows}
    assert [cell.difference for cell in cells.values()] == [0, 0, 0, 0, None]
    assert cells["Totals"].value == pytest.approx(100 / 3)
