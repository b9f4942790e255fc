"""The shape of the code, where import-linter cannot see it."""

import sys
import traceback
from graphlib import TopologicalSorter
from itertools import groupby
from pathlib import Path

import grimp
import pytest

import mmicl
from fakes import Fake, guess
from helpers import question_rows, save_table


def test_no_circle_passes_through_a_packages_own_module():
    """import-linter compares siblings, and a package's `__init__.py` has none inside it."""
    graph = grimp.build_graph("mmicl", "mmicl_data", "mmicl_eval", cache_dir=None)
    graph.remove_import(importer="mmicl.predictors.base", imported="mmicl.classifier.recent")
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) > 300


@pytest.mark.parametrize(
    ("benchmark", "readers"),
    [("table", "mmicl.layouts.tables"), ("fewshot", "mmicl.layouts.folders")],
)
def test_data_reaches_its_reader_without_returning_to_a_folder(
    benchmark, readers, classes, tmp_path
):
    rows = [row | {"options": "a0|a1|a2"} for row in question_rows(9)]
    data = save_table(tmp_path / "t.csv", rows) if benchmark == "table" else classes
    routes = set()

    def watch(frame, event, _):
        """Note the folders on the way to each function that is handed the path."""
        if event == "call" and any(
            isinstance(v, Path) and v == data for v in frame.f_locals.values()
        ):
            folders = [
                each.f_globals.get("__package__") or "" for each, _ in traceback.walk_stack(frame)
            ]
            ours = [folder for folder in reversed(folders) if folder.startswith("mmicl")]
            routes.add(tuple(folder for folder, _ in groupby(ours)))

    def answer(prompt, candidates):
        sys.setprofile(None)  # The data has been read.
        return guess(prompt, candidates)

    evaluate, settings = mmicl.evaluate, {"ways": 2} if benchmark == "fewshot" else {}
    sys.setprofile(watch)
    try:
        evaluate(benchmark, Fake(answer), data, tmp_path / "out", limit=2, **settings)
    finally:
        sys.setprofile(None)
    way = ("mmicl.api", "mmicl_eval.running", "mmicl_eval.benchmarks", "mmicl.layouts", readers)
    assert way in routes
    until_read = {
        route[: route.index(readers) + 1] if readers in route else route for route in routes
    }
    assert [route for route in until_read if len(set(route)) < len(route)] == []
