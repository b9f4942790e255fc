"""A way of answering exports with its wording and schema, and its examples only on request."""

import json
import shutil

import pytest

import mmicl
from helpers import image, save_image, save_json, save_table
from mmicl.ways.folder import read_way, write_way
from tiny_models import saved_model

QUESTION = "Read ```this``` slip."


def rows(root, answers):
    files = [save_image(root / f"secret-{n}.png", f"slip {n}") for n in range(len(answers))]
    listed = [{"image": f.name, "answer": a} for f, a in zip(files, answers, strict=True)]
    return save_table(root / "secret-rows.csv", listed)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    answers = [json.dumps({"shop": f"secret shop {n}", "open": True}) for n in range(4)]
    return rows(tmp_path_factory.mktemp("slips"), answers)


def assert_nothing_leaks(folder, root):
    for path in folder.rglob("*"):
        assert "secret" not in path.name and path.suffix not in (".png", ".jpg")
        content = path.read_bytes() if path.is_file() else b""
        assert b"secret" not in content and str(root).encode() not in content, path


def answer(folder, **more):
    return mmicl.load(folder, precision="fp32").generate([[image(9)]], max_new_tokens=32, **more)


def test_it_answers_as_before_with_its_examples_and_asks_for_them_without(models, table, tmp_path):
    way, base, layout = tmp_path / "way", saved_model("smolvlm", models), {"tiling": True}
    nearest = {"method": "rices", "image_encoder": str(base), "image_settings": layout}
    settings = {"model_settings": layout, "question": QUESTION, "selection": nearest}
    write_way(way, base, table, shots=2, **settings)
    mmicl.export(way, bare := tmp_path / "bare")
    assert_nothing_leaks(bare, tmp_path.parent)
    kept, card = read_way(bare), (bare / "README.md").read_text()
    assert kept.question == QUESTION and list(kept.schema["properties"]) == ["shop", "open"]
    assert "It needs examples, and holds none" in card and "'shop': {'type': 'string'}" in card
    assert '"do_image_splitting": true' in card and "```this" not in card
    with pytest.raises(mmicl.UserError, match="holds none"):
        answer(bare)

    mmicl.export(way, whole := tmp_path / "whole", with_examples=True)
    assert answer(whole) == answer(way) == answer(bare, examples=table)
    assert "It holds 4 examples" in (whole / "README.md").read_text()
    with pytest.raises(mmicl.UserError, match="no weights for an adapter"):
        mmicl.export(way, tmp_path / "adapter", form="adapter")


def test_trained_weights_go_with_their_way(cli, trained, table, tmp_path):
    recipe = tmp_path / "adapted"
    write_way(way := recipe / "way", trained, table, shots=0, question=QUESTION)
    shutil.copytree(table.parent, tmp_path / "rows")
    asked = (tmp_path / "rows" / table.name).rename(tmp_path / "rows" / "test.csv")
    for name, model in (("own", way), ("other", trained)):
        mmicl.evaluate("table", model, asked, recipe / name, max_new_tokens=32)
    record = {"format": "mmicl-recipe", "version": 1, "model": "way", "results": ["own", "other"]}
    save_json(recipe / "recipe.json", record)
    cli("export", recipe, "--out", out := tmp_path / "small", "--form", "small")
    assert_nothing_leaks(out, tmp_path.parent)
    assert answer(out) == answer(way)
    card = (out / "README.md").read_text()
    assert "4 steps of 4 episodes" in card and card.count("| Setting | Questions |") == 1
    for source in (way, trained):
        words = "export", source, "--out", tmp_path / "other", "--with-examples"
        assert "holds no examples" in cli(*words, status=2).err


def test_a_way_without_a_generating_model_has_only_the_small_form(trained, tmp_path):
    table = rows(tmp_path, ["secret cat", "secret dog"] * 3)
    write_way(way := tmp_path / "way", trained, table, method="classifier")
    with pytest.raises(mmicl.UserError, match=r"the classifier.*--form small"):
        mmicl.export(way, tmp_path / "full")
    write_way(way := tmp_path / "nearest", "", table, method="nearest_example")
    mmicl.export(way, out := tmp_path / "small", form="small")
    assert_nothing_leaks(out, tmp_path.parent)
    assert "It needs examples" in (out / "README.md").read_text()
