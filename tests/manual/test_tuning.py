"""docs/tuning.md, followed on a table of 100 rows, with a tiny Qwen3-VL."""

import json
from pathlib import Path

from helpers import save_table, tinted
from jobs import log_of
from manual.pages import ROOT, commands_of
from tiny_models import saved_model

COLOURS = ["red", "green", "blue", "yellow"]
QUESTIONS = ["Colour?", "Hue?", "Tint?"]
QUICKER = {
    "train": ["micro_batch_tokens=600"],  # It changes no result.
    "eval": ["max_new_tokens=2"],  # A random model never ends its reply.
    "audit": ["max_new_tokens=2"],
}


def results_of(folder):
    return json.loads(Path(folder, "results.json").read_text())


def test_a_table_of_100_rows_becomes_an_adapter(cli, in_process, models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [
        {"image": f"{number}.png", "question": QUESTIONS[number % 3], "answer": colour}
        for number, colour in enumerate(COLOURS * 25)
    ]
    for row in rows:
        tinted(row["answer"], row["image"]).save(row["image"])
    save_table(tmp_path / "questions.csv", rows)
    tiny = saved_model("qwen3-vl", models)
    smaller = {"qwen3-vl": tiny, "model=qwen3-vl": f"model.pretrained={tiny}"}
    for _, command, *words in commands_of(ROOT / "docs" / "tuning.md", "sh"):
        cli(command, *(smaller.get(word, word) for word in words), *QUICKER.get(command, []))

    assert log_of(Path("runs/tuned"), "step") == list(range(1, 76))
    losses = [loss for loss in log_of(Path("runs/tuned"), "validation_loss") if loss]
    assert len(losses) == 8 and losses[-1] < losses[0] - 0.2
    for audit, condition in (("shuffle", "image_only"), ("demos", "shuffled_labels")):
        results = results_of(f"runs/{audit}")
        assert results["n"] == 20 and condition in results["metrics"] and results["verdict"]
    assert [trial["n"] for trial in results_of("runs/test")["trials"]] == [20, 20]
    assert Path("adapter/adapter_model.safetensors").is_file()
