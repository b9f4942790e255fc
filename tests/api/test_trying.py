"""The Python calls and `mmicl ask`."""

import json

import pytest

import mmicl
from fakes import Fake
from helpers import image, image_bytes, save_image
from mmicl.episodes.replies import CutReply


def test_images_may_be_paths_bytes_or_pil(trained, tmp_path):
    model = mmicl.load(trained)
    forms = [save_image(tmp_path / "a.png", 1), image_bytes(1), image(1), image(2)]
    same, *others, different = model.score([["Is", form, "old?"] for form in forms], [["yes"]] * 4)
    assert others == [pytest.approx(same)] * 2 and different != same
    with pytest.raises(mmicl.UserError, match="not str"):
        model.classify(["a.png"], [(image(1), "x")])


@pytest.mark.parametrize("made_up", [False, True])
def test_classify_returns_the_label_shown_beside_the_same_image(made_up):
    def same_image(prompt, candidates):
        example = prompt.text.split("\n\n")[prompt.images.index(prompt.images[-1])]
        return next(text for text in candidates if example.rstrip(".").endswith(f" {text}"))

    model = Fake(same_image)
    model.made_up_labels = made_up
    examples = [(image(1), "z"), (image(2), 7), (image(3), "a")]
    assert model.classify([image(2), image(1), image(3)], examples) == [7, "z", "a"]


def test_ask(cli, trained, classes):
    picture = classes / "kind_0" / "3.png"
    expected = mmicl.load(trained).generate([["What is", picture]])[0]
    words = "--model", trained, "What is", picture, "--max-new-tokens", 32, "--json"
    assert json.loads(cli("ask", *words).out)["answer"] == expected
    shares = json.loads(
        cli("ask", "--model", trained, picture, "--choice", "a", "--choice", "b", "--json").out
    )
    assert sum(shares.values()) == pytest.approx(1)
    assert cli("ask", "--model", trained, "--examples", classes, picture).out.startswith(
        f"{picture}\tkind_"
    )
    assert "gone.png does not exist" in cli("ask", "--model", trained, "gone.png", status=2).err


def test_ask_samples_stops_and_follows_a_schema(cli, trained, tmp_path):
    words = "ask", "--model", trained, "What is it?", "--max-new-tokens", 20
    drawn = mmicl.ask("What is it?", trained, max_new_tokens=20, temperature=9, seed=1).text
    letter = next(each for each in drawn[1:] if each.isalnum())
    stopped = cli(*words, "--temperature", 9, "--seed", 1, "--stop", letter, "--json").out
    assert json.loads(stopped) == {"answer": drawn.partition(letter)[0].rstrip()}
    schema = '{"type": "array", "items": {"type": "string", "minLength": 9}, "minItems": 1}'
    (tmp_path / "schema.json").write_text(schema, encoding="utf-8-sig")
    (text,) = json.loads(cli(*words, "--schema", tmp_path / "schema.json").out)
    assert json.loads(cli(*words, "--schema", schema, "--json").out)["answer"] == [text]
    assert "Unknown precision" in cli(*words, "--precision", "fp8", status=2).err
    assert "no effect at temperature 0" in cli(*words, "--seed", 1, status=2).err
    assert "Remove --max-new-tokens, --stop" in cli(*words, "--stop=a", "--choice=a", status=2).err


@pytest.mark.parametrize("reply", ["a fig", CutReply("a fig")])
def test_ask_marks_a_reply_that_was_cut(cli, monkeypatch, reply):
    model, is_cut = Fake(None), isinstance(reply, CutReply)
    model.generate_prompts = lambda *_: [reply]
    monkeypatch.setattr("mmicl.predictors.loading.load_predictor", lambda *_: model)
    assert ("cut" in cli("ask", "--model", "tiny", "What?").out) == is_cut
    assert (
        json.loads(cli("ask", "--model", "tiny", "What?", "--json").out).get("cut", False) == is_cut
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["photos/"], "is a folder"),
        (["photos"], "is a folder"),
        (["scan.pdf"], "scan.pdf is not"),
        (["--shots", 2], "goes with --examples"),
        (["--choice", "a", "--max-new-tokens", 2], "Remove --max-new-tokens"),
    ],
)
def test_ask_refuses_what_it_would_not_use(cli, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    save_image(tmp_path / "photos" / "a.png", 1)
    (tmp_path / "scan.pdf").write_text("no image")
    assert message in cli("ask", "--model", "m", "Is it red", ".", *words, status=2).err


def test_doctor_names_a_missing_extra(cli, monkeypatch):
    monkeypatch.setattr("mmicl.api.doctor.find_spec", lambda name: name != "faiss")
    report = cli("doctor").out
    assert "LACKS the extra [faiss]" in report and "has   the extra [ray]" in report


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.classify(image(1), [(image(2), "a")]),
        lambda model: model.classify([image(1)], {"a": image(2)}),
        lambda model: model.classify([image(1)], "photos"),
        lambda model: model.score([["How many?"]], [[1, 2]]),
    ],
)
def test_arguments_of_the_wrong_shape_get_a_message(trained, call):
    with pytest.raises(mmicl.UserError, match="Give "):
        call(mmicl.load(trained))


def test_a_missing_image_is_not_taken_for_text(cli, trained):
    assert "IMG 9.JPG" in cli("ask", "--model", trained, "My Photos/IMG 9.JPG", status=2).err
