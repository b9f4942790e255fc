"""One data set gives the same rows in every form and every command, and test data stays so."""

import json
import random
import tarfile
from pathlib import Path

import datasets
import openpyxl
import pandas
import pytest
from PIL import Image

import mmicl
from fakes import Fake
from helpers import built, image_bytes, save_image, save_json, save_lines, save_table, save_text
from mmicl.api.in_memory import as_path
from mmicl.classifier.examples import Examples, read_examples
from mmicl.classifier.queries import check_reader, read_queries
from mmicl.io.config import parse_overrides, read_yaml
from mmicl.io.errors import UserError
from mmicl.io.images.bank import ImageBank
from mmicl.layouts.rows import Row
from mmicl.layouts.source import Source
from mmicl.shards.reader import Dataset
from mmicl.shards.writer import tar_blocks
from mmicl_eval.benchmarks.fewshot import FewShot

WORDS = ["007", "1", "1.0", "1.50", "NA", "None", "nan", "-1", "café", "true", "1e3", "red fox"]


def forms(rng):
    """Random labelled images in the working folder, and each way of giving them."""
    labels = rng.sample(WORDS, 3)
    rows = [
        {"image": f"photos/{split}/{label}/{n}.png", "label": label}
        for split in ("train", "test")
        for label in labels
        for n in range(rng.randint(2, 3))
    ]
    rng.shuffle(rows)
    for row in rows:
        save_image(Path(row["image"]), row["image"], (8, 8))
    stated = [row | {"split": row["image"].split("/")[1]} for row in rows]
    for split in ("train", "test"):
        own = [row | {"image": f"../{row['image']}"} for row in rows if split in row["image"]]
        save_table(Path(f"tables/{split}.csv"), own)
    pandas.DataFrame(stated).to_parquet("rows.parquet")
    return stated, {
        "CSV": save_table(Path("rows.csv"), rows),
        "JSON Lines": save_lines(Path("rows.jsonl"), stated),
        "Parquet": Path("rows.parquet"),
        "class folders": Path("photos"),
        "a folder of tables": Path("tables"),
        "DataFrame": pandas.DataFrame(rows),
        "Dataset": datasets.Dataset.from_list(rows).cast_column("image", datasets.Image()),
    }


@pytest.mark.parametrize("seed", range(3))
def test_every_form_gives_the_same_rows_in_every_command(tmp_path, monkeypatch, seed):
    monkeypatch.chdir(tmp_path)
    rows, given = forms(random.Random(seed))
    bank, labels = ImageBank(), {row["label"] for row in rows}
    expected = {
        split: {(bank.add(Path(r["image"])), r["label"]) for r in rows if r["split"] == split}
        for split in ("train", "test")
    }
    for name, data in given.items():
        dataset = Dataset(mmicl.build(data, f"out/{name}/set", ways=2, workers=1).path)
        for split, pairs in expected.items():
            queries = (episode.query for episode in dataset.episodes(split))
            assert {(q.images[0].hash, *q.answers) for q in queries} == pairs, name
        asked = mmicl.evaluate("table", Fake(lambda *_: "x"), data, f"out/{name}/eval")
        truths = sorted(label for _, label in expected["test"])
        assert sorted(asked.to_pandas().label) == truths, name
        with as_path("data", data, {}) as path:
            (trial,) = FewShot(data=path, ways=3, limit=60).trials(ImageBank())
            samples = [s for q in trial.questions for s in q.episode.demonstrations]
            assert {(s.images[0].hash, *s.answers) for s in samples} == expected["test"], name
            examples = {(bank.add(image), label) for image, label in read_examples(path)}
            assert examples == expected["train"], name
            if name != "a folder of tables":  # It holds no image.
                labelled = {
                    (bank.add(q.image), q.truth) for q in read_queries(Path(path), labels, {})
                }
                assert labelled == expected["train"] | expected["test"], name


def splits_of(path, **settings):
    return [row.split for row in Source.resolve(path, settings).reader().rows()]


def chat(image, **more):
    turns = [{"role": "user", "content": "<image>?"}, {"role": "assistant", "content": "a"}]
    return {"messages": turns, "images": [str(image)], **more}


