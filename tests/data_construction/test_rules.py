"""The rule tasks, judged by rules written out again here, and by what the files' names say."""

import io
import json
import re
from collections import Counter, defaultdict

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from fakes import Fake, evaluated
from helpers import built, digests
from mmicl.episodes.prompt import render
from mmicl.io.images.decoding import content_hash
from mmicl_data.generators.rules.canvas import Canvas
from mmicl_data.generators.rules.writing import RulesConfig, plan_rules, write_rules

SMALL = {"train": 400, "images": 100}
TAUGHT = {
    "operator": {"sum", "difference", "product"},
    "clock": {"sum", "difference", "blue", "red"},
    "outlier": {"colour", "shape", "size"},
    "counting": {"red", "green", "blue"},
    "same": {"colour", "shape", "size"},
}
TABLES = ["train/{}", "validation/{}", "test/{}", "test/{}_unseen"]
RESPECTS = ["colour", "shape", "size", "pattern", "ground"]
CORNERS = ["top left", "top right", "bottom left", "bottom right"]
COLOURS = {"red": (215, 40, 40), "green": (35, 160, 60), "blue": (40, 80, 220)}
COLOURS |= {"yellow": (240, 205, 30), "purple": (150, 50, 190)}
every_task = pytest.mark.parametrize("task", TAUGHT)
every_table = pytest.mark.parametrize("table", TABLES)


def scene(row):
    return row["image"].split("/")[1].split(".")[0]


def looks(row):
    return [dict(zip(RESPECTS, look.split("-"), strict=True)) for look in scene(row).split("_")]


def solved(row):
    """An image's answer under each rule that a person might think of."""
    task = row["image"].split("/")[0]
    if task in ("operator", "clock"):
        a, b = map(int, re.findall(r"\d+", scene(row)))
        by_rule = {"sum": a + b, "difference": abs(a - b), "product": a * b, "blue": a, "red": b}
        by_rule |= {"larger": max(a, b), "smaller": min(a, b), "a - b": a - b, "b - a": b - a}
    elif task == "counting":
        by_rule = {colour: scene(row).count(colour[0]) for colour in COLOURS}
        by_rule |= {"total": sum(by_rule.values()), "most": max(by_rule.values())}
    elif task == "same":
        left, right = looks(row)
        by_rule = {key: "yes" if left[key] == right[key] else "no" for key in RESPECTS}
        by_rule["identical"] = "yes" if left == right else "no"
    else:
        columns = {key: [look[key] for look in looks(row)] for key in RESPECTS}
        by_rule = {
            key: corner
            for key, values in columns.items()
            for corner, value in zip(CORNERS, values, strict=True)
            if values.count(value) == 1
        }
    return {rule: str(answer) for rule, answer in by_rule.items()}


def fitting(shown):
    return set.intersection(
        *(
            {rule for rule, answer in solved(row).items() if answer == row["answer"]}
            for row in shown
        )
    )


@pytest.fixture(scope="module")
def plan():
    return plan_rules(RulesConfig(**SMALL))


def episodes(plan, table, task):
    rows = {row["id"]: row for row in plan[0][f"{table.format(task)}.jsonl"]}
    asked = [row for row in rows.values() if row["split"] == table.split("/")[0]]
    assert len(asked) >= 200
    return [(row, [rows[name] for name in row["demonstrations"]]) for row in asked]


@every_task
@every_table
def test_exactly_one_rule_fits_and_it_gives_the_answer(plan, task, table):
    for query, shown in episodes(plan, table, task):
        (rule,) = fitting(shown)
        assert (rule, solved(query)[rule]) == (query["category"], query["answer"])
        assert len({row["question"] for row in (query, *shown)}) == 1
        assert scene(query) not in map(scene, shown)


@every_task
@every_table
def test_the_best_guesser_that_sees_all_but_the_demonstrations_images_is_at_chance(
    plan, task, table
):
    """It has learnt the very table by heart: its best answer for each image and text."""
    answers, drawn = defaultdict(Counter), episodes(plan, table, task)
    for query, shown in drawn:
        answers[query["image"], *(row["answer"] for row in shown)][query["answer"]] += 1
    chance = {"same": 1 / 2, "clock": 1 / 4}.get(task, 1 / 3) if "unseen" not in table else 1 / 2
    best = sum(max(counts.values()) for counts in answers.values()) / len(drawn)
    assert best == pytest.approx(chance, abs=0.015)


@every_task
def test_copying_the_most_similar_demonstration_is_near_chance(plan, task):
    """Similarity is told what each image shows, which no image encoder would be."""

    def alike(one, other):
        if task == "same":  # Whether two figures match is the skill that is asked for.
            pairs = zip(looks(one), looks(other), strict=True)
            return sum(len(a.items() & b.items()) for a, b in pairs)
        return sum(solved(one)[rule] == solved(other)[rule] for rule in TAUGHT[task])

    drawn = episodes(plan, "test/{}", task)
    hits = [
        max(shown, key=lambda row: alike(row, q))["answer"] == q["answer"] for q, shown in drawn
    ]
    assert np.mean(hits) < (0.6 if task == "same" else 0.45)


@every_task
def test_training_sees_no_held_out_scene_image_or_rule(plan, task):
    train, validation, test, unseen = (episodes(plan, table, task) for table in TABLES)
    scenes = [{scene(query) for query, _ in split} for split in (train, validation, test + unseen)]
    assert sum(map(len, scenes)) == len(set.union(*scenes))
    assert not {scene(row) for _, shown in test + unseen for row in shown} & scenes[2]
    images = {query["image"] for query, _ in train}
    assert len(images) <= 100
    assert not images & {row["image"] for query, shown in test for row in (query, *shown)}
    rules = [{query["category"] for query, _ in split} for split in (train, test, unseen)]
    assert rules[0] == rules[1] == TAUGHT[task] and len(rules[2] - rules[0]) == 2


