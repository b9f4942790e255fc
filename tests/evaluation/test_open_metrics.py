"""Objects, lists and long text through evaluation, scoring, comparing and the audits."""

import json

import pytest

import mmicl
from fakes import Fake
from helpers import built, image_bytes, save_lines, save_text
from mmicl.episodes.formats import Format, family_wording
from mmicl.episodes.prompt import render
from mmicl.episodes.replies import CutReply, Reply, Usage
from mmicl.io.errors import UserError
from mmicl.io.images.decoding import content_hash
from mmicl_eval.metrics import open_answers, statistics
from mmicl_eval.metrics.questions import Prediction
from mmicl_eval.reports import plots

COUNT = 24
TRUTHS = [{"shop": f"Shop <{n}>", "total": f"{n}.50"} for n in range(COUNT)]
BY_IMAGE = {content_hash(image_bytes(n)): truth for n, truth in enumerate(TRUTHS)}


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path):
    monkeypatch.setattr(statistics, "RESAMPLES", 20)
    monkeypatch.setattr(plots, "evaluation_figures", lambda _: {})
    monkeypatch.setattr(plots, "audit_figures", lambda _: {})
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def table(tmp_path):
    rows = []
    for number, truth in enumerate(TRUTHS):
        (tmp_path / f"{number}.png").write_bytes(image_bytes(number))
        split = "train" if number < 8 else "test"
        rows.append({"image": f"{number}.png", "answer": truth, "split": split})
    return save_lines(tmp_path / "t.jsonl", rows)


def reads_the_total(prompt, _):
    """It reads the shop too, once it has seen a demonstration."""
    truth = BY_IMAGE[prompt.images[-1]]
    return json.dumps(truth if len(prompt.images) > 1 else truth | {"shop": "<i>?"})


class Held(Fake):
    follows_schemas = True
    format = Format(turns=True, wording=family_wording("smolvlm"))

    def check(self, decoding):
        pass

    def reply(self, prompts, images, decodings, listener=None):
        self.decodings = decodings
        return [Reply(text, Usage(70, 9)) for text in self.generate_prompts(prompts, images)]


def metrics(truth, reply, task="fields", cut=False):
    truths = [each if isinstance(each, str) else json.dumps(each) for each in truth]
    scores = open_answers.score([[Prediction("a", truths, reply, task=task, cut=cut)]])
    return scores.measure(scores.values * 0 + 1)


@pytest.mark.parametrize(
    ("truth", "reply", "fields", "strict"),
    [
        ({"a": "No. 5, Jalan"}, '{"a": "no5 JALAN"}', 100, 100),
        ({"a": "Straße É"}, '{"a": "STRASSE e\\u0301"}', 100, 100),
        ({"a": "東京"}, '{"a": "大阪"}', 0, 0),
        ({"a": "कि"}, '{"a": "की"}', 0, 0),
        ({"a": "$"}, '{"a": "€"}', 0, 0),
        ({"a": "RM1,007.50"}, '{"a": "RM 1007.50"}', 100, 100),
        ({"a": "04-05-2018"}, '{"a": "04.05.2018"}', 100, 100),
        ({"a": "20.40", "b": "-1.73"}, '{"a": "204.0", "b": "1.73"}', 100, 0),
        ({"a": "20.40"}, '{"a": 20.40}', 100, 100),
        ({"a": 20.4, "b": -5}, '{"a": "20.40", "b": 5}', 50, 50),
        ({"a": 20.4, "b": 1}, '{"a": 2.04, "b": "sNaN"}', 0, 0),
        ({"a": None, "b": "", "c": None, "d": "x"}, '{"b": null, "c": "made up"}', 50, 50),
        ({"a": None}, "no JSON", 0, 0),
        ({"a": "x"}, '{"a": "x", "extra": "y"}', 100, 100),
        ({"a": "x"}, '{"a": ["x"]}', 0, 0),
        ({"a": {"b": "x", "c": "y"}}, 'Sure:\n```json\n{"a": {"c": "y"}}\n```', 50, 50),
        ({"a": ["p", "q", "r", "s"]}, '{"a": ["q", "r", "s"]}', 75, 75),
        ({"a": ["p"]}, '{"a": ["z", "p"]}', 50, 50),
        ({"a": "x"}, '{"a":' * 5000, 0, 0),
    ],
)
def test_how_fields_count(truth, reply, fields, strict):
    figures = metrics([truth], reply)
    assert next(iter(figures)) == "fields"
    assert (figures["fields"], figures["fields_strict"]) == (fields, strict)


def test_whole_answers_and_valid_json():
    truth = [{"a": "x", "b": "y"}]
    same = metrics(truth, '{ "b": "y",\n "a": "x" }')
    assert (same["accuracy"], same["valid_json"], same["similarity"]) == (100, 100, 100)
    assert metrics(truth, '{"a": "x", "b": "y", "c": "z"}')["accuracy"] == 0
    assert metrics(truth, '```\n{"a": "x", "b": "y"}\n```')["valid_json"] == 0
    assert metrics(truth, '{"a": "x", "b": "yyyy"}', cut=True)["fields"] == 50
    assert metrics([*truth, {"a": "z", "b": "y"}], '{"a": "z", "b": "y"}')["fields"] == 100


def test_every_field_counts_alike_whatever_its_row():
    rows = [('{"a": "x"}', "{}"), ('{"a": "x", "b": "y", "c": "z"}',) * 2]
    scores = open_answers.score([[Prediction("a", [truth], reply)] for truth, reply in rows])
    assert scores.measure(scores.values * 0 + 1)["fields"] == 75


