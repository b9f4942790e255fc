"""Each released command, run again into the folder that the first release left, reuses it."""

import json
import re
import shlex
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import pytest

import mmicl
from helpers import digests, image
from jobs import assert_same_run
from mmicl.episodes.records import Template
from mmicl.outputs.identity import spell
from mmicl.outputs.results import read_results
from mmicl.predictors.backbone import BackbonePredictor
from mmicl.training.job import prepare_job
from mmicl.training.loop import train

STORED = Path(__file__).parents[1] / "stored"
FIRST = STORED / "v1-commands"
COMMANDS = (FIRST / "commands.txt").read_text().splitlines()
FLAT = {"chat-eval", "suite", "shuffle", "pid"}
"""A stock chat model was asked in the mic format then."""
OUTDATED = {"eval", "demos", "chat-run-eval"}
"""Their demonstrations came from the queries, or their replies were cut without a mark."""
ASKED = [["What is", image(1)]], [["a0", "a1"]]


@pytest.fixture
def copied(tmp_path, monkeypatch):
    shutil.copytree(FIRST, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def costly(out):
    """Shards, images, weights, answers and hidden states, by content."""
    kinds = (".tar", ".safetensors", ".npz", ".jpg")
    files = [p for p in sorted(out.rglob("*")) if p.suffix in kinds or "answers" in p.parts[:-1]]
    return {path: path.is_dir() or path.read_bytes() for path in files}


BY_FOLDER = {re.findall(r"out[ =](\S+)", command)[0]: shlex.split(command) for command in COMMANDS}
BY_FOLDER["mic"] = shlex.split("export-data data --format mic --out mic")  # The upgrade step.


@pytest.mark.parametrize("name", [name for name in BY_FOLDER if name not in OUTDATED])
def test_a_rerun_reuses_the_folder(cli, copied, monkeypatch, name):
    for method in ("score_prompts", "reply", "represent"):
        monkeypatch.setattr(BackbonePredictor, method, lambda *_: pytest.fail("It asked again."))
    words, out = [*BY_FOLDER[name], *(["model.format=mic"] if name in FLAT else [])], Path(name)
    before, results = costly(out), out / "results.json"
    metrics = results.exists() and json.loads(results.read_text())["metrics"]
    outcome = cli(*words)
    assert costly(out) == before
    assert words[0] != "train" or "already trained" in outcome.err
    if metrics:  # The last digit of a sum depends on the number of threads.
        assert read_results(out)["metrics"] == pytest.approx(metrics, rel=1e-12)


@pytest.mark.parametrize("name", ["eval", "demos"])
def test_a_folder_of_other_questions_is_left_as_it_is_and_still_opens(cli, copied, name):
    before = digests(Path(name))
    cli(*BY_FOLDER[name], status=2)
    assert digests(Path(name)) == before and read_results(Path(name))["metrics"]


def test_a_new_folder_is_asked_in_the_models_own_format(cli, copied):
    words = "eval", "table", "--model", "llava", "--data", "in/t.csv", "--limit", 3
    cli(*words, "--out", "new")
    assert "image 0 is" not in Path("new/predictions/0-shot.jsonl").read_text()
    before = digests(Path("new/answers"))
    cli(*words, "--out", "new")
    assert digests(Path("new/answers")) == before


@pytest.mark.parametrize("name", ["chat-run", "chat-export"])
def test_a_first_release_chat_model_keeps_its_format(copied, name):
    expected = json.loads(Path("scores.json").read_text())
    assert mmicl.load(name).score(*ASKED)[0] == pytest.approx(expected, rel=1e-4)


def test_a_first_release_chat_run_carries_on_in_its_format(copied, world):
    command = next(line for line in COMMANDS if line.endswith("out=chat-run"))
    train(prepare_job("lora", [*shlex.split(command)[3:-1], "out=chat-unfinished"]), world)
    assert_same_run(Path("chat-unfinished"), Path("chat-run"))


@pytest.mark.parametrize("name", ["run", "export"])
def test_a_version_2_model_gives_its_scores(name):
    expected = json.loads((STORED / "v2" / "scores.json").read_text())
    base = {"pretrained": str(FIRST / "llava")} if name == "run" else {}
    model = mmicl.load(STORED / "v2" / name, **base)
    assert model.score(*ASKED)[0] == pytest.approx(expected, rel=1e-4)
    assert model.format.turns and model.format.system == "Be brief."


def test_a_new_field_at_its_default_changes_no_identity():
    released = "Template(text='a', after_image='.', after_answer='')"
    assert spell((Template("a"),)) == f"({released},)"
    grown = {"__annotations__": {"more": list}, "more": field(default_factory=list)}
    later = dataclass(frozen=True)(type("Template", (Template,), grown))
    assert spell(later("a")) == released
    assert spell(later("a", more=[1])) == released[:-1] + ", more=[1])"
