"""No library fetches a kernel at run time."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import mmicl
from tiny_models import saved_model

# A fresh process, since bitsandbytes asks for its kernel as it is imported.
PROGRAM = """
import sys
import kernels

def fetch(*given, **named):
    print("FETCHED")
    raise FileNotFoundError

kernels.get_kernel = kernels.kernelize = fetch
from mmicl.models.config import ModelConfig
from mmicl.models.loading import build_model

plain = ModelConfig(pretrained=sys.argv[1], lora={})
build_model(plain, None).backbone.train()
assert "bitsandbytes" not in sys.modules
build_model(plain.model_copy(update={"quantization": "nf4"}), None).backbone.train()
assert "bitsandbytes" in sys.modules
"""


def test_lora_and_qlora_ask_the_hub_for_no_kernel(models, tmp_path):
    folder = shutil.copytree(saved_model("llava", models), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["attn_implementation"] = "kernels-community/flash-attn2"
    (folder / "config.json").write_text(json.dumps(config))
    environment = os.environ | {"USE_HUB_KERNELS": "YES", "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-c", PROGRAM, str(folder)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "FETCHED" not in done.stdout and "kernels-community" not in done.stderr


def test_fp8_weights_become_plain_ones_also_beside_a_gpu(models, tmp_path, monkeypatch):
    plain, small = (shutil.copytree(saved_model("llava", models), tmp_path / n) for n in "ab")
    tensors = load_file(plain / "model.safetensors")
    names = [name for name in tensors if "mlp.up_proj" in name]
    packed = {name: (tensors[name] * 4).to(torch.float8_e4m3fn) for name in names}
    scales = {f"{name}_scale_inv": torch.full((2, 1), 0.25) for name in names}
    save_file(tensors | packed | scales, small / "model.safetensors")
    save_file(tensors | {n: t.float() / 4 for n, t in packed.items()}, plain / "model.safetensors")
    config = json.loads((small / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    (small / "config.json").write_text(json.dumps(config))
    # Without a GPU, transformers would choose plain layers by itself as it looks for one.
    quantizer = "transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer"
    monkeypatch.setattr(f"{quantizer}.validate_environment", lambda *_, **__: None)
    asked = [["Hi"]], [["no"]]
    assert len(names) == 2
    assert mmicl.load(small).score(*asked)[0] == pytest.approx(mmicl.load(plain).score(*asked)[0])
