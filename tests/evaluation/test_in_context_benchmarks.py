"""The in-context benchmarks, on data in their publishers' layouts, and on published answers."""

import json
import re
from collections import Counter

import pyarrow
import pyarrow.parquet
import pytest

from fakes import Fake, configured, evaluated
from helpers import image_bytes, save_image, save_json, save_text
from mmicl.episodes.prompt import render
from mmicl.io.errors import UserError
from mmicl.io.images.bank import ImageBank
from mmicl_eval.metrics.in_context import number_in
from mmicl_eval.running.runner import evaluate

KINDS = ["replace_obj", "replace_att", "replace_rel", "swap_obj", "swap_att", "add_obj", "add_att"]


@pytest.fixture
def score(cli):
    def metrics(name, predictions, *words):
        results = json.loads(cli("score", name, "--predictions", predictions, "--json", *words).out)
        return {key: round(value, 2) for key, value in results["metrics"].items()}

    return metrics


def task(root, name, queries, support):
    """A task in VL-ICL's layout. Every path that it names gets an image."""
    for path in set(re.findall(r'"([^"]+\.png)"', json.dumps([queries, support]))):
        save_image(root / path)
    save_json(root / name / "support.json", support)
    return save_json(root / name / "query.json", queries).parent


def record(name, answer, **more):
    return {"image": [f"{name}.png"], "question": "Q?", "answer": answer} | more


def operators(root):
    answers = {"+": 8, "-": -2, "x": 15}
    queries = [record("op/3_5", answer, operator=sign) for sign, answer in answers.items()]
    support = [record("op/7_2", [9, 5, 14]), record("op/4_9", [13, -5, 36])]
    return task(root, "op", queries, support)


def open_mi(root):
    names = ["dax", "blicket", "perpo"]
    support = {name: {"images": [f"mi/{name}{n}.png" for n in range(2)]} for name in names}
    queries = [record(f"mi/q{n}", "dax", classes=names, support=support) for n in range(12)]
    return task(root, "mi", queries, [])


def matching(root):
    def pair(name, answer):
        return record(name, answer) | {"image": [f"m/{name}a.png", f"m/{name}b.png"]}

    support = [{"same": pair(f"s{n}", "Yes"), "diff": pair(f"d{n}", "No")} for n in range(3)]
    return task(root, "m", [pair("q0", "Yes"), pair("q1", "No")], support)


def features(root):
    answers = [("shape", "star"), ("color", "red"), ("shape", "circle"), ("color", "blue")] * 2
    support = [record(f"f/{n}", text, feature=rule) for n, (rule, text) in enumerate(answers)]
    queries = [record("f/a", "square", feature="shape"), record("f/b", "black", feature="color")]
    return task(root, "f", queries, support)


PROBLEMS = {"p1": ["No.", "Yes", "no", "No"], "p2": ["1.5 cm", "2 cm", "-3 cm"]}


def smmile(root):
    rows = [
        {"problem_id": name, "order": 8 + n, "question": f"Q{n}?", "answer": answer}
        | {"image": {"bytes": image_bytes(f"{name}{n}"), "path": None}, "speciality": name}
        for name, answers in PROBLEMS.items()
        for n, answer in enumerate(answers)
    ]
    (root / "data").mkdir(parents=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows[::-1]), root / "data/train.parquet")
    return root


def many_icl(root):
    flags = {"f": "1.0,0.0,0.0", "d": "0.0,1.0,0.0", "b": "0.0,0.0,1.0"}
    for file, names in (("demo", "f1 f2 f3 d1 b1 d2 b2"), ("test", "f9 d9 b9 b8")):
        lines = [f"{name}.png,{flags[name[0]]}\n" for name in names.split()]
        save_text(root / f"{file}.csv", "".join([",Forest,Dense Forest,Beach\n", *lines]))
        for name in names.split():
            save_image(root / f"images/{name}.png")
    return root


def sugarcrepe(root):
    for kind in KINDS:
        false = f"A red cat, {kind}." if kind.startswith("add") else f"A dog, {kind}."
        entry = {"filename": f"{kind}.jpg", "caption": f"A cat, {kind}.", "negative_caption": false}
        save_json(root / f"data/{kind}.json", {"0": entry})
        save_image(root / f"val2017/{kind}.jpg")
    return root


def questions(name, data, **settings):
    benchmark = configured(name, data, **settings)
    return benchmark.asked(benchmark.trials(ImageBank())[-1].questions)


