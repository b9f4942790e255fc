"""Recipes with arms, and the comparison of their results."""

import json
import shlex
from itertools import cycle, product
from pathlib import Path

import pytest

import mmicl
from fakes import Fake, configured, perfect
from helpers import (
    last_of_each,
    question_rows,
    save_image,
    save_json,
    save_lines,
    save_table,
)
from mmicl.models.checkpoint import find_checkpoint, read_info
from mmicl.outputs.results import read_results
from mmicl.shards.reader import Dataset
from mmicl_eval.benchmarks.scoring import read_predictions
from mmicl_eval.compare.arms import report_arms
from mmicl_eval.running.suites import Suite, run_suite
from published_data import bongard_hoi
from tiny_models import flan_t5_instructblip

ROLES = ("human", "gpt")
TINY = [
    "model=tiny",
    *(f"stage{n}.{change}" for n in (1, 2) for change in ("steps=2", "batch_size=4", "log_to=[]")),
    *("tasks.train=24", "tasks.held_out=16", "tasks.coco=null", "evaluate.limit=12"),
    *("episodes.episodes=40", "episodes.sources.crops=null"),
]


def test_arms_train_are_compared_and_are_skipped_once_finished(
    cli, in_process, tmp_path, monkeypatch
):
    for name in ("caltech101", "omniglot"):
        for kind, number in product(range(24), range(16)):
            save_image(tmp_path / name / f"kind_{kind}" / f"{number}.png", f"{name}{kind}/{number}")
    words = ["run", "ablations", "--data", tmp_path, "--out", out := tmp_path / "out", *TINY]
    words += ["only=full,stage1,none,lora", "arms.full.seeds=1", "arms.none.seeds=1"]
    printed = cli(*words, "audits=which_photograph").out
    results, page = read_results(out, "arms"), (out / "report.html").read_text()
    assert list(results["means"]) == ["Reference", "Relations", "In context", "All"]
    assert list(results["metrics"]) == ["full", "stage1", "none", "lora"]
    assert results["tasks"]["Relations"]["Odd one out"]["chance"] == 25
    assert "need the images" in page and "| lora" in printed
    assert len(list((out / "episodes").iterdir())) == 2
    asked = read_predictions(out / "arms/none-seed0/test/odd/predictions/0-shot.jsonl")[1]
    bare = " ".join(prediction.prompt for prediction in asked)
    assert bare and "<image0>" not in bare and "option" not in bare
    assert mmicl.load(out).fingerprint == mmicl.load(out / "arms/full-seed0/stage2").fingerprint
    assert not mmicl.load(out / "arms/none-seed0/stage2").made_up_labels
    cli("export", out, "--out", tmp_path / "export", "--form", "small")
    card = (tmp_path / "export" / "README.md").read_text()
    assert "**odd.**" in card and "shuffle audit" in card
    monkeypatch.setattr(
        "mmicl.predictors.loading.load_predictor",
        lambda *_, **__: pytest.fail("A model was loaded."),
    )
    cli(*words, "audits=which_photograph")
    assert read_results(out) == results


def long_sources(data):
    """Conversations of 60 turns, a question too long by itself, and questions on ten images."""
    save_image(data / "llava" / "a.png")
    talks = [[f"What else happens in part {n}?", "A dog runs on. " * 9] * 30 for n in range(9)]
    talks += [["Tell me more. " * 400, "No."]] * 9
    records = [
        {"id": str(n), "image": "a.png"}
        | {"conversations": [{"from": f, "value": v} for f, v in zip(cycle(ROLES), talk)]}
        for n, talk in enumerate([[f"<image>\n{first}", *rest] for first, *rest in talks])
    ]
    save_json(data / "llava" / "llava_instruct_150k.json", records)
    save_image(data / "vcr" / "vcr1images" / "a.png")
    boxes = [[n, n, 20 + n, 20 + n, 1] for n in range(9)]
    save_json(data / "vcr" / "vcr1images" / "a.json", {"boxes": boxes})
    record = {"img_fn": "a.png", "metadata_fn": "a.json", "objects": ["person"] * 9}
    record |= {"question": ["Why", "do", [*range(9)], "wait", "?"], "answer_label": 1}
    record |= {"answer_choices": [[[n], "is", "late", "."] for n in range(4)]}
    save_lines(data / "vcr" / "train.jsonl", [record | {"annot_id": f"t{n}"} for n in range(30)])


