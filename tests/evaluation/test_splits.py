"""Which questions a benchmark asks: its split, its size, its limit, and what memory that takes."""

import tracemalloc

import datasets
import pytest

import mmicl.layouts
from fakes import Fake, configured, evaluated
from helpers import image_bytes, question_rows, save_image, save_json, save_lines, save_table
from mmicl.io.errors import UserError
from mmicl.io.images.bank import ImageBank
from mmicl.layouts import ImageSource, Layout, Row
from mmicl_eval.benchmarks import Published
from published_data import hub_records, laid_out, saved

YES = Fake(lambda *_: "yes")


def trial_of(name, data, **settings):
    return configured(name, data, **settings).trials(ImageBank())[-1]


def ids(trial):
    return [question.episode.query.id for question in trial.questions]


def nlvr2_files(root, **counts):
    for name, count in counts.items():
        record = {"sentence": "S", "label": "True"}
        lines = [record | {"identifier": f"{name}-0-0-{n}"} for n in range(count)]
        save_lines(root / f"{name}.json", lines)
        for side in (0, 1):
            save_image(root / "images" / name / f"{name}-0-0-img{side}.png")
    return root


def test_nlvr2_asks_its_public_test_set_alone_and_knows_its_size(tmp_path, capfd):
    trial = trial_of("nlvr2", nlvr2_files(tmp_path, test1=6967, test2=3, dev=2), limit=5)
    assert {name[:5] for name in ids(trial)} == {"test1"}
    assert (trial.setting["split_size"], trial.setting["published_set"]) == (6967, "test-P")
    notes = capfd.readouterr().err
    assert "the test split is test1, without test2" in notes and "Warning" not in notes


def test_another_part_is_asked_by_name_and_another_size_is_named(tmp_path, capfd):
    data = nlvr2_files(tmp_path, test1=1, test2=3, dev=2)
    trial = trial_of("nlvr2", data, layout={"parts": "test2"})
    assert ids(trial) == ["test2-0-0-0", "test2-0-0-1", "test2-0-0-2"]
    assert trial.setting["published_set"] is None
    assert "3 questions, where the published set has 6,967 (test-P)" in capfd.readouterr().err
    assert trial_of("nlvr2", data, layout={"parts": "dev"}).setting["split"] == "validation"
    with pytest.raises(UserError, match=r"has no part 'tset2'\. Did you mean 'test2'"):
        trial_of("nlvr2", data, layout={"parts": "tset2"})
    with pytest.raises(UserError, match="no part of the test split"):
        trial_of("nlvr2", data, layout={"parts": "dev"}, split="test")


def test_a_missing_split_is_named(tmp_path, capfd):
    trial_of("nlvr2", data := nlvr2_files(tmp_path, dev=2))
    assert "has no test split: asking its validation split" in capfd.readouterr().err
    with pytest.raises(UserError, match="has no test questions"):
        trial_of("nlvr2", data, split="test")


def test_a_generated_set_is_not_held_to_a_published_size(tmp_path, capfd):
    trial = trial_of("generated_pairs", laid_out("winoground", tmp_path))
    assert "published_set" not in trial.setting and "Warning" not in capfd.readouterr().err


def test_nlvr2_on_the_hub_is_its_unbalanced_public_test_set(tmp_path):
    counts = {"balanced_test_public": 1, "unbalanced_test_public": 3, "unbalanced_test_unseen": 2}
    splits = {name: hub_records("nlvr2", range(count)) for name, count in counts.items()}
    assert ids(trial_of("nlvr2", saved(tmp_path, **splits))) == ["0", "1", "2"]


def test_vqav2s_testdev_is_a_hidden_test_set(tmp_path):
    def hidden(numbers):
        return [record | {"answers": None} for record in hub_records("vqav2", numbers)]

    known = hub_records("vqav2", [0, 1])
    data = saved(tmp_path, validation=known, testdev=hidden([2]), test=hidden([2, 3]))
    assert ids(trial_of("vqav2", data)) == ["0", "1"]
    assert ids(trial_of("vqav2", data, split="test")) == ["2", "3"]
    assert ids(trial_of("vqav2", data, layout={"parts": "testdev"})) == ["2"]


def test_coco_on_the_hub_is_scored_where_its_captions_are_published(tmp_path):
    hidden = [record | {"answer": ["None"]} for record in hub_records("coco", [2, 3])]
    data = saved(tmp_path / "in", val=hub_records("coco", [0, 1]), test=hidden)
    assert ids(trial_of("coco", data)) == ["0.jpg", "1.jpg"]
    assert evaluated("coco", data, YES, tmp_path / "out", split="test")["metrics"] == {}


