"""Each command as a Python call."""

import inspect
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest

import mmicl
from fakes import Fake, guess
from helpers import class_folders, digests, image, question_rows, save_lines, save_table, tinted
from mmicl.cli.main import JOBS
from mmicl.episodes.replies import CutReply
from mmicl.io.feature_cache import FeatureCache
from mmicl.io.images.decoding import encode_image
from mmicl.training.ranks.launch import free_port

ROWS = [row | {"options": "a0|a1|a2"} for row in question_rows(9)]
EXAMPLES = [(tinted(colour, n), colour) for colour in ("red", "blue") for n in range(3)]


def always(answer):
    return Fake(lambda *_: answer, answer)


class ByColour(Fake):
    def image_features(self, hashes, images):
        return np.array([np.asarray(images(each)).mean((0, 1)) for each in hashes])


def test_every_command_that_does_work_is_a_documented_call():
    renamed = {"eval": "evaluate", "import": "import_model", "export-data": "export_data"}
    commands = {name for job in JOBS.values() for name in job} - {"settings"}
    assert len(commands) == 23
    for command in commands:
        call = inspect.unwrap(getattr(mmicl, renamed.get(command, command)))
        assert f"`mmicl {command}`" in " ".join(call.__doc__.split())
        assert inspect.signature(call).return_annotation is not inspect.Signature.empty


def test_score_and_compare(tmp_path):
    table = save_table(tmp_path / "t.csv", ROWS)
    third = mmicl.evaluate("table", always("a0"), table, tmp_path / "third")
    right = Fake(lambda prompt, _: f"a{int(prompt.text.split('Q')[-1][0]) % 3}")
    whole = mmicl.evaluate("table", right, table, tmp_path / "whole")
    assert mmicl.score("table", third).metrics["accuracy"] == pytest.approx(100 / 3)

    replies = save_lines(tmp_path / "r.jsonl", [{"id": r["id"], "said": "a1"} for r in ROWS])
    in_memory = [row | {"image": tmp_path / row["image"]} for row in ROWS]
    scores = mmicl.score("table", replies, in_memory, column="said")
    assert scores.metrics["accuracy"] == pytest.approx(100 / 3) and "33.33" in str(scores)

    comparison = mmicl.compare(third, whole)
    rows = comparison.to_pandas().query("metric == 'accuracy'").set_index("run")
    assert rows.value.to_dict() == pytest.approx({"third": 100 / 3, "whole": 100})
    assert rows.difference["whole"] == pytest.approx(200 / 3) and comparison.p < 0.05
    assert "tabular" in comparison.table("latex") and "66.67" in comparison._repr_html_()


def test_inspect_and_export_data(data, trained, tmp_path):
    seen = mmicl.inspect(data, verify=True, model=trained, episodes=2, html=tmp_path / "a.html")
    assert sum(seen.episodes.values()) == 27 and len(seen.prompts) == 2
    assert "Every shard is whole" in str(seen) and "<img" in (tmp_path / "a.html").read_text()
    exported = mmicl.export_data(seen, tmp_path / "mic", format="mic", base64=True)
    lines = Path(exported, "train.jsonl").read_text().splitlines()
    assert exported.episodes == seen.episodes and len(lines) == seen.episodes["train"]
    assert "input_text" in json.loads(lines[0]) and not Path(exported, "images").exists()


def test_inspect_raises_for_damage(data, tmp_path):
    copy = shutil.copytree(data, tmp_path / "copy")
    shard = min(copy.rglob("*.tar"))
    shard.write_bytes(shard.read_bytes().replace(b"a", b"b"))
    with pytest.raises(mmicl.UserError, match=shard.name):
        mmicl.inspect(copy, verify=True)


def test_ask():
    model = always("fig")
    assert mmicl.ask(["cat.png", image(1)], model).text == "fig"
    assert "cat.png" in model.asked[0].text and len(model.asked[0].images) == 1
    chosen = mmicl.ask("Which?", model, choices=["nut", "fig"])
    assert chosen.text == "fig" and chosen.probabilities["fig"] == pytest.approx(0.731, abs=1e-3)
    assert mmicl.ask("Say", Fake(lambda *_: CutReply("a")), max_new_tokens=1).cut
    queries = [tinted("blue", 9), tinted("red", 9)]
    assert mmicl.ask(queries, ByColour(guess), examples=EXAMPLES).labels == ["blue", "red"]


NOTEBOOK = """
import asyncio, inspect, signal, sys
import mmicl
from test_calls import EXAMPLES, ByColour, guess

before = inspect.signature(mmicl.serve)
import mmicl.serve.guard as guard
assert mmicl.serve.guard is guard and inspect.signature(mmicl.serve) == before

# A shell starts its background jobs with SIGINT ignored. A notebook's kernel never has it so.
signal.signal(signal.SIGINT, signal.default_int_handler)

async def cell():
    mmicl.serve(ByColour(guess), examples=EXAMPLES, port=int(sys.argv[1]))

asyncio.new_event_loop().run_until_complete(cell())
"""


