"""A model behind an OpenAI-compatible endpoint: our own server, and a mock for others' faults."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import mmicl
from helpers import image, question_rows, save_table
from mmicl.episodes.prompt import Prompt
from mmicl.episodes.replies import CutReply, Decoding
from mmicl.io.images.bank import ImageBank
from mmicl.predictors import endpoint
from served import Parrot, served
from tiny_models import saved_model


@pytest.fixture
def server():
    """Refuses the fields in `refused`, gives the replies in `script`, and then says yes."""

    class Handler(BaseHTTPRequestHandler):
        def reply(self, status, body):
            self.send_response(status)
            if status in (429, 503):
                self.send_header("Retry-After", "7")
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def do_GET(self):
            self.reply(200, {"data": [{"id": "vlm"}]})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            local.seen.append((body, self.headers))
            for field in sorted(local.refused & body.keys()):
                return self.reply(400, {"error": {"message": "Unsupported.", "param": field}})
            status, text = local.script.pop(0) if local.script else (200, "Yes.")
            top = [{"token": token, "logprob": value} for token, value in local.top.items()]
            scores = {"content": [{"top_logprobs": top}]} if body.get("logprobs") else None
            choice = {"message": {"content": text}, "logprobs": scores, "finish_reason": local.end}
            return self.reply(status, {"choices": [choice]})

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as local:
        local.script, local.seen, local.url = [], [], f"http://127.0.0.1:{local.server_port}/v1"
        local.refused, local.top, local.end = set(), {" Yes": -0.5, "yes": -2.0}, "stop"
        threading.Thread(target=local.serve_forever, args=[0.01], daemon=True).start()
        yield local
        local.shutdown()


@pytest.fixture
def waits(monkeypatch):
    monkeypatch.setattr(endpoint.time, "sleep", (seconds := []).append)
    return seconds


def test_retries_wait_as_the_server_asks_and_empty_replies_are_asked_again(server, waits):
    server.script += [(429, ""), (503, ""), (200, None), (200, "a cat")]
    assert mmicl.load(server.url).generate([["What is", image(1)]]) == ["a cat"]
    assert waits == [7, 7]


def test_a_server_that_keeps_failing_or_refuses_is_named(server, waits, monkeypatch):
    monkeypatch.setenv("MMICL_API_KEY", "secret")
    model = mmicl.load(server.url, retries=1)
    server.script += [
        (500, ""),
        (500, ""),
        (401, "bad key secret"),
        (302, ""),
        (200, ""),
        (200, ""),
    ]
    for message in ("failed 2 times", "status 401.*bad key ….*MMICL_API_KEY", "status 302"):
        with pytest.raises(mmicl.UserError, match=message):
            model.generate([["Hi"]])
    assert model.generate([["Hi"]]) == [""]
    assert {headers["Authorization"] for _, headers in server.seen} == {"Bearer secret"}


def test_without_the_servers_word_the_wait_doubles(server, waits):
    server.script += [(500, "")] * 3
    assert mmicl.load(server.url).generate([["Hi"]]) == ["Yes."]
    # The client takes up to a quarter off each wait, at random.
    assert all(0.75 * full <= wait <= full for wait, full in zip(waits, [0.5, 1, 2], strict=True))


def test_an_openai_account_in_the_environment_is_not_sent(server, monkeypatch):
    monkeypatch.delenv("MMICL_API_KEY", raising=False)
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    mmicl.load(server.url).generate([["Hi"]])
    ((_, headers),) = server.seen
    assert "private" not in str(headers) and "Authorization" not in headers


def test_fields_that_a_reasoning_model_refuses_are_left_out_and_named(server, capfd):
    server.refused = {"max_tokens", "temperature"}
    model = mmicl.load(server.url)
    assert model.generate([["a"], ["b"], ["c"]], max_new_tokens=9) == ["Yes."] * 3
    notes = capfd.readouterr().err
    assert notes.count("refuses max_tokens") == notes.count("refuses temperature") == 1
    server.seen.clear()
    model.generate([["d"]], max_new_tokens=9)
    messages = [{"role": "user", "content": [{"type": "text", "text": "d"}]}]
    assert [body for body, _ in server.seen] == [
        {"model": "vlm", "messages": messages, "max_completion_tokens": 9}
    ]
    server.refused.add("max_completion_tokens")
    with pytest.raises(mmicl.UserError, match="status 400"):
        model.generate([["e"]])


def test_empty_replies_are_named_and_never_the_whole_of_a_score(server, capfd):
    model = mmicl.load(server.url, retries=0, concurrency=1)
    server.script += [(200, None), (200, "cat"), (200, ""), (200, None)]
    assert model.generate([["a"], ["b"]]) == ["", "cat"]
    assert "an empty reply for 1 of 2 prompts" in capfd.readouterr().err
    with pytest.raises(mmicl.UserError, match="2 of 2 prompts, so nothing is scored"):
        model.generate([["a"], ["b"]])
    server.script, server.end = [(200, None)], "length"
    with pytest.raises(mmicl.UserError, match=r"32 tokens ran out.*max_new_tokens"):
        model.generate([["a"]])


@pytest.mark.parametrize(
    ("text", "top", "message"),
    [
        (None, {"<think>": -0.1}, "empty reply, with no candidate"),
        ("", {}, "no log-probabilities"),
        ("The", {"The": -0.1}, "no candidate among the likeliest first tokens for 2 of 2"),
    ],
)
def test_a_reply_without_any_candidate_is_not_scored(server, text, top, message):
    server.script, server.top = [(200, text)] * 2, top
    with pytest.raises(mmicl.UserError, match=message):
        mmicl.load(server.url).score([["a"], ["b"]], [["yes", "no"]] * 2)


def test_choices_that_got_no_score_are_not_shown_as_even(server):
    server.script, server.top = [(200, "The")], {"The": -0.1}
    with pytest.raises(mmicl.UserError, match="none of the choices a score"):
        mmicl.ask("Which?", server.url, choices=["cat", "dog"])


def test_a_temperature_that_the_user_chose_is_never_left_out(server):
    server.refused = {"temperature"}
    with pytest.raises(mmicl.UserError, match="status 400"):
        mmicl.load(server.url).generate([["a"]], temperature=0.5)


def test_a_reply_that_a_filter_ended_is_marked(server):
    server.end = "content_filter"
    assert isinstance(mmicl.load(server.url).generate([["a"]])[0], CutReply)


def test_a_served_model_replies_as_it_does_here(models):
    local, bank = mmicl.load(saved_model("smolvlm", models), precision="fp32"), ImageBank()
    schema = {"type": "object", "properties": {"b": {"enum": [1, 2]}, "a": {"type": "boolean"}}}
    decodings = [
        Decoding(6, logprobs=2),
        Decoding(12, temperature=1.5, top_p=0.9, top_k=40, seed=3, stop=list("aeiou")),
        Decoding(40, schema=schema | {"required": ["b", "a"], "additionalProperties": False}),
    ]
    prompts = local.interleave([[image(n), "What is it?"] for n in range(3)], bank)
    expected = local.reply(prompts, bank, decodings)
    with served(local) as address:
        remote = mmicl.load(f"{address}/v1")
        replies = remote.reply(prompts, bank, decodings)
        assert remote.served_models() == ["vlm"]
    assert [(r, type(r), r.usage) for r in replies] == [(r, type(r), r.usage) for r in expected]
    ours, theirs = ([token.logprob for token in each[0].logprobs] for each in (expected, replies))
    assert len(theirs) == 6 and theirs == pytest.approx(ours, abs=1e-3)


def test_a_listener_gives_up_a_reply_that_hangs():
    with served(model := Parrot()) as address:
        remote = mmicl.load(f"{address}/v1")
        (reply,) = remote.reply([Prompt(("wait",))], ImageBank(), [Decoding()], lambda *_: False)
        model.released.set()
    assert (reply, type(reply)) == ("", CutReply)


def test_a_rate_limit_spaces_the_requests(waits):
    with served(Parrot()) as address:
        model = mmicl.load(f"{address}/v1", name="vlm", requests_per_minute=2)
        assert model.generate([["a"], ["b"], ["c"]]) == ["a", "b", "c"]
    assert [round(seconds, -1) for seconds in waits] == [0, 30, 30]


def test_scores_come_from_the_first_tokens_probabilities():
    with served(Parrot(likeliest=[(" Yes", -0.5), ("yes", -2.0)])) as address:
        scores = mmicl.load(f"{address}/v1").score([["Is it?"]], [["yes", "no"]])
    assert scores == [[pytest.approx(-0.2986, abs=1e-4), endpoint.UNSEEN]]


def test_an_evaluation_sends_the_demonstrations_images(cli, tmp_path):
    rows = [row | {"answer": "yes", "options": "yes|no"} for row in question_rows(4)]
    words = "--data", save_table(tmp_path / "t.csv", rows), "--out", tmp_path / "out", "--shots", 2
    with served(model := Parrot("Yes.")) as address:
        outcome = cli("eval", "table", "--model", f"{address}/v1", *words, "--json")
    assert json.loads(outcome.out)["metrics"] == {"accuracy": 100}
    for prompt in (prompt for batch in model.batches for prompt, _ in batch):
        roles, contents = zip(*prompt.messages(), strict=True)
        assert roles == ("user", "assistant") * 2 + ("user",) and contents[1] == ("A",)
        assert len(set(prompt.images)) == 3
