import io
import json

import numpy as np
import openpyxl
import pytest

from fakes import Fake, configured, evaluated, guess, perfect
from helpers import built, question_rows, save_json, save_lines, save_table, save_text
from mmicl.io.config import parse_overrides
from mmicl.io.errors import UserError
from mmicl_eval.benchmarks import submissions
from mmicl_eval.benchmarks.scoring import read_predictions, summarise
from mmicl_eval.metrics import scores
from mmicl_eval.metrics.choosing import find_choice
from mmicl_eval.metrics.cider import ptb_tokens
from mmicl_eval.metrics.parsing import mme_answer, pope_answer, vqa_normal
from mmicl_eval.metrics.questions import DONT_KNOW, Prediction
from mmicl_eval.metrics.statistics import mean_percent
from mmicl_eval.running import asking
from mmicl_eval.running.runner import evaluate


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    rows = [row | {"options": "a0|a1|a2"} for row in question_rows(30, pictures=15)]
    rows = [row | {"category": f"<c{n % 2}>"} for n, row in enumerate(rows)]
    return save_table(tmp_path_factory.mktemp("table") / "t.csv", rows)


@pytest.mark.parametrize(
    ("reply", "candidates", "expected"),
    [
        ("Yes, there is no doubt.", ["yes", "no"], "yes"),
        ("I know nothing of snow.", ["yes", "no"], None),
        ("I would say no.", ["yes", "no"], "no"),
        ("False", ["yes", "no"], "no"),
        ("Maybe yes, maybe no", ["yes", "no"], None),
        (" Answer: D", list("ABCD"), "D"),
        ("The answer is (B), because A is red.", list("ABCD"), "B"),
        ("A cat is shown, so C.", list("ABCD"), "C"),
        ("E", list("ABCD"), None),
        ("option 1: a cup.", ["a key", "a cup"], "a cup"),
        ("It is dark red.", ["red", "dark red"], "dark red"),
        ("B. 1", ["2", "1"], "1"),
        ("10", ["1", "0"], None),
        ("-1", ["1", "-1"], "-1"),
        ("None.", ["all", "None"], "None"),
    ],
)
def test_wordy_replies(reply, candidates, expected):
    assert find_choice(reply, candidates) == expected


def test_official_parsers_and_normal_forms():
    assert [mme_answer(r) for r in ("Yes.", "Not so", "I think yes")] == ["yes", "no", None]
    assert [pope_answer(r) for r in ("There is not.", "Snow. No more")] == ["no", "yes"]
    assert vqa_normal("The Two dogs' t-shirt, 3.5. Dont!") == "2 dogs' t shirt 3.5 don't"
    assert " ".join(ptb_tokens("A man's T-shirt (red), isn't 3.5 ft.")) == (
        "a man 's t-shirt -lrb- red -rrb- is n't 3.5 ft"
    )


@pytest.mark.parametrize(("matches", "credit"), [(0, 0), (1, 0.3), (2, 0.6), (3, 0.9), (10, 1)])
def test_soft_accuracy_normalises_even_when_all_references_agree(matches, credit):
    prediction = Prediction("q", ["2"] * matches + ["x"] * (10 - matches), reply="Two.")
    assert scores.soft_accuracy([[prediction]]).values[0] == pytest.approx(credit)


def test_an_article_can_be_the_answer_but_silence_cannot():
    items = [[Prediction("q", ["a"] * 10, reply=reply)] for reply in ("A", "")]
    assert scores.soft_accuracy(items).values.tolist() == [1, 0]


def test_auc_equals_scikit_learns():
    from sklearn.metrics import roc_auc_score

    truth, margin = np.random.default_rng(0).integers([2, 6], size=(200, 2)).T
    items = [
        [Prediction("q", [["no", "yes"][t]], **submissions.yes_scores(float(m + t)))]
        for t, m in zip(truth, margin, strict=True)
    ]
    auc = scores.auc(items).measure(np.ones(200))["auc"]
    assert auc == pytest.approx(100 * roc_auc_score(truth, margin + truth))


