"""Labelled images as people keep them."""

import base64
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest

from fakes import Fake, guess
from helpers import built, image_bytes, save_image, save_json, save_lines, save_text
from mmicl.classifier.examples import labelled_images
from mmicl.io.errors import UserError
from mmicl.io.files import Folder
from mmicl.io.images.bank import ImageBank
from mmicl.layouts.rows import Row
from mmicl.layouts.source import Source
from mmicl.shards.writer import write_tar
from mmicl_eval.benchmarks.fewshot import FewShot

COMPOSED, DECOMPOSED = "caf\xe9", "cafe\u0301"


def lay_out(root, *images, **texts):
    for name in images:
        save_image(root / name, name)
    for name, text in texts.items():
        save_text(root / name, text)
    return root


def rows_of(path, **settings):
    return list(Source.resolve(path, settings).reader().rows())


def labels_of(path, **settings):
    """Each image's path inside the source, with its split and answer."""
    root = path if path.is_dir() else path.parent
    return {
        Path(row.pictures[0].path).relative_to(root).as_posix(): (row.split, row.answers[0])
        for row in rows_of(path, **settings)
        if isinstance(row, Row)
    }


@pytest.mark.parametrize(
    ("trained", "held_out", "split"),
    [
        ("train/{}", "test/{}", "test"),
        ("Training/{}", "Testing/{}", "test"),
        ("train/{}", "dev/{}", "validation"),
        ("train_set/{}", "Val Set/{}", "validation"),
        ("seg_train/seg_train/{}", "seg_test/seg_test/{}", "test"),
        ("archive/train/{}", "archive/eval/{}", "validation"),
        ("{}/train", "{}/test", "test"),
        ("{}", "test/{}", "test"),
        ("pets_train/{}", "pets_test/{}", "test"),
        ("TrainPets/{}", "ValPets/{}", "validation"),
        ("pets/{}", "pets held-out/{}", "test"),
        ("studio_train/{}", "field_test/{}", "test"),
        ("{}_train", "{}_test", "test"),
    ],
)
def test_split_folders_are_splits_under_their_usual_names(tmp_path, trained, held_out, split):
    expected = {
        f"{folder.format(name)}/1.png": (own, name)
        for name in ("ant", "bee", "cat", "dog")
        for folder, own in ((trained, "train"), (held_out, split))
    }
    assert labels_of(lay_out(tmp_path, *expected)) == expected


@pytest.mark.parametrize(
    ("folders", "names"),
    [
        ("bus car train", {"bus", "car", "train"}),
        ("rail/train road/car", {"rail train", "road car"}),
        ("train/bus train/train test/bus test/train", {"bus", "train"}),
        ("train_station/a test_tube/b", {"train station a", "test tube b"}),
        ("blood blood_test bullet_train", {"blood", "blood test", "bullet train"}),
        ("cat cat/@eaDir/2.png cat/thumbs dog #recycle/eel", {"cat", "dog"}),
        ("cat dog test", {"cat", "dog"}),
        ("cat cat/test dog", {"cat", "dog"}),
        ("valid invalid", {"valid", "invalid"}),
        ("train/cat train/dog test", {"cat", "dog"}),
        ("train/cat train/dog test/cat test/dog unlabelled/x", {"cat", "dog"}),
    ],
)
def test_what_is_a_class_and_what_is_a_split(tmp_path, folders, names):
    lay_out(tmp_path, *(f"{folder}/1.png" for folder in folders.split()))
    assert {label for _, label in labels_of(tmp_path).values()} == names


@pytest.mark.parametrize(("trained", "held_out"), [("train", "test_new_birds"), ("a", "b_test")])
def test_a_held_out_folder_may_have_classes_of_its_own(tmp_path, trained, held_out):
    lay_out(tmp_path, f"{trained}/cat/1.png", f"{trained}/dog/1.png", f"{held_out}/owl/1.png")
    assert labels_of(tmp_path)[f"{held_out}/owl/1.png"] == ("test", "owl")


def test_questions_beside_class_folders_leave_them_class_folders(tmp_path):
    text = "image,question,answer\ncat/1.png,Which colour?,red"
    lay_out(tmp_path, "cat/1.png", "dog/1.png", **{"questions.csv": text})
    assert {label for _, label in labels_of(tmp_path).values()} == {"cat", "dog"}


def test_split_names_alone_are_no_classes(tmp_path):
    with pytest.raises(UserError, match="The folders test, train are splits, not classes"):
        rows_of(lay_out(tmp_path, "train/1.png", "test/2.png"))