def test_a_list_counts_in_its_order_and_in_any():
    figures = metrics([["cat", "dog"]], '["Dog", "cat"]', "list")
    assert next(iter(figures)) == "items"
    assert figures["items"] < figures["items_in_any_order"] == 100


def test_long_text_is_scored_whole():
    figures = metrics(["first\nsecond"], "first\nsec", "long_text")
    assert figures == {"similarity": 75, "accuracy": 0, "character_error_rate": 25}
    assert next(iter(figures)) == "similarity"
    assert metrics(['"Quoted"'], '"Quoted"', "long_text")["similarity"] == 100
    short = metrics(["kitten"], "sitting", "vqa")
    assert next(iter(short)) == "accuracy"
    assert short["similarity"] == pytest.approx(400 / 7)
    assert short["character_error_rate"] == 50


def test_an_evaluation_of_fields_and_what_is_made_of_it(table, tmp_path):
    model = Held(reads_the_total)
    results = mmicl.evaluate("table", model, table, "out", shots=[0, 1]).to_dict()
    none, one = results["trials"]
    assert (results["metric"], none["metrics"]["fields"], one["metrics"]["fields"]) == (
        "fields",
        50,
        100,
    )
    by_field = {name: each["metrics"]["fields"] for name, each in none["by_field"].items()}
    assert by_field == {"shop": 0, "total": 100}
    assert one["cost"] == {"images": 2, "prompt_tokens": 70, "reply_tokens": 9}
    assert list(model.decodings[0].schema["properties"]) == ["shop", "total"]
    trained = next(built(table, tmp_path / "set", "shots=0").episodes("train"))
    assert model.asked[0].words == render(trained, model.format).words
    fields = mmicl.compare("out/predictions/0-shot.jsonl", "out").to_dict()["rows"][0]
    assert (fields["metric"], fields["cells"][1]["difference"]) == ("fields", 50)
    assert fields["cells"][1]["p"] < 0.001
    replies = [{"id": n, "prediction": TRUTHS[n] | {"total": "0"}} for n in range(8, COUNT)]
    scored = mmicl.score("table", save_lines(tmp_path / "replies.jsonl", replies), table)
    assert scored.metrics["fields"] == 50


def test_the_report_shows_wrong_fields_as_text(table, tmp_path):
    mmicl.evaluate("table", Fake(reads_the_total), table, "out")
    page = (tmp_path / "out" / "report.html").read_text()
    wrong = (
        '<td>shop</td><td>✗</td><td class="example">&lt;i&gt;?</td><td class="example">Shop &lt;8'
    )
    assert wrong in page
    assert page.count('alt="the query\'s image"') == COUNT - 8


def test_a_held_reply_and_a_free_one_are_saved_apart(table):
    model = Held(lambda prompt, _: CutReply(reads_the_total(prompt, _)))
    mmicl.evaluate("table", model, table, "held", answers="saved")
    mmicl.evaluate("table", model, table, "again", answers="saved")
    assert len(model.asked) == COUNT - 8
    mmicl.evaluate("table", model, table, "free", answers="saved", constrain=False)
    assert len(model.asked) == 2 * (COUNT - 8)
    assert model.decodings[0].schema is None


def test_training_rows_of_another_kind_are_named(table, tmp_path):
    other = save_lines(tmp_path / "other.jsonl", [{"image": "0.png", "answer": "text"}])
    with pytest.raises(UserError, match=r"other\.jsonl, line 1: its answer is not"):
        mmicl.evaluate("table", Fake(reads_the_total), table, "out", demonstrations=str(other))


def test_the_users_own_metric(table, tmp_path):
    code = "def lost(reply, truths): return '?' in reply and len(truths) == 1\n"
    save_text(tmp_path / "own_measures.py", code + "def wordy(reply, truths): return 'good'\n")
    model = Fake(reads_the_total)
    with pytest.raises(UserError, match="must give a number"):
        mmicl.evaluate("table", model, table, "out", metric="own_measures:wordy")
    assert not model.asked
    assert "lost" not in mmicl.evaluate("table", model, table, "out").metrics
    assert (
        mmicl.evaluate("table", model, table, "out", metric="own_measures:lost").metrics["lost"]
        == 100
    )
    assert len(model.asked) == COUNT - 8
    assert "lost" not in mmicl.score("table", "out").metrics
    assert mmicl.score("table", "out", metric="own_measures:lost").metrics["lost"] == 100


def test_the_demonstration_audit_says_what_they_add(table):
    model = Fake(reads_the_total)
    audit = mmicl.audit(
        "demos", "table", model, table, "out", shots=1, conditions="no_demonstrations"
    )
    results = audit.to_dict()
    assert (audit.verdict, audit.metrics) == ("helps", {"standard": 100, "no_demonstrations": 50})
    assert results["by_field"]["shop"] == {"standard": 100, "no_demonstrations": 0}
    assert "add +50.0" in str(audit)
    assert len(model.asked) == 2 * (COUNT - 8)
    with pytest.raises(UserError, match="conditions has no effect"):
        mmicl.evaluate("table", model, table, "eval", conditions="reordered")


def test_the_audit_catches_a_model_that_copies(table):
    def copies(prompt, _):
        return json.dumps(BY_IMAGE[prompt.images[0]])

    results = mmicl.audit("demos", "table", Fake(copies), table, "out", shots=2).to_dict()
    assert (results["verdict"], results["wrong_values_copied"]) == ("hurts", 100)
    assert results["changed_answers"]["other_demonstrations"][0] == 100


def test_the_shuffle_audit_needs_no_questions(table):
    audit = mmicl.audit("shuffle", "table", Fake(reads_the_total), table, "out", shots=1)
    assert (audit.verdict, audit.metrics["standard"], audit.metrics["text_only"]) == (
        "image",
        100,
        0,
    )
