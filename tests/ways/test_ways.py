"""A way of answering: its folder, its episodes, and evaluating and auditing in it."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

import mmicl
from fakes import Fake
from helpers import question_rows, save_image, save_json, save_table, tinted
from mmicl import UserError
from mmicl.episodes.formats import Format, family_wording
from mmicl.episodes.records import ImageRef, Sample
from mmicl.io.images.bank import ImageBank
from mmicl.layouts.source import Source
from mmicl.ways.examples import ExampleSet
from mmicl.ways.folder import add_way, read_way, write_way
from mmicl.ways.way import make_way
from way_helpers import COLOURS, by_colour, predictions, receipts, with_way  # noqa: F401

pytestmark = pytest.mark.usefixtures("by_colour")


def shown(way, *paths):
    bank = ImageBank()
    queries = [Sample(str(path), images=(ImageRef(bank.add(path)),)) for path in paths]
    return [[each.id for each in e.demonstrations] for e in way.episodes(queries, bank)]


def test_a_way_keeps_what_its_examples_say_and_can_be_moved(tmp_path):
    table = receipts(tmp_path / "data" / "train.jsonl", 9)
    write_way(tmp_path / "way", "tiny", table, shots=2, model_settings={"max_tokens": 900})
    query = shutil.copy(tmp_path / "data/train/blue-2.png", tmp_path / "query.png")
    shutil.rmtree(tmp_path / "data")
    way = read_way((tmp_path / "way").rename(tmp_path / "moved"))
    assert (way.model, way.model_settings, way.task) == ("tiny", {"max_tokens": 900}, "fields")
    assert way.schema["required"] == ["shop", "total"]
    assert sorted(shown(way, query)[0]) == ["train/blue-5.png", "train/blue-8.png"]
    assert str(tmp_path) not in "".join(p.read_text() for p in way.folder.rglob("*.json*"))


def test_ways_share_one_copy_of_their_examples_and_each_outlives_the_other(tmp_path):
    first = write_way(tmp_path / "a", "tiny", receipts(tmp_path / "train.jsonl", 3))
    second = write_way(tmp_path / "b", "", first.folder, method="nearest_example")
    assert [path.stat().st_nlink for path in second.examples.files.values()] == [2, 2, 2]
    assert (tmp_path / "train/red-0.png").stat().st_nlink == 1
    shutil.rmtree(first.folder)
    assert len(read_way(second.folder).examples) == 3


def test_writing_the_same_way_again_passes_and_another_is_refused(tmp_path):
    table = receipts(tmp_path / "train.jsonl", 3)
    for _ in range(2):
        write_way(tmp_path / "way", "tiny", table, shots=2)
    with pytest.raises(UserError, match="already exists"):
        write_way(tmp_path / "way", "tiny", table, shots=1)


def test_a_way_holds_its_trained_weights(trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    expected = mmicl.load(run).generate([["Q?"]], max_new_tokens=4)
    write_way(tmp_path / "way", run, template="{question}")
    shutil.rmtree(run)
    model = mmicl.load((tmp_path / "way").rename(tmp_path / "moved"))
    assert model.generate([["Q?"]], max_new_tokens=4) == expected
    assert model.training_images and not list(tmp_path.rglob("optimizer*"))


def test_a_random_draw_is_one_for_all_and_spares_the_querys_own_image(tmp_path):
    examples = ExampleSet.of_source(receipts(tmp_path / "train.jsonl", 9))
    way = make_way(examples, {"shots": 3, "selection": "random"})
    new = [save_image(tmp_path / f"{n}.png") for n in range(3)]
    draw, *others = shown(way, *new)
    assert others == [draw, draw] and len(set(draw)) == 3
    assert shown(way.changed({"seed": 1}), new[0]) != [draw]
    Image.open(tmp_path / draw[0]).save(copy := tmp_path / "copy.bmp")
    ((*kept, substitute),) = shown(way, copy)
    assert kept == draw[1:] and substitute not in draw


def test_a_change_keeps_the_encoder_unless_it_names_another_method(tmp_path):
    examples = ExampleSet.of_source(receipts(tmp_path / "train.jsonl", 3))
    way = make_way(examples, {"shots": 2, "selection": {"method": "rices", "image_encoder": "own"}})
    for change in ({"shots": 1}, {"selection": "rices"}, {"selection": {"method": "rices"}}):
        assert way.changed(change).selection.image_encoder == "own"
    assert way.changed({"selection": {"method": "random"}}).selection.encoders == []
    assert way.changed({"selection": "fixed"}).selection is None


def test_the_nearest_comes_last_and_the_index_is_made_once(tmp_path, by_colour):  # noqa: F811
    examples = ExampleSet.of_source(receipts(tmp_path / "train.jsonl", 3))
    way = make_way(examples, {"shots": 2})
    for colour, name in [((250, 120, 0), "orange.png"), ((0, 120, 250), "azure.png")]:
        Image.new("RGB", (8, 8), colour).save(tmp_path / name)
    assert shown(way, tmp_path / "orange.png") == [["train/green-1.png", "train/red-0.png"]]
    assert shown(way, tmp_path / "azure.png") == [["train/green-1.png", "train/blue-2.png"]]
    assert by_colour == [3, 1, 1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"selection": {"method": "os:getcwd"}}, "may not name code"),
        ({"metric": "os:getcwd"}, "unknown key 'metric'"),
        ({"model_settings": {"trust_remote_code": True}}, "may not set model.trust_remote_code"),
        ({"model_settings": {"extends": "other.yaml"}}, "may not set model.extends"),
        ({"model": "../run"}, "a base model or its own"),
        ({"model": "https://example.invalid/v1"}, "a base model or its own"),
        ({"model": ""}, "names no model"),
        ({"examples": "../other"}, "was altered"),
        ({"shots": "many"}, "shots"),
        ({"version": 2}, "Upgrade mmicl"),
    ],
)
def test_a_folder_is_not_trusted(change, message, tmp_path):
    write_way(tmp_path / "way", "tiny", receipts(tmp_path / "train.jsonl", 3))
    record = tmp_path / "way/way.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | change))
    with pytest.raises(UserError, match=message):
        mmicl.load(tmp_path / "way")


def test_an_image_that_is_not_the_stored_one_is_refused(tmp_path):
    way = write_way(tmp_path / "way", "tiny", receipts(tmp_path / "train.jsonl", 3))
    file = next(iter(way.examples.files.values()))
    file.unlink()
    with pytest.raises(UserError, match="line 1: its image is missing"):
        read_way(way.folder)
    file.symlink_to(save_image(tmp_path / "private.png"))
    with pytest.raises(UserError, match="was altered"):
        read_way(way.folder)


def test_an_evaluation_answers_in_the_way_and_settings_change_it(tmp_path):
    way = write_way(tmp_path / "way", "tiny", receipts(tmp_path / "train.jsonl", 9), shots=2)
    test = receipts(tmp_path / "test.jsonl", 3, first=20)
    model = with_way(way)
    mmicl.evaluate("table", model, test, tmp_path / "out")
    for row in predictions(tmp_path / "out"):
        colour = json.loads(row["truths"][0])["shop"]
        assert [colour in name for name in row["demonstrations"]] == [True, True]
    mmicl.evaluate("table", model, test, tmp_path / "one", shots=1, template="Read {image}.")
    assert all(row["prompt"].count("Read the image.") == 2 for row in predictions(tmp_path / "one"))
    for setting, message in [({"pool": 5}, "pool has no effect"), ({"shots": 10}, "only 9")]:
        with pytest.raises(UserError, match=message):
            mmicl.evaluate("table", model, test, tmp_path / "bad", **setting)


def test_the_nearest_example_is_never_the_query_itself(tmp_path):
    table = receipts(tmp_path / "rows.jsonl", 6)
    write_way(tmp_path / "way", "", table, method="nearest_example")
    mmicl.evaluate("table", tmp_path / "way", table, tmp_path / "out")
    rows = predictions(tmp_path / "out")
    pairs = [(json.loads(row["reply"]), json.loads(row["truths"][0])) for row in rows]
    assert len(pairs) == 6
    assert all(got["shop"] == true["shop"] and got["total"] != true["total"] for got, true in pairs)
    with pytest.raises(UserError, match="answers only the benchmark table"):
        mmicl.evaluate("vqav2", tmp_path / "way", table, tmp_path / "other")


def test_the_classifier_answers_as_classify_and_is_not_asked_its_examples(tmp_path):
    for number, (name, colour) in enumerate([*COLOURS.items()] * 4):
        folder = tmp_path / ("examples" if number < 9 else "queries") / name
        folder.mkdir(parents=True, exist_ok=True)
        tinted(colour, number).save(folder / f"{number}.png")
    shutil.copy(tmp_path / "examples/red/0.png", tmp_path / "queries/red/seen.png")
    examples, queries = tmp_path / "examples", tmp_path / "queries"
    write_way(tmp_path / "way", "tiny", examples, method="classifier")
    mmicl.evaluate("table", tmp_path / "way", queries, tmp_path / "out")
    unseen = [path for path in sorted(queries.rglob("*.png")) if path.name != "seen.png"]
    expected = mmicl.classify(unseen, "tiny", examples).labels
    assert [row["reply"] for row in predictions(tmp_path / "out")] == expected
    assert mmicl.load(tmp_path / "way").generate([[path] for path in unseen]) == expected
    with pytest.raises(UserError, match="no demonstrations to change"):
        mmicl.audit("demos", "table", tmp_path / "way", queries, tmp_path / "audit")


def test_the_classifier_is_not_asked_about_its_examples_groups(tmp_path):
    rows = [{"image": f"{n}.png", "label": "ab"[n % 2], "group": f"g{n // 2}"} for n in range(8)]
    examples = save_table(tmp_path / "train.csv", rows[:5])
    write_way(tmp_path / "way", "tiny", examples, method="classifier")
    test = save_table(tmp_path / "test.csv", rows[5:])
    mmicl.evaluate("table", tmp_path / "way", test, tmp_path / "out")
    assert [row["id"] for row in predictions(tmp_path / "out")] == ["1", "2"]


def test_a_recipe_stands_for_the_way_that_it_chose(tmp_path):
    table = receipts(tmp_path / "train.jsonl", 3)
    write_way(tmp_path / "out/ways/best", "", table, method="nearest_example")
    record = {"format": "mmicl-recipe", "version": 1, "model": "ways/best"}
    save_json(tmp_path / "out/recipe.json", record)
    answer = mmicl.ask([tinted(COLOURS["green"], 7)], tmp_path / "out")
    assert json.loads(answer.text) == {"shop": "green", "total": "1.00"}


def test_stored_ways_and_their_saved_answers_open(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "stored/v1-way", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    way = mmicl.load("way").way
    assert (way.question, way.shots, way.selection.method) == ("Read.", 2, "random")
    assert [json.loads(each.answers[0])["shop"] for each in way.examples.samples] == [*"ABC"]
    assert way.schema["properties"]["total"] == {"type": "number"}
    monkeypatch.setattr("mmicl.predictors.nearest._last_answer", lambda _: pytest.fail("Asked."))
    rows = mmicl.predict("query.png", "nearest", "answers.jsonl").rows
    assert [row["prediction"] for row in rows] == [{"shop": "A", "total": 0}]


def test_an_audit_changes_the_ways_own_demonstrations(tmp_path):
    way = write_way(tmp_path / "way", "tiny", receipts(tmp_path / "train.jsonl", 9), shots=3)
    test = receipts(tmp_path / "test.jsonl", 12, first=20)
    mmicl.audit("demos", "table", with_way(way), test, tmp_path / "out")
    lines = (tmp_path / "out/predictions/standard.jsonl").read_text().splitlines()
    rows = [row for row in map(json.loads, lines) if "truths" in row]
    assert len(rows) == 12
    for row in rows:
        colour = json.loads(row["truths"][0])["shop"]
        assert [colour in name for name in row["demonstrations"]] == [True] * 3


def test_a_way_without_its_examples_asks_for_them(tmp_path):
    table = receipts(tmp_path / "train.jsonl", 9)
    (tmp_path / "way").mkdir()
    add_way(
        tmp_path / "way",
        make_way(ExampleSet.of_source(table), {"shots": 2}),
        "tiny",
        examples=False,
    )
    model, test = with_way(read_way(tmp_path / "way")), receipts(tmp_path / "test.jsonl", 3, 20)
    with pytest.raises(UserError, match=r"holds none\. Give them with --examples"):
        mmicl.evaluate("table", model, test, tmp_path / "out")
    mmicl.evaluate("table", model, test, tmp_path / "out", demonstrations=table)
    assert [len(row["demonstrations"]) for row in predictions(tmp_path / "out")] == [2, 2, 2]


def test_stored_examples_are_a_source(tmp_path):
    rows = [row | {"group": "g", "options": "a0|a1|a2"} for row in question_rows(4)]
    examples = ExampleSet.of_source(save_table(tmp_path / "t.csv", rows))
    examples.write(tmp_path / "test")

    read = list(Source.resolve(tmp_path / "test").questions().rows())
    assert [(r.question, r.answers, r.options, r.group, r.split) for r in read] == [
        (f"Q{n}?", (f"a{n % 3}",), ("a0", "a1", "a2"), "g", "test") for n in range(4)
    ]


def test_generate_shows_its_examples_as_turns(tmp_path):
    images = [save_image(tmp_path / f"{n}.png") for n in range(3)]
    model = Fake(lambda prompt, _: prompt.text)
    model.format = Format(turns=True, wording=family_wording())
    examples = [(images[0], {"n": 1}), (["Read", images[1], "well"], {"n": 2})]
    assert model.generate([[images[2]]], examples=examples) == [
        'User: 图\nAssistant: {"n": 1}\nUser: Read 图 well\nAssistant: {"n": 2}\nUser: 图'
    ]
    with pytest.raises(UserError, match=r"examples\[0\] has no answer"):
        model.generate([[images[2]]], examples=[(images[0], "")])