def test_serve_is_a_package_and_a_call_that_works_in_a_notebook():
    command = [sys.executable, "-c", NOTEBOOK, str(port := free_port())]
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *sys.path])}
    files = {"image": encode_image(tinted("blue", 9), lossless=True)[0]}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as child:
        try:
            assert any("playground is at" in line for line in child.stderr)
            url = f"http://127.0.0.1:{port}/v1/classify"
            assert (
                httpx.post(url, files=files, trust_env=False, timeout=120).json()["label"] == "blue"
            )
            child.send_signal(signal.SIGINT)
            assert child.wait(60) == 0
        finally:
            child.kill()


def test_generators_write_what_their_commands_do(cli, tmp_path):
    scenes = mmicl.scenes(tmp_path / "scenes", classes=5, pictures=2, seed=3)
    assert len(list(scenes.path.glob("*/*.jpg"))) == 10
    cli("scenes", "--out", tmp_path / "again", "classes=5", "pictures=2", "--seed", 3)
    assert digests(scenes.path) == digests(tmp_path / "again")


def test_rules_and_tasks(tmp_path):
    rules = mmicl.rules(tmp_path / "rules", tasks=["operator"], train=400, images=100, held_out=4)
    assert {path.stem for path in Path(rules, "train").glob("*.jsonl")} == {
        "operator",
        "operator_steps",
    }
    class_folders(tmp_path / "raw" / "photos", 24, 8)
    folders = {"photographs": "photos", "characters": None, "coco": None}
    tasks = mmicl.tasks(tmp_path / "raw", tmp_path / "tasks", train=48, held_out=24, **folders)
    assert Path(tasks, "test", "which_photograph.jsonl").read_text().count("\n") == 24


def test_import_model(trained, tmp_path):
    imported = mmicl.import_model(mmicl.export(trained, tmp_path / "a"), tmp_path / "b")
    asked = {"parts": ["Is it", image(1)], "choices": ["yes", "no"]}
    expected = mmicl.ask(model=trained, **asked).probabilities
    assert mmicl.ask(model=imported, **asked).probabilities == pytest.approx(expected, abs=1e-4)


def test_report_writes_a_recipes_page_again(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "stored/v1/recipe", out := tmp_path / "recipe")
    result = mmicl.report(str(out))
    assert "need the images" in Path(result, "report.html").read_text()
    assert result.to_dict()["kind"] == "arms"


def test_audit_overview(classes, tmp_path):
    audits = [
        mmicl.audit("shuffle", "fewshot", Fake(guess), classes, tmp_path / name, ways=2, limit=12)
        for name in "ab"
    ]
    overview = mmicl.audit_overview(audits, tmp_path / "both")
    assert list(overview.to_dict()["audits"]) == ["a", "b"] and "radar" in overview.figures


def test_cache(tmp_path):
    FeatureCache(tmp_path).write("g", "An encoder", {"aa": b"12345", "bb": b"678"}, spare=False)
    (encoder,) = mmicl.cache(folder=tmp_path).encoders
    assert (encoder["encoder"], encoder["images"]) == ("An encoder", 2)
    assert mmicl.cache(folder=tmp_path, unused_days=0).size == 0


def test_doctor():
    assert "a GPU: only small models train" in mmicl.doctor().lacks


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mmicl.ask("Which?", "m", choices="ab"), "choices must be a list"),
        (lambda: mmicl.ask([], "m"), "one or more"),
        (lambda: mmicl.ask([Path("gone.png")], "m"), "gone.png does not exist"),
        (lambda: mmicl.audit_overview([], "o"), "one or more"),
        (lambda: mmicl.cache(max_gb="1"), "must be a number"),
        (lambda: mmicl.cache(folder="gone"), "not a folder"),
        (lambda: mmicl.compare(["a", "b"]), r"compare\(first, second\)"),
        (lambda: mmicl.export("r", "o", public=True), "goes with --push"),
        (lambda: mmicl.export_data("d", "o", format="csv"), "webdataset or mic"),
        (lambda: mmicl.export_data("d", "o"), "format"),
        (lambda: mmicl.inspect("d", episodes=2), "episodes=2 goes with --model"),
        (lambda: mmicl.report("d", seed=1), "Name it too"),
        (lambda: mmicl.rules("o", seeed=1), "seeed"),
        (lambda: mmicl.score("table", "p", numbered_from=2), "0 or 1"),
        (lambda: mmicl.serve("m", port=70000), "at most 65535"),
        (lambda: mmicl.serve("smolvlm", reject=True), "goes with --examples"),
    ],
)
def test_a_wrong_call_is_refused_before_any_work(call, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(mmicl.UserError, match=message):
        call()
    assert not os.listdir()  # noqa: PTH208
