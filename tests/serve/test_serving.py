"""`mmicl serve`: its routes, and the playground in a browser."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import mmicl
from fakes import Fake, guess
from helpers import class_folders, image_bytes, save_image, save_text, tinted
from mmicl.classifier.config import ClassifierConfig
from mmicl.classifier.core import Classifier
from mmicl.classifier.examples import Examples
from mmicl.episodes.formats import TURNS
from mmicl.serve.playground.free import write_prompt
from served import Parrot, served
from tiny_models import saved_dinov2

MARKUP = "<img src=x onerror=alert(1)>"


@contextmanager
def serving(*words, **variables):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "mmicl.cli", "serve", "--port", *map(str, (port, *words))]
    env = os.environ | variables
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as child:
        try:
            assert any("playground is at" in line for line in child.stderr)
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client:
                client.timeout, client.child = 120, child
                yield client
        finally:
            child.kill()


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    root = tmp_path_factory.mktemp("examples")
    for kind, colour in enumerate(("red", "green", "blue", "black", "white")):
        (folder := root / f"kind_{kind}").mkdir()
        for number in range(3):
            tinted(colour, number).save(folder / f"{number}.png")
    return root


@pytest.fixture(scope="module")
def local(trained, examples, models):
    settings = "context=0.2", f"encoder={saved_dinov2(models)}"
    with serving("--model", trained, "--examples", examples, *settings) as client:
        yield client


@pytest.fixture(scope="module")
def endpoint():
    """It answers as `mood` says: with a status, or only once it is `released`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            if (mood := mock.mood) == "hang":
                mock.entered.set()
                mock.released.wait(60)
                return
            self.send_response(mood)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": "kind_1"}}]}).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock:
        mock.mood, mock.entered, mock.released = 200, threading.Event(), threading.Event()
        mock.words = f"http://127.0.0.1:{mock.server_port}/v1", "model.name=m", "model.retries=0"
        threading.Thread(target=mock.serve_forever, args=[0.01], daemon=True).start()
        yield mock
        mock.released.set()
        mock.shutdown()


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("there is no Chromium on PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as driver, driver.chromium.launch(executable_path=program) as launched:
        yield launched


def opened(browser, client, width=1280, height=800):
    for earlier in browser.contexts:
        earlier.close()
    page = browser.new_page(viewport={"width": width, "height": height})
    page.goto(str(getattr(client, "base_url", client)))
    page.wait_for_selector("body:not([inert])")
    return page


def files_of(page, label):
    return page.get_by_role("tabpanel").get_by_label(label, exact=True)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def ask(client, data, name="q.png", **more):
    return client.post("/v1/classify", files={"image": (name, data)}, **more)


def test_eight_clients_get_the_answers_of_the_command(local, trained, examples, models):
    images = [image_bytes(seed) for seed in range(16)]
    expected = mmicl.classify(
        images, trained, examples, context=0.2, encoder=saved_dinov2(models)
    ).to_pandas()
    with ThreadPoolExecutor(8) as clients:
        together = [reply.json() for reply in clients.map(lambda data: ask(local, data), images)]
    assert together == [ask(local, data).json() for data in images]
    assert [answer["label"] for answer in together] == expected.label.tolist()
    for column in ("confidence", "familiarity"):
        assert [f[column] for f in together] == pytest.approx(expected[column].tolist(), abs=2e-4)
    assert len({answer["confidence"] for answer in together}) > 8


def test_health_and_openapi(local):
    assert local.get("/health").json().items() >= {"status": "ok", "examples": 15}.items()
    described = local.get("/openapi.json").json()
    chat = {"/v1/models", "/v1/models/{name}", "/v1/chat/completions"}
    assert set(described["paths"]) == {"/health", "/v1/classify", *chat}
    assert "413" in described["paths"]["/v1/classify"]["post"]["responses"]


def test_a_bad_request_gets_its_cause(local):
    def endless():
        yield b'--b\r\nContent-Disposition: form-data; name="image"; filename="a.png"\r\n\r\n'
        yield from [bytes(1 << 20)] * 21

    form, good = {"Content-Type": "multipart/form-data; boundary=b"}, image_bytes(1)
    for reply, status, cause in [
        (ask(local, b"text", "a.jpg"), 422, "a.jpg is not one of JPEG"),
        (ask(local, good[:200]), 422, "q.png is damaged"),
        (ask(local, b""), 422, "q.png is empty"),
        (local.post("/v1/classify", json={}), 422, "image: send a file"),
        (local.post("/v1/classify", files=[("image", good)] * 2), 422, "2 were sent"),
        (local.post("/v1/classify", content=b"nonsense", headers=form), 400, "multipart"),
        (ask(local, bytes(21 << 20)), 413, "larger than 20 MB"),
        (local.post("/v1/classify", content=endless(), headers=form), 413, "larger than 20 MB"),
        (ask(local, good, headers={"Origin": "http://elsewhere.invalid"}), 403, "Without a key"),
    ]:
        assert (reply.status_code, cause in reply.json()["detail"]) == (status, True), reply.text


def test_another_host_needs_a_key_and_a_taken_port_is_named(cli, local, trained):
    assert "needs a key" in cli("serve", "--model", "absent/", "--host", "0.0.0.0", status=2).err
    assert "is taken" in cli("serve", trained, "--port", local.base_url.port, status=2).err


def test_a_key_a_full_queue_and_sigterm_while_the_model_hangs(endpoint, examples, tmp_path):
    words = *endpoint.words, "--examples", examples, "--queue", 1
    with serving(*words, MMICL_SERVE_KEY="sesame", TMPDIR=str(tmp_path)) as client:
        endpoint.mood = 200
        assert ask(client, image_bytes(1), headers={"Authorization": "Bearer x"}).status_code == 401
        client.headers["Authorization"] = "Bearer sesame"
        assert ask(client, image_bytes(1)).json()["label"] == "kind_1"
        endpoint.mood = "hang"
        endpoint.entered.clear()
        with ThreadPoolExecutor() as waiting:
            waiting.submit(ask, client, image_bytes(2) + bytes(2 << 20))
            assert endpoint.entered.wait(60)
            assert ask(client, image_bytes(3)).status_code == 503
            assert client.get("/health").status_code == 200
            client.child.terminate()
            assert client.child.wait(30) == -signal.SIGTERM
    assert not [*tmp_path.iterdir()]


def test_labelled_examples_in_a_browser(browser, local, examples, tmp_path):
    page = opened(browser, local)
    alert, cards = page.get_by_role("alert"), page.locator("#examples article")
    press(page, "Classify")
    expect(alert).to_contain_text("Queries: add")
    page.get_by_label("Add class folders").set_input_files(examples)
    expect(page.locator("#labels img")).to_have_count(15)
    press(page, "Shuffle the labels")
    expect(alert).to_contain_text("Queries: add")
    expect(first_label := page.get_by_role("textbox", name="Label 1")).to_have_value("kind_0")
    queries = [examples / "kind_3/0.png", save_text(tmp_path / "notes.jpg", "text")]
    files_of(page, "Add queries").set_input_files([*queries, examples / "kind_0/2.png"])
    expect(page.locator("#queries img")).to_have_count(2)
    press(page, "Add a label")
    page.get_by_role("textbox", name="Label 6").fill("lonely")
    expect(alert).to_contain_text("notes.jpg is not one of JPEG")
    press(page, "Dismiss")
    press(page, "Classify")
    expect(alert).to_have_text("Label 6: 'lonely' has no image.")
    page.get_by_role("textbox", name="Label 6").fill("")
    page.get_by_role("textbox", name="Label 4").fill("")
    press(page, "Classify")
    expect(alert).to_have_text("Label 4: it has images, but no name.")
    page.get_by_role("textbox", name="Label 4").fill(MARKUP)
    press(page, "Classify")
    expect(cards.locator("h3")).to_have_text([MARKUP, "kind_0"])
    assert page.locator("img[src=x]").count() == 0
    key, prompt = cards.first.locator("figure"), cards.first.locator("pre").text_content()
    assert key.count() == prompt.count("图") == 6
    for entry, part in zip(key.all()[:-1], prompt.split("\n\n"), strict=False):
        assert part.endswith(entry.locator("b").text_content())
    press(page, "Shuffle the labels")
    expect(cards.locator("h3")).to_have_text(["kind_4", "kind_1"])
    expect(first_label).to_have_value("kind_1")
    press(page, "Undo the shuffle")
    expect(first_label).to_have_value("kind_0")
    press(page, "Classify")
    expect(cards).to_have_count(2)
    files_of(page, "Add queries").set_input_files(save_image(tmp_path / "new.png"))
    expect(cards).to_have_count(0)
    expect(page.locator("#queries img")).to_have_count(3)
    press(page, "Remove all queries")
    expect(page.locator("#queries img")).to_have_count(0)


def test_a_free_prompt_in_a_browser_keeps_its_numbers(browser, local, tmp_path):
    page = opened(browser, local)
    page.get_by_role("tab", name="Free prompt").click()
    files = [save_image(tmp_path / f"{name}.png") for name in "abcd"]
    files_of(page, "Add images").set_input_files(files)
    expect(page.locator("#images li")).to_have_count(4)
    press(page, "Remove b.png")
    expect(page.locator("#images li")).to_have_text(["{image_0}×", "{image_2}×", "{image_3}×"])
    page.get_by_role("textbox", name="Prompt").fill("Is {image_1} new?")
    press(page, "Answer")
    expect(page.get_by_role("alert")).to_contain_text("Prompt: there is no {image_1}.")
    page.get_by_role("textbox", name="Prompt").fill(
        "Is {image_3} like {image_0}, or {image_3} new?"
    )
    page.get_by_label("Candidates").fill("yes\nno")
    press(page, "Answer")
    expect(page.locator("#free pre")).to_have_text(
        "image 2 is <image2>图 Is image 3 is <image3>图 like image 0 is <image0>图, or image 3 new?"
    )
    bars = {
        r.locator("th").inner_text(): float(r.locator("progress").get_attribute("value"))
        for r in page.locator("#free tr").all()
    }
    assert page.locator("#free h3").inner_text() == max(bars, key=bars.get)


def test_a_chat_prompt_names_its_images_only_where_it_must():
    assert write_prompt("What?", {0: "a"}, TURNS).text == "User: 图What?"
    prompt = write_prompt("{image_1}?", {0: "a", 1: "b"}, TURNS)
    assert prompt.text == "User: image 0 is 图\nimage 1 is 图?" and prompt.images == ["a", "b"]


def test_an_endpoint_that_refuses_fails_and_hangs_in_a_browser(browser, endpoint, examples):
    with serving(*endpoint.words, "model.timeout=2", "--examples", examples) as client:
        page = opened(browser, client)
        files_of(page, "Add queries").set_input_files(examples / "kind_1/0.png")
        for endpoint.mood, cause in [(401, "refused"), (500, "status 500"), ("hang", "timed out")]:
            press(page, "Classify")
            expect(page.get_by_role("alert")).to_contain_text(cause)
        press(page, "Classify")
        press(page, "Cancel")
        expect(page.get_by_role("status")).to_be_empty()
        endpoint.mood = 200
        press(page, "Classify")
        expect(page.locator("#examples h3")).to_have_text("kind_1")


def test_the_page_and_the_route_both_say_none_of_these(browser, tmp_path):
    pairs = [(tinted(colour, n), colour) for colour in ("red", "green") for n in range(20)]
    classifier = Classifier(
        model := Fake(guess), Examples.check(pairs), ClassifierConfig(context=0)
    )
    Image.new("RGB", (32, 32), "blue").save(stranger := tmp_path / "blue.png")
    with served(model, classifier=classifier, reject=True) as address:
        with httpx.Client(base_url=address, trust_env=False) as client:
            assert ask(client, stranger.read_bytes()).json()["label"] == ""
        files_of(page := opened(browser, address), "Add queries").set_input_files(stranger)
        press(page, "Classify")
        expect(page.locator("#examples h3")).to_have_text("None of these")


@pytest.mark.parametrize("size", [(360, 700), (1280, 800)])
def test_answers_and_errors_are_on_the_screen(browser, tmp_path, size):
    with served(Fake(guess)) as address:
        page = opened(browser, address, *size)
        files_of(page, "Add class folders").set_input_files(class_folders(tmp_path, 12, 1))
        press(page, "Classify")
        expect(page.get_by_text("Queries: add")).to_be_in_viewport(ratio=1)
        files_of(page, "Add queries").set_input_files(save_image(tmp_path / "query.png"))
        page.get_by_text("Add queries").first.scroll_into_view_if_needed()
        press(page, "Classify")
        expect(page.locator("#examples h3")).to_be_in_viewport(ratio=1)


def test_a_folder_past_the_limit_is_refused_before_a_file_is_sent(browser, local, tmp_path):
    for number in range(1050):
        save_text(tmp_path / f"kind_{number % 2}" / f"{number}.png", "")
    (page := opened(browser, local)).on("request", (sent := []).append)
    files_of(page, "Add class folders").set_input_files(tmp_path)
    expect(page.get_by_role("alert")).to_contain_text("1,050 examples, and the limit is 1,000")
    assert not sent


def free_prompt(browser, address, text, candidates=""):
    (page := opened(browser, address)).get_by_role("tab", name="Free prompt").click()
    page.get_by_role("textbox", name="Prompt").fill(text)
    page.get_by_label("Candidates").fill(candidates)
    press(page, "Answer")
    return page


def test_a_free_reply_has_a_limit_and_cancel_frees_the_model(browser):
    with served(model := Parrot(), queue=1) as address:
        page = free_prompt(browser, address, "wait")
        assert model.waiting.wait(60)
        press(page, "Cancel")
        assert model.cancelled.wait(60)
        page.get_by_role("textbox", name="Prompt").fill(text := " ".join(["word"] * 40))
        press(page, "Answer")
        expect(page.locator(".reply")).to_have_text(text)
        page.get_by_role("spinbutton").fill("2")
        press(page, "Answer")
        expect(page.locator(".reply")).to_have_text("word word")
        expect(page.locator(".warning")).to_contain_text("Cut at its limit of 2 tokens")
        page.get_by_label("Candidates").fill("cat\ntiger\ndog")
        press(page, "Answer")
        expect(page.locator("#free h3")).to_have_text("A tie: cat, dog")


def test_candidates_that_an_endpoint_cannot_score_get_no_shares(browser):
    remote = Parrot("A panda.", likeliest=[("A", -0.1)])
    with served(remote) as inner, served(mmicl.load(f"{inner}/v1")) as address:
        for candidates, heading in [("sunflower\npanda", "panda"), ("yes\nno", "No candidate")]:
            page = free_prompt(browser, address, "What is it?", candidates)
            expect(page.locator("#free h3")).to_contain_text(heading)
            expect(page.locator("#free progress")).to_have_count(0)


def test_open_answers_in_a_browser(browser, tmp_path):
    files = [save_image(tmp_path / f"{name}.png") for name in "abc"]
    with served(model := Parrot(MARKUP)) as address:
        (page := opened(browser, address)).get_by_role("tab", name="Open answers").click()
        files_of(page, "Add examples").set_input_files(files[:2])
        files_of(page, "Add queries").set_input_files(files[2])
        page.get_by_label("Answer for a.png").fill('{"total": 1.50}')
        for answer, cause in [("", "no answer"), ("{", "not valid JSON"), ("two", "another kind")]:
            page.get_by_label("Answer for b.png").fill(answer)
            press(page, "Answer")
            expect(page.get_by_role("alert")).to_have_text(re.compile(f"b.png.*{cause}"))
        page.get_by_label("Answer for b.png").fill('{"total":2}')
        press(page, "Answer")
        expect(page.locator(".reply")).to_have_text(MARKUP)
        expect(page.locator("#open figure")).to_have_text(["1. a.png", "2. b.png"])
    ((prompt, decoding),) = model.batches[0]
    shown = [f'User: 图\nAssistant: {{"total": {total}}}\n' for total in ("1.50", "2")]
    assert prompt.text == "".join(shown) + "User: 图" and decoding.schema["required"] == ["total"]