def own_splits(root, held_out=2):
    counts = {"train": 2, "test": held_out}
    names = [f"{s}/{c}/{n}.png" for s in counts for c in "abcd" for n in range(counts[s])]
    return lay_out(root, *names)


@pytest.mark.parametrize(
    ("settings", "held_out", "counts"),
    [([], 2, [8, 8]), (["class_split.always=true"], 2, [4, 8]), ([], 1, [8, 0])],
)
def test_an_own_test_split_is_never_trained_on(tmp_path, settings, held_out, counts):
    dataset = built(own_splits(tmp_path / "in", held_out), tmp_path / "out", "ways=2", *settings)
    trained = [s.id for e in dataset.episodes("train") for s in (e.query, *e.demonstrations)]
    assert all(name.startswith("train/") for name in trained)
    episodes = dataset.manifest.sources["class_folders"]["episodes"]
    assert [episodes["train"], episodes["test"]] == counts
    assert sum(counts) + dataset.manifest.dropped == 8 + 4 * held_out


def test_unicode_forms_of_a_name_are_one_name(tmp_path):
    def divided(name):
        root = lay_out(tmp_path / ascii(name), *(f"{c}/1.png" for c in (name, "cafz", "a", "b")))
        return [(row.id, row.answers, row.split) for row in rows_of(root)]

    assert divided(DECOMPOSED) == divided(COMPOSED)
    text = f"image,label\n{COMPOSED}/1.png,{COMPOSED}\n{COMPOSED}/2.png,{DECOMPOSED}"
    root = lay_out(tmp_path / "t", f"{DECOMPOSED}/1.png", f"{DECOMPOSED}/2.png", **{"t.csv": text})
    assert list(labelled_images(root / "t.csv")) == [
        (root / DECOMPOSED / "1.png", COMPOSED),
        (root / DECOMPOSED / "2.png", COMPOSED),
    ]


FOLDERS = {
    "Roboflow": {
        "train/_classes.csv": "filename, Ripe, label, Unlabeled\n1.png, 1, 0, 0\n9.png, 0, 0, 1",
        "test/_classes.csv": "filename, Ripe, label\n1.png, 0, 1",
    },
    "imagefolder": {
        "train/metadata.csv": "file_name,text\n1.png,Ripe",
        "test/metadata.jsonl": '{"file_name": "1.png", "label": "label"}',
    },
    "one metadata file": {"metadata.csv": "file_name,kind\ntrain/1.png,Ripe\ntest/1.png,label"},
    "Kaggle": {
        "train.csv": "id,breed\n1,Ripe",
        "test.csv": "image_id,class\n1.png,label",
        "sample_submission.csv": "id,label\n1,0",
    },
    "split column": {"labels.csv": "filename,target,split\n1,Ripe,train\n1,label,Testing"},
    "text files": {"train/1.txt": "Ripe\n", "test/1.txt": "\ufefflabel"},
}


@pytest.mark.parametrize("form", FOLDERS)
def test_a_folder_with_labels_beside_its_images(tmp_path, form):
    lay_out(tmp_path, "train/1.png", "test/1.png", **FOLDERS[form])
    assert labels_of(tmp_path) == {
        "train/1.png": ("train", "Ripe"),
        "test/1.png": ("test", "label"),
    }


def test_a_test_table_without_its_answers_is_not_given_another_column(tmp_path, capfd):
    tables = {"train.csv": "id,site,target\n1,arm,mole", "test.csv": "id,site\n1,leg"}
    lay_out(tmp_path, "train/1.png", "test/1.png", **tables)
    assert labels_of(tmp_path) == {"train/1.png": ("train", "mole")}
    assert "the file test.csv" in capfd.readouterr().err


