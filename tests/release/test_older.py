"""An export in transformers 4.57, which pip installs beside the version that mmicl runs on."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers as hf

import mmicl
import tiny_types
from helpers import image, save_json
from mmicl.episodes.prompt import Image, Prompt, Role
from mmicl.io.images.bank import ImageBank
from mmicl.models.config import ModelConfig
from mmicl.release.export import export
from tiny_models import saved_model

OLDER = ["transformers==4.57.6", "huggingface-hub==0.36.2", "tokenizers==0.22.2"]
SIZES = {"a.jpg": (60, 170), "b.jpg": (200, 90), "query.jpg": (120, 100)}
SCALED = {"rope_type": "linear", "factor": 8.0, "rope_theta": 300.0}
LOCAL = {"rope_type": "default", "rope_theta": 20.0}
CASES = {
    "smolvlm": ({"tiling": True}, SCALED),
    "gemma3": (
        {"tiling": True, "processor": {"pan_and_scan_min_crop_size": 20}},
        {"full_attention": SCALED, "sliding_attention": LOCAL},
    ),
    "qwen3_vl_moe": ({"max_pixels": 96**2}, None),
    "llava-onevision": ({}, LOCAL),
    "mistral3": ({"max_pixels": 32**2}, None),
}
"""Each family's image settings, and rotary settings that 4.57 would not take by default."""


def base_of(name, rope, root):
    with pytest.MonkeyPatch.context() as patch:  # Real experts are not square.
        moe = tiny_types.TYPES["qwen3_vl_moe"]
        narrow = replace(moe, text=moe.text | {"moe_intermediate_size": 24})
        patch.setitem(tiny_types.TYPES, "qwen3_vl_moe", narrow)
        folder = tiny_types.saved_type(name, root)
    config = json.loads((folder / "config.json").read_text())
    config["text_config"] |= {"rope_parameters": rope} if rope else {}
    save_json(folder / "config.json", config)
    save_json(folder / "generation_config.json", {"do_sample": True, "repetition_penalty": 1.3})
    save_json(folder / "tokenizer.json", json.loads((folder / "tokenizer.json").read_text()))
    if name == "gemma3":
        (folder / "tokenizer.model").write_bytes(b"pieces")
    return str(folder)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Has each case's base and export, and what 4.57 made of the export's card."""
    root = tmp_path_factory.mktemp("older")
    for file, size in SIZES.items():
        image(file, size).save(root / file)
    for name, (settings, rope) in CASES.items():
        base = base_of(name, rope, root / "bases")
        export(ModelConfig(pretrained=base, **settings), root / name)
    install = "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", root / "site"
    subprocess.run([sys.executable, "-m", *install, *OLDER], check=True)
    path = os.pathsep.join([str(root / "site"), os.environ["PYTHONPATH"]])
    command = [sys.executable, Path(tiny_types.__file__).with_name("older_reader.py"), *CASES]
    subprocess.run(command, check=True, cwd=root, env=os.environ | {"PYTHONPATH": path})
    return root


def prompt_of_card(folder, hashes):
    turns = eval(re.search(r"turns = (\[.*?\n\])", (folder / "README.md").read_text(), re.S)[1])
    images, segments = map(Image, hashes), []
    for turn in turns:
        segments.append(Role(turn["role"]))
        segments += [part.get("text") or next(images) for part in turn["content"]]
    return Prompt(tuple(segments))


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_ids_pixels_and_logits_equal_ours(name, root):
    ours = mmicl.load(root / "bases" / name, precision="fp32", **CASES[name][0])
    bank, backbone, theirs = ImageBank(), ours.backbone, torch.load(root / f"{name}.pt")
    hashes = [bank.add(root / file) for file in SIZES]
    inputs = ours.features.inputs([prompt_of_card(root / name, hashes)], backbone.tokens, bank)
    assert theirs["input_ids"].tolist() == inputs.prompts

    first = backbone.tokens.processor.pixels(bank(hashes[0]))["pixel_values"].squeeze()
    within = tuple(map(slice, first.shape))  # Theirs has all the images, and may be padded.
    pixels = theirs["pixel_values"].flatten(0, -first.dim())
    torch.testing.assert_close(pixels[within], first)

    state = backbone.read(inputs, [[[5]]]).answer_states[0]
    logits = backbone.language_model.get_output_embeddings()(state)
    torch.testing.assert_close(theirs["logits"], logits, atol=1e-4, rtol=0)
    assert "It loads in transformers 4.57 and 5." in (root / name / "README.md").read_text()


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_the_card_gives_the_same_in_version_5_with_torchvision(name, root, monkeypatch):
    pytest.importorskip("torchvision")
    monkeypatch.chdir(root)
    code = re.search(r"```python\n(.*?)```", (root / name / "README.md").read_text(), re.S)[1]
    exec(code.replace('name = "."', f"name = {name!r}"), card := {})
    logits = card["model"](**card["inputs"]).logits[0, -1]
    torch.testing.assert_close(logits, torch.load(f"{name}.pt")["logits"], atol=1e-4, rtol=0)


def test_engines_find_no_sampling_to_take_as_a_default(root):
    generation = hf.GenerationConfig.from_pretrained(root / "mistral3")
    assert not generation.do_sample and generation.repetition_penalty in (None, 1)
    assert len(generation.eos_token_id) == 2


def test_an_export_of_smolvlms_export_has_the_usual_table_again(root, tmp_path):
    mmicl.export(root / "smolvlm", tmp_path / "again")
    assert hf.AutoConfig.from_pretrained(tmp_path / "again").vision_config.image_size == 32


def test_the_bases_own_tokenizer_files_are_kept(root):
    for name in ("tokenizer.model", "tokenizer.json"):
        assert (root / "gemma3" / name).read_bytes() == (root / "bases/gemma3" / name).read_bytes()


def test_a_newer_family_says_so(models, tmp_path):
    export(ModelConfig(pretrained=str(saved_model("qwen3.5", models))), out := tmp_path / "out")
    assert "transformers 5**: 4.57 has no `qwen3_5`" in (out / "README.md").read_text()
