"""`verify` against `mmicl serve`, and the gguf form against llama.cpp's own programs."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from dataclasses import replace

import httpx
import pytest
import torch
import transformers as hf

import mmicl
from helpers import built, class_folders, save_image, save_json, save_table, save_text
from jobs import run
from mmicl.io.errors import UserError
from mmicl.models.checkpoint import read_info
from mmicl.models.config import ModelConfig
from mmicl.release.export import export
from mmicl.release.gguf import Conversion
from mmicl.ways.folder import add_way, write_way
from mmicl_eval.compare.agreement import agreement
from mmicl_eval.metrics.questions import Prediction
from served import served
from tiny_models import saved_model
from way_helpers import predictions, receipts

SERVER, CHECKOUT = os.environ.get("MMICL_LLAMA_SERVER"), os.environ.get("MMICL_LLAMA_CPP")
SIZES = [(90, 60), (40, 100), (70, 70), (130, 50)]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def llama_server(words, folder):
    """Its URL, once it lists its model. The last --port counts."""
    port = free_port()
    url, command = f"http://127.0.0.1:{port}/v1", [SERVER, *words, "--port", str(port)]
    with subprocess.Popen(command, cwd=folder) as child:
        try:
            while child.poll() is None:
                with suppress(httpx.TransportError):
                    if httpx.get(f"{url}/models", trust_env=False).is_success:
                        break
                time.sleep(0.1)
            assert child.poll() is None
            yield url
        finally:
            child.kill()


@pytest.fixture(scope="module")
def questions(tmp_path_factory):
    root = tmp_path_factory.mktemp("questions")
    rows = [{"image": f"{n}.png", "question": "What?", "answer": f"a{n}"} for n in range(4)]
    for row, size in zip(rows, SIZES, strict=True):
        save_image(root / row["image"], size=size)
    return save_table(root / "rows.csv", rows)


def trained_on(world, data, base, out, *more):
    words = f"model.pretrained={base}", "steps=1", "batch_size=2", *more
    return run(world, data, out, *words, config="lora")


@pytest.fixture(scope="module")
def two_layouts(world, data, models, tmp_path_factory):
    """A run that follows each image's shape, and its export in each fixed layout."""
    root = tmp_path_factory.mktemp("layouts")
    trained_on(world, data, saved_model("smolvlm", models), root / "run", "model.tiling=auto")
    mmicl.export(root / "run", root / "whole", tiling=False)
    mmicl.export(root / "run", root / "tiled", tiling=True)
    return root


def test_a_run_with_two_layouts_is_exported_in_one(two_layouts, trained, tmp_path):
    for form in ("full", "adapter"):
        with pytest.raises(UserError, match="Give --tiling"):
            mmicl.export(two_layouts / "run", tmp_path / form, form=form)
    with pytest.raises(UserError, match="has a single layout"):
        mmicl.export(trained, tmp_path / "single", tiling=True)
    for name, splits in (("whole", False), ("tiled", True)):
        saved = json.loads((two_layouts / name / "preprocessor_config.json").read_text())
        assert saved["do_image_splitting"] is splits
    mmicl.export(two_layouts / "run", tmp_path / "adapter", form="adapter", tiling=True)
    assert read_info(tmp_path / "adapter").model.tiling is True


def test_verify_passes_on_its_own_export_and_fails_on_another_tiling(two_layouts, questions, cli):
    whole, tiled = two_layouts / "whole", two_layouts / "tiled"
    with served(mmicl.load(whole, precision="fp32")) as address:
        asking = "--against", f"{address}/v1", "--data", questions, "max_new_tokens=6"
        refused = cli("verify", whole, *asking, status=2)
        assert "serves another model: vlm" in refused.err and not refused.out

        asking += "--name", "vlm"
        examples = "--examples", questions, "--shots", 1
        same = json.loads(cli("verify", whole, *asking, *examples, "--json").out)
        assert (same["agrees"], same["agreement"], same["prompts_counted"]) == (True, 100, 4)
        assert same["scores"]["mmicl"] == same["scores"]["served"] is not None

        report = cli("verify", tiled, *asking, status=1).out
        ours, theirs = re.search(r"with (\d+) in mmicl and (\d+) served", report).groups()
        assert int(ours) > int(theirs) and "4 of 4 prompts have another count" in report
    down = cli("verify", whole, *asking, status=2)
    assert "does not answer" in down.err and not down.out


def test_verify_asks_in_the_way_of_an_export_that_lacks_its_examples(two_layouts, tmp_path):
    examples = receipts(tmp_path / "data/train.jsonl", 3)
    receipts(tmp_path / "data/test.jsonl", 2, first=3)
    shutil.copytree(two_layouts / "whole", folder := tmp_path / "export")
    way = write_way(tmp_path / "way", str(folder), examples, shots=2, selection="fixed")
    add_way(folder, way, model=".", examples=False)
    with served(mmicl.load(tmp_path / "way", precision="fp32")) as address:
        asking = {"name": "vlm", "out": tmp_path / "out", "max_new_tokens": 30}
        result = mmicl.verify(folder, f"{address}/v1", tmp_path / "data", **asking)
    assert result.agrees, result
    assert result.to_dict()["metric"] == "fields"
    rows = predictions(tmp_path / "out/served")
    assert [len(row["demonstrations"]) for row in rows] == [2, 2]
    assert all(row["reply"].startswith('{"shop"') for row in rows)


