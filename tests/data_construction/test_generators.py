"""Each generated answer is checked against what its images' names say that they show."""

import json
import re
from collections import Counter
from pathlib import Path

import pytest

from fakes import Fake, configured, evaluated, perfect
from helpers import built, class_folders, digests
from mmicl.episodes.prompt import render
from mmicl.io.config import PRESETS, read_yaml
from mmicl.io.images.decoding import load_image
from mmicl_data.generators.figures import SPLIT_OF
from mmicl_data.generators.writing import TasksConfig, write_tasks

SPLITS = ("train", "validation", "test")
CONFIG = TasksConfig(photographs="photos", characters="signs", coco=None, train=48, held_out=24)


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    root = tmp_path_factory.mktemp("raw")
    for name in ("photos", "signs"):
        class_folders(root / name, 24, 8)
    return root


@pytest.fixture(scope="module")
def tasks(raw, tmp_path_factory):
    write_tasks(CONFIG, raw, out := tmp_path_factory.mktemp("tasks"))
    return out


def rows(tasks, split, name):
    records = [json.loads(line) for line in (tasks / split / f"{name}.jsonl").open()]
    assert records
    return [row | {"pictures": [v for k, v in row.items() if k[:5] == "image"]} for row in records]


def shows(path):
    """A photograph's class, or a figure's colour and shape."""
    if path.startswith("figures/"):
        return tuple(Path(path).name.split("_")[0].split("-"))
    return Path(path).parent.name.replace("_", " ")


def chosen(row):
    return row["pictures"][int(row["answer"][7:-1])]


def ink(path):
    saturation = load_image(path).convert("HSV").getchannel("S").tobytes()
    return sum(value > 120 for value in saturation)


@pytest.mark.parametrize("split", SPLITS)
def test_answers_follow_from_the_images(tasks, split):
    for row in rows(tasks, split, "which_photograph"):
        named = [p for p in row["pictures"] if re.search(rf"{shows(p)}\b", row["question"])]
        assert named == [chosen(row)]
    for row in rows(tasks, split, "which_figure"):
        named = [p for p in row["pictures"] if " ".join(shows(p)) in row["question"]]
        assert named == [chosen(row)] and SPLIT_OF[shows(chosen(row))] == split
    for row in rows(tasks, split, "same"):
        first, second = row["pictures"]
        assert first != second and (shows(first) == shows(second)) == (row["answer"] == "yes")
    for row in rows(tasks, split, "odd"):
        counts = Counter(map(shows, row["pictures"]))
        assert len(counts) == 2 and counts[shows(chosen(row))] == 1 < max(counts.values())
    for row in rows(tasks, split, "frames"):
        pick = min if "first" in row["question"] else max
        assert pick(row["pictures"], key=lambda p: ink(tasks / split / p)) == chosen(row)


@pytest.mark.parametrize("split", SPLITS)
def test_only_the_demonstrations_reveal_the_rule(tasks, split):
    table = {row["id"]: row for row in rows(tasks, split, "rule")}
    decisive = set()
    for row in table.values():
        own, shown = shows(row["image_0"]), [table[name] for name in row["demonstrations"]]
        assert sorted(Counter(other["answer"] for other in shown).values()) == [2, 2]
        pairs = [{(shows(o["image_0"])[side], o["answer"]) for o in shown} for side in (0, 1)]
        (side,) = (side for side in (0, 1) if len(pairs[side]) == 2)
        assert dict(pairs[side])[own[side]] == row["answer"]
        decisive.add(side)
    assert decisive == {0, 1}


def test_training_sees_nothing_that_is_held_out(tasks):
    def files(*folders):
        return {p.resolve() for name in folders for p in tasks.glob(f"{name}/*/*.png")}

    train, test = files("train/photographs"), files("test/photographs", "test/known")
    validation = files("validation/photographs", "validation/known")
    assert train and test and validation and not (train & test or validation & (train | test))
    assert not {p.parent for p in train} & {p.parent for p in files("test/photographs")}
    for path in tasks.glob("train/figures/*"):
        assert {SPLIT_OF[tuple(k.split("-"))] for k in path.name.split("_")[:-1]} == {"train"}
    for wordings in read_yaml(PRESETS / "tasks.yaml").values():
        assert max(Counter(text for texts in wordings.values() for text in texts).values()) == 1


@pytest.mark.parametrize(
    ("name", "metric", "best"),
    [("pairs", "group", 100), ("matrices", "accuracy", 100), ("checks", "total", 400)],
)
def test_real_benchmark_code_scores_the_sets_under_other_names(tasks, tmp_path, name, metric, best):
    data, name = tasks / "test" / name, f"generated_{name}"
    results = evaluated(name, data, perfect(configured(name, data)), tmp_path)
    assert (results["benchmark"], results["metrics"][metric]) == (name, best)


def test_always_saying_no_is_chance_on_the_checks(tasks, tmp_path):
    results = evaluated("generated_checks", tasks / "test/checks", Fake(lambda *_: "no"), tmp_path)
    assert (results["metrics"]["accuracy"], results["metrics"]["total"]) == (50, 100)


def test_a_pairs_captions_have_the_same_words(tasks):
    for row in rows(tasks, "test", "pairs/examples"):
        first, second = row["caption_0"].split(), row["caption_1"].split()
        assert first != second and sorted(first) == sorted(second)


@pytest.mark.parametrize("in_context", [True, False])
def test_the_preset_builds_them(tasks, tmp_path, in_context):
    settings = f"root={tasks / 'train'}", "sources.crops=null", f"in_context={in_context}"
    episodes = list(built("abilities", tmp_path, *settings, "episodes=200").episodes("train"))
    assert len({episode.source for episode in episodes}) == 12
    assert any(episode.demonstrations for episode in episodes) == in_context
    odd = render(next(episode for episode in episodes if episode.source == "odd"))
    assert re.fullmatch(r"image \d", odd.target) and f"{odd.target} is <image" in odd.text


def test_the_same_command_gives_the_same_files(raw, tasks):
    before = digests(tasks)
    next(tasks.glob("test/figures/*")).unlink()
    write_tasks(CONFIG, raw, tasks)
    assert digests(tasks) == before


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "caltech101 does not exist"),
        (["photographs=few"], "need 12 classes of 8"),
        (["photographs=photos", "characters=null"], "coco=null leaves it out"),
        (["photographs=photos", "characters=null", "coco=null", "class_split.test=0"], "fewer"),
    ],
)
def test_unfit_data_is_refused_before_any_work(cli, raw, tmp_path, words, message):
    class_folders(raw / "few", 3, 2)
    assert message in cli("tasks", raw, "--out", tmp_path / "out", *words, status=2).err
    assert not (tmp_path / "out").exists()