def question(image, **more):
    return {"image": str(image), "question": "?", "answer": "a", **more}


@pytest.mark.parametrize("record", [question, chat])
@pytest.mark.parametrize(
    ("name", "image", "more", "split"),
    [
        ("test.jsonl", "1.png", {}, "test"),
        ("PetsTest.jsonl", "1.png", {"split": ""}, "test"),
        ("held-out.jsonl", "1.png", {}, "test"),
        ("test/rows.jsonl", "1.png", {}, "test"),
        ("test/annotations/rows.jsonl", "1.png", {}, "test"),
        ("val_2.jsonl", "1.png", {}, "validation"),
        ("train.jsonl", "test/1.png", {}, "test"),
        ("rows.jsonl", "field_test/1.png", {}, "test"),
        ("rows.jsonl", "test_tubes/1.png", {}, "train"),
        ("rows.jsonl", "1.png", {"split": "Testing"}, "test"),
        ("rows.jsonl", "1.png", {"subset": "test"}, "test"),
        ("rows.jsonl", "1.png", {"is_test": True}, "test"),
        ("rows.jsonl", "1.png", {"subset": "kitchen"}, "train"),
        ("rows.jsonl", "test/1.png", {"split": "train"}, "train"),
        ("rows.jsonl", "val2014/1.png", {}, "train"),
        ("contest.jsonl", "1.png", {}, "train"),
        ("dev/rows.jsonl", "1.png", {}, "train"),
        ("test/project/rows.jsonl", "1.png", {}, "train"),
    ],
)
def test_a_file_folder_or_column_names_the_split(tmp_path, record, name, image, more, split):
    image = save_image((tmp_path / name).parent / image)
    assert splits_of(save_lines(tmp_path / name, [record(image, **more)])) == [split]


@pytest.mark.parametrize("record", [question, chat])
def test_group_and_split_are_mapped_in_the_same_way(tmp_path, record):
    image = save_image(tmp_path / "1.png")
    path = save_lines(tmp_path / "a.jsonl", [record(image), record(image, who="p1", part="test")])
    rows = list(
        Source.resolve(path, {"columns": {"group": "who", "split": "part"}}).reader().rows()
    )
    assert (rows[0].split, rows[1].split, rows[1].group) == ("train", "test", "p1")
    with pytest.raises(UserError, match=r"columns.group: .* 'whom'. Did you mean 'who'"):
        splits_of(path, columns={"group": "whom"})


def test_a_column_of_any_name_a_sheet_or_a_key_holds_rows_out(tmp_path):
    def table(*cells):
        return save_table(tmp_path / "t.csv", [question("1.png", use=cell) for cell in cells])

    assert splits_of(table("train", "", "test")) == ["train", "train", "test"]
    assert splits_of(table("test", "lecture")) == ["train", "train"]
    assert splits_of(save_json(tmp_path / "t.json", {"test": [question("1.png")]})) == ["test"]
    pandas.DataFrame([question("1.png")]).to_excel(tmp_path / "t.xlsx", sheet_name="Test")
    assert splits_of(tmp_path / "t.xlsx") == ["test"]


def test_any_layout_under_a_test_name_is_held_out(tmp_path):
    for name in ("pets_test/cat/1.png", "pets_test/dog/1.png", "test/1.png"):
        save_image(tmp_path / name)
    save_text(tmp_path / "test/1.txt", "a caption")
    members = [("1.png", image_bytes(1)), ("1.txt", b"a caption")]
    (tmp_path / "test-000.tar").write_bytes(b"".join(tar_blocks(members)))
    record = {"input_text": "?", "input_image": [], "output_text": "a"}
    save_lines(tmp_path / "test/mic/records.jsonl", [record])
    (tmp_path / "train").mkdir()
    for name in ("pets_test", "test-000.tar", "test/mic"):
        assert set(splits_of(tmp_path / name)) == {"test"}, name
    assert splits_of(tmp_path / "test", kind="caption_files") == ["test"]
    assert splits_of(tmp_path / "test/mic", splits="test") == ["test"]
    assert splits_of(tmp_path / "pets_test", as_split="train") == ["train"] * 2


