"""The Python calls, `mmicl ask` and the playground."""

import json
import re
import shutil
import socket
import subprocess
import sys
import urllib.error
import urllib.request

import pytest
from playwright.sync_api import expect, sync_playwright

import mmicl
from fakes import Fake
from helpers import image, image_bytes, save_image, save_text


def test_images_may_be_paths_bytes_or_pil(trained, tmp_path):
    model = mmicl.load(trained)
    forms = [save_image(tmp_path / "a.png", 1), image_bytes(1), image(1), image(2)]
    same, *others, different = model.score([["Is", form, "old?"] for form in forms], [["yes"]] * 4)
    assert others == [pytest.approx(same)] * 2 and different != same
    with pytest.raises(mmicl.UserError, match="not str"):
        model.classify(["a.png"], [(image(1), "x")])


@pytest.mark.parametrize("made_up", [False, True])
def test_classify_returns_the_label_shown_beside_the_same_picture(made_up):
    def same_picture(prompt, candidates):
        example = prompt.text.split("\n\n")[prompt.images.index(prompt.images[-1])]
        return next(text for text in candidates if example.rstrip(".").endswith(f" {text}"))

    model = Fake(same_picture)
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


@pytest.fixture(scope="module")
def playground(trained, tmp_path_factory):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    words = [sys.executable, "-m", "mmicl_cli", "serve", "--model", trained, "--port", str(port)]
    folder = tmp_path_factory.mktemp("served")
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, cwd=folder) as child:
        try:
            assert any("playground is at" in line for line in child.stderr)
            yield f"http://127.0.0.1:{port}", folder
        finally:
            child.terminate()


def test_the_playground_serves_no_other_file_and_limits_uploads(playground):
    address, folder = playground
    with pytest.raises(urllib.error.HTTPError, match="403"):
        urllib.request.urlopen(f"{address}/gradio_api/file={save_text(folder / 'a.txt', 'mine')}")
    head = b'--b\r\nContent-Disposition: form-data; name="files"; filename="a.png"\r\n\r\n'
    body, kind = head + bytes(20 << 20) + b"x\r\n--b--\r\n", "multipart/form-data; boundary=b"
    with pytest.raises(urllib.error.HTTPError, match="413"):
        urllib.request.urlopen(
            urllib.request.Request(f"{address}/gradio_api/upload", body, {"Content-Type": kind})
        )


def test_the_playground_in_a_browser(playground, classes):
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("there is no Chromium on PATH")
    files, markup = sorted(classes.glob("kind_[012]/0.png")), "<img src=x onerror=alert(1)>"
    with sync_playwright() as driver, driver.chromium.launch(executable_path=program) as browser:
        page = browser.new_page()
        page.route(
            lambda url: not url.startswith((playground[0], "blob:")), lambda route: route.abort()
        )
        page.goto(playground[0])
        expect.set_options(timeout=30_000)

        def box(name):
            return page.locator(f"#{name} textarea, #{name} input").first

        page.get_by_role("button", name="Classify").click()
        expect(box("examples-answer")).to_have_value(re.compile("Error: Give a query"))
        for name, file in zip(("example-0", "example-1", "query"), files, strict=True):
            page.locator(f"#{name} input[type=file]").set_input_files(file)
            expect(page.locator(f"#{name} img")).to_be_visible()
        box("label-0").fill(markup)
        box("label-1").fill("dog")
        page.get_by_role("button", name="Classify").click()
        expect(page.locator("#examples-shares")).to_contain_text(markup)
        before = box("examples-prompt").input_value()
        assert before.count("图") == 3 and page.locator("img[src=x]").count() == 0
        page.get_by_role("button", name="Shuffle the labels").click()
        expect(box("label-0")).to_have_value("dog")
        expect(box("examples-prompt")).to_have_value(
            before.replace("dog", "\0").replace(markup, "dog").replace("\0", markup)
        )
        page.get_by_role("tab", name="Free prompt").click()
        page.locator("#pictures input[type=file]").set_input_files(
            [files[0], classes / "kind_3/1.png"]
        )
        expect(page.locator("#pictures tr")).to_have_count(2)
        box("text").fill("Is {image_1} like {image_0}?")
        box("candidates").fill("yes\nno")
        page.get_by_role("button", name="Answer", exact=True).click()
        expect(box("free-prompt")).to_have_value(
            "Is image 0 is <image0>图 like image 1 is <image1>图?"
        )
        expect(page.locator("#free-shares")).to_contain_text("yes")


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


def test_a_missing_picture_is_not_taken_for_text(cli, trained):
    assert "IMG 9.JPG" in cli("ask", "--model", trained, "My Photos/IMG 9.JPG", status=2).err