def test_intervals_resample_whole_images_and_never_vanish():
    values = np.repeat(np.arange(20) % 2, 10).astype(float)
    apart, together = (
        mean_percent(values, groups)[1] for groups in (range(200), np.arange(200) // 10)
    )
    assert apart == pytest.approx([43, 57], abs=1.5) and together == pytest.approx([30, 70], abs=5)
    assert mean_percent(np.ones(20), range(20))[1] == pytest.approx([83.9, 100], abs=0.1)


@pytest.mark.parametrize("selection", ["random", "balanced"])
def test_a_shot_curve_over_seeds(table, tmp_path, selection):
    settings = {"shots": [0, 2], "seeds": 3, "selection": selection}
    none, two = evaluated("table", table, Fake(guess), tmp_path, **settings)["trials"]
    assert (none["n"], two["n"], len(two["seeds"])) == (24, 72, 3)  # A fifth is set aside.
    assert two["metrics"]["accuracy"] == pytest.approx(
        np.mean([s["accuracy"] for s in two["seeds"]])
    )
    assert two["baselines"] == {
        key: {"accuracy": pytest.approx(100 / 3)} for key in ("chance", "majority")
    }
    assert list(two["categories"]) == ["<c0>", "<c1>"]
    predictions = read_predictions(tmp_path / "predictions" / "2-shot.jsonl")[1]
    assert all(len(p.demonstrations) == 2 and p.images[-1] not in p.images[:2] for p in predictions)
    assert len({tuple(p.demonstrations) for p in predictions if p.id == predictions[0].id}) == 3


def test_a_run_resumes_and_never_reuses_another_models_answers(table, tmp_path, monkeypatch):
    def tiring(prompt, candidates):
        if len(first.asked) > 20:
            raise KeyboardInterrupt
        return guess(prompt, candidates)

    monkeypatch.setattr(asking, "CHUNK", 10)
    first, second = Fake(tiring), Fake(guess)
    with pytest.raises(KeyboardInterrupt):
        evaluated("table", table, first, tmp_path / "a")
    with next(tmp_path.glob("a/answers/*/*.jsonl")).open("a") as stream:
        stream.write('["half a li')
    resumed = evaluated("table", table, second, tmp_path / "a")
    assert len(second.asked) == 10
    assert resumed["metrics"] == evaluated("table", table, Fake(guess), tmp_path / "b")["metrics"]
    with pytest.raises(UserError, match="model was 'fake', is now 'other'"):
        evaluated("table", table, Fake(guess, "other"), tmp_path / "a")
    with pytest.raises(UserError, match="template was the default"):
        evaluated("table", table, second, tmp_path / "a", template="{question} {options}")


def test_ranks_share_a_run(table, tmp_path):
    models = [Fake(guess), Fake(guess)]
    assert evaluated("table", table, models[1], tmp_path / "a", ranks=2, rank=1) is None
    shared = evaluated("table", table, models[0], tmp_path / "a", ranks=2, rank=0)
    assert [len(model.asked) for model in models] == [15, 15]
    assert shared["trials"] == evaluated("table", table, Fake(guess), tmp_path / "b")["trials"]


def test_long_prompts_lose_whole_demonstrations_and_the_result_says_so(table, tmp_path):
    model = Fake(guess, most_images=3)
    assert evaluated("table", table, model, tmp_path, shots=4)["trials"][0]["truncated"] == 24
    assert {len(prompt.images) for prompt in model.asked} == {3}


def test_calibration_removes_a_constant_bias(table, tmp_path):
    class Biased(Fake):
        def score_prompts(self, prompts, candidates, images):
            return [
                [row[0] + 5, *row[1:]] for row in super().score_prompts(prompts, candidates, images)
            ]

    knows = perfect(configured("table", table)).rule
    model = Biased(lambda prompt, row: None if "N/A" in prompt.text else knows(prompt, row))
    runs = [
        evaluated("table", table, model, tmp_path / str(on), calibrate=on) for on in (False, True)
    ]
    assert [round(results["metrics"]["accuracy"]) for results in runs] == [33, 100]


@pytest.mark.parametrize("answer_by", ["scoring", "generation"])
def test_abstaining_is_reported_as_coverage(table, tmp_path, answer_by):
    knows = perfect(configured("table", table, abstain=True)).rule
    model = Fake(lambda prompt, row: DONT_KNOW if "Q2" in prompt.text else knows(prompt, row))
    trial = evaluated("table", table, model, tmp_path, abstain=True, answer_by=answer_by)["trials"][
        0
    ]
    expected = {"accuracy": 190 / 3, "coverage": 190 / 3, "accuracy_answered": 100}
    assert (trial["metrics"], trial["unparsable"]) == (pytest.approx(expected), 0)


def test_replies_are_counted_when_unparsable_and_stay_text(table, tmp_path):
    model = Fake(lambda *_: "<script>=1")
    assert (
        evaluated("table", table, model, tmp_path, answer_by="generation")["trials"][0][
            "unparsable"
        ]
        == 100
    )
    page = (tmp_path / "report.html").read_text()
    assert "&lt;script&gt;=1" in page and "<script" not in page and "<c0>" not in page
    assert page.count("data:image/jpeg") == 30
    sheet = openpyxl.load_workbook(io.BytesIO(submissions.xlsx_bytes([["=1+1"]]))).active
    assert (sheet["A1"].data_type, submissions.csv_bytes([["=1", -1]])) == ("s", b"'=1,-1\n")


def test_compare_is_paired(cli, table, tmp_path):
    evaluated("table", table, Fake(lambda _, row: row[0]), tmp_path / "a")
    evaluated("table", table, perfect(configured("table", table)), tmp_path / "b")
    comparison = json.loads(cli("compare", tmp_path / "a", tmp_path / "b", "--json").out)
    row = comparison["metrics"]["accuracy"]
    assert (
        row["difference"] == pytest.approx(200 / 3)
        and row["interval"][0] > 0
        and comparison["p"] < 0.01
    )
    assert "difference 0.00 (0.00 to 0.00)" in cli("compare", tmp_path / "a", tmp_path / "a").out
    evaluated("table", table, Fake(guess), tmp_path / "c", limit=5)
    assert "different questions" in cli("compare", tmp_path / "a", tmp_path / "c", status=2).err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda lines: lines[1:], "lacks 1 of 30"),
        (lambda lines: [*lines, lines[0]], "is also that of"),
        (lambda lines: [*lines, {"id": "zz", "answer": "a"}], "unknown ids, such as 'zz'"),
        (lambda lines: [{"id": "r0"}, *lines[1:]], "line 1 has none of the fields"),
    ],
)
def test_bad_prediction_files(cli, table, tmp_path, change, message):
    path = save_lines(
        tmp_path / "p.jsonl", change([{"id": f"r{n}", "answer": "a0"} for n in range(30)])
    )
    assert message in cli("score", "table", "--predictions", path, "--data", table, status=2).err


