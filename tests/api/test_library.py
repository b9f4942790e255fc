"""The Python calls: data in memory, typed results, mistakes and interrupts."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import datasets
import numpy as np
import pandas
import psutil
import pytest
from matplotlib.figure import Figure

import mmicl
from fakes import Fake
from helpers import digests, image, image_bytes, question_rows, save_image, save_table, save_text
from mmicl.shards.reader import Dataset

NAMES = [f"kind {number}" for number in range(12)]


def labelled():
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=NAMES))
    columns = {"image": [image(n) for n in range(48)], "label": [n % 12 for n in range(48)]}
    return datasets.Dataset.from_dict(columns, features)


def test_calls_on_a_data_set_in_memory_write_the_commands_files(
    cli, in_process, tmp_path, monkeypatch
):
    (data := labelled()).save_to_disk(saved := tmp_path / "Dataset")
    for side in ("calls", "commands"):
        (tmp_path / side).mkdir()
    monkeypatch.chdir(tmp_path / "calls")
    built = mmicl.build(data, "set", labels="made_up", ways=2, workers=1)
    run = mmicl.train("tiny-stage2", data=built, out="run", steps=2, optimizer={"lr": 0.01})
    scored = mmicl.evaluate("fewshot", model=run, data=data, out="eval", ways=2, limit=12)
    audit = mmicl.audit("shuffle", "fewshot", model=run, data=data, out="audit", ways=2, limit=12)
    assert (run.path, run.metrics["step"]) == (Path("run"), 2)
    assert audit.to_pandas().groupby("condition").correct.mean().mul(100).to_dict() == (
        pytest.approx(audit.metrics)
    )
    assert set(scored.to_pandas().label) == set(built.classes["test"]) < set(NAMES)
    assert isinstance(scored.figures["scores"], Figure)
    assert all("<img" in result._repr_html_() for result in (built, run, scored, audit))

    monkeypatch.chdir(tmp_path / "commands")
    cli("build", saved, "--out", "set", "labels=made_up", "ways=2", "workers=1")
    cli("train", "--config", "tiny-stage2", "data=set", "out=run", "steps=2", "optimizer.lr=0.01")
    words = "fewshot", "--model", "run", "--data", saved, "ways=2", "--limit", 12
    cli("eval", *words, "--out", "eval")
    cli("audit", "shuffle", *words, "--out", "audit")

    def files(side):
        """All but those that hold a time, or a name drawn at random."""
        timed = ("answers/", "tensorboard/", "metrics.jsonl")
        return {k: v for k, v in digests(tmp_path / side).items() if not any(t in k for t in timed)}

    assert files("calls") == files("commands") and len(files("calls")) > 20


def test_a_dataframe_builds_as_its_table_does(tmp_path, monkeypatch):
    rows = question_rows(6)
    rows[2]["image"] = None
    table = save_table(tmp_path / "t.csv", rows)
    monkeypatch.chdir(tmp_path)
    mmicl.build(table, "csv", workers=1)
    given = {
        "frame": pandas.read_csv(table),
        "indexed": pandas.read_csv(table, index_col="id").astype({"answer": "category"}),
        "dicts": rows,
    }
    for name, data in given.items():
        mmicl.build(data, name, workers=1)
        assert digests(tmp_path / name) == digests(tmp_path / "csv")
    assert mmicl.build(datasets.Dataset.from_list(rows), "named", workers=1).episodes["train"] == 6


def test_every_form_of_an_image_gives_its_pixels(tmp_path):
    pixels = np.asarray(image(1))
    forms = [image(1), pixels, pixels / 255, image_bytes(1), save_image(tmp_path / "a.png", 1)]
    rows = [{"image": form, "question": f"{n}?", "answer": n} for n, form in enumerate(forms)]
    dataset = Dataset(
        mmicl.build(pandas.DataFrame(rows), tmp_path / "set", shots=0, workers=1).path
    )
    episodes = list(dataset.episodes("train"))
    assert sorted(e.query.answers[0] for e in episodes) == ["0", "1", "2", "3", "4"]
    for episode in episodes:
        assert np.array_equal(dataset.image(episode.query.images[0].hash), pixels)


def test_pairs_are_classes_and_the_same_call_carries_on(tmp_path):
    pairs = [(np.asarray(image(n)), NAMES[n % 12]) for n in range(36)]
    assert sum(map(len, mmicl.build(pairs, tmp_path, ways=2, workers=1).classes.values())) == 12
    before = digests(tmp_path)
    mmicl.build(pairs, tmp_path, ways=2, workers=1)
    assert digests(tmp_path) == before
    with pytest.raises(mmicl.UserError, match="holds a different data set"):
        mmicl.build([(image("other"), NAMES[0]), *pairs[1:]], tmp_path, ways=2, workers=1)


def test_the_table_of_answers_says_what_was_right(tmp_path):
    rows = [
        {
            "id": name,
            "image": image(name),
            "question": "<b>?",
            "answer": name,
            "options": ["x", "y"],
        }
        for name in "xy"
    ]
    always_x = Fake(lambda *_: "x")
    result = mmicl.evaluate("table", always_x, rows, tmp_path / "one")
    columns = ["id", "label", "prediction", "correct"]
    expected = [["x", "x", "x", True], ["y", "y", "x", False]]
    assert result.to_pandas()[columns].to_numpy().tolist() == expected
    assert result.metrics == {"accuracy": 50}

    save_table(tmp_path / "t.csv", [row | {"image": "a.png", "options": "x|y"} for row in rows])
    runs = {"mine": {"benchmark": "table", "data": "t.csv"}, "pope": {}}
    suite = save_text(tmp_path / "suite.yaml", json.dumps({"runs": runs}))
    result = mmicl.evaluate(suite, always_x, tmp_path, tmp_path / "suite")
    assert result.to_pandas()[["run", *columns]].to_numpy().tolist() == [
        ["mine", *row] for row in expected
    ]
    assert result.intervals.keys() == result.metrics.keys() == {"mine/accuracy"}


def test_a_notebook_shows_users_text_as_text(tmp_path):
    rows = [{"image": image(1), "question": "<script>", "answer": "<b>"}]
    page = mmicl.build(rows, tmp_path, workers=1)._repr_html_()
    assert "&lt;script&gt;" in page and "<script>" not in page


ROW = {"image": image(1), "answer": "a"}
CHANNELS_FIRST = np.zeros((3, 8, 8), np.uint8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mmicl.build(3, "o"), "source must be a path, a Dataset .* but got int 3"),
        (lambda: mmicl.build([image(1)], "o"), "but got list of Image"),
        (lambda: mmicl.build([], "o"), "The list has no rows"),
        (lambda: mmicl.build([ROW], None), "out must be a path or URL, but got None"),
        (lambda: mmicl.build([ROW], ot="o"), "Did you mean 'out'"),
        (lambda: mmicl.build([ROW], "o", shot=1), "Did you mean 'shots'"),
        (lambda: mmicl.build([ROW], "o", seed={1}), "seed must be text, a number.* got set"),
        (lambda: mmicl.build([ROW, ROW | {"image": b"junk"}], "o"), "the list, row 1.* not one of"),
        (lambda: mmicl.build([(CHANNELS_FIRST, "a")], "o"), r"row 0, 'image'.* got \(3, 8, 8\)"),
        (lambda: mmicl.build([(np.full((4, 4), 2.5), "a")], "o"), "float64 from 2.5 to 2.5"),
        (lambda: mmicl.build(labelled().with_transform(dict), "o"), "has a transform"),
        (lambda: mmicl.train("tiny-stage2", data="d", out="o", step=1), "Did you mean 'steps'"),
        (lambda: mmicl.train("tiny-stage2", ranks="2"), "ranks must be a whole number"),
        (lambda: mmicl.evaluate("table", object(), [ROW], "o"), "model must be .* got object"),
        (lambda: mmicl.evaluate("table", "tiny", [ROW], "o", limt=1), "Did you mean 'limit'"),
        (lambda: mmicl.audit("shufle", "table", "tiny", [ROW], "o"), "Did you mean 'shuffle'"),
    ],
)
def test_a_mistake_says_what_was_given_and_what_is_accepted(call, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(mmicl.UserError, match=message):
        call()
    assert not Path("o").exists()


def test_workers_do_not_run_the_users_script_again(classes, tmp_path):
    code = "import av, mmicl, sys; print('once'); mmicl.build(*sys.argv[1:], workers=2)"
    words = [sys.executable, save_text(tmp_path / "script.py", code), classes, tmp_path / "set"]
    assert subprocess.check_output(words, text=True) == "once\n"


def test_an_interrupt_leaves_no_process_and_the_same_call_carries_on(data, tmp_path, request):
    def call():
        return mmicl.train("tiny-stage2", data=data, out=tmp_path, steps=60, log_to=[], ranks=1)

    def interrupt():
        while not (ended.is_set() or (tmp_path / "metrics.jsonl").exists()):
            time.sleep(0.01)
        started.extend(set(psutil.Process().children(recursive=True)) - before)
        if not ended.is_set():
            os.kill(os.getpid(), signal.SIGINT)

    before, started, ended = set(psutil.Process().children(recursive=True)), [], threading.Event()
    request.addfinalizer(ended.set)
    # A shell starts its background jobs with SIGINT ignored. A notebook's kernel never has it so.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        call()
    assert len(started) >= 2 and not any(process.is_running() for process in started)
    saved = (tmp_path / "metrics.jsonl").read_text()
    assert saved.count("\n") < 60
    request.getfixturevalue("in_process")
    assert call().to_pandas().step.tolist() == list(range(1, 61))
    assert (tmp_path / "metrics.jsonl").read_text().startswith(saved)
