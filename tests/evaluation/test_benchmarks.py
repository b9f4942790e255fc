"""Each benchmark, on data written as its publisher describes it, with predictors of known skill."""

import json

import numpy as np
import pytest

from fakes import Fake, configured, evaluated, perfect
from helpers import save_lines, save_text
from mmicl.episodes.prompt import render
from mmicl.io.images.bank import ImageBank
from mmicl_eval.benchmarks import BUILT_IN
from published_data import FOUR, HUB_FORMS, NAMES, hub_records, laid_out, saved, vqav2, winoground

BEST = {"mme": 600, "coco": 1000, "flickr30k": 1000}


@pytest.mark.parametrize("name", NAMES)
def test_a_perfect_model_scores_the_most_and_its_files_score_the_same(cli, tmp_path, name):
    """The model's answers come from the reader, whose truths `test_truths.py` states."""
    data, out = laid_out(name, tmp_path), tmp_path / "out"
    metrics = evaluated(name, data, perfect(configured(name, data)), out)["metrics"]
    assert next(iter(metrics.values())) == pytest.approx(BEST.get(name, 100))
    (folder,) = (out / "submission").iterdir()
    official = folder if name == "mme" else next(folder.iterdir())
    for given in ([out], [official, "--data", data]):
        assert (
            json.loads(cli("score", name, "--json", "--predictions", *given).out)["metrics"]
            == metrics
        )


YES, FIRST, TIED = Fake(lambda *_: "yes"), Fake(lambda _, row: row[0]), Fake(lambda *_: None)


@pytest.mark.parametrize(
    ("name", "predictor", "expected"),
    [
        ("mme", YES, {"perception": 100, "cognition": 50, "count": 50}),
        ("pope", YES, {"f1": 200 / 3, "accuracy": 50, "yes": 100}),
        ("hateful_memes", YES, {"auc": 50}),
        ("winoground", YES, {"text": 0, "image": 0, "group": 0}),
        ("winoground_mmicl", TIED, {"text": 0, "image": 0, "group": 0}),
        ("raven", YES, {"accuracy": 0}),
        ("mmbench", FIRST, {"accuracy": 0}),
        ("nextqa", FIRST, {"accuracy": 25}),
        ("nextqa", TIED, {"accuracy": 0}),
        ("visdial", TIED, {"mrr": 25}),
        ("visdial", FIRST, {"mrr": 62.5}),
        ("bongard_hoi", YES, {"accuracy": 50}),
        ("scienceqa", FIRST, {"with_image": 100 / 3, "without_image": 100, "image_gap": 200 / 3}),
    ],
)
def test_blind_models_score_what_theory_gives(tmp_path, name, predictor, expected):
    metrics = evaluated(name, laid_out(name, tmp_path), predictor, tmp_path / "out")["metrics"]
    assert {key: metrics[key] for key in expected} == pytest.approx(expected)


def asked(name, data, **settings):
    benchmark = configured(name, data, **settings)
    questions = benchmark.asked(benchmark.trials(ImageBank())[-1].questions)
    return [render(question.episode) for question in questions]


def test_the_two_winoground_protocols_show_one_image_or_both(tmp_path):
    data = laid_out("winoground", tmp_path)
    single, both = asked("winoground", data), asked("winoground_mmicl", data)
    assert (
        [p.target for p in single[:4]] == [p.target for p in both[:4]] == ["yes", "no", "no", "yes"]
    )
    assert {len(p.images) for p in single} == {1} and "b on a" not in single[0].text
    assert {len(p.images) for p in both} == {2} and "b on a 0" in both[0].text


def test_iq_50_does_not_keep_the_right_answer_first(tmp_path):
    targets = np.array([p.target for p in asked("raven", laid_out("raven", tmp_path))])
    assert len(set(np.flatnonzero(targets == "yes") % 6)) > 3


def test_a_bongard_query_has_six_examples_of_each_side(tmp_path):
    for prompt in asked("bongard_hoi", laid_out("bongard_hoi", tmp_path)):
        assert (prompt.text.count("Answer: yes"), prompt.text.count("Answer: no")) == (6, 6)
        assert len(set(prompt.images)) == 13