def test_options_may_be_given_by_number_and_questions_chosen_by_category(cli, table, tmp_path):
    path = save_lines(
        tmp_path / "p.jsonl", [{"id": f"r{n}", "answer": n % 3} for n in range(1, 30, 2)]
    )
    words = "score", "table", "--predictions", path, "--data", table, "--json"
    assert json.loads(cli(*words, "categories=<c1>").out)["metrics"] == {"accuracy": 100}
    assert "has no category" in cli(*words, "categories=x", status=2).err


def test_our_own_file_scores_with_a_bom_but_not_in_part(cli, table, tmp_path):
    expected = evaluated("table", table, Fake(guess), tmp_path / "a")["metrics"]
    lines = (tmp_path / "a/predictions/0-shot.jsonl").read_text().splitlines()
    path = save_text(tmp_path / "p.jsonl", "\ufeff" + "\r\n\r\n".join(lines))
    assert (
        json.loads(cli("score", "table", "--predictions", path, "--json").out)["metrics"]
        == expected
    )
    save_text(path, "\n".join(lines[:-1]))
    assert "29 of 30" in cli("score", "table", "--predictions", path, status=2).err


def test_a_partial_mme_folder_is_not_scored(cli, tmp_path):
    save_text(tmp_path / "count.txt", "a.jpg\tQ\tYes\tyes\na.jpg\tR\tNo\tno\n")
    assert "has 2 answers" in cli("score", "mme", "--predictions", tmp_path, status=2).err


