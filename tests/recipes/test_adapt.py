"""The recipe that tries every way of answering: how it divides rows, chooses and reports."""

import json
import shutil
from collections import Counter

import pytest

import mmicl
from helpers import save_image, save_lines, save_text, tinted
from jobs import log_of
from mmicl.api.rank.monitoring import train_with_benchmark
from mmicl.io.errors import UserError
from mmicl.recipes.adapt.division import Holdout, divide
from mmicl.recipes.adapt.labelled import read_labelled
from mmicl.recipes.adapt.verdict import TriedWay, conclusions
from mmicl.shards.reader import Dataset
from mmicl.training.job import prepare_job
from mmicl_eval.compare.comparing import Cell
from tiny_models import saved_model

SHOPS = {"Red": (230, 20, 20), "Green": (20, 230, 20), "Blue": (20, 20, 230)}
WAYS = {"zero_shot", "few_shot", "retrieved", "nearest_example", "lora", "in_context_tuned"}


def bills(folder, name, numbers):
    """The shop follows from an image's colour. The total is each bill's own."""
    rows = []
    for number in numbers:
        shop = list(SHOPS)[number % 3]
        (folder / "img").mkdir(parents=True, exist_ok=True)
        tinted(SHOPS[shop], number).save(folder / f"img/{number}.png")
        rows.append({"image": f"img/{number}.png", "answer": {"shop": shop, "sum": f"{number}"}})
    return save_lines(folder / name, rows)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory, models):
    return {
        "model": {"pretrained": str(saved_model("smolvlm", models))},
        "tuning": {"log_to": [], "precision": "fp32"},
        "most_steps": 2,
    }


@pytest.fixture(scope="module")
def adapted(tmp_path_factory, tiny, world):
    home = tmp_path_factory.mktemp("adapt")
    bills(home / "bills", "train.jsonl", range(15))
    bills(home / "bills", "test.jsonl", range(60, 70))
    settings = {"holdout.least_validation": 3, "evaluate.max_new_tokens": 30}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "mmicl.api.train._launch",
            lambda config, words, ranks: train_with_benchmark(prepare_job(config, words), world),
        )
        return mmicl.run("adapt", home / "out", data=home / "bills", **tiny, **settings)


def test_the_way_that_is_best_on_validation_rows_is_chosen_and_all_are_tested(adapted):
    summary = adapted.to_dict()
    assert (summary["metric"], summary["chosen"]) == ("fields", "nearest_example")
    assert summary["methods"].keys() == WAYS
    assert (summary["folds"], summary["rows"]) == (1, {"validation": 3, "test": 10})
    for name, figures in summary["methods"].items():  # A random model reads nothing.
        expected = 50 if name == "nearest_example" else 0
        assert (figures["validation"], figures["test"]) == (expected, expected)
    assert summary["methods"]["lora"]["from_chosen"]["points"] == -50
    costs = {name: summary["methods"][name]["cost"].get("images") for name in WAYS}
    assert costs == dict.fromkeys(WAYS, 3) | {"zero_shot": 1, "lora": 1, "nearest_example": None}
    page = (adapted.path / "report.html").read_text()
    for part in (
        "answer is chosen",
        "on 3 validation rows",
        "By field",
        "What do the examples add?",
    ):
        assert part in page


def learnt(out, part, name):
    """The totals of the bills that a training was given."""
    episodes = Dataset(out / "episodes" / part / name).episodes("train")
    samples = (sample for e in episodes for sample in (e.query, *e.demonstrations))
    return {int(json.loads(sample.answers[0])["sum"]) for sample in samples}


def test_both_trainings_read_as_many_images_and_no_held_out_row(adapted):
    assert len(mmicl.load(adapted).way.examples) == 15  # Validation rows have joined them.
    for name, batch_size in (("lora", 3), ("in_context_tuned", 1)):
        totals, run = learnt(adapted.path, "fold1", name), adapted.path / "train/fold1" / name
        assert len(totals) == 12 and totals < set(range(15))
        assert len(log_of(run, "loss")) == 2
        assert json.loads((run / "run.json").read_text())["config"]["batch_size"] == batch_size


def test_with_several_folds_the_tested_weights_train_on_all_rows(
    tmp_path, tiny, in_process, monkeypatch
):
    bills(tmp_path / "bills", "train.jsonl", range(10))
    bills(tmp_path / "bills", "test.jsonl", [21])
    settings = {"holdout.least_validation": 4, "evaluate.max_new_tokens": 30, **tiny}
    out, ways = tmp_path / "out", "nearest_example,lora"
    save_text(tmp_path / "odd.py", "def shopless(reply, truths): return 'Red' not in reply")
    monkeypatch.syspath_prepend(tmp_path)
    settings["evaluate.metric"] = "odd:shopless"
    summary = mmicl.run("adapt", out, data=tmp_path / "bills", methods=ways, **settings).to_dict()
    assert (summary["metric"], summary["methods"]["lora"]["test"]) == ("shopless", 100)
    assert summary["methods"]["nearest_example"]["test"] == 0  # The test's one bill is Red's.
    assert (summary["folds"], summary["rows"]["validation"]) == (2, 4)
    assert learnt(out, "all", "lora") == set(range(10))
    first, second = (set(range(10)) - learnt(out, fold, "lora") for fold in ("fold1", "fold2"))
    assert len(first) == len(second) == 2 and not first & second