def shown(question):
    return [sample.answers[0] for sample in question.episode.demonstrations]


def replying(*replies):
    """A model that gives these replies in turn."""
    queue = iter(replies)
    return Fake(lambda *_: next(queue))


@pytest.mark.parametrize(
    ("name", "laid_out", "settings", "replies"),
    [
        ("vl_icl", operators, {"shots": 1}, ["8", "-2", "15"]),
        ("vl_icl", open_mi, {"shots": 1}, ["dax"] * 12),
        ("vl_icl", matching, {"shots": 1}, ["Yes", "no."]),
        ("true_micl", features, {}, ["Square.", "black"]),
        ("smmile", smmile, {}, ["-3 cm", "no"]),
        ("smmile", smmile, {"choices": True}, ["-3 cm", "No"]),
        ("many_icl", many_icl, {}, ["forest", "Dense Forest", "Beach", "It is a beach."]),
        ("sugarcrepe", sugarcrepe, {"answer_by": "generation"}, ["(1)", "2"] * 7),
        ("sugarcrepe_single", sugarcrepe, {}, ["yes", "no"] * 7),
    ],
)
def test_right_replies_score_100_and_their_files_score_the_same(
    score, tmp_path, name, laid_out, settings, replies
):
    data, out = laid_out(tmp_path / "data"), tmp_path / "out"
    metrics = evaluated(name, data, replying(*replies), out, **settings)["metrics"]
    assert metrics["accuracy"] == 100
    (folder,) = (out / "submission").iterdir()
    official = folder if name == "sugarcrepe" else next(folder.iterdir())
    expected = {key: round(value, 2) for key, value in metrics.items()}
    assert score(name, out) == score(name, official, "--data", data) == expected


def test_operator_demonstrations_follow_the_querys_operator(tmp_path):
    asked = questions("vl_icl", operators(tmp_path), shots=2, instruction="Guess.")
    assert [set(shown(q)) for q in asked] == [{"9", "13"}, {"5", "-5"}, {"14", "36"}]
    assert re.fullmatch(
        r"Guess\..*Q\?\nAnswer: (9|13)\n.*Answer:", render(asked[0].episode).text, re.S
    )


def test_open_mi_alternates_the_querys_class_with_one_other(tmp_path):
    asked = questions("vl_icl", open_mi(tmp_path), shots=2)
    assert {tuple(shown(q)) for q in asked} == {
        pair * 2 for other in ("blicket", "perpo") for pair in (("dax", other), (other, "dax"))
    }
    assert [sample.id[-1] for sample in asked[0].episode.demonstrations] == list("0011")


def test_a_matching_shot_is_a_same_pair_then_a_different_one(tmp_path):
    for question in questions("vl_icl", matching(tmp_path), shots=2):
        assert shown(question) == ["Yes", "No", "Yes", "No"]
        assert len(set(render(question.episode).images)) == 10


def test_true_micl_shows_four_demonstrations_of_the_querys_feature(tmp_path):
    assert [Counter(shown(q)) for q in questions("true_micl", features(tmp_path))] == [
        {"star": 2, "circle": 2},
        {"red": 2, "blue": 2},
    ]


@pytest.mark.parametrize(
    ("truth", "reply", "right", "officially"),
    [
        ({"answer": -4, "operator": "-"}, "-4", 100, 0),
        ({"answer": 4, "operator": "-"}, "-4", 0, 100),
        ({"answer": 8, "operator": "+"}, "3 + 5 = 8", 100, 0),
        ({"answer": 8, "operator": "+"}, " 8\nQ? 9", 100, 100),
        ({"answer": 8, "operator": "+"}, "<think>3 + 5</think>8", 100, 100),
        ({"answer": 8, "operator": "+"}, "I see 3 and 5.\nThe answer is 8.", 100, 0),
        ({"answer": 3}, "There are 3", 100, 0),
        ({"answer": "No"}, "", 0, 100),
        ({"answer": "Yes"}, "eyes", 0, 100),
        ({"answer": "3.50"}, "3.50", 100, 0),
        ({"answer": "Dax"}, "dax. It is", 100, 100),
        ({"answer": "3.50"}, "350", 0, 0),
    ],
)
def test_vl_icl_gives_the_correct_and_the_official_figure(
    score, tmp_path, truth, reply, right, officially
):
    path = save_json(tmp_path / "results.json", [truth | {"prediction": reply}])
    assert score("vl_icl", path) == {"accuracy": right, "official_accuracy": officially}


