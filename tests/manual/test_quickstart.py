"""The whole flow with the tiny model: installed outside the checkout, with the real launcher."""

import json
import os
import subprocess
import sys

import pytest

import mmicl
from helpers import class_folders, digests, image, save_text
from manual.pages import PAGES, ROOT, commands_of

SOURCES = {
    "mmicl": "mmicl",
    "configs": "mmicl/configs",
    "data_construction/mmicl_data": "mmicl_data",
    "evaluation/mmicl_eval": "mmicl_eval",
}
READING_ORDER = ["recipes", "data", "training", "evaluating", "auditing", "releasing"]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A folder into which pip has installed the wheel that it builds from the checkout."""
    target = tmp_path_factory.mktemp("installed")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    subprocess.run([*pip, "--target", target, ROOT], check=True)
    return target


def run_installed(installed, words, folder):
    changes = {
        "PYTHONPATH": os.pathsep.join([str(installed), os.environ["PYTHONPATH"]]),
        "CXX": "/bin/false",  # Nothing may need a compiler.
    }
    ended = subprocess.run(
        words, cwd=folder, env=os.environ | changes, capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


@pytest.fixture(scope="module")
def finished(installed, tmp_path_factory):
    home = tmp_path_factory.mktemp("smoke")
    run_installed(installed, [installed / "bin/mmicl", "run", "smoke", "--out", "runs/smoke"], home)
    return home / "runs" / "smoke"


def test_the_wheel_holds_every_file_and_is_what_runs(installed, tmp_path):
    for source, place in SOURCES.items():
        names = [name for name in digests(ROOT / source) if "__pycache__" not in name]
        assert names and [name for name in names if not (installed / place / name).exists()] == []
    code = "import mmicl, mmicl_data, mmicl_eval; from mmicl.io.config import PRESETS; "
    code += "print(PRESETS, *mmicl.__path__, *mmicl_data.__path__, *mmicl_eval.__path__, sep='\\n')"
    used = run_installed(installed, [sys.executable, "-c", code], tmp_path).splitlines()
    assert set(used) == {str(installed / place) for place in SOURCES.values()}


def test_the_summary_and_report(finished):
    summary = json.loads((finished / "summary.json").read_text())
    assert (summary["n"], summary["chance"]) == (60, 0.2)
    for key in ("", "_stage1", "_shuffled_labels", "_shuffled_images"):
        low, high = summary["intervals"][f"accuracy{key}"]
        assert 0 <= low <= summary[f"accuracy{key}"] <= high < 0.6
    assert set(summary["verdicts"]) == {"shuffle", "demos", "pid"}
    page = (finished / "report.html").read_text()
    assert "No evidence that the model learns" in page
    assert "None of them is among the model" in page and "data:image/jpeg" in page


def test_the_output_folder_is_a_model(finished):
    examples = [(image(1), 7), (image(2), "b")]
    assert set(mmicl.load(finished).classify([image(3), image(4)], examples)) <= {7, "b"}


def test_a_changed_audit_is_refused_and_not_reported_from_the_old(cli, finished):
    assert "limit was 60" in cli("run", "smoke", "--out", finished, "audits.limit=50", status=2).err


def test_a_recipes_model_serves_both_stages(cli):
    lines = cli("run", "smoke", "model=tiny-decoder", "--dry-run").out.splitlines()
    assert (
        sum(line.startswith("mmicl train") and "model=tiny-decoder" in line for line in lines) == 2
    )


def test_best_is_looked_for_in_a_recipes_last_stage(finished):
    with pytest.raises(mmicl.UserError, match="no validated checkpoint"):
        mmicl.load(finished / "best")


def test_finished_steps_are_skipped_and_changed_ones_refused(cli, finished):
    before = digests(finished / "stage1")
    words = ["train", "--config", "tiny-stage1", f"data={finished / 'captions'}"]
    words += [f"out={finished / 'stage1'}"]
    assert "already trained" in cli(*words).err
    assert "seed was the default, is now 1" in cli(*words, "seed=1", status=2).err
    assert digests(finished / "stage1") == before


@pytest.mark.parametrize(
    ("classes", "pictures", "words", "message"),
    [
        (0, 0, [], "does not exist"),
        (3, 2, [], "At least 4 are needed"),
        (5, 1, [], "has 1 image"),
        (5, 3, ["stage2.optimiser.lr=1"], "Did you mean 'optimizer'"),
        (5, 3, ["evaluate.limt=1"], "Did you mean 'limit'"),
        (5, 3, ["scenes.classes=20"], "no scenes are generated"),
        (5, 3, ["episodes.shots=3"], "Set episodes.shots=2"),
        (5, 3, ["evaluate.ways=4"], "set evaluate.ways=2"),
        (5, 3, ["stage2.init=other"], "Leave out init="),
        (5, 3, ["evaluate.class_split.seed=1"], "folders.class_split"),
        (5, 3, ["model.assemble.language=/no/such/model"], "cannot be downloaded"),
    ],
)
def test_mistakes_stop_the_run_before_any_work(cli, tmp_path, classes, pictures, words, message):
    data = class_folders(tmp_path / "data", classes, pictures)
    assert (
        message
        in cli("run", "smoke", "--data", data, "--out", tmp_path / "o", *words, status=2).err
    )
    assert not (tmp_path / "o").exists()


def test_an_unreadable_image_is_named(cli, tmp_path):
    data = class_folders(tmp_path / "data", 5, 3)
    save_text(data / "kind_4" / "1.png", "junk")
    assert (
        "kind_4/1.png" in cli("run", "smoke", "--data", data, "--out", tmp_path / "o", status=2).err
    )


def test_a_folder_of_other_work_is_never_overwritten(cli, tmp_path):
    save_text(tmp_path / "report.html", "mine")
    assert "other work" in cli("run", "smoke", "--out", tmp_path, status=2).err
    assert list(digests(tmp_path)) == ["report.html"]


def test_help_and_build_import_no_torch(classes, tmp_path):
    for words in (["--help"], ["build", classes, "--out", tmp_path]):
        line = [sys.executable, "-X", "importtime", "-m", "mmicl.cli", *words]
        log = subprocess.run(line, capture_output=True, text=True, check=True).stderr
        assert " typer\n" in log and " torch\n" not in log


def test_the_manuals_bash_blocks_run_as_written(cli, finished, monkeypatch):
    monkeypatch.chdir(finished.parents[1])
    first = [ROOT / "docs" / f"{name}.md" for name in READING_ORDER]
    pages = [*first, *(page for page in PAGES if page not in first)]
    commands = [command for page in pages for command in commands_of(page, "bash")]
    assert len(commands) > 15
    for program, *words in commands:
        assert program == "mmicl"
        cli(*words)
