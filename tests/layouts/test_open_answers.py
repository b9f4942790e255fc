"""Answers that are objects, lists or long text: how they are read, worded and exported."""

import json

import pandas as pd
import pytest

import mmicl
from helpers import built, episodes_by_id, save_image, save_lines, save_table
from mmicl.episodes.formats import Format, family_wording
from mmicl.episodes.prompt import render
from mmicl.episodes.schemas import canonical, outline, schema_of, structured
from mmicl.io.errors import UserError
from mmicl.layouts.rows import BadRow
from mmicl.layouts.source import Source
from mmicl.shards.reader import Dataset

CHAT = Format(turns=True, wording=family_wording("smolvlm"))
OBJECTS = [
    {"shop": f'Café "{n}"', "paid": n % 2 == 0, "items": [{"name": "tea", "price": n + 0.5}]}
    for n in range(4)
]
SPELT = [json.dumps(each, ensure_ascii=False) for each in OBJECTS]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(4):
        save_image(tmp_path / f"{number}.png")


def records(answers, **more):
    return [{"image": f"{n}.png", "answer": answer, **more} for n, answer in enumerate(answers)]


def read(path, **settings):
    return list(Source.resolve(path, settings).reader().rows())


def saved(form, path):
    frame = pd.DataFrame(records(OBJECTS))
    if form == "json in csv":
        return save_table(path / "t.csv", records(json.dumps(o, indent=1) for o in OBJECTS))
    if form == "chat":
        turns = [[("user", "<image>Read it."), ("assistant", each)] for each in OBJECTS]
        chats = (
            {"image": f"{n}.png", "messages": [{"role": r, "content": c} for r, c in chat]}
            for n, chat in enumerate(turns)
        )
        return save_lines(path / "t.jsonl", chats)
    writers = {
        "csv": lambda file: frame.to_csv(file, index=False),  # As Python prints an object.
        "json": lambda file: frame.to_json(file, orient="records", indent=2),
        "jsonl": lambda file: frame.to_json(file, orient="records", lines=True),
        "parquet": frame.to_parquet,
    }
    writers[form](path / f"t.{form}")
    return path / f"t.{form}"


@pytest.mark.parametrize("form", ["jsonl", "json", "parquet", "csv", "json in csv", "chat"])
def test_objects_read_alike_from_any_file(tmp_path, form):
    assert [row.answers for row in read(saved(form, tmp_path))] == [(text,) for text in SPELT]


def test_objects_in_memory_are_built_without_a_word_about_their_keys(tmp_path, capfd):
    mmicl.build(pd.DataFrame(records(OBJECTS)), "out", shots=0, workers=1)
    episodes = episodes_by_id(Dataset("out"))
    assert [episodes[str(n)].query.answers[0] for n in range(4)] == SPELT
    assert "answer." not in capfd.readouterr().err


def test_keys_take_one_order_and_numbers_keep_their_digits(tmp_path):
    table = save_table(tmp_path / "t.csv", records(['{"a": 20.40, "c": 1}', '{"c": 2, "a": 3}']))
    assert [row.answers[0] for row in read(table)] == ['{"a": 20.40, "c": 1}', '{"a": 3, "c": 2}']


def test_rows_that_name_their_demonstrations_keep_their_own_order(tmp_path):
    rows = records([{"a": 1, "b": 2}, {"b": 3, "a": 4}])
    rows[1]["demonstrations"] = ["0"]
    assert read(save_lines(tmp_path / "t.jsonl", rows))[1].answers == ('{"b": 3, "a": 4}',)


@pytest.mark.parametrize(
    ("cell", "settings", "task", "answers"),
    [
        (["x", "y"], {}, "caption", ("x", "y")),
        ([{"answer": "x", "answer_id": 1}], {}, "caption", ("x",)),
        ([["x", "y"]], {}, "list", ('["x", "y"]',)),
        (["x", "y"], {"answer_form": "list"}, "list", ('["x", "y"]',)),
        ([], {"answer_form": "list"}, "list", ("[]",)),
        ([{"a": 1}, {"a": 2}], {"answer_form": "object"}, "fields", ('{"a": 1}', '{"a": 2}')),
        ({"answer": "x", "why": "y"}, {}, "fields", ('{"answer": "x", "why": "y"}',)),
        ("{1, 2}", {}, "caption", ("{1, 2}",)),
        ('{"a":', {"answer_form": "text"}, "caption", ('{"a":',)),
        ("two\nlines", {}, "long_text", ("two\nlines",)),
    ],
)
def test_what_a_cell_means(tmp_path, cell, settings, task, answers):
    (row,) = read(save_lines(tmp_path / "t.jsonl", records([cell])), **settings)
    assert (row.task, row.answers) == (task, answers)