@pytest.mark.parametrize(
    "files",
    [
        {"meta/test.txt": "cat/2\ndog/2"},
        {"test_list.txt": "images/cat/2.png 0\r\nimages/dog/2.png 1"},
        {
            "images.txt": "1 cat/1.png\n2 cat/2.png\n3 dog/1.png\n4 dog/2.png",
            "train_test_split.txt": "1 1\n2 0\n3 1\n4 0",
        },
        {
            "labels.csv": "image,label,set\n"
            + "".join(
                f"images/{c}/{n}.png,{c},{s}\n"
                for c in ("cat", "dog")
                for n, s in ((1, "train"), (2, "test"))
            )
        },
    ],
)
def test_a_list_beside_class_folders_holds_images_out(tmp_path, files):
    for name in ("cat/1", "cat/2", "dog/1", "dog/2"):
        save_image(tmp_path / f"images/{name}.png")
    for name, text in files.items():
        save_text(tmp_path / name, text)
    rows = Source.resolve(tmp_path).labelled().rows()
    assert sorted((r.answers[0], r.pictures[0].path[-5], r.split) for r in rows) == [
        (label, *rest) for label in ("cat", "dog") for rest in (("1", "train"), ("2", "test"))
    ]


def answers_of(tmp_path, rows, **settings):
    records = [{"question": "?", "options": options, "answer": answer} for options, answer in rows]
    read = Source.resolve(save_lines(tmp_path / "t.jsonl", records), settings).reader().rows()
    return [row.answers[0] if isinstance(row, Row) else row.reason for row in read]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([("x|y", "(B)"), ("x|y", "b."), ("x|y", "B) y"), ("x|y", "Option A")], "yyyx"),
        ([("x|y", 1), ("x|y", 0)], "yx"),
        ([("x|y", 1), ("x|y", 2)], "xy"),
        ([("5|1", 1), ("1|7", 7)], "17"),
        ([("1|2|3", 1), ("1|2|3", 2)], "12"),
        ([("2|1|0", "0"), ("1|0|2", "1")], "01"),
    ],
)
def test_an_answer_is_an_option_its_letter_or_its_place(tmp_path, rows, expected):
    assert answers_of(tmp_path, rows) == list(expected)


def test_answers_that_read_two_ways_are_refused_until_settled(tmp_path):
    rows = [("2|1|0", 0), ("1|0|2", 1)]
    with pytest.raises(UserError, match=r"Set answer_is=option or answer_is=place_from_0$"):
        answers_of(tmp_path, rows)
    assert answers_of(tmp_path, rows, answer_is="place_from_0") == ["2", "0"]
    assert answers_of(tmp_path, rows, answer_is="option") == ["0", "1"]
    assert "neither an option" in answers_of(tmp_path, [("x|y", "(A) y")])[0]


@pytest.mark.parametrize(
    ("images", "written", "read"),
    [
        (("image_1", "image_2"), "Is Image 1 like image 2?", "Is {image_0} like {image_1}?"),
        (("image_0", "image_1"), "Is image 1 like image 2?", "Is {image_0} like {image_1}?"),
        (("image_0", "image_1"), "Is image 1 like image 0?", "Is image 1 like image 0?"),
        (("image_1", "image_2"), "Is <image> like <image>?", "Is {image_0} like {image_1}?"),
        (("image",), "<image>\nWhat is image 1?", "What is image 1?"),
    ],
)
def test_a_text_names_the_images_that_it_means(tmp_path, images, written, read):
    record = {name: f"{name}.png" for name in images} | {"question": written, "answer": "a"}
    (row,) = Source.resolve(save_table(tmp_path / "t.csv", [record])).reader().rows()
    assert row.question == read


def test_a_prompt_beside_an_answer_is_the_question(tmp_path):
    record = {"image": "1.png", "prompt": "Which?", "answer": "a"}
    (row,) = Source.resolve(save_table(tmp_path / "t.csv", [record])).reader().rows()
    assert (row.question, row.task) == ("Which?", "vqa")
    with pytest.raises(UserError, match="could be prompt or query"):
        splits_of(save_table(tmp_path / "t.csv", [record | {"query": "What?"}]))


