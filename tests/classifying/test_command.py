"""`mmicl classify`, its Python call, and `mmicl eval` beside it."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mmicl
from fakes import Fake, guess
from helpers import save_text, tinted
from mmicl.classifier.core import Classifier

MARKUP = "<img src=x onerror=alert(1)>"
COLOURS = {"=1+1": "red", MARKUP: "green", "007": "blue"}


class Tints(Fake):
    """Its features are an image's mean colour."""

    def image_features(self, hashes, images):
        return np.array([np.asarray(images(digest)).mean((0, 1)) - 60 for digest in hashes])


@pytest.fixture
def here(tmp_path, monkeypatch):
    """Three examples and four queries of each label. One blue query is filed under red."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mmicl.load", lambda *_, **__: Tints(guess))
    for label, colour in COLOURS.items():
        for number in range(7):
            path = Path("examples" if number < 3 else "queries", label, f"{number}.png")
            path.parent.mkdir(parents=True, exist_ok=True)
            tinted("blue" if (colour, number) == ("red", 6) else colour, (colour, number)).save(
                path
            )
    return tmp_path


def classify(cli, *inputs, examples="examples", **status):
    return cli(
        "classify", *inputs, "--model", "m", "--examples", examples, "--out", "o.csv", **status
    )


def rows():
    with Path("o.csv").open(newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


def test_labelled_folders_get_a_report_and_a_damaged_query_its_error(cli, here):
    save_text(Path("queries/007/text.jpg"), "no image")
    save_text(Path("queries/notes.doc"), "no image either")
    found = classify(cli, "queries")
    assert [*rows()[0]][:5] == ["image", "label", "confidence", "familiarity", "error"]
    assert [row["label"] for row in rows()] == [
        *["007"] * 4,
        "",
        *[MARKUP] * 4,
        *["'=1+1"] * 3,
        "007",
    ]
    assert "queries/007/text.jpg is not one of JPEG" in rows()[4]["error"]
    assert "91.67 (" in found.out and "1  =1+1 taken for 007" in found.out
    assert "notes.doc" in found.err and "9 examples of 3 labels" in found.err
    page = Path("o.csv.html").read_text()
    assert MARKUP not in page and "&lt;img src=x" in page and page.count("data:image/jpeg") == 2


def test_reject_leaves_the_label_empty_and_is_right_for_another_class(cli, here):
    Path("queries/yellow").mkdir()
    tinted("yellow", 0).save("queries/yellow/0.png")
    assert "Without --reject" in classify(cli, "queries").out and rows()[-1]["label"]
    found = json.loads(classify(cli, "queries", "--reject", "--json").out)
    assert (rows()[-1]["label"], rows()[-1]["correct"]) == ("", "True")
    assert found["metrics"]["accuracy"] == pytest.approx(100 * 12 / 13)


def test_a_table_as_a_spreadsheet_saves_it(cli, here):
    lines = ["Photo;Label", "queries\\007\\3.png;007", "queries/007/4.png;", "gone.png;007", ";007"]
    Path("q.csv").write_text("\r\n".join(lines), "utf-8-sig")
    assert "a column image" in classify(cli, "q.csv", status=2).err
    assert "1 labelled queries" in classify(cli, "q.csv", "columns.image=photo").out
    assert [row["label"] for row in rows()] == ["007", "007", "", ""]
    assert "does not exist" in rows()[2]["error"] and "row 5: it names no" in rows()[3]["error"]


def test_an_interrupted_run_carries_on(cli, here, monkeypatch):
    classify(cli, "queries")
    whole, asked, predict = Path("o.csv").read_bytes(), [], Classifier.predict_hashes
    for path in here.glob("*o.csv*"):
        path.unlink()

    def counted(self, hashes, images):
        asked.extend(hashes)
        if hashes and len(asked) == 10:
            raise KeyboardInterrupt
        return predict(self, hashes, images)

    monkeypatch.setattr("mmicl.classifier.batch.CHUNK", 5)
    monkeypatch.setattr(Classifier, "predict_hashes", counted)
    classify(cli, "queries", status=130)
    assert not Path("o.csv").exists()
    with Path(".o.csv.jsonl").open("a") as journal:
        journal.write('["cut sho')
    classify(cli, "queries")
    assert len(asked) == 10 + 7 and Path("o.csv").read_bytes() == whole
    Path("examples/007").rename("examples/bond")
    assert "will be replaced" in classify(cli, "queries").err and rows()[0]["label"] == "bond"


def test_a_table_that_was_edited_is_not_overwritten(cli, here):
    classify(cli, "queries")
    save_text(Path("o.csv"), "mine")
    assert "Nothing was changed" in classify(cli, "queries", status=2).err
    assert Path("o.csv").read_text() == "mine"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: Path("examples/void").mkdir(), "examples/void holds no image"),
        (lambda: [shutil.rmtree(f"examples/{n}") for n in ("=1+1", MARKUP)], "only class is '007'"),
        (lambda: shutil.copy("examples/007/1.png", "examples/=1+1/x.png"), "007/1.png is '007'"),
        (lambda: save_text(Path("examples/007/x.jpg"), "text"), "007/x.jpg is not one of"),
        (lambda: shutil.rmtree("queries"), "queries does not exist"),
    ],
)
def test_bad_input_is_named_before_the_model_loads(cli, here, monkeypatch, change, message):
    change()
    monkeypatch.setattr("mmicl.load", lambda *_: pytest.fail("It was loaded."))
    assert message in classify(cli, "queries", status=2).err
    assert not [*here.glob("*o.csv*")]


@pytest.mark.parametrize("way", ["folders", "splits", "shots", "question"])
def test_eval_agrees(cli, here, way):
    expected = json.loads(classify(cli, "queries", "--json").out)["metrics"]
    more = {"question": "Which?", "options": "|".join(COLOURS)} if way == "question" else {}
    table = [
        {"image": path, "label": path.parent.name, "split": split} | more
        for folder, split in (("examples", "train"), ("queries", "test"))
        for path in Path(folder).glob("*/*.png")
    ]
    pd.DataFrame(table).to_csv("t.csv", index=False)
    data = ["queries", "demonstrations=examples"] if way == "folders" else ["t.csv"]
    words = "eval", "table", "--model", "m", "--data", *data
    shots = ["--shots", 9] * (way in ("shots", "question"))
    (trial,) = json.loads(cli(*words, *shots, "--out", "e", "--json").out)["trials"]
    assert trial["metrics"]["accuracy"] == expected["accuracy"] == pytest.approx(100 * 11 / 12)
    assert trial["nearest_neighbour"][0] == expected["nearest_neighbour"]
    if way == "question":
        assert "The model is asked alone" in cli(*words, "--shots", 2, "--out", "alone").err


def test_fewshot_prints_nearest_neighbour(cli, here):
    words = "--model", "m", "--data", "examples", "split=all", "ways=2", "--limit", 6, "--out", "f"
    assert "nearest neighbour       100.00 (" in cli("eval", "fewshot", *words).out


def test_the_python_call_takes_data_in_memory(here):
    import datasets

    model, colours = Tints(guess), ["red", "blue"]
    examples = [(tinted(c, seed), n) for n, c in enumerate(colours) for seed in range(2)]
    queries = [tinted("blue", 9), np.asarray(tinted("red", 9)), b"damaged", "queries/007/3.png"]
    found = mmicl.classify(queries, model, examples)
    assert found.labels == [1, 0, None, 1] and not found.metrics
    assert "number 2 is not one of" in found.to_pandas().error[2]
    kinds = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=colours))
    images, numbers = zip(*examples, strict=True)
    shown = datasets.Dataset.from_dict({"image": images, "label": numbers}, kinds)
    asked = datasets.Dataset.from_dict({"image": [tinted("blue", 8)] * 2, "label": [1, 0]}, kinds)
    found = mmicl.classify(asked, model, shown, "a.csv")
    assert found.metrics["accuracy"] == 50 and found.report.is_file()
    assert found.to_pandas().correct.tolist() == [True, False] and "<img" in found._repr_html_()
    assert mmicl.classify(pd.DataFrame({"image": queries[:2]}), "m", shown).labels == colours[::-1]
    with pytest.raises(mmicl.UserError, match="Did you mean 'shortlist'"):
        mmicl.classify(queries, model, examples, shortlst=3)
    with pytest.raises(mmicl.UserError, match=r"images\[0\] must be a path"):
        mmicl.classify([3], model, examples)


def test_a_table_of_transcriptions_is_not_classified(cli, here):
    table = [
        {"image": path, "answer": f"word {n}", "split": "train" if n % 2 else "test"}
        for n, path in enumerate(Path("queries").glob("*/*.png"))
    ]
    pd.DataFrame(table).to_csv("t.csv", index=False)
    model = Fake(lambda *_: "word 0")
    assert mmicl.evaluate("table", model, "t.csv", "e").metrics["accuracy"] == pytest.approx(
        100 / 6
    )