def test_demonstrations_come_from_the_training_split_and_a_hidden_split_is_submitted(tmp_path):
    vqav2(tmp_path, "train2014")
    vqav2(tmp_path, "test2015")
    model, out = Fake(lambda *_: "cat"), tmp_path / "out"
    assert evaluated("vqav2", tmp_path, model, out, shots=2)["metrics"] == {}
    submitted = json.loads((out / "submission/2-shot/results.json").read_text())
    assert submitted == [{"question_id": n, "answer": "cat"} for n in FOUR]
    for n, prompt in enumerate(model.asked):
        assert prompt.text.count("Answer: w") == 2 and f"w{n}" not in prompt.text


@pytest.mark.parametrize("name", HUB_FORMS)
def test_the_hugging_face_form(tmp_path, name):
    data = saved(tmp_path / "data", test=hub_records(name))
    results = evaluated(name, data, perfect(configured(name, data)), tmp_path / "out")
    assert results["trials"][0]["n"] == 4
    assert next(iter(results["metrics"].values())) == pytest.approx(
        {**BEST, "mme": 200}.get(name, 100)
    )


@pytest.mark.parametrize("name", NAMES)
def test_a_wrong_layout_is_named_before_any_model_loads(cli, tmp_path, name):
    save_text(tmp_path / "data" / "notes.md", "x")
    words = "--model", tmp_path, "--data", tmp_path / "data", "--out", tmp_path / "out"
    assert "expected layout" in cli("eval", name, *words, status=2).err


def pair_scores(path, items):
    pairs = ["c0_i0", "c0_i1", "c1_i0", "c1_i1"]
    lines = [
        {"label": f"{number}_{pair}", "score": score}
        for number, scores in enumerate(items)
        for pair, score in zip(pairs, scores, strict=False)
    ]
    return save_lines(path, lines[::-1])


def test_winoground_is_scored_from_its_authors_files(cli, tmp_path):
    both, text_only, neither = [9, 1, 1, 9], [2, 8, 1, 9], [1, 9, 9, 1]
    path = pair_scores(tmp_path / "clip.jsonl", [both, text_only, text_only, neither])
    for data in ([], ["--data", laid_out("winoground", tmp_path)]):
        outcome = cli("score", "winoground", "--predictions", path, *data, "--json")
        assert json.loads(outcome.out)["metrics"] == {"text": 75, "image": 25, "group": 25}
        assert "has 4 questions, where the published set has 400" in outcome.err


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["0_c0_i0", "0_c0_i1", "0_c1_i0"], "lacks 1 of 4 predictions, such as '0/c1_i1'"),
        (["0_c0_i0", "0_c0_i0"], "line 2: the label '0_c0_i0' is there twice"),
        (["0_c0_i0", "0_c2_i0"], "line 2: the label '0_c2_i0' is not like"),
    ],
)
def test_a_faulty_winoground_score_file_is_named(cli, tmp_path, labels, message):
    path = save_lines(tmp_path / "s.jsonl", [{"label": label, "score": 1} for label in labels])
    assert message in cli("score", "winoground", "--predictions", path, status=2).err


def test_the_list_says_what_each_needs(cli):
    listing = cli("eval", "--list").out
    assert listing.count("Needs ") == len(BUILT_IN) and "facebook/winoground" in listing


def test_a_suite_prints_ours_beside_the_published(cli, trained, tmp_path):
    winoground(tmp_path / "root" / "winoground")
    words = "--model", trained, "--data", tmp_path / "root", "--out", tmp_path / "out"
    lines = {
        line.split("  ")[1]: line
        for line in cli("eval", "paper", *words).out.splitlines()
        if "  " in line
    }
    assert "not run" in lines["MME perception"] and "1381.74" in lines["MME perception"]
    assert " to " in lines["Winoground group, MMICL's way"]
    assert "MMICL-XXL (published)" in (tmp_path / "out" / "report.html").read_text()
