"""Retrieval by the features of the chat model that answers repeats none of its work."""

import pytest

import mmicl
from mmicl.models import loading
from mmicl.models.chat import backbone
from mmicl.ways.folder import write_way
from tiny_models import saved_model
from way_helpers import receipts


@pytest.fixture
def work(monkeypatch, tmp_path):
    """With a cold cache: the images that are encoded, and the models that are built."""
    counts, encode, build = {"images": 0, "models": 0}, backbone.encode, loading._build

    def encoding(vision, family, projector, images):
        counts["images"] += len(images)
        return encode(vision, family, projector, images)

    def building(*arguments):
        counts["models"] += 1
        return build(*arguments)

    def start():
        monkeypatch.setattr(backbone, "encode", encoding)
        monkeypatch.setattr(loading, "_build", building)
        monkeypatch.setenv("MMICL_CACHE", str(tmp_path / "cold"))
        monkeypatch.setattr(backbone.probe, "remembered", lambda _, t: backbone.probe.assumed(t))
        return counts

    return start


@pytest.mark.parametrize("precision", ["auto", "int8"])
def test_open_answers_are_retrieved_by_the_one_model(precision, work, models, tmp_path):
    model, examples = saved_model("smolvlm", models), receipts(tmp_path / "train.jsonl", 5)
    test, counts = receipts(tmp_path / "test.jsonl", 2, first=20), work()
    settings = {"shots": 2, "precision": precision, "constrain": False, "max_new_tokens": 1}
    rows = mmicl.predict(test, model, examples=examples, **settings).rows
    assert [len(row["examples"]) for row in rows] == [2, 2]
    assert counts == {"images": 5 + 2, "models": 1}


def test_a_stored_way_encodes_only_the_query_and_what_it_shows(work, models, tmp_path):
    model, examples = saved_model("smolvlm", models), receipts(tmp_path / "train.jsonl", 6)
    selection = {"method": "rices", "image_encoder": str(model)}
    write_way(tmp_path / "way", model, examples, shots=1, selection=selection)
    test, settings = receipts(tmp_path / "test.jsonl", 1, first=20), {"max_new_tokens": 40}
    expected = mmicl.predict(test, model, examples=examples, shots=1, **settings).rows
    counts = work()
    assert mmicl.predict(test, tmp_path / "way", **settings).rows == expected
    assert counts == {"images": 2, "models": 1}


def test_an_evaluation_of_fields_retrieves_by_its_model_and_says_so(work, models, tmp_path):
    model, examples = saved_model("smolvlm", models), receipts(tmp_path / "train.jsonl", 4)
    test, counts = receipts(tmp_path / "test.jsonl", 1, first=20), work()
    settings = {"demonstrations": examples, "shots": 1, "selection": "rices", "precision": "int8"}
    result = mmicl.evaluate("table", model, test, tmp_path / "out", max_new_tokens=40, **settings)
    assert result.to_dict()["settings"]["selection"]["image_encoder"] == str(model)
    assert counts["images"] == 4 + 1