def test_whole_numbers_beside_a_gap_stay_whole(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images = [str(save_image(Path(f"{n}.png"))) for n in range(3)]
    frame = pandas.DataFrame({"image": images, "label": [1, None, 2]})
    frame.to_parquet("t.parquet")
    for data in (frame, frame.convert_dtypes(), frame.to_dict("records"), "t.parquet"):
        with as_path("data", data, {}) as path:
            assert [q.truth for q in read_queries(Path(path), {"1", "2"}, {})] == ["1", "", "2"]
    with pytest.raises(UserError, match=r"The example 1.png has no label"):
        Examples.check(list(zip(map(Path, images), frame.label, strict=True)))


def test_labels_that_differ_in_case_are_one_class_but_for_single_letters(tmp_path):
    labels = ["Red", "red", "red", "a", "A"]
    rows = [{"image": f"{n}.png", "label": label} for n, label in enumerate(labels)]
    table = save_table(tmp_path / "t.csv", rows)
    assert [label for _, label in read_examples(table)] == ["red", "red", "red", "a", "A"]
    pairs = [(tmp_path / row["image"], row["label"]) for row in rows]
    assert Examples.check(pairs).labels == ["A", "a", "red"]
    assert [q.truth for q in read_queries(table, {"RED", "a"}, {})] == [*["RED"] * 3, "a", "A"]


def test_only_the_classifiers_own_table_loses_its_protective_quotes(tmp_path):
    row = {"image": "1.png", "label": "'-1"}
    for more, label in (({}, "'-1"), ({"confidence": 1, "familiarity": 1}, "-1")):
        (query,) = read_queries(save_table(tmp_path / "t.csv", [row | more]), {"-1"}, {})
        assert query.truth == label


@pytest.mark.parametrize(
    ("folders", "truths"),
    [
        ("cat/train cat/test eel/test", ["cat", "cat", "eel"]),
        ("Sea_Horse monday/cat", ["sea horse", "cat"]),
        ("monday tuesday", ["", ""]),
    ],
)
def test_the_true_labels_of_a_folder_of_queries(tmp_path, folders, truths):
    for folder in folders.split():
        save_image(tmp_path / folder / "1.png")
    assert [q.truth for q in read_queries(tmp_path, {"cat", "sea horse"}, {})] == truths


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["columns.category=kind", "on_error=skip"], "columns.category: .* no column 'kind'"),
        (["columns.question=id", "ways=2"], "columns.question has no effect"),
        (["sheet=One"], "sheet= has no effect"),
        (["frames=2"], "frames has no effect"),
        (["answer_is=option"], "answer_is has no effect"),
        (["splits=test"], "splits=test matches no row"),
    ],
)
def test_a_setting_without_effect_is_refused(tmp_path, settings, message):
    table = save_table(tmp_path / "t.csv", [{"id": "a", "image": "1.png", "answer": "x"}])
    with pytest.raises(UserError, match=message):
        built(table, tmp_path / "out", *settings)


def test_a_column_must_be_in_the_examples_or_the_queries(tmp_path):
    table = save_table(tmp_path / "t.csv", [{"image": "in/cat/1.png", "breed": "cat"}])
    check_reader({"columns": {"answer": "breed"}}, [tmp_path / "in", table])
    with pytest.raises(UserError, match="no input has a column 'bred'"):
        check_reader({"columns": {"answer": "bred"}}, [tmp_path / "in", table])
    with pytest.raises(UserError, match="columns= has no effect"):
        check_reader({"columns": {"answer": "breed"}}, [tmp_path / "in"])


