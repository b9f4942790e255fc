"""The Python calls and `mmicl ask`."""

import json

import pytest

import mmicl
from fakes import Fake
from helpers import image, image_bytes, save_image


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
    assert json.loads(cli("ask", "--model", trained, "What is", picture, "--json").out) == {
        "answer": expected
    }
    shares = json.loads(
        cli("ask", "--model", trained, picture, "--choice", "a", "--choice", "b", "--json").out
    )
    assert sum(shares.values()) == pytest.approx(1)
    assert cli("ask", "--model", trained, "--examples", classes, picture).out.startswith(
        f"{picture}\tkind_"
    )
    assert "gone.png does not exist" in cli("ask", "--model", trained, "gone.png", status=2).err


def test_doctor_names_a_missing_extra(cli, monkeypatch):
    monkeypatch.setattr("mmicl_cli.information.find_spec", lambda name: name != "faiss")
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