def test_a_lettered_name_is_right_by_its_letter_or_its_name(score, tmp_path):
    replies = ["D)Clare", "D) Clare", "clare.", "D", "A)Clare"]
    path = save_json(tmp_path / "r.json", [{"answer": "D)Clare", "prediction": r} for r in replies])
    assert score("true_micl", path) == {"accuracy": 80}


@pytest.mark.parametrize(
    ("reply", "number"),
    [
        *(("−4", "-4"), ("minus four", "-4"), ("3-7=-4.", "-4"), ("8 (3 + 5)", "8")),
        *(("The result of 3 and 5 is 8. Then 9", "8"), ("**12**", "12"), ("3.5", "3.5")),
        *(("3 + 5", None), ("3-5", None), ("3 or 4", None), ("twenty-one", None), ("", None)),
    ],
)
def test_the_number_in_a_reply(reply, number):
    assert number_in(reply) == number


def test_smmile_asks_the_last_row_after_the_others_in_order(tmp_path):
    data = smmile(tmp_path)
    (trial,) = configured("smmile", data).trials(ImageBank())
    assert [shown(q) for q in trial.questions] == [["1.5 cm", "2 cm"], ["No.", "Yes", "no"]]
    assert trial.setting["copying_accuracy"] == 50
    assert [shown(q) for q in questions("smmile", data, shots=0)] == [[], []]


def test_smmiles_unseen_answer_has_no_fixed_letter(tmp_path):
    asked = questions("smmile", smmile(tmp_path), choices=True, seeds=20)
    assert {q.candidates.index("-3 cm") for q in asked[::2]} == {0, 1, 2}
    assert {frozenset(q.candidates) for q in asked[1::2]} == {frozenset({"Yes", "No"})}


@pytest.mark.parametrize(
    ("truth", "reply", "right", "officially"),
    [
        ("1.5 cm", "15 cm", 0, 100),
        ("CD20+", "CD20-", 0, 100),
        ("<5", ">5", 0, 100),
        ("Grade 2.", "grade 2", 100, 100),
        ("X-ray, left", "xray left.", 100, 100),
        ("Charcot´s foot", "Charcot's foot", 100, 0),
    ],
)
def test_smmile_keeps_signs_and_points(score, tmp_path, truth, reply, right, officially):
    text = f'problem_id,true_answer,generated_answer\np,"{truth}","{reply}"\n'
    metrics = score("smmile", save_text(tmp_path / "result.csv", text))
    assert metrics == {"accuracy": right, "official_accuracy": officially}


def test_many_icl_shows_every_query_the_first_rows_of_each_class(tmp_path):
    asked = questions("many_icl", many_icl(tmp_path), shots=2)
    (order,) = {tuple(sample.id for sample in q.episode.demonstrations) for q in asked}
    assert sorted(order) == [f"demo/{name}.png" for name in ["b1", "b2", "d1", "d2", "f1", "f2"]]
    assert len({q.draw for q in asked} - {""}) == 1
    assert render(asked[0].episode).text.count("Choices: Forest, Dense Forest, Beach") == 7


def test_many_icls_official_figure_leaves_replies_out(tmp_path):
    model = replying("Forest", "Dense Forest", "", "a lake")
    assert evaluated("many_icl", many_icl(tmp_path), model, tmp_path / "out")["metrics"] == {
        "accuracy": 50,
        "official_accuracy": 50,
        "officially_left_out": 50,
    }
    model = replying("Forest", "", "", "")
    metrics = evaluated("many_icl", tmp_path, model, tmp_path / "other")["metrics"]
    assert (metrics["accuracy"], metrics["official_accuracy"]) == (25, 100)


def test_many_icl_reads_a_spreadsheets_csv(tmp_path):
    text = "\ufeffMy set;;;\r\n;Beach;Forest;Dense Forest\r\n;;;\r\nd9.png;0;0,0;1,0\r\n"
    save_text(many_icl(tmp_path) / "test.csv", text)
    assert [q.episode.query.answers for q in questions("many_icl", tmp_path)] == [("Dense Forest",)]