def test_the_folder_stands_for_the_chosen_way_wherever_it_is_moved(adapted, tmp_path):
    moved = shutil.copytree(adapted.path, tmp_path / "moved")
    tinted(SHOPS["Green"], 99).save(tmp_path / "new.png")
    mmicl.predict(tmp_path / "new.png", model=moved, out=tmp_path / "answers.jsonl")
    assert json.loads((tmp_path / "answers.jsonl").read_text())["prediction"]["shop"] == "Green"


def test_class_labels_get_the_classifier_as_one_more_way(tmp_path, tiny, models):
    for number in range(30):
        shop = list(SHOPS)[number % 3]
        (tmp_path / "classes" / shop).mkdir(parents=True, exist_ok=True)
        tinted(SHOPS[shop], number).save(tmp_path / "classes" / shop / f"{number}.png")
    settings = tiny | {"methods": "zero_shot,classifier", "holdout.least_validation": 1}
    settings = {key: settings[key] for key in settings.keys() - {"tuning", "most_steps"}}
    summary = mmicl.run("adapt", tmp_path / "out", data=tmp_path / "classes", **settings).to_dict()
    assert (summary["metric"], summary["chosen"]) == ("accuracy", "classifier")
    assert summary["methods"]["classifier"]["test"] == 100
    assert summary["rows"]["test"] == 6


def divided(path, **holdout):
    def refuse(problem):
        raise UserError(problem)

    rows = read_labelled(str(path), {}, "", refuse)
    return divide(
        rows.examples, rows.splits, Holdout(**holdout), str(path), by_answer=rows.are_classes
    )


def table(folder, count, **columns):
    rows = [
        {"image": save_image(folder / f"{n}.png", n).name, "answer": f"text {n}"}
        | {key: cell(n) for key, cell in columns.items()}
        for n in range(count)
    ]
    return save_lines(folder / "rows.jsonl", rows)


@pytest.mark.parametrize(
    ("rows", "test", "validation"), [(13, 3, [2] * 5), (50, 10, [8, 8]), (100, 20, [16])]
)
def test_few_rows_are_held_out_in_more_folds(tmp_path, rows, test, validation):
    division = divided(table(tmp_path, rows))
    assert len(division.test) == test
    assert [len(fold.validation) for fold in division.folds.values()] == validation
    for fold in division.folds.values():
        assert sorted([*fold.train, *fold.validation, *division.test]) == list(range(rows))


def test_a_group_is_never_parted_and_labels_are_spread_evenly(tmp_path):
    division = divided(table(tmp_path / "groups", 60, group=lambda n: f"g{n // 3}"))
    for part in (division.test, *(fold.validation for fold in division.folds.values())):
        assert set(Counter(row // 3 for row in part).values()) == {3}
    division = divided(table(tmp_path / "labels", 60, answer=lambda n: "abcd"[n % 4] * 2))
    assert Counter(row % 4 for row in division.test) == dict.fromkeys(range(4), 3)


def test_own_splits_are_kept_and_a_copy_of_a_test_image_is_not_learnt(tmp_path):
    path = table(tmp_path, 16, split=lambda n: {0: "test", 1: "val"}.get(n, "train"))
    shutil.copy(tmp_path / "0.png", tmp_path / "2.png")
    division = divided(path)
    assert (division.test, *division.folds.values()) == ([0], (list(range(3, 16)), [1]))


def test_a_damaged_image_is_named_or_its_row_left_out(tmp_path):
    table = bills(tmp_path, "bills.jsonl", range(14))
    (tmp_path / "img/3.png").write_bytes(b"not an image")
    with pytest.raises(UserError, match=r"bills\.jsonl.*4.*3\.png"):
        divided(table)
    problems = []
    rows = read_labelled(str(table), {}, "", problems.append)
    assert len(problems) == 1 and len(rows.splits) == len(rows.examples) == 13
    assert "img/3.png" not in [sample.id for sample in rows.examples.samples]


def test_too_few_rows_are_refused_with_the_number_needed(tmp_path, cli):
    refusal = cli("run", "adapt", "--data", table(tmp_path, 9), "--out", tmp_path / "o", status=2)
    assert "has 9 training rows" in refusal.err and "At least 13 are needed" in refusal.err
    assert not (tmp_path / "o").exists()


@pytest.mark.parametrize(
    ("points", "interval", "expected"),
    [
        (-1.0, (-6, 4), "LoRA is cheaper, and as good: -1.0 (-6.0 to +4.0) points."),
        (-7.0, (-16, 2), "LoRA is cheaper, and may be as good"),
        (-12.0, (-20, -4), "Every cheaper way is clearly worse."),
        (6.0, (1, 11), "LoRA did better on the test rows"),
    ],
)
def test_the_report_says_when_a_cheaper_way_is_as_good(points, interval, expected):
    chosen = TriedWay("in_context_tuned", 70, Cell(70, (60, 80)), {"cost": {"images": 3}}, [{}])
    lora = TriedWay("lora", 60, Cell(0, (0, 0), points, interval), {"cost": {"images": 1}}, [{}])
    (said,) = conclusions(chosen, [lora])
    assert said.startswith(expected)
