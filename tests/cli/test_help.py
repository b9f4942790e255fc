"""`mmicl --help` and `mmicl settings`."""

import re

import pytest

from mmicl.layouts import BUILT_IN as LAYOUTS
from mmicl_eval.benchmarks import BUILT_IN as BENCHMARKS


def test_help_lists_each_command_under_its_job_in_one_whole_line(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    _, *sections = re.split(r"\n\n(?=\w[\w ]*:\n)", cli("--help").out.split("Options:")[1])
    listed = {title: lines for title, *lines in map(str.splitlines, sections)}
    assert " ".join(listed) == "Build data: Train: Evaluate: Audit: Release: Answer: This machine:"
    assert [line.split()[0] for line in listed["Evaluate:"]] == ["eval", "score", "compare"]
    lines = [line for job in listed.values() for line in job]
    assert len(lines) == 24
    assert [line for line in lines if not re.fullmatch(r"  [a-z-]+  +[A-Z].*[^.]\.", line)] == []


@pytest.fixture
def tables(cli):
    """The key, default and meaning of each row, by heading."""
    sections = (text.partition("\n") for text in cli("settings").out.split("\n## ")[1:])
    row = re.compile(r"^\| `(.+?)` \| (.*?) \| (.*) \|$", re.MULTILINE)
    return {title: row.findall(text) for title, _, text in sections}


def rows_of(name, rows):
    return [row for row in rows if name in row[2].rpartition("(")[2].rstrip(")").split(", ")]


def keys(rows):
    return {key.partition(".")[0] for key, _, _ in rows}


def test_the_page_gives_each_benchmark_just_the_settings_that_it_takes(tables):
    (heading,) = (title for title in tables if title.startswith("Benchmarks other than"))
    for name, benchmark in BENCHMARKS.items():
        rows = tables["mmicl eval, score and audit"] + rows_of(name, tables["Some benchmarks"])
        if name not in re.findall(r"\w+", heading):
            rows += tables[heading]
        assert keys(rows) == set(benchmark.model_fields), name


def test_the_page_has_every_setting_of_each_layout(tables):
    for name, layout in LAYOUTS.items():
        rows = tables["Each source"] + rows_of(name, tables["Some layouts"])
        assert keys(rows) >= set(layout.model_fields), name


def test_a_changed_default_loses_the_words_about_the_old_one(tables):
    (row,) = (row for row in rows_of("true_micl", tables["Some benchmarks"]) if row[0] == "shots")
    assert row[1] == "`[4]`" and "Demonstrations" in row[2] and "Default" not in row[2]
