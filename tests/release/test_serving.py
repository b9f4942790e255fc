"""The card's command for vLLM, and its request."""

import json
import re
import shlex
from itertools import pairwise
from pathlib import Path

import transformers as hf

import mmicl
from helpers import image, save_table
from jobs import run
from mmicl.models.config import ModelConfig
from mmicl.release.export import export
from mmicl.ways.folder import write_way
from served import served
from tiny_models import saved_model


def vllm_options(folder):
    command = re.search(r"```sh\n(vllm .*?)```", (folder / "README.md").read_text(), re.S)[1]
    words = shlex.split(command.replace("\\\n", ""))
    return dict(pairwise(words))


def test_an_adapters_command_gives_its_base_the_image_settings(world, data, models, tmp_path):
    base = saved_model("smolvlm", models)
    words = f"model.pretrained={base}", "steps=1", "model.lora.rank=9", "model.tiling=false"
    trained = run(world, data, tmp_path / "run", *words, "trainable=lora", config="lora")
    mmicl.export(trained, out := tmp_path / "adapter", form="adapter")
    options = vllm_options(out)
    assert options["serve"] == "smolvlm" and options["--max-lora-rank"] == "16"
    assert (out / options["--chat-template"]).is_file()
    pixels = hf.AutoProcessor.from_pretrained(base).image_processor
    given = json.loads(options["--mm-processor-kwargs"])
    assert pixels([image(1, (90, 90))], return_tensors="pt").pixel_values.shape[1] == 5
    assert pixels([image(1, (90, 90))], return_tensors="pt", **given).pixel_values.shape[1] == 1


def test_an_engine_that_would_run_it_wrongly_gets_a_reason(models, tmp_path, capfd):
    small = ModelConfig(pretrained=str(saved_model("smolvlm", models)), max_pixels=256)
    export(small, tmp_path / "out")
    card = (tmp_path / "out/README.md").read_text()
    assert "vllm serve" not in card and "only tiles of 32 pixels, and these have 16" in card
    assert "no command for vLLM" in capfd.readouterr().err


def test_the_cards_request_gets_what_the_export_answers(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    rows = [{"image": f"{n}.jpg", "answer": json.dumps({"is a": n == "a"})} for n in "ab"]
    for name in ("a", "b", "query"):
        image(name).save(f"{name}.jpg")
    base, table = saved_model("gemma3", models), save_table(tmp_path / "rows.csv", rows)
    write_way("way", base, table, shots=0, model_settings={"tiling": False})
    mmicl.export("way", "out")
    request = re.findall(r"```python\n(.*?)```", Path("out/README.md").read_text(), re.S)[-1]
    with served(mmicl.load(base, precision="fp32")) as address:
        request = request.replace("http://127.0.0.1:8000", address).replace('"mmicl"', '"vlm"')
        exec(request, card := {})
    reply, ours = card["reply"].choices[0].message.content, mmicl.load("out", precision="fp32")
    assert list(json.loads(reply)) == ["is a"]
    assert [reply] == ours.generate([[Path("query.jpg")]])
