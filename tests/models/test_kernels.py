"""No library fetches a kernel at run time."""

import json
import os
import shutil
import subprocess
import sys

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