@pytest.mark.parametrize(
    ("flags", "message"), [("1,n/a,0", "'n/a' under 'Dense Forest'"), ("1,1,0", "marks 2 classes")]
)
def test_many_icl_names_a_bad_row(tmp_path, flags, message):
    save_text(many_icl(tmp_path) / "test.csv", f",Forest,Dense Forest,Beach\nf9.png,{flags}\n")
    with pytest.raises(UserError, match=f"test.csv, row 2: .*{message}"):
        questions("many_icl", tmp_path)


def test_always_choosing_the_first_caption_is_chance(tmp_path):
    results = evaluated("sugarcrepe", sugarcrepe(tmp_path), Fake(lambda *_: "1"), tmp_path / "out")
    expected = {"accuracy": 50, "true_first": 100, "true_second": 0, "both_orders": 0}
    assert results["metrics"] == pytest.approx(expected | {"shorter_caption": 450 / 7})
    assert results["trials"][0]["categories"]["add_att"]["metrics"]["shorter_caption"] == 100


@pytest.mark.parametrize(
    ("name", "laid_out", "lost", "settings", "message"),
    [
        ("vl_icl", operators, "support.json", {}, "no support.json. Download"),
        ("true_micl", features, "query.json", {}, "no query.json. Download"),
        ("vl_icl", operators, "7_2.png", {}, "7_2.png does not exist"),
        ("vl_icl", lambda root: operators(root).parent, "", {}, "Give one task's folder: .*op"),
        ("vl_icl", operators, "", {"shots": 3}, "support for 2 shots. Lower --shots"),
        ("vl_icl", open_mi, "", {"shots": 3}, "support for 2 shots. Lower --shots"),
        ("smmile", smmile, "data/train.parquet", {}, r"no data/\*.parquet"),
        ("many_icl", many_icl, "demo.csv", {}, "no demo.csv. Give a folder with"),
        ("many_icl", many_icl, "images/b9.png", {}, "test.csv, row 4: .*b9.png"),
        ("many_icl", many_icl, "", {"shots": 3}, "2 of 'Dense Forest'. Lower --shots"),
        ("sugarcrepe", sugarcrepe, "data/add_att.json", {}, "no add_att.json.*categories=repl"),
    ],
)
def test_a_lack_is_named_before_a_model_loads(tmp_path, name, laid_out, lost, settings, message):
    data = laid_out(tmp_path / "data")
    if lost:
        (data / lost).unlink()
    with pytest.raises(UserError, match=message):
        evaluate(name, configured(name, data, **settings), pytest.fail, tmp_path / "out")


def test_what_is_left_can_be_asked_for(tmp_path):
    (sugarcrepe(tmp_path) / "data/add_att.json").unlink()
    assert len(questions("sugarcrepe", tmp_path, categories="swap_obj,add_obj")) == 4
    (operators(tmp_path) / "7_2.png").unlink()
    asked = questions("vl_icl", tmp_path / "op", shots=1, on_error="skip")
    assert [shown(q) for q in asked] == [["13"], ["-5"], ["36"]]


def test_a_partial_file_is_not_scored(cli, tmp_path):
    path = save_json(tmp_path / "r.json", [{"answer": 8, "operator": "+", "prediction": "8"}])
    words = "score", "vl_icl", "--predictions", path, "--data", operators(tmp_path)
    assert "1 true answers" in cli(*words, status=2).err


@pytest.mark.parametrize(
    ("file", "right", "officially"),
    [
        ("qwen32B_ICL_open", 31.53, 31.53),
        ("majority_ICL", 27.03, 27.03),
        ("qwen32B_ICL_mcqa", 51.35, 49.55),  # Twice it chose the true text under another letter.
    ],
)
def test_smmiles_published_answers(samples, score, file, right, officially):
    metrics = score("smmile", samples / f"smmile/result_{file}.csv")
    assert metrics == {"accuracy": right, "official_accuracy": officially}


def test_gpt4vs_published_answers_on_sugarcrepe(samples, score):
    folder = samples / "sugarcrepe/gpt4v"
    both = score("sugarcrepe", folder)
    assert [both[key] for key in ("accuracy", "true_first", "true_second")] == [83.13, 85.77, 80.49]
    for order, expected in (("positive", 85.77), ("negative", 80.49)):
        one = score("sugarcrepe", folder / f"{order}-first/gpt4v-swap_obj.json")
        assert one["accuracy"] == expected


def test_real_sugarcrepe_items(samples):
    asked = questions("sugarcrepe", samples / "sugarcrepe")
    assert len(asked) == 2 * 83 and {q.episode.query.category for q in asked} == set(KINDS)
