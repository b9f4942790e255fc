"""The public names, and a stored sample of each format. Add to these; never change them."""

import inspect
import json
import shutil
from pathlib import Path

import pytest

import mmicl
import mmicl.layouts
import mmicl_eval.benchmarks
import mmicl_eval.pid
from helpers import image
from jobs import assert_same_run
from mmicl.classifier.table import LabelTable
from mmicl.episodes.prompt import render
from mmicl.models.features import FeatureStore
from mmicl.outputs.results import read_results
from mmicl.shards.reader import Dataset
from mmicl.shards.verify import verify
from mmicl.training.job import prepare_job
from mmicl.training.loop import train

STORED = Path(__file__).with_name("stored") / "v1"


@pytest.mark.parametrize(
    ("module", "names"),
    [
        (mmicl, "Predictor UserError load"),
        (mmicl, "audit build classify evaluate export predict run train"),
        (mmicl.layouts, "ImageSource Layout Row"),
        (mmicl_eval.benchmarks, "Published"),
        (mmicl_eval.pid, "contributions decompose"),
    ],
)
def test_public_names(module, names):
    assert set(names.split()) <= set(module.__all__)
    assert all(hasattr(module, name) for name in module.__all__)


@pytest.mark.parametrize(
    ("function", "parameters"),
    [
        (mmicl.load, "path device precision settings"),
        (
            mmicl.Predictor.generate,
            "self prompts examples max_new_tokens temperature top_p top_k seed stop schema",
        ),
        (mmicl.Predictor.score, "self prompts candidates"),
        (mmicl.Predictor.classify, "self images examples"),
        (mmicl.Predictor.generate_prompts, "self prompts images max_new_tokens"),
        (mmicl.Predictor.score_prompts, "self prompts candidates images"),
        (mmicl_eval.pid.decompose, "p tolerance solver"),
        (mmicl_eval.pid.contributions, "x1 x2 y seed clusters"),
    ],
)
def test_public_parameters(function, parameters):
    assert list(inspect.signature(function).parameters) == parameters.split()


def test_a_stored_data_set_opens():
    dataset = Dataset(STORED / "data")
    assert verify(dataset) == []
    assert [len(render(episode).images) for episode in dataset.episodes("train")] == [2] * 3


@pytest.mark.parametrize("name", ["run", "export", "small-export", "recipe"])
def test_a_stored_model_gives_its_scores(name):
    expected = json.loads((STORED / "scores.json").read_text())
    scores = mmicl.load(STORED / name).score([["What is", image(1)]], [["a0", "a1"]])
    assert scores[0] == pytest.approx(expected, rel=1e-4)


def test_stored_predictions_give_their_results(cli):
    results = json.loads(cli("score", "table", "--predictions", STORED / "eval", "--json").out)
    assert results["metrics"] == read_results(STORED / "eval")["metrics"]


def test_a_stored_unfinished_run_carries_on_from_the_stored_cache(world, tmp_path, monkeypatch):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(FeatureStore, "_write", lambda *_: pytest.fail("An image was encoded."))
    train(prepare_job("unfinished.yaml"), world)
    assert_same_run(tmp_path / "unfinished", tmp_path / "finished")


def test_a_stored_recipe_gives_its_report_and_its_card(cli, tmp_path):
    shutil.copytree(STORED / "recipe", out := tmp_path / "recipe")
    cli("report", out)
    stored, rerun = read_results(STORED / "recipe", "arms"), read_results(out, "arms")
    assert (rerun["metrics"], rerun["directions"]) == (stored["metrics"], stored["directions"])
    assert "need the images" in (out / "report.html").read_text()
    cli("export", out, "--out", tmp_path / "export", "--form", "small")
    assert "shuffle audit" in (tmp_path / "export" / "README.md").read_text()


def test_a_stored_quickstart_gives_its_summary(cli, tmp_path):
    shutil.copytree(STORED / "quickstart", tmp_path, dirs_exist_ok=True)
    cli("report", tmp_path)
    stored, today = (
        json.loads((p / "summary.json").read_text()) for p in (STORED / "quickstart", tmp_path)
    )
    assert stored.items() <= today.items()


@pytest.mark.parametrize("name", ["v1-classified", "v2-classified"])
def test_a_stored_table_of_labels_keeps_its_answers(tmp_path, name):
    shutil.copytree(STORED.with_name(name), tmp_path, dirs_exist_ok=True)
    with (table := LabelTable(tmp_path / "labels.csv")).claim():
        saved = table.answers.values()
    lines = (tmp_path / "labels.csv").read_text().splitlines()[1:]
    assert [f"{a.label},{a.confidence},{a.familiarity}," for a in saved] == [
        line.partition(",")[2] for line in lines
    ]