def test_a_model_taught_labels_is_asked_classes_in_episodes(two_layouts, tmp_path):
    shutil.copytree(two_layouts / "whole", folder := tmp_path / "export")
    record = json.loads((folder / "mmicl-export.json").read_text())
    save_json(folder / "mmicl-export.json", record | {"made_up_labels": True})
    asking = {"name": "vlm", "out": tmp_path / "out", "limit": 2, "max_new_tokens": 4}
    with served(mmicl.load(folder, precision="fp32")) as address:
        data = class_folders(tmp_path / "classes", 5, 2)
        assert mmicl.verify(folder, f"{address}/v1", data, split="all", **asking).agrees
    assert [len(row["demonstrations"]) for row in predictions(tmp_path / "out/served")] == [5, 5]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--against", "127.0.0.1"], "takes a URL"),
        (["--against", "http://127.0.0.1:{port}/v1", "model.tiling=true"], "model cannot be set"),
    ],
)
def test_verify_refuses_before_it_asks(words, message, two_layouts, questions, cli):
    words = [word.format(port=free_port()) for word in words]
    assert (
        message in cli("verify", two_layouts / "whole", "--data", questions, *words, status=2).err
    )


def test_rounding_may_turn_one_answer_in_ten_and_move_the_score_by_three_points():
    ours = [Prediction(str(n), ["a"], "a", prompt_tokens=9) for n in range(100)]

    def problems(turned, scores, tokens=9):
        served = [replace(p, reply="b" if int(p.id) < turned else "a") for p in ours]
        served[-1] = replace(served[-1], prompt_tokens=tokens)
        return len(agreement(ours, served, "accuracy", scores).problems)

    assert [problems(10, (80, 77)), problems(11, (80, 80)), problems(4, (80, 76))] == [0, 1, 1]
    assert [problems(0, (80, 80), tokens) for tokens in (10, None)] == [1, 0]


def test_json_answers_agree_field_by_field():
    ours = Prediction("1", ['{"a": "0"}'], '{"a": "1", "b": "2"}', task="fields")
    served = replace(ours, reply='{"b":"2","a":"7"}')
    assert agreement([ours], [served], "fields", (0, 0)).percent == 50


@pytest.fixture
def failing_checkout(tmp_path):
    save_text(tmp_path / "checkout/convert_hf_to_gguf.py", "raise SystemExit('No such tensor')")
    return tmp_path / "checkout"


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("smolvlm", {}, "model.blank_line=true"),
        ("smolvlm", {"max_pixels": 256}, "only tiles of 32 pixels"),
        ("gemma3", {"tiling": True}, "does not cut Gemma's images"),
        ("llava", {}, "not known to lay out the images of llava"),
        ("qwen3-vl", {}, "did not write mmicl.gguf: No such tensor"),
    ],
)
def test_what_llama_cpp_cannot_run_is_refused(
    name, settings, reason, models, failing_checkout, tmp_path
):
    config = ModelConfig(pretrained=str(saved_model(name, models)), **settings)
    with pytest.raises(UserError, match=reason):
        export(config, tmp_path / "gguf", conversion=Conversion.of(failing_checkout, "auto"))
    assert not (tmp_path / "gguf").exists()


def test_the_gguf_form_needs_a_checkout(trained, failing_checkout, tmp_path, cli):
    words = "export", trained, "--out", tmp_path / "out"
    assert "--llama-cpp FOLDER" in cli(*words, "--form", "gguf", status=2).err
    assert "has no convert" in cli(*words, "--form", "gguf", "--llama-cpp", tmp_path, status=2).err
    assert "go with --form gguf" in cli(*words, "--precision", "q8_0", status=2).err
    refused = cli(*words, "--form", "gguf", "--llama-cpp", failing_checkout, status=2)
    assert "no Q-Former models" in refused.err


def small_smolvlm(folder):
    """Random, with the real tokenizer and template: the converter knows tokenizers by a hash."""
    processor = hf.AutoProcessor.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct")
    processor.image_processor.max_image_size, processor.image_seq_len = {"longest_edge": 64}, 4
    layers = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    layers |= {"num_attention_heads": 2, "initializer_range": 0.1}
    language = {"model_type": "llama", "architectures": ["VLlama3ForCausalLM"]}
    config = hf.Idefics3Config(
        vision_config=layers | {"image_size": 64, "patch_size": 16},
        text_config=layers | language | {"vocab_size": len(processor.tokenizer)},
        image_token_id=processor.image_token_id,
        pad_token_id=processor.tokenizer.pad_token_id,
    )
    torch.manual_seed(0)
    hf.Idefics3ForConditionalGeneration(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


@pytest.mark.skipif(not (SERVER and CHECKOUT), reason="needs llama.cpp's server and converter")
def test_llama_server_started_by_the_card_gives_our_prompts_and_answers(world, questions, tmp_path):
    """The training's own default is one tile, where llama.cpp would cut 13."""
    built(questions, data := tmp_path / "data")
    out = trained_on(world, data, small_smolvlm(tmp_path / "base"), tmp_path / "run")
    mmicl.export(out, folder := tmp_path / "gguf", form="gguf", llama_cpp=CHECKOUT)
    card = (folder / "README.md").read_text().replace("\\\n", "")
    _, *words = shlex.split(re.search(r"^llama-server .*", card, re.MULTILINE)[0])
    asking = {"max_new_tokens": 1, "training_images": "keep", "shots": 2}
    with llama_server([*words, "--threads", "1"], folder) as url:
        result = mmicl.verify(folder, url, questions, demonstrations=questions, **asking)
    assert result.agrees, result
    assert result.to_dict()["prompts_counted"] == len(SIZES)
