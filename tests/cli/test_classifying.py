"""`mmicl classify` and its Python call."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import mmicl
from fakes import Fake, guess
from helpers import save_text, tinted
from mmicl.classifier.core import Classifier
from mmicl.episodes.replies import CutReply
from mmicl.io.images.decoding import pixel_hash
from mmicl.io.images.sets import ImageSet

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
    monkeypatch.setattr("mmicl.predictors.loading.load_predictor", lambda *_, **__: Tints(guess))
    Path("m").mkdir()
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
    outcome = classify(cli, "queries")
    assert list(rows()[0])[:5] == ["image", "label", "confidence", "familiarity", "error"]
    assert [row["label"] for row in rows()] == [
        *["007"] * 4,
        "",
        *[MARKUP] * 4,
        *["'=1+1"] * 3,
        "007",
    ]
    assert "queries/007/text.jpg is not one of JPEG" in rows()[4]["error"]
    assert "91.67 (" in outcome.out and "1  =1+1 taken for 007" in outcome.out
    assert "notes.doc" in outcome.err and "9 examples of 3 labels" in outcome.err
    page = Path("o.csv.html").read_text()
    assert MARKUP not in page and "&lt;img src=x" in page and page.count("data:image/jpeg") == 2


def test_reject_leaves_the_label_empty_and_is_right_for_another_class(cli, here):
    Path("queries/yellow").mkdir()
    tinted("yellow", 0).save("queries/yellow/0.png")
    assert "Without --reject" in classify(cli, "queries").out and rows()[-1]["label"]
    results = json.loads(classify(cli, "queries", "--reject", "--json").out)
    assert (rows()[-1]["label"], rows()[-1]["correct"]) == ("", "True")
    assert results["metrics"]["accuracy"] == pytest.approx(100 * 12 / 13)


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
    journal = Path(".o.csv.jsonl")
    journal.write_text(journal.read_text().replace('"007"', '"=1+1"', 1))
    assert "1 damaged" in classify(cli, "queries").err and Path("o.csv").read_bytes() == whole


def test_a_table_of_other_work_is_not_replaced(cli, here):
    classify(cli, "queries/007")
    first = Path("o.csv").read_bytes()
    assert "would be lost" in classify(cli, "queries/=1+1", status=2).err
    assert "other settings" in classify(cli, "queries/007", "shortlist=2", status=2).err
    shutil.copytree("examples", "renamed")
    Path("renamed/007").rename("renamed/bond")
    assert "other examples" in classify(cli, "queries/007", examples="renamed", status=2).err
    assert Path("o.csv").read_bytes() == first
    Path("queries/007/3.png").unlink()
    assert "o.earlier-1.csv" in classify(cli, "queries").err and len(rows()) == 11
    assert Path("o.earlier-1.csv").read_bytes() == first
    assert "earlier" not in classify(cli, "queries", "--reject").err


@pytest.mark.parametrize("name", ["o.csv", "o.csv.html"])
def test_an_edit_during_a_run_survives_and_a_second_run_is_refused(cli, here, monkeypatch, name):
    classify(cli, "queries")
    monkeypatch.setattr("mmicl.outputs.owning.LOCK_WAIT_SECONDS", 0)

    def meanwhile(*_, **__):
        with pytest.raises(mmicl.UserError, match="Another process"):
            mmicl.classify("queries", "m", "examples", "o.csv")
        save_text(Path(name), "mine")
        return Tints(guess)

    monkeypatch.setattr("mmicl.predictors.loading.load_predictor", meanwhile)
    assert f"{name} exists" in classify(cli, "queries", status=2).err
    assert Path(name).read_text() == "mine"


def test_examples_and_training_images_are_labelled_but_not_scored(here):
    model, queries = Tints(guess), [*Path().glob("*/*/*.png")]
    examples = [(Image.open(path), path.parent.name) for path in Path("examples").glob("*/*")]
    trained = [
        pixel_hash(Image.open(path).convert("RGB")) for path in Path("queries/007").iterdir()
    ]
    model.training_images = ImageSet.of(trained)
    result = mmicl.classify(queries, model, examples)
    assert result.to_dict()["n"] == 8 and result.metrics["accuracy"] == pytest.approx(87.5)
    assert result.to_pandas().correct.notna().sum() == 8 and None not in result.labels
    assert "4 of the queries are images that the model was trained on" in str(result)
    result = mmicl.classify("examples", model, examples)
    assert not result.metrics and "9 of the queries are among the examples" in str(result)


def test_a_missing_label_is_no_class(here):
    examples = [(tinted(c, seed), n) for n, c in enumerate(["red", "blue"]) for seed in range(2)]
    queries = [(tinted("red", 7), 0.0), (tinted("blue", 7), None), (tinted("red", 8), np.nan)]
    record = mmicl.classify(queries, Tints(guess), examples).to_dict()
    assert (record["n"], record["metrics"]["accuracy"]) == (1, 100)


@pytest.mark.parametrize("words", ["context=0 shots=2", "context=0.5 trials=3", "columns.image=x"])
def test_a_setting_without_effect_is_refused(cli, here, words):
    key = words.split()[-1].split("=")[0].split(".")[0]
    assert key in classify(cli, "queries", *words.split(), status=2).err
    assert not [*here.glob("*o.csv*")]


@pytest.mark.parametrize(("needed", "label"), [(100, "007"), (10**6, None)])
def test_a_cut_reply_is_asked_again_and_never_votes(here, needed, label):
    class Wordy(Tints):
        scores_any_text = False

        def generate_prompts(self, prompts, images, max_new_tokens=32):
            return ["007" if max_new_tokens >= needed else CutReply("=1+1")] * len(prompts)

    assert mmicl.classify([tinted("green", 9)], Wordy(guess), "examples", context=1).labels == [
        label
    ]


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
    monkeypatch.setattr(
        "mmicl.predictors.loading.load_predictor", lambda *_: pytest.fail("It was loaded.")
    )
    assert message in classify(cli, "queries", status=2).err
    assert not [*here.glob("*o.csv*")]


def test_one_table_gives_its_training_rows_as_examples_and_scores_the_others(cli, here):
    table = [
        {"image": path, "label": path.parent.name, "split": split}
        for folder, split in (("examples", "train"), ("queries", "test"))
        for path in Path(folder).glob("*/*.png")
    ]
    pd.DataFrame(table).to_csv("t.csv", index=False)
    record = json.loads(classify(cli, "t.csv", "--json", examples="t.csv").out)
    assert (record["n"], record["metrics"]["accuracy"]) == (12, pytest.approx(100 * 11 / 12))


def test_fewshot_prints_nearest_neighbour(cli, here):
    words = "--model", "m", "--data", "examples", "split=all", "ways=2", "--limit", 6, "--out", "f"
    assert "nearest neighbour       100.00 (" in cli("eval", "fewshot", *words).out


def test_the_python_call_takes_data_in_memory(here):
    import datasets

    model, colours = Tints(guess), ["red", "blue"]
    examples = [(tinted(c, seed), n) for n, c in enumerate(colours) for seed in range(2)]
    queries = [tinted("blue", 9), np.asarray(tinted("red", 9)), b"damaged", "queries/007/3.png"]
    labelled = mmicl.classify(queries, model, examples)
    assert labelled.labels == [1, 0, None, 1] and not labelled.metrics
    assert "number 2 is not one of" in labelled.to_pandas().error[2]
    kinds = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=colours))
    images, numbers = zip(*examples, strict=True)
    shown = datasets.Dataset.from_dict({"image": images, "label": numbers}, kinds)
    asked = datasets.Dataset.from_dict({"image": [tinted("blue", 8)] * 2, "label": [1, 0]}, kinds)
    labelled = mmicl.classify(asked, model, shown, "a.csv")
    assert labelled.metrics["accuracy"] == 50 and labelled.report.is_file()
    assert (
        labelled.to_pandas().correct.tolist() == [True, False] and "<img" in labelled._repr_html_()
    )
    assert mmicl.classify(pd.DataFrame({"image": queries[:2]}), "m", shown).labels == colours[::-1]
    with pytest.raises(mmicl.UserError, match="Did you mean 'shortlist'"):
        mmicl.classify(queries, model, examples, shortlst=3)
    with pytest.raises(mmicl.UserError, match=r"images\[0\] must be a path"):
        mmicl.classify([3], model, examples)