def test_the_papers_recipe_runs_on_real_samples(cli, in_process, samples, tmp_path):
    """With the preset's limits, Flan-T5's own tokenizer and 32 slots, on a tiny model."""
    (data := tmp_path / "data").mkdir()
    for name in ("coco_mini", "vqav2", "refcoco", "scienceqa", "iconqa", "raven", "websrc"):
        (data / name.removesuffix("_mini")).symlink_to(samples / name)
    long_sources(data)
    bongard_hoi(data / "bongard_hoi")
    recipe = Path(__file__).with_name("paper-on-samples.yaml")
    model, out = f"model.pretrained={flan_t5_instructblip(tmp_path / 'model')}", tmp_path / "out"
    ended = cli("run", recipe, model, "--data", data, "--seed", 3, "--out", out)
    printed, arm = ended.out, out / "arms" / "full-seed3"
    assert "are too long for the model (1,152 tokens" in ended.err
    assert "among 2 copies" in ended.err
    (built,) = map(Dataset, (out / "episodes").iterdir())
    assert 10 in {len(episode.query.images) for episode in built.episodes("train")}
    assert read_info(find_checkpoint(arm / "stage2")).model.qformer_text == "none"
    asked = read_predictions(next(arm.glob("eval/bongard_hoi/predictions/*")))[1]
    assert [(p.prompt.count("<image"), p.dropped_demonstrations) for p in asked] == [(13, 0)] * 2
    assert read_results(arm / "eval" / "vqav2")["settings"]["seed"] == 3
    lines = {line.split("  ")[1]: line for line in printed.splitlines() if "  " in line}
    assert " to " in lines["VQAv2, 4 shots"] and "70.56" in lines["VQAv2, 4 shots"]
    assert "not run" in lines["MME perception"]
    assert "published" in (tmp_path / "out" / "report.html").read_text()


def planned(cli, monkeypatch, *words):
    monkeypatch.setattr("mmicl.training.dry_run.describe_job", lambda config, *_: config)
    monkeypatch.setattr("mmicl.training.dry_run.job_text", lambda config: config.model.pretrained)
    lines = cli("run", *words, "--dry-run").out.splitlines()
    return [shlex.split(line)[1:] for line in lines if line.startswith("mmicl ")], lines[-1]


def test_arms_share_builds_and_take_equal_steps(cli, monkeypatch):
    commands, _ = planned(cli, monkeypatch, "ablations")
    builds = [command for command in commands if command[:2] == ["build", "abilities"]]
    trainings = [command for command in commands if "small-stage2" in command]
    assert (len(builds), len(trainings)) == (10, 12)
    assert len({word for command in trainings for word in command if word[:6] == "steps="}) == 1