def test_words_in_an_images_name_are_no_splits(tmp_path):
    names = ["a cat", "a train", "test tubes"]
    root = lay_out(tmp_path / "in", *(f"{name}.png" for name in names))
    save_lines(root / "metadata.jsonl", [{"file_name": f"{n}.png", "caption": n} for n in names])
    queries = [e.query for e in built(root, tmp_path / "out", "kind=datasets").episodes("train")]
    assert sorted((q.id, *q.answers) for q in queries) == [
        ("train-0", "a cat"),
        ("train-1", "a train"),
        ("train-2", "test tubes"),
    ]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"labels.csv": "id,label\nk,a"}, "could be k.jpg or k.png"),
        ({"labels.csv": "id,class,target\nk.png,a,b"}, "could be class or target"),
        ({"a.csv": "id,label\nk.png,a", "b.csv": "id,label\nk.png,b"}, "could each be the train"),
        ({"boxes.csv": "filename,class,xmin\nk.png,a,3"}, "holds boxes"),
        ({"k.txt": "0 50 50 20 10"}, "is no box in shares of the image's sides"),
    ],
)
def test_what_is_ambiguous_is_refused(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        built(lay_out(tmp_path / "in", "k.png", "k.jpg", **files), tmp_path / "out")


def test_tars_beside_their_parquet_notes_are_shards(tmp_path):
    write_tar(Folder(tmp_path), "00000.tar", [("1.png", image_bytes(1)), ("1.txt", b"one")])
    pyarrow.parquet.write_table(pa.table({"caption": ["one"]}), tmp_path / "00000.parquet")
    assert [row.answers for row in rows_of(tmp_path)] == [("one",)]


def test_numbered_folders_beside_their_parquet_notes_are_no_classes(tmp_path):
    for name in ("00000", "00001"):
        lay_out(tmp_path, f"{name}/1.jpg", **{f"{name}/1.txt": f"of {name}"})
        pyarrow.parquet.write_table(pa.table({"status": ["success"]}), tmp_path / f"{name}.parquet")
    assert [row.answers for row in rows_of(tmp_path)] == [("of 00000",), ("of 00001",)]


def task(image, *choices, **more):
    results = [[{"type": "choices", "from_name": "c", "value": {"choices": [c]}}] for c in choices]
    return {"data": {"photo": image}, "annotations": [{"result": r} | more for r in results]}


def test_label_studio_exports(tmp_path):
    lay_out(tmp_path, "shots/red 1.png", "shots/blue.png")
    tasks = [
        task("/data/upload/3/0a1b2c3d-blue.png", "blue", "blue"),
        task("/data/local-files/?d=shots/red%201.png", "red"),
        task("blue.png", "red", was_cancelled=True),
    ]
    flat = [
        {"image": t["data"]["photo"], "choice": c}
        for t, c in zip(tasks, ("blue", "red"), strict=False)
    ]
    expected = {"shots/blue.png": ("train", "blue"), "shots/red 1.png": ("train", "red")}
    for name, records in (("full.json", tasks), ("flat.json", flat)):
        path = save_json(tmp_path / name, records)
        assert labels_of(path, images=str(tmp_path / "shots")) == expected
        assert "Set images=FOLDER" in rows_of(path)[0].reason
    (row,) = rows_of(save_json(tmp_path / "two.json", [task("shots/blue.png", "red", "blue")]))
    assert "its annotations disagree" in row.reason


def class_shard(path, labels):
    features = {"label": {"names": ["ripe", "unripe"], "_type": "ClassLabel"}}
    images = [{"bytes": image_bytes(f"{path.name}{n}"), "path": None} for n in range(len(labels))]
    table = pa.table({"image": images, "label": labels})
    described = {"huggingface": json.dumps({"info": {"features": features}})}
    path.parent.mkdir(exist_ok=True)
    pyarrow.parquet.write_table(table.replace_schema_metadata(described), path)
    return path


def test_a_shard_names_its_classes_and_its_split(tmp_path):
    first, hidden = rows_of(class_shard(tmp_path / "test-00000-of-00001.parquet", [1, -1]))
    assert (first.answers, first.split) == (("unripe",), "test")
    assert (hidden.reason, hidden.fault) == ("it has no label", False)


def class_table(root, name, header, line):
    names = [(f"{n}.png", ("ripe", "unripe")[n % 2]) for n in range(4)]
    text = "\n".join([header, *(line(*pair) for pair in names)])
    return lay_out(root, *(name for name, _ in names), **{name: text})


SOURCES = {
    "table": lambda root: class_table(root, "t.csv", "image,label", "{},{}".format) / "t.csv",
    "Kaggle": lambda root: class_table(root, "labels.csv", "id,kind", lambda a, b: f"{a[0]},{b}"),
    "Roboflow": lambda root: class_table(
        root,
        "_classes.csv",
        "filename,ripe,unripe",
        lambda a, b: f"{a},{b == 'ripe'},{b != 'ripe'}",
    ),
    "Label Studio": lambda root: (
        class_table(root, "t.json", "", lambda *pair: json.dumps(task(*pair))) / "t.json"
    ),
    "shard": lambda root: class_shard(root / "part.parquet", [0, 1, 0, 1]),
    "folders": lambda root: lay_out(
        root, "ripe/1.png", "ripe/2.png", "unripe/1.png", "unripe/2.png"
    ),
}


@pytest.mark.parametrize("form", SOURCES)
def test_any_source_of_classes_serves_episodes_fewshot_and_examples(tmp_path, form):
    source = SOURCES[form](tmp_path / "in")
    assert sorted(label for _, label in labelled_images(source)) == ["ripe"] * 2 + ["unripe"] * 2
    dataset = built(source, tmp_path / "out", "ways=2", "labels=made_up")
    assert [sorted(e.labels) for e in dataset.episodes("train")] == [["ripe", "unripe"]] * 4
    (trial,) = FewShot(data=str(source), ways=2, split="all", limit=3).trials(ImageBank())
    assert [sorted(q.candidates) for q in trial.questions] == [["ripe", "unripe"]] * 3


def test_a_table_holds_out_the_classes_that_fewshot_asks(tmp_path):
    lines = [f"{name}{n}.png,{name}" for name in ("ant", "bee", "cat", "dog") for n in range(2)]
    root = lay_out(tmp_path, *(line.split(",")[0] for line in lines))
    table = save_text(root / "t.csv", "\n".join(["image,label", *lines]))
    classes = built(table, tmp_path / "out", "ways=2").manifest.classes
    assert classes == {"train": ["bee", "dog"], "test": ["ant", "cat"]}
    (trial,) = FewShot(data=str(table), ways=2, limit=2).trials(ImageBank())
    assert {q.episode.query.answers[0] for q in trial.questions} == {"ant", "cat"}


def test_examples_come_from_the_training_split_and_fewshot_asks_the_test_split(tmp_path):
    root = own_splits(tmp_path)
    assert {image.parts[-3] for image, _ in labelled_images(root)} == {"train"}
    (trial,) = FewShot(data=str(root), ways=2, limit=8).trials(ImageBank())
    assert all(":test/" in question.episode.query.id for question in trial.questions)


def test_ask_takes_its_examples_from_a_table(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("mmicl.predictors.loading.load_predictor", lambda *_: Fake(guess))
    table = SOURCES["table"](tmp_path)
    outcome = cli("ask", tmp_path / "1.png", "--model", "tiny", "--examples", table, "--shots", 1)
    assert "2 examples of 2 labels" in outcome.err


def test_lettered_columns_are_options(tmp_path):
    encoded = base64.b64encode(image_bytes(1)).decode()
    lines = [
        "index\tquestion\thint\tA\tB\tC\tanswer\timage",
        f"7\tWhich?\tLook.\t\tred\tblue\tB\t{encoded}",
        "8\tWhat?\t\t\t\t\tA cat\t7",
    ]
    first, second = rows_of(save_text(tmp_path / "t.tsv", "\n".join(lines)))
    assert (first.question, first.options) == ("Look. Which?", ("red", "blue"))
    assert (first.answers, second.answers, second.options) == (("red",), ("A cat",), ())
    assert first.pictures[0].data == second.pictures[0].data == image_bytes(1)
    (row,) = rows_of(
        lay_out(tmp_path, "1.png", **{"s.csv": "image,a,b,answer\n1.png,2,3,5"}) / "s.csv"
    )
    assert (row.options, row.answers) == ((), ("5",))


@pytest.mark.parametrize("options", ["red||blue", ["red", None, "blue"], "['P', 'Q', 'blue']"])
def test_a_letter_counts_the_options_that_are_missing(tmp_path, options):
    record = {"question": "Which?", "options": options, "answer": "C"}
    assert rows_of(save_lines(tmp_path / "t.jsonl", [record]))[0].answers == ("blue",)


@pytest.mark.parametrize(
    "images", [{"image_1": "a.png", "image_2": "b.png"}, {"image": ["a.png", "b.png"]}]
)
def test_numbered_markers_name_their_images(tmp_path, images):
    record = {"question": "Is <image 2> like <image 1>?", "options": "['<image 2>', 'no']"}
    path = save_lines(
        lay_out(tmp_path, "a.png", "b.png") / "t.jsonl", [record | images | {"answer": "A"}]
    )
    (row,) = rows_of(path)
    assert (row.question, row.answers) == ("Is {image_1} like {image_0}?", ("{image_1}",))