def test_karpathys_file_divides_flickr30k_on_the_hub(tmp_path, capfd):
    records = [r | {"filename": f"{r['img_id']}.jpg"} for r in hub_records("flickr30k")]
    data = saved(tmp_path / "in", test=records)
    assert len(ids(trial_of("flickr30k", data))) == 4
    assert "1,000 (Karpathy's test)" in (notes := capfd.readouterr().err)
    assert "layout.karpathy=" in notes
    listed = [{"filename": f"{n}.jpg", "split": s} for n, s in enumerate(["train", "test", "val"])]
    layout = {"karpathy": str(save_json(tmp_path / "k.json", {"images": listed}))}
    (question,) = trial_of("flickr30k", data, layout=layout, shots=1).questions
    assert (question.episode.query.id, question.episode.demonstrations[0].id) == ("1", "0")


def test_parquet_is_read_as_a_file_and_from_a_folder_with_configurations(tmp_path):
    card = "---\nconfigs:\n"
    for subset, numbers in (("cn", [0]), ("en", [1, 2])):
        file = tmp_path / subset / "dev-0.parquet"
        datasets.Dataset.from_list(hub_records("mmbench", numbers)).to_parquet(file)
        card += f"- config_name: {subset}\n  data_files: [{{split: dev, path: {subset}/dev-*}}]\n"
    (tmp_path / "README.md").write_text(f"{card}---\n")
    assert ids(trial_of("mmbench", tmp_path)) == ["1", "1000001", "2", "1000002"]
    assert ids(trial_of("mmbench", tmp_path, layout={"subset": "cn"})) == ["0", "1000000"]
    trial = trial_of("mmbench", tmp_path / "cn" / "dev-0.parquet")
    assert (ids(trial), trial.setting["split"]) == (["0", "1000000"], "validation")


def test_a_limit_counts_the_questions_that_are_asked(tmp_path):
    rows = question_rows(30)
    for row in rows[5:]:
        row["image"] = f"missing-{row['image']}"
    table = save_table(tmp_path / "t.csv", rows)
    assert len(set(ids(trial_of("table", table, limit=4, on_error="skip")))) == 4
    everything = ids(trial_of("table", table, limit=9, on_error="skip"))
    assert everything == ["r0", "r1", "r2", "r3", "r4"]


@pytest.mark.parametrize("name", ["vqav2", "table"])
def test_rows_that_are_not_asked_hold_no_image(tmp_path, name):
    def peak(count):
        padded = [image_bytes(0) + bytes([n % 256]) * 50_000 for n in range(count)]
        records = [{"image": {"bytes": data}, "question": "Q", "answer": "a"} for data in padded]
        benchmark = configured(name, saved(tmp_path / str(count), test=records), limit=3)
        tracemalloc.start()
        assert len(benchmark.trials(ImageBank())[0].questions) == 3
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    assert peak(900) - peak(600) < 300 * 5_000


def test_shots_beside_named_demonstrations_are_not_passed_over(tmp_path, capfd):
    splits = zip(question_rows(3), ["r2", "", ""], ["test", "test", "train"], strict=True)
    rows = [row | {"demonstrations": names, "split": split} for row, names, split in splits]
    trial_of("table", table := save_table(tmp_path / "t.csv", rows))
    assert "name their own" not in capfd.readouterr().err
    trial_of("table", table, shots=1)
    assert (
        "1 of 2 questions name their own demonstrations, so --shots applies"
        in capfd.readouterr().err
    )


def test_shots_are_refused_where_every_row_names_its_demonstrations(tmp_path):
    rows = zip(question_rows(2), ["r1", ""], ["test", "train"], strict=True)
    cells = [row | {"demonstrations": names, "split": split} for row, names, split in rows]
    with pytest.raises(UserError, match="--shots cannot apply"):
        evaluated("table", save_table(tmp_path / "t.csv", cells), YES, tmp_path / "out", shots=4)


class Receipts(Layout):
    def read(self):
        for path in self.files("*.txt"):
            image = ImageSource(str(path.with_suffix(".png")))
            yield Row(str(path), path.stem, "vqa", (image,), (path.read_text(),), "Total?")


class ReceiptTotals(Published):
    kind = "receipts"
    needs = "NAME.png beside NAME.txt"


def test_another_packages_benchmark_reads_its_files_and_the_hugging_face_form(
    tmp_path, monkeypatch
):
    monkeypatch.setitem(mmicl.layouts.BUILT_IN, "receipts", Receipts)
    save_image(tmp_path / "own" / "a.png").with_suffix(".txt").write_text("9.50")
    saved(tmp_path / "hub", test=hub_records("vizwiz", [3]))
    for folder, expected in (("own", ("a", "9.50")), ("hub", ("3", "w3"))):
        (trial,) = ReceiptTotals(data=str(tmp_path / folder)).trials(ImageBank())
        assert [(q.episode.query.id, q.episode.query.answers[0]) for q in trial.questions] == [
            expected
        ]