@pytest.mark.parametrize("size", ["xl", "xxl"])
def test_the_papers_recipes_go_from_raw_data_to_its_tables(cli, monkeypatch, size):
    commands, model = planned(cli, monkeypatch, f"paper-{size}")
    assert [command[0] for command in commands] == ["build", "train", "eval", "report"]
    assert (commands[0][1], commands[2][1]) == ("mic", "paper")
    assert model.endswith(f"instructblip-flan-t5-{size}")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["only=ful"], "Did you mean 'full'"),
        (["arms.lora.stage2.step=1"], "Did you mean 'steps'"),
        (["arms.none.episodes.declaration=1"], "Did you mean 'declarations'"),
        (["evaluate.runs.od.limit=1"], "Did you mean 'odd'"),
        (["evaluate.runs.odd=1"], "runs.NAME.KEY"),
        (["audits=od"], "Did you mean 'odd'"),
        (["tasks.trian=30"], "Did you mean 'train'"),
        (["stage1=null"], "there is no Stage I"),
        (["arms.stage1.seeds=2"], "so no seeds"),
        (["tasks=null", "split=validation"], "evaluate.split"),
        (["evaluate.runs.odd.precision=bf16"], "share one model"),
        (["data=null"], "Give --data"),
    ],
)
def test_mistakes_stop_it_before_any_work(cli, tmp_path, words, message):
    removed = tuple(word.replace("=null", ".") for word in words if word.endswith("=null"))
    usual = [word for word in TINY if not word.startswith(removed)]
    words = last_of_each(f"data={tmp_path}", *usual, *words)
    given = "run", "ablations", "--out", tmp_path / "out", *words
    assert message in cli(*given, status=2).err
    assert not (tmp_path / "out").exists()


def test_tasks_count_equally_and_differences_are_paired(tmp_path):
    sizes, truths = {"few": 20, "many": 60}, {}
    for name, size in sizes.items():
        rows = [row | {"options": "a0|a1|a2"} for row in question_rows(size)]
        rows = [row | {"question": f"{name} {row['question']}"} for row in rows]
        truths[name] = perfect(configured("table", save_table(tmp_path / f"{name}.csv", rows)))
    suite = Suite(
        runs={name: {"benchmark": "table", "data": f"{name}.csv"} for name in sizes},
        tables={"Both": {"lines": {name: {"run": name} for name in sizes}}},
    )

    def knowing(*known):
        def rule(prompt, candidates):
            name = "few" if "few" in prompt.text else "many"
            return truths[name].rule(prompt, candidates) if name in known else None

        folder = "-".join(["knows", *known])
        run_suite(suite, tmp_path, {}, lambda: Fake(rule, folder), tmp_path / folder)
        return folder

    arms = {"first": [knowing("many")], "other": [knowing("few"), knowing()]}
    arms |= {"same": arms["first"], "better": [knowing("few", "many")]}
    text = report_arms(tmp_path, {n: {"evaluations": e, "paper": "lower"} for n, e in arms.items()})
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["metrics"] == pytest.approx(
        {"first": 50, "other": 25, "same": 50, "better": 100}
    )
    other = results["means"]["All"]["arms"]["other"]
    assert other["seeds"] == [50, 0] and other["difference"]["points"] == -25
    ours = [direction["ours"] for direction in results["directions"].values()]
    assert ours == ["", "lower", "unclear", "higher"] and "+50.0 (" in text


def test_a_line_is_compared_on_its_own_shots_and_category(tmp_path):
    rows = [row | {"options": "a0|a1|a2"} for row in question_rows(24)]
    rows = [
        row | {"category": "ab"[n % 2], "split": "test" if n < 20 else "train"}
        for n, row in enumerate(rows)
    ]
    save_table(tmp_path / "t.csv", rows)
    lines = {"Bare": {"shots": 0}, "Shown": {"shots": 1}, "Again": {}, "Half": {"category": "a"}}
    suite = Suite(
        runs={"t": {"benchmark": "table", "data": "t.csv", "shots": [0, 1]}},
        tables={"T": {"lines": {name: line | {"run": "t"} for name, line in lines.items()}}},
    )
    knowing = perfect(configured("table", tmp_path / "t.csv", shots=[1]))

    def with_shots(prompt, candidates):
        return knowing.rule(prompt, candidates) if len(prompt.images) > 1 else None

    run_suite(suite, tmp_path, {}, lambda: Fake(with_shots), tmp_path / "e")
    report_arms(tmp_path, {name: {"evaluations": ["e"], "paper": None} for name in "xy"})
    tasks = read_results(tmp_path)["tasks"]["T"]
    assert {name: (task["n"], task["arms"]["x"]["score"]) for name, task in tasks.items()} == {
        "Bare": (20, 0),
        "Shown / Again": (20, 100),
        "Half": (10, 100),
    }