@every_task
@pytest.mark.parametrize("split", ["train", "test"])
def test_steps_name_the_rule_or_state_it(plan, task, split):
    rows = {row["id"]: row for row in plan[0][f"{split}/{task}_steps.jsonl"]}
    assert {"named", "stated"} <= {row["category"] for row in rows.values()}
    for row in rows.values():
        if row["category"] == "named":
            assert fitting([rows[name] for name in row["demonstrations"]]) == {row["answer"]}
        elif row["category"] == "stated":
            (rule,) = (rule for rule in TAUGHT[task] if rule in row["question"])
            assert (solved(row)[rule], row["demonstrations"]) == (row["answer"], [])


def painted(plan, task):
    """Some rows of the test, each with its pixels at 256 px."""
    for table in TABLES[2:]:
        for row, _ in episodes(plan, table, task)[:24:4]:
            drawing = plan[1][f"test/{row['image']}"]
            drawing.scene.paint(canvas := Canvas(drawing.seed))
            yield row, np.array(Image.open(io.BytesIO(canvas.jpeg())).reduce(2), dtype=int)


def ink(pixels, colour):
    return np.abs(pixels - COLOURS[colour]).max(axis=-1) < 30


def test_the_discs_in_an_image_are_those_of_its_name(plan):
    for row, pixels in painted(plan, "counting"):
        for colour in COLOURS:
            count = ndimage.label(ndimage.binary_erosion(ink(pixels, colour), iterations=3))[1]
            assert str(count) == solved(row)[colour]


def test_a_clocks_hands_point_at_the_numbers_of_its_name(plan):
    for row, pixels in painted(plan, "clock"):
        for hand in ("blue", "red"):
            down, across = np.array(ndimage.center_of_mass(ink(pixels, hand))) - 128
            assert round(np.arctan2(across, -down) * 6 / np.pi) % 12 == int(solved(row)[hand]) % 12


@pytest.mark.parametrize("task", ["outlier", "same"])
def test_the_figures_in_an_image_have_the_looks_of_its_name(plan, task):
    corners = (
        [(0, 0), (0, 128), (128, 0), (128, 128)] if task == "outlier" else [(64, 0), (64, 128)]
    )
    for row, pixels in painted(plan, task):
        for (top, left), look in zip(corners, looks(row), strict=True):
            cell = pixels[top : top + 128, left : left + 128]
            assert max(COLOURS, key=lambda colour: ink(cell, colour).sum()) == look["colour"]
            assert (np.ptp(np.nonzero(ink(cell, look["colour"]))[1]) > 66) == (
                look["size"] == "big"
            )
            assert (cell[4, 4].max() < 80) == (look["ground"] == "dark")
            assert (cell[56:72, 64].min(axis=-1).max() > 200) == (look["pattern"] == "striped")


def test_a_task_does_not_depend_on_the_others_but_on_the_seed():
    def table(tasks, seed):
        config = RulesConfig(tasks=tasks, seed=seed, held_out=4, **SMALL)
        return plan_rules(config)[0]["test/same.jsonl"]

    assert table("same", 0) == table("counting,same", 0) != table("same", 1)


FEW = RulesConfig(tasks="operator", held_out=12, shots=2, **SMALL)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_rules(FEW, out := tmp_path_factory.mktemp("rules"))
    return out


def test_the_same_command_finishes_the_folder_and_another_is_refused(cli, folder):
    before, words = digests(folder), ["tasks=operator", "held_out=12", "shots=2", "train=400"]
    next(folder.glob("test/operator/*")).unlink()
    cli("rules", "--out", folder, *words, "images=100")
    assert "images was 100" in cli("rules", "--out", folder, *words, status=2).err
    assert digests(folder) == before


@pytest.mark.parametrize(
    ("word", "message"), [("shots=1", "greater than or equal to 2"), ("tasks=sums", "'operator'")]
)
def test_unfit_settings_are_refused(cli, tmp_path, word, message):
    assert message in cli("rules", "--out", tmp_path / "out", word, status=2).err


def test_the_preset_builds_each_row_with_its_own_demonstrations(folder, tmp_path):
    others = [f"sources.{task}=null" for task in TAUGHT if task != "operator"]
    episodes = list(built("rules", tmp_path, f"root={folder}", *others).episodes("train"))
    assert len(episodes) >= 400
    for episode in episodes:
        assert [s.category for s in episode.demonstrations] == [episode.query.category] * 2
    assert render(episodes[0]).text.count("What is the result?") == 3


def test_a_solver_scores_100_and_chance_without_the_demonstrations_images(folder, tmp_path):
    table = folder / "test/operator.jsonl"
    rows = [json.loads(line) for line in table.read_text().splitlines()]
    seen = {content_hash((folder / "test" / row["image"]).read_bytes()): row for row in rows}

    def solve(prompt, _):
        *shown, query = (seen[digest] for digest in prompt.images)
        answers = re.findall(r"result\? (\d+)", prompt.words)
        told = [row | {"answer": answer} for row, answer in zip(shown, answers, strict=False)]
        return f"It is {solved(query)[fitting(told).pop() if told else 'sum']}."

    for images, expected in ((True, 100), (False, 100 / 3)):
        out, settings = tmp_path / str(images), {"demonstration_images": images, "limit": 3}
        (trial,) = evaluated("generated_rules", table, Fake(solve), out, **settings)["trials"]
        assert (trial["n"], trial["metrics"]["accuracy"]) == (9, pytest.approx(expected))
        assert trial["baselines"]["chance"]["accuracy"] == pytest.approx(100 / 3)
