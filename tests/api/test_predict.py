"""`mmicl predict`: what goes in, what comes out, and carrying on."""

import csv
import json

import pandas
import pytest

import mmicl
from helpers import image, save_image, save_json, save_lines, save_table, tinted
from mmicl import UserError
from mmicl.api.shared import answering
from mmicl.episodes.replies import CutReply
from mmicl.ways.folder import write_way
from tiny_models import saved_model
from way_helpers import COLOURS, by_colour, predictions, receipts, with_way  # noqa: F401

pytestmark = pytest.mark.usefixtures("by_colour")


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def copier(prompt, candidates):
    """It repeats its last example's answer."""
    return "".join([parts for role, parts in prompt.messages() if role == "assistant"][-1])


def by_hash(prompt, candidates):
    return prompt.images[-1][:8]


@pytest.fixture
def photos(tmp_path):
    for number in range(7):
        save_image(tmp_path / "photos" / f"{number}.png")
    return tmp_path / "photos"


def test_a_folder_gets_objects_and_names_the_nearest_examples(tmp_path):
    examples = receipts(tmp_path / "train.jsonl", 9)
    (tmp_path / "new").mkdir()
    for name, colour in COLOURS.items():
        tinted(colour, name).save(tmp_path / "new" / f"{name}.png")
    (tmp_path / "new/damaged.png").write_bytes(b"\x89PNG")
    out = tmp_path / "out.jsonl"
    result = mmicl.predict(tmp_path / "new", with_way(rule=copier), out, examples=examples, shots=2)
    blue, damaged, green, red = rows = lines(out)
    assert result.rows == rows and result.to_dict() == {"rows": 4, "errors": 1, "cut": 0}
    assert damaged["prediction"] is None and "damaged.png" in damaged["error"]
    truth = {row["image"]: row["answer"] for row in lines(examples)}
    for name, row in {"blue": blue, "green": green, "red": red}.items():
        assert row["image"] == str(tmp_path / "new" / f"{name}.png")
        assert [truth[example]["shop"] for example in row["examples"]] == [name, name]
        assert row["prediction"] == truth[row["examples"][-1]]
        assert (row["cut"], row["error"]) == (False, "")


def test_few_examples_are_all_shown_in_their_order(photos, tmp_path, by_colour):  # noqa: F811
    examples = receipts(tmp_path / "train.jsonl", 3)
    rows = mmicl.predict(photos, with_way(), examples=examples).rows
    assert {tuple(row["examples"]) for row in rows} == {tuple(r["image"] for r in lines(examples))}
    assert by_colour == []


def test_a_table_keeps_its_ids_questions_options_and_several_images(tmp_path):
    for name in "ab":
        save_image(tmp_path / "img" / f"{name}.png")
    table = [
        {"id": "one", "image": "img/a.png", "question": "Why?"},
        {"id": "two", "image": ["img/a.png", "img/b.png"], "question": "Which?"},
        {"id": "three", "image": "img/b.png", "question": "Pick.", "options": ["x", "y"]},
        {"id": "four", "image": "img/b.png"},
        {"id": "five", "image": "img/missing.png", "question": "Gone?"},
    ]
    model = with_way(rule=lambda prompt, options: options[-1] if options else prompt.text)
    rows = mmicl.predict(save_lines(tmp_path / "t.jsonl", table), model, question="Else?").rows
    assert [(row["id"], row["image"]) for row in rows] == [(r["id"], r["image"]) for r in table]
    one, two, three, four, five = (row["prediction"] for row in rows)
    assert "Why?" in one and "Else?" not in one and "Else?" in four
    assert two.count("图") == 2 and three == "y"
    assert five is None and "does not exist" in rows[4]["error"]


def test_answers_that_repeat_are_labels_and_are_scored(photos, tmp_path):
    rows = [{"image": f"e{n}.png", "label": ("cat", "dog")[n % 2]} for n in range(4)]
    model = with_way(rule=lambda prompt, labels: labels[-1])
    result = mmicl.predict(photos, model, examples=save_table(tmp_path / "t.csv", rows))
    assert result.predictions == ["dog"] * 7


def test_data_in_memory_is_answered(tmp_path):
    examples = pandas.DataFrame({"image": [image(1), image(2)], "answer": [{"n": 1}, {"n": 2}]})
    model = with_way(rule=copier)
    result = mmicl.predict([image(3), b"no image"], model, examples=examples)
    assert result.predictions == [{"n": 2}, None]
    assert "number 1" in result.rows[1]["error"]
    table = pandas.DataFrame({"image": [image(3)], "question": ["Q?"]})
    assert mmicl.predict(table, with_way()).to_pandas()["image"].tolist() == ["row 0"]


def test_a_csv_file_has_a_column_for_each_field_and_runs_no_formula(photos, tmp_path):
    model = with_way(rule=lambda *_: 'Here: {"shop": "=1+1", "total": "ü"}')
    examples = receipts(tmp_path / "train.jsonl", 1)
    mmicl.predict(photos, model, tmp_path / "out.csv", examples=examples)
    first, *others = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert len(others) == 6
    assert json.loads(first["prediction"]) == {"shop": "=1+1", "total": "ü"}
    assert (first["prediction.shop"], first["prediction.total"]) == ("'=1+1", "ü")
    assert json.loads(first["examples"]) == ["train/red-0.png"]


def test_a_cut_reply_and_one_that_is_no_json_say_so(photos, tmp_path):
    model, examples = with_way(rule=lambda *_: CutReply('{"shop')), tmp_path / "train.jsonl"
    row = mmicl.predict(photos, model, examples=receipts(examples, 1)).rows[0]
    assert (row["prediction"], row["cut"]) == ('{"shop', True) and "JSON" in row["error"]


