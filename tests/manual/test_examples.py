"""The settings page, the notebook, and the example of a package that extends ours."""

import json
import re

import nbclient
import nbformat

from helpers import built, save_image, save_text
from manual.pages import ROOT, blocks

SETTINGS = ROOT / "docs" / "settings.md"


def test_the_settings_page_is_current(cli):
    assert cli("settings").out == SETTINGS.read_text()


def test_every_setting_has_a_description():
    rows = re.findall(r"^\| `(.+?)` \| .* \| (.*) \|$", SETTINGS.read_text(), re.MULTILINE)
    choices_or_owners = r"^(`\w+`,? ?)+\.|\([\w, ]+\)$"
    assert len(rows) > 200
    assert [name for name, text in rows if not re.sub(choices_or_owners, "", text).strip()] == []


def test_the_notebook_runs(tmp_path):
    notebook = nbformat.read(ROOT / "docs" / "notebook.ipynb", 4)
    (parameters,) = (c for c in notebook.cells if "parameters" in c.metadata.get("tags", ()))
    parameters.source += "\nmodel, steps, limit = 'tiny', 2, 12"
    nbclient.execute(notebook, cwd=tmp_path)
    shown = [out.data for c in notebook.cells for out in c.get("outputs", ()) if "data" in out]
    pages = [data["text/html"] for data in shown if "text/html" in data]
    assert len(pages) == 7 and sum("<img" in page for page in pages) >= 4


def test_a_source_and_a_benchmark_from_another_package(cli, trained, tmp_path, monkeypatch):
    points, code = (block.text for block in blocks(ROOT / "docs" / "extending.md")[:2])
    save_text(tmp_path / "my_package.py", code)
    save_text(tmp_path / "mine-1.dist-info/METADATA", "Name: mine\nVersion: 1\n")
    save_text(
        tmp_path / "mine-1.dist-info/entry_points.txt", re.sub(r'project[\w.-]+|"', "", points)
    )
    monkeypatch.syspath_prepend(tmp_path)
    for name in "ab":
        data = save_text(tmp_path / "in" / f"{name}.txt", "3.10").parent
        save_image(data / f"{name}.png")
    assert built(data, tmp_path / "set", "kind=receipts").count("train") == 2
    words = "--model", trained, "--data", data, "--out", tmp_path / "out", "--json"
    assert json.loads(cli("eval", "receipts", *words).out)["trials"][0]["n"] == 2