@pytest.mark.parametrize(
    ("first", "cause"),
    [
        ("just text", "is text, where the table's usual answer is a JSON object"),
        ([["x"]], "is a list, where"),
        ('{"shop": "A"', "is not valid JSON"),
        ('{"shop": "A", "shop": "B"}', "given twice"),
        ([{"a": 1}], "set answer_form=list"),
        (json.loads('{"a":' * 9 + "1" + "}" * 9), "more than 8 levels"),
        ({"a": [0] * 1000}, "more than 1,000 values"),
        ({"a": float("inf")}, "no finite number"),
    ],
)
def test_a_bad_answer_is_named_even_in_the_first_row(tmp_path, first, cause):
    bad, *rest = read(save_lines(tmp_path / "t.jsonl", records([first, *OBJECTS[1:]])))
    assert isinstance(bad, BadRow)
    assert bad.where.endswith("line 1")
    assert cause in bad.reason
    assert [row.answers[0] for row in rest] == SPELT[1:]


def test_a_schema_has_keys_and_types_but_no_values():
    schema = schema_of(['{"a": "x", "c": null}', '{"a": 1, "b": [{"n": true}], "c": null}'])
    inner = {"type": "object", "properties": {"n": {"type": "boolean"}}, "required": ["n"]}
    assert schema == {
        "type": "object",
        "properties": {
            "a": {"type": ["number", "string"]},
            "b": {"type": "array", "items": inner | {"additionalProperties": False}},
            "c": {"type": ["null", "string"]},
        },
        "required": ["a", "c"],
        "additionalProperties": False,
    }
    assert outline(schema) == "a, b [{n}], c"
    assert outline({"properties": {"a": True, "b": {"type": "array", "items": []}}}) == "a, b []"
    assert schema_of(json.dumps({name: 1}) for name in "wxyz") == {"type": "object"}
    assert schema_of(['{"a": 1}', "[1]"]) is schema_of(['{"a": 1}', "text"]) is None
    assert canonical(structured('{"é":[1.10,null]}')) == '{"é": [1.10, null]}'
    with pytest.raises(UserError, match="JSON cannot"):
        canonical({"a": b"bytes"})


def test_demonstrations_alone_say_what_is_wanted_and_without_them_the_prompt_does(tmp_path):
    table = save_lines(tmp_path / "t.jsonl", records(OBJECTS))
    shown = episodes_by_id(built(table, tmp_path / "one", "shots=1"))["0"]
    answer = shown.demonstrations[0].answers[0]
    assert render(shown, CHAT).text == f"User: 图\nAssistant: {answer}\nUser: 图"
    alone = episodes_by_id(built(table, tmp_path / "none", "shots=0"))["0"]
    assert render(alone, CHAT).text.endswith("the keys shop, paid, items [{name, price}].")
    mmicl.export_data("one", "chats", format="messages")
    chat = json.loads((tmp_path / "chats" / "train.jsonl").read_text().splitlines()[0])
    assert chat["messages"][2]["content"] == [{"type": "image"}]
    assert chat["messages"][3]["content"][0]["text"] in SPELT
    mmicl.export_data("none", "tars", format="webdataset")
    again = built(tmp_path / "tars", tmp_path / "again").episodes("train")
    assert {render(episode, CHAT).text for episode in again} == {render(alone, CHAT).text}


def test_a_long_answer_is_not_asked_for_briefly(tmp_path):
    rows = records(["short", "word " * 20, "short", "short"], question="What does it say?")
    episodes = built(save_table(tmp_path / "t.csv", rows), tmp_path / "set", "shots=0")
    assert {render(e, CHAT).text for e in episodes.episodes("train")} == {
        "User: 图What does it say?"
    }