def test_an_interrupted_run_asks_nothing_again_and_mixes_with_no_other(
    photos, tmp_path, monkeypatch
):
    monkeypatch.setattr(answering, "CPU_CHUNK", 2)
    out, expected = tmp_path / "out.jsonl", mmicl.predict(photos, with_way(rule=by_hash)).rows

    def interrupted(prompt, candidates):
        if len(first.asked) > 4:
            raise KeyboardInterrupt
        return by_hash(prompt, candidates)

    with pytest.raises(KeyboardInterrupt):
        mmicl.predict(photos, first := with_way(rule=interrupted), out)
    with (tmp_path / ".out.jsonl.jsonl").open("a") as journal:
        journal.write('{"entry": ["cut sh')
    with pytest.raises(UserError, match="4 of its answers are saved"):
        mmicl.predict(photos, with_way(), out, question="Another?")
    mmicl.predict(photos, second := with_way(rule=by_hash), out)
    assert lines(out) == expected and len(second.asked) == 3
    save_image(photos / "new.png")
    mmicl.predict(photos, third := with_way(rule=by_hash), out)
    assert lines(out)[:7] == expected and len(third.asked) == 1
    with pytest.raises(UserError, match="made with another model, other examples or other"):
        mmicl.predict(photos, with_way(), out, stop="x")
    with pytest.raises(UserError, match="would be lost"):
        mmicl.predict(photos / "0.png", with_way(), out)
    out.write_text("mine\n")
    with pytest.raises(UserError, match="not as mmicl left it"):
        mmicl.predict(photos, with_way(), out)


def test_answers_to_images_that_are_gone_are_kept(photos, tmp_path):
    before = mmicl.predict(photos, with_way(rule=by_hash), tmp_path / "out.jsonl").rows
    (photos / "0.png").unlink()
    after = mmicl.predict(photos, with_way(rule=by_hash), tmp_path / "out.jsonl").rows
    assert after == before[1:] and lines(tmp_path / "out.earlier-1.jsonl") == before


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--shots", "2"], "shots=2 needs as many examples"),
        (["--examples", "train.jsonl", "--shots", "4"], "there are only 3"),
        (["selection=rices"], "selection has no effect"),
        (["top_p=0.5"], "top_p has no effect"),
        (["--seed", "1"], "seed has no effect"),
        (["constrain=false"], "constrain=false"),
        (["--examples", "train.jsonl", "stop=x"], "set constrain=false"),
        (["--examples", "asked.csv"], "Give question=TEXT"),
        (["--examples", "bad.jsonl"], "bad.jsonl, line 2"),
        (["template={question}"], "suits no query"),
        (["sheet=one"], "sheet= has no effect"),
        (["--schema", "absent.json"], "absent.json does not exist"),
        (["absent"], "absent does not exist"),
        (["empty"], "empty has no images"),
        (["--out", "out.xlsx"], "must be a .jsonl or a .csv"),
    ],
)
def test_a_mistake_is_refused_before_the_model_loads(words, message, cli, photos, monkeypatch):
    monkeypatch.chdir(root := photos.parent)
    monkeypatch.setattr("mmicl.predictors.loading._load", lambda *_: pytest.fail("It loaded."))
    first, second, _ = lines(receipts(root / "train.jsonl", 3))
    save_lines(root / "bad.jsonl", [first, second | {"image": "missing.png"}])
    save_table(
        root / "asked.csv", [{"image": f"{n}.png", "question": n, "answer": n} for n in "ab"]
    )
    (root / "empty").mkdir()
    outcome = cli("predict", "photos", "--model", "tiny", "--out", "out.jsonl", *words, status=2)
    assert message in outcome.err and not list(root.glob("*out*"))


def test_a_real_model_is_held_to_a_schema_and_answers_as_its_evaluation(cli, models, tmp_path):
    model, out = saved_model("llava", models), tmp_path / "out.jsonl"
    write_way(tmp_path / "way", model, receipts(tmp_path / "train.jsonl", 6), shots=2)
    test = receipts(tmp_path / "test.jsonl", 2, first=20)
    cli("predict", test, "--model", tmp_path / "way", "--out", out, "max_new_tokens=48")
    mmicl.evaluate("table", tmp_path / "way", test, tmp_path / "eval", max_new_tokens=48)
    assert [list(row["prediction"]) for row in lines(out)] == [["shop", "total"]] * 2
    assert [(row["prediction"], row["examples"]) for row in lines(out)] == [
        (json.loads(row["reply"]), row["demonstrations"]) for row in predictions(tmp_path / "eval")
    ]
    schema = save_json(tmp_path / "schema.json", {"enum": ["this", 7]})
    drawn = [
        mmicl.predict(test, model, schema=schema, temperature=50, seed=seed).predictions
        for seed in (0, 1, 2, 3, 0)
    ]
    assert drawn[0] == drawn[-1] and {value for row in drawn for value in row} == {"this", 7}


def test_an_evaluation_without_answers_predicts_and_points_to_predict(tmp_path, capsys):
    rows = [{"id": f"q{n}", "image": f"{n}.png", "question": "What?"} for n in range(2)]
    result = mmicl.evaluate(
        "table", with_way(), save_table(tmp_path / "t.csv", rows), tmp_path / "a"
    )
    assert not result.metrics and "mmicl predict" in capsys.readouterr().err
    assert [row["id"] for row in predictions(tmp_path / "a")] == ["q0", "q1"]
    misnamed = save_table(tmp_path / "u.csv", [row | {"solution": "x"} for row in rows])
    with pytest.raises(UserError, match=r"columns\.answer=NAME.*use mmicl predict"):
        mmicl.evaluate("table", with_way(), misnamed, tmp_path / "b")