def test_a_key_that_is_given_twice_is_refused(tmp_path):
    with pytest.raises(UserError, match="the key 'b' is given twice, on lines 2 and 4"):
        read_yaml(save_text(tmp_path / "a.yaml", "a:\n  b: 1\n  c: 2\n  b: 3"))
    merged = read_yaml(save_text(tmp_path / "a.yaml", "a: &a {b: 1}\nc: {<<: *a, b: 2}"))
    assert merged["c"] == {"b": 2}
    with pytest.raises(UserError, match=r"a\.b is given twice: as '1' and as '2'"):
        parse_overrides(["a.b=1", "a.c=1", "a.b=2"])
    assert parse_overrides(["a.b=1", "a=preset"]) == {"a": {"extends": "preset", "b": "1"}}
    with pytest.raises(UserError, match="shots is given twice"):
        mmicl.build("x.csv", tmp_path / "out", overrides=["shots=1"], shots=2)
    record = '{"question": "?", "answer": "a", "answer": "b"}'
    chats = json.dumps([chat("1.png")]).replace('"images"', '"messages"')
    for name, text in (("t.jsonl", record), ("t.json", f"[{record}]"), ("c.json", chats)):
        with pytest.raises(UserError, match="is given twice"):
            built(save_text(tmp_path / name, text), tmp_path / "out")


def opened(path):
    with Image.open(path) as picture:
        picture.load()
    return picture


@pytest.mark.parametrize("record", [question, chat])
@pytest.mark.parametrize(
    "held", [opened, lambda path: {"bytes": path.read_bytes(), "path": str(path)}]
)
def test_an_image_in_memory_is_held_out_by_its_files_folder(tmp_path, record, held):
    images = [held(save_image(tmp_path / name / "1.png")) for name in ("train", "test")]
    key = "image" if record is question else "images"
    with as_path("data", [record("") | {key: image} for image in images], {}) as path:
        assert splits_of(path) == ["train", "test"]


def test_the_keys_of_joined_frames_name_their_splits(tmp_path):
    frame = pandas.DataFrame([question(save_image(tmp_path / "1.png"))])
    with as_path("data", pandas.concat({"train": frame, "test": frame}), {}) as path:
        assert splits_of(path) == ["train", "test"]


def test_a_merged_cell_holds_for_each_of_its_rows(tmp_path):
    book, name = openpyxl.Workbook(), save_image(tmp_path / "1.png").name
    book.active.append(["image", "question", "answer", "split"])
    for split in ("test", None, None, None):
        book.active.append([name, "?", "a", split])
    book.active.merge_cells("D2:D4")
    book.save(tmp_path / "rows.xlsx")
    assert splits_of(tmp_path / "rows.xlsx") == ["test", "test", "test", "train"]


def test_a_folder_of_shards_names_their_split(tmp_path):
    for split in ("train", "test"):
        (tmp_path / split).mkdir()
        with tarfile.open(tmp_path / split / "0.tar", "w") as tar:
            tar.add(save_image(tmp_path / ".0.png", split), "0.png")
            tar.add(save_text(tmp_path / ".0.txt", split), "0.txt")
    rows = Source.resolve(tmp_path).reader().rows()
    assert [(row.id, row.split) for row in rows] == [
        ("test/0.tar/0", "test"),
        ("train/0.tar/0", "train"),
    ]
    assert splits_of(tmp_path / "test" / "*.tar") == ["test"]


def test_a_folder_of_mic_records_is_not_read_as_its_image_folders(tmp_path):
    for name in ("0a", "0b"):
        save_image(tmp_path / "images" / name / "1.png")
    record = {"input_text": "图?", "input_image": ["images/0a/1.png"], "output_text": "a"}
    save_lines(tmp_path / "train.jsonl", [record])
    assert Source.resolve(tmp_path).kind == "mic"


def test_a_clip_is_held_out_by_its_folder(tmp_path):
    clips = [save_text(tmp_path / name / "1.mp4", "") for name in ("train", "test")]
    rows = [{"video": str(clip), "question": "?", "answer": "a"} for clip in clips]
    assert splits_of(save_lines(tmp_path / "rows.jsonl", rows)) == ["train", "test"]


@pytest.mark.parametrize("kind", ["coco", "coco_instances"])
def test_an_image_in_cocos_format_is_held_out_by_its_folder(tmp_path, kind):
    note = {"caption": "a", "category_id": 1, "bbox": [0, 0, 32, 32], "iscrowd": 0}
    described = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "a"}]}
    for number, name in enumerate(("train/1.png", "test/1.png")):
        save_image(tmp_path / name)
        described["images"].append({"id": number, "file_name": name})
        described["annotations"].append({"id": number, "image_id": number, **note})
    assert splits_of(save_json(tmp_path / "all.json", described), kind=kind) == ["train", "test"]
