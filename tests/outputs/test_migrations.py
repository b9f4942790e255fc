"""Each migration on a record as it was stored. `test_reruns.py` opens whole stored folders."""

import json
from pathlib import Path

import pytest

from mmicl.episodes.records import Template
from mmicl.episodes.templates import builtin_templates
from mmicl.models.checkpoint import ExportInfo, exported_config, read_info, trained_config
from mmicl.models.config import Lora, ModelConfig
from mmicl.outputs import migrations
from mmicl_eval.benchmarks.scoring import read_predictions

STORED = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize(
    ("record", "kind"),
    [
        ({"text": builtin_templates()["caption"][0].text}, "caption"),
        ({"text": "{question} Answer:"}, "plain"),
        ({"text": "My own {question}"}, None),
        ({"text": builtin_templates()["caption"][0].text, "kind": None}, None),
    ],
)
def test_a_template_without_a_kind_is_known_by_its_text(record, kind):
    assert Template.from_dict(record).kind == kind


def test_a_model_that_names_no_format_has_the_mic_format():
    checkpoint = max((STORED / "v1-commands/chat-run/checkpoints").glob("step-*"))
    assert trained_config(read_info(checkpoint)).format == "mic"
    config = exported_config(ExportInfo(settings={}), ModelConfig(pretrained="any"))
    assert (config.format, config.qformer_text) == ("mic", "none")
    named = ExportInfo(settings={"format": "chat"})
    assert exported_config(named, ModelConfig(pretrained="any")).format == "chat"


def test_only_the_former_default_targets_become_a_kind():
    assert Lora(targets=["q", "v", "q_proj", "v_proj"]).targets == ["query_value"]
    assert Lora(targets="q_proj,v_proj").targets == ["q_proj", "v_proj"]


def test_a_recipe_without_a_kind_is_known_by_its_arms():
    records = {}, {"arms": {}}, {"arms": {}, "kind": "teach"}
    assert [*map(migrations.recipe_kind, records)] == ["quickstart", "study", "teach"]


@pytest.mark.parametrize(("version", "options"), [(1, ["red", "blue"]), (2, [])])
def test_only_a_first_version_prediction_has_its_options_in_its_text(tmp_path, version, options):
    record = {"format": "mmicl-prediction", "version": version, "of": 1, "id": "q"}
    record |= {"truths": ["A"], "candidates": ["A", "B"], "prompt": "Which?\nA. red\nB. blue"}
    (path := tmp_path / "p.jsonl").write_text(json.dumps(record))
    assert read_predictions(path)[1][0].options == options


def test_a_suites_line_without_a_metric_is_known_by_its_figure():
    figures = [("accuracy", [50, 40, 60]), ("f1", [70, 60, 80])]
    assert migrations.suite_metric({"ours": [70, 60, 80]}, figures) == "f1"
    assert migrations.suite_metric({"ours": [70, 60, 80], "metric": "auc"}, figures) == "auc"
    assert migrations.suite_metric({"ours": [1, 0, 2]}, figures) is None


def test_a_labels_journal_gives_up_its_digests():
    assert migrations.labels_journal({"version": 1, "written": ["a"]}) == ({"version": 1}, ["a"])
    assert migrations.labels_journal({"version": 2}) == ({"version": 2}, [])
