"""Which layers get adapters, and which model settings are refused."""

import json
import shutil
import threading
import time

import pytest
import torch

import mmicl
from jobs import run
from mmicl.io.config import validate
from mmicl.io.errors import UserError
from mmicl.models.chat import probe
from mmicl.models.checkpoint import INFO, find_checkpoint
from mmicl.models.config import ModelConfig
from mmicl.models.loading import build_skeleton, load_model
from tiny_models import SAVERS, saved_model

RECURRENT = "0.in_proj_qkv 0.in_proj_z 0.in_proj_a 0.in_proj_b 0.out_proj"


def adapted(backbone):
    """Each adapted layer's block and name."""
    paths = [name.split(".") for name, m in backbone.named_modules() if hasattr(m, "lora_A")]
    return {f"{next(filter(str.isdigit, path))}.{path[-1]}" for path in paths}


def skeleton(name, models, **settings):
    origin = {"pretrained": str(saved_model(name, models))} if name in SAVERS else {"extends": name}
    return build_skeleton(validate(ModelConfig, origin | settings))


@pytest.mark.parametrize(
    ("name", "lora", "layers"),
    [
        ("tiny", {}, "0.q 0.v 1.q 1.v"),
        ("qwen3.5", {}, f"{RECURRENT} 1.q_proj 1.v_proj"),
        ("qwen3.5", {"targets": "attention"}, f"{RECURRENT} 1.q_proj 1.k_proj 1.v_proj 1.o_proj"),
        ("qwen3.5", {"targets": "o_proj"}, "1.o_proj"),
        (
            "llava",
            {"targets": "mlp,k_proj", "depth": 0.5},
            "1.gate_proj 1.up_proj 1.down_proj 1.k_proj",
        ),
        ("blip2", {"targets": "mlp"}, "0.fc1 0.fc2 1.fc1 1.fc2"),
    ],
)
def test_targets_by_kind_and_by_name(name, lora, layers, models):
    assert adapted(skeleton(name, models, lora=lora)) == set(layers.split())


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("llava", {"lora": {"targets": "q_proj,o_prj"}}, "names 'o_prj'.*attention, .*o_proj"),
        ("qwen3.5", {"lora": {"targets": "q_proj,out_proj", "depth": 0.5}}, "has a 'out_proj'"),
        ("llava", {"image_mean": "0,0,0"}, "image_mean has no effect"),
        ("llava", {"proxies": 5}, "proxies has no effect"),
        ("llava", {"format": "mic", "wording": {"short": {"ask": "?"}}}, "wording has no effect"),
        ("blip2", {"processor": {"size": 3}}, "processor has no effect"),
    ],
)
def test_a_setting_that_matches_nothing_is_refused(name, settings, message, models):
    with pytest.raises(UserError, match=message):
        skeleton(name, models, **settings)


def test_an_earlier_checkpoint_opens_with_its_own_layers_and_idle_settings(
    world, data, models, tmp_path
):
    words = f"model.pretrained={saved_model('qwen3.5', models)}", "model.lora.targets=q_proj,v_proj"
    trained = find_checkpoint(run(world, data, tmp_path / "run", *words, "steps=1", config="lora"))
    earlier, record = tmp_path / "earlier", json.loads((trained / INFO).read_text())
    shutil.copytree(trained, earlier, ignore=shutil.ignore_patterns(".*"))
    record["model"]["lora"]["targets"] = ["q", "v", "q_proj", "v_proj"]
    record["model"]["image_mean"] = [0.5, 0.5, 0.5]
    (earlier / INFO).write_text(json.dumps(record))
    assert adapted(load_model(earlier, torch.float32).backbone) == {"1.q_proj", "1.v_proj"}
    asked = [["Hi"]], [["no"]]
    assert mmicl.load(earlier).score(*asked) == mmicl.load(trained).score(*asked)


def test_ranks_that_share_a_cache_probe_once(models, tmp_path, monkeypatch):
    monkeypatch.setenv("MMICL_CACHE", str(tmp_path))
    tokens, probed, learnt = skeleton("llava", models).tokens, [], []

    def slowly(*_):
        probed.append(1)
        time.sleep(0.2)  # The others arrive meanwhile.
        return probe.Abilities(packs=False)

    monkeypatch.setattr(probe, "_probe", slowly)
    ranks = [
        threading.Thread(target=lambda: learnt.append(probe.remembered(None, tokens)))
        for _ in range(3)
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert len(probed) == 1 and learnt == [probe.Abilities(packs=False)] * 3