def test_a_missing_image_is_named_before_the_model_loads(tmp_path):
    path = save_table(tmp_path / "t.csv", [{"image": "missing.png", "answer": "x"}])
    with pytest.raises(UserError, match=r"row 2: image .*missing\.png does not exist"):
        evaluated("table", path, None, tmp_path / "out")


def test_a_share_of_some_questions_is_no_surer_than_their_number_allows():
    predictions = [Prediction(str(n), ["a"], "a", query_images=int(n < 4)) for n in range(40)]
    intervals = summarise(configured("scienceqa", ""), predictions)["intervals"]
    lowest = [intervals[name][0] for name in ("accuracy", "with_image", "without_image")]
    assert lowest == pytest.approx([100 * n / (n + 1.96**2) for n in (40, 4, 36)], abs=0.01)


def test_a_finished_evaluation_loads_no_model_until_something_changes(tmp_path):
    problem = {"question": "Which?", "choices": ["a", "b"], "answer": 0, "split": "test"}
    problem |= {"hint": "", "image": None, "subject": "s"}
    save_json(tmp_path / "problems.json", {"1": problem, "2": problem})
    listed, loads = tmp_path / "ids.txt", []
    benchmark = configured("scienceqa", tmp_path, needs_image=listed)

    def load():
        loads.append(1)
        return Fake(guess)

    for ids, weights, count in (("1", "w", 1), ("1", "w", 1), ("2", "w", 2), ("2", "other", 3)):
        listed.write_text(ids)
        evaluate("scienceqa", benchmark, load, tmp_path / "out", weights)
        assert len(loads) == count


@pytest.mark.parametrize("change", [{"demonstrations": "q0"}, {"group": "g"}])
def test_a_named_demonstration_cannot_give_the_answer_away(tmp_path, change):
    rows = [
        row | {"id": f"q{n}", "demonstrations": ""} | change
        for n, row in enumerate(question_rows(2))
    ]
    rows[0]["demonstrations"] = rows[0]["demonstrations"] or "q1"
    table = save_table(tmp_path / "t.csv", rows)
    with pytest.raises(UserError, match="is the question itself, or shares"):
        evaluated("table", table, Fake(guess), tmp_path / "out")


def test_a_template_is_used_or_refused(tmp_path):
    table = save_table(tmp_path / "t.csv", [r | {"options": "a0|a1|a2"} for r in question_rows(3)])
    given = parse_overrides(["template={question} Pick:"])
    with pytest.raises(UserError, match="suits no question"):
        evaluated("table", table, Fake(guess), tmp_path / "out", **given)
    evaluated("table", table, model := Fake(guess), tmp_path / "out", show_options=False, **given)
    assert [prompt.text[-5:] for prompt in model.asked] == ["Pick:"] * 3


def test_a_built_data_set_is_tested_on_the_rows_that_it_held_out(tmp_path):
    table = save_table(tmp_path / "t.csv", question_rows(20))
    dataset = built(table, tmp_path / "set", "holdout.test=0.25")
    held_out = {episode.query.images[0].hash for episode in dataset.episodes("test")}
    model = perfect(configured("table", tmp_path / "set", shots=2))
    results = evaluated("table", tmp_path / "set", model, tmp_path / "out", shots=2)
    assert (results["trials"][0]["n"], results["metrics"]["accuracy"]) == (5, 100)
    assert {prompt.images[-1] for prompt in model.asked} == held_out
    assert held_out.isdisjoint(digest for prompt in model.asked for digest in prompt.images[:-1])
    built(table, tmp_path / "whole")
    with pytest.raises(UserError, match="only training episodes"):
        evaluated("table", tmp_path / "whole", model, tmp_path / "other")


def test_labelled_images_are_asked_of_the_model_with_the_labels_as_candidates(classes, tmp_path):
    model = Fake(lambda _, candidates: candidates[0])
    (trial,) = evaluated("table", classes, model, tmp_path)["trials"]
    assert (trial["n"], len(model.asked)) == (48, 48)
    assert trial["baselines"]["chance"]["accuracy"] == pytest.approx(100 / 12)
    assert trial["metrics"]["accuracy"] == pytest.approx(100 / 12)
