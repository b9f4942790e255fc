"""TRL trains on a `messages` export as the manual says. TRL is not one of our dependencies."""

import re

import pytest

from jobs import ROOT
from tiny_models import saved_model

trl = pytest.importorskip("trl")


def test_sft_trainer_takes_steps_on_the_messages_export(cli, data, models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli("export-data", data, "--format", "messages", "--out", "runs/messages")
    page = (ROOT / "docs" / "data.md").read_text()
    (code,) = (block for block in re.findall(r"```python\n(.*?)```", page, re.S) if "trl" in block)
    code = code.replace("HuggingFaceTB/SmolVLM-256M-Instruct", str(saved_model("llava", models)))
    code = code.replace("max_length=None", "max_length=None, max_steps=2, use_cpu=True, bf16=False")
    exec(code, names := {})
    state = names["trainer"].state
    # A random model with about 260 tokens starts at a loss of ln(260) = 5.6, or above.
    assert state.global_step == 2 and 5 < state.log_history[-1]["train_loss"] < 8
