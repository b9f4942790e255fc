"""Planted truths: predictors that read only one thing get the verdict that says so."""

import json
import random
import re
from dataclasses import replace

import numpy as np
import pytest

import mmicl
from fakes import Fake, configured, evaluated, guess
from helpers import built, sample, save_table
from mmicl.episodes.records import Episode, Template
from mmicl.io.errors import UserError
from mmicl.io.images.decoding import content_hash
from mmicl.predictors.base import Representations
from mmicl_eval.audits import changes, demos, power, shuffle
from mmicl_eval.audits.conditions import ALPHA, paired
from mmicl_eval.audits.runner import run_audit
from mmicl_eval.metrics import statistics
from mmicl_eval.metrics.questions import Question

COUNT, OPTIONS = 150, ["w0", "w1", "w2"]


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr(statistics, "RESAMPLES", 50)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Row n has the image n, the question Qn and the answer w(n mod 3)."""
    rows = [
        {"image": f"{n}.png", "question": f"Q{n}?", "answer": OPTIONS[n % 3]}
        | {"options": "|".join(OPTIONS), "category": "leaky" if n < 50 else f"fair{n % 2}"}
        for n in range(COUNT)
    ]
    return save_table(tmp_path_factory.mktemp("audit") / "t.csv", rows)


@pytest.fixture(scope="module")
def number(table):
    return {content_hash((table.parent / f"{n}.png").read_bytes()): n for n in range(COUNT)}


@pytest.fixture(scope="module")
def readers(number):
    def seen(prompt):
        return int(re.findall(r"Q(\d+)", prompt.text)[-1]), number[prompt.images[-1]]

    def rule(choose):
        return lambda prompt, row: (
            OPTIONS[n % 3] if (n := choose(*seen(prompt))) is not None else guess(prompt, row)
        )

    return {
        "text": rule(lambda text, picture: text),
        "image": rule(lambda text, picture: picture),
        "both": rule(lambda text, picture: text if text == picture else None),
        "leaky": rule(lambda text, picture: text if text == picture or text < 50 else None),
        "undetermined": guess,
    }


def audited(kind, data, out, *predictors, name="table", **settings):
    models = {f"m{n}": (lambda p=p: p) for n, p in enumerate(predictors)}
    return run_audit(kind, name, configured(name, data, **settings), models, out)


@pytest.mark.parametrize("reads", ["text", "image", "both", "undetermined"])
def test_shuffle_finds_what_a_model_reads(table, readers, tmp_path, reads):
    results = audited("shuffle", table, tmp_path, Fake(readers[reads]))
    assert results["verdict"] == reads
    assert list(results["metrics"]) == ["standard", "image_only", "text_only", "random"]


def test_lucky_donors_do_not_pass_for_a_text_effect(table, readers, tmp_path, monkeypatch):
    def lucky(audit, drawn=shuffle.shuffled_conditions):
        conditions, own = drawn(audit), audit.trial.questions
        conditions["text_only"][:75] = changes.combine(
            own[:75], own[3:78]
        )  # Images of the same answer.
        return conditions

    monkeypatch.setattr(shuffle, "shuffled_conditions", lucky)
    results = audited("shuffle", table, tmp_path, Fake(readers["image"]))
    assert results["gains"]["text_only - random"]["p"] < 1e-3 and results["verdict"] == "image"


def test_shuffle_finds_one_leaky_category_and_exports_the_rest(table, readers, tmp_path):
    results = audited("shuffle", table, tmp_path / "audit", Fake(readers["leaky"]))
    verdicts = {name: part["verdict"] for name, part in results["categories"].items()}
    assert verdicts == {"fair0": "both", "fair1": "both", "leaky": "text"}
    exported = tmp_path / "audit/needs-both/questions.jsonl"
    again = evaluated("table", exported, Fake(readers["both"]), tmp_path / "eval")["trials"][0]
    assert again["metrics"]["accuracy"] == 100 and "leaky" not in again["categories"]
    assert (
        built(exported, tmp_path / "set").count("train") == again["n"] == results["needs_both"] > 10
    )


def test_shuffle_finds_options_that_give_the_answer_away(table, tmp_path):
    rows = [
        {"image": str(table.parent / f"{n}.png"), "question": f"Q{n}", "answer": "longest"}
        | {"options": "a|longest|b"}
        for n in range(40)
    ]
    model = Fake(lambda _, row: max(row, key=len))
    assert (
        audited("shuffle", save_table(tmp_path / "t.csv", rows), tmp_path / "o", model)["verdict"]
        == "options"
    )


def test_several_models_vote_and_audits_share_a_radar(cli, table, readers, tmp_path):
    models = [Fake(readers[reads], str(n)) for n, reads in enumerate(["text", "image", "text"])]
    results = audited("shuffle", table, tmp_path / "a", *models)
    assert (results["verdict"], results["metrics"]["text_only"]) == ("text", 100)
    assert [part["verdict"] for part in results["models"].values()] == ["text", "image", "text"]
    audited("shuffle", table, tmp_path / "b", models[1])
    shown = cli("audit", "overview", tmp_path / "a", tmp_path / "b", "--out", tmp_path / "o").out
    assert shown.split() == ["a", "text", "b", "image"]
    assert (tmp_path / "o/plots/radar.pdf").is_file() and (
        tmp_path / "a/plots/models.png"
    ).is_file()


def test_with_no_effect_a_verdict_is_rare():
    """Questions on one image are right or wrong together, which a naive test would miss."""
    false = {"shuffle": 0, "demos": 0}
    for seed in range(200):
        rng, groups = np.random.default_rng(seed), np.arange(120) // 3
        draws = (rng.random((6, 40)) < 0.25)[:, groups] * 1.0
        values = dict(zip(shuffle.CONDITIONS, draws, strict=False)) | {"chance": np.full(120, 0.25)}
        false["shuffle"] += shuffle.judge(values, groups, ALPHA)["verdict"] != "undetermined"
        values = dict(
            zip(["standard", "shuffled_labels", "no_demonstrations"], draws, strict=False)
        )
        gains = paired(values, groups, [("standard", name) for name in list(values)[1:]])
        false["demos"] += demos.judge({"gains": gains, "copying": {}}) != "ignores"
    assert max(false.values()) <= 10, false


def test_donors_really_differ_and_image_options_stay():
    fields = {"options": ("{image_1}", "{image_2}"), "links": "names", "answer": "{image_1}"}
    queries = [
        sample(f"s{n}", 3, question=f"Q{n % 2}", group=f"g{n // 4}", **fields) for n in range(8)
    ]
    questions = [Question(Episode(query, (), Template(""))) for query in queries]
    rng = random.Random(0)
    swapped = changes.swap_questions(changes.swap_images(questions, rng), rng)
    for n, (old, new) in enumerate(zip(queries, (q.episode.query for q in swapped), strict=True)):
        assert int(new.images[0].hash[1]) // 4 != n // 4 and new.question != old.question
        assert replace(new, images=old.images[:1] + new.images[1:], question=old.question) == old


def shown_answers(prompt):
    return re.findall(r"Answer: (\w+)", prompt.text)


def test_demos_tells_mapping_from_format_from_nothing(classes, table, readers, tmp_path):
    kinds = {content_hash(path.read_bytes()): path.parent.name for path in classes.glob("*/*")}

    def learner(prompt, row):
        labels = dict(
            zip(
                map(kinds.get, prompt.images[:-1]),
                re.findall(r"图 (\w+)\.", prompt.text),
                strict=True,
            )
        )
        return labels.get(kinds[prompt.images[-1]]) or guess(prompt, row)

    learnt = audited("demos", classes, tmp_path / "a", Fake(learner), name="fewshot", limit=100)
    assert (learnt["verdict"], learnt["metrics"]["standard"]) == ("mapping", 100)
    assert learnt["changed_answers"]["reordered"][0] == 0
    assert max(learnt["metrics"][name] for name in ("shuffled_images", "text_only")) < 45
    rules = {
        "copies": lambda p, row: (shown_answers(p) or [guess(p, row)])[-1],
        "format": lambda p, row: readers["text"](p, row) if shown_answers(p) else guess(p, row),
        "ignores": readers["text"],
    }
    by_rule = {
        n: audited("demos", table, tmp_path / n, Fake(rule), shots=3) for n, rule in rules.items()
    }
    assert [results["verdict"] for results in by_rule.values()] == ["format", "format", "ignores"]
    assert [by_rule[name]["copying"]["last"]["share"] > 99 for name in rules] == [
        True,
        False,
        False,
    ]


def test_made_up_labels_cost_a_model_that_leans_on_the_names(classes, tmp_path):
    kinds = {
        content_hash(p.read_bytes()): p.parent.name.replace("_", " ") for p in classes.glob("*/*")
    }
    model = Fake(lambda prompt, _: kinds[prompt.images[-1]])
    results = audited("demos", classes, tmp_path, model, name="fewshot", limit=30, labels="names")
    assert (results["metrics"]["standard"], results["metrics"]["made_up_labels"]) == (100, 0)


class Layered(Fake):
    """Its output follows the image's number, or the question's, and so does its answer."""

    def __init__(self, number, output, answer=None):
        def rule(prompt, row):
            return row[int((answer or output)(*self.inputs([prompt]))[0] // 34) % 3]

        super().__init__(rule)
        self.number, self.output = number, output

    def inputs(self, prompts):
        text = [int(re.findall(r"Q(\d+)", p.text)[0]) * 37 % 101 for p in prompts]
        return np.array(text, float), np.array([self.number[p.images[0]] / 1.5 for p in prompts])

    def represent(self, prompts, images):
        text, image = self.inputs(prompts)
        output = self.output(text, image)
        return Representations(text[:, None, None], image[:, None, None], output[:, None])


@pytest.mark.parametrize(("output", "verdict"), [(lambda t, _: t, "x1"), (lambda _, p: p, "x2")])
def test_pid_finds_the_input_that_the_output_follows(table, number, tmp_path, output, verdict):
    results = audited("pid", table, tmp_path, Layered(number, output))
    assert {part["verdict"] for part in (results, *results["clusters"].values())} == {verdict}
    kept, lost = ("image", "text") if verdict == "x1" else ("text", "image")
    for swapped in (results["degraded"], results["unique_swapped"]):
        assert [swapped[name]["verdict"] for name in (kept, lost)] == [verdict, "undetermined"]
    own = "unique1" if verdict == "x1" else "unique2"
    assert results["unique"]["bits"][own] == pytest.approx(np.log2(3), abs=0.4)


def test_pid_judges_the_answer_and_not_what_the_state_echoes(table, number, tmp_path):
    model = Layered(number, lambda text, image: text + image / 5, answer=lambda _, image: image)
    results = audited("pid", table, tmp_path, model)
    assert (results["verdict"], results["layers"]["0"]["verdict"]) == ("x2", "x1")


def test_an_audit_says_what_it_can_detect_before_it_loads_a_model(table, tmp_path, capfd):
    def load():
        raise KeyboardInterrupt

    for kind, said in (("shuffle", "19 points"), ("demos", "18 points"), ("pid", "0.36 bits")):
        benchmark = configured("table", table, shots=2, demonstrations=str(table))
        with pytest.raises(KeyboardInterrupt):
            run_audit(kind, "table", benchmark, {"m": load}, tmp_path / kind)
        assert f"150 questions can detect a difference of about {said}" in capfd.readouterr().err


def test_the_effect_that_an_audit_names_is_found_four_times_in_five():
    rng, level = np.random.default_rng(0), ALPHA / 4
    plan = power.plan_scores(np.arange(100), level)
    for count, points in ((100, plan["expected"][0]), (plan["needed"], plan["effect"])):
        chances = np.array([[0.5 + points / 200], [0.5 - points / 200]])
        runs, groups = (rng.random((400, 2, count)) < chances).astype(float), np.arange(count)
        significant = [statistics.p_value(better - worse, groups) < level for better, worse in runs]
        assert np.mean(significant) == pytest.approx(0.8, abs=0.06)
    gains = paired(dict(zip("ab", runs[0], strict=True)), groups, [("a", "b")])
    assert power.of_scores(plan, gains, groups, level)["detectable"] == pytest.approx(10, abs=2)
    noiseless = {"a - b": {"points": 0, "interval": [0, 0]}}
    whole, fields = (power.of_scores(plan, noiseless, groups, level, n) for n in (1, 4))
    assert fields["detectable"] == pytest.approx(whole["detectable"] / 4, abs=1e-4)
    assert power.plan_scores(np.arange(400) // 4, level)["expected"][1] == plan["expected"][0]


def test_an_audit_that_cannot_answer_says_why(table, number, tmp_path):
    same = [
        {"image": str(table.parent / f"{n}.png"), "question": "Q", "answer": "a"} for n in range(12)
    ]
    cases = [
        ("shuffle", table, Fake(guess), {"limit": 5}, "needs questions on 10 distinct images"),
        ("shuffle", save_table(tmp_path / "t.csv", same), None, {}, "not two distinct questions"),
        ("demos", table, None, {"shots": 0}, "fewer than 2 demonstrations"),
        ("pid", table, None, {"limit": 20}, "needs 50 questions"),
        ("pid", table, Fake(guess), {}, "exposes no representations"),
        ("pid", table, Layered(number, lambda t, _: 0 * t), {}, "output is constant"),
        ("pid", table, Layered(number, lambda t, _: t * np.nan, np.add), {}, "not finite"),
    ]
    for n, (kind, data, model, settings, message) in enumerate(cases):
        with pytest.raises(UserError, match=message):
            audited(kind, data, tmp_path / str(n), model, **settings)


def test_many_samples_with_one_question_are_noted(table, tmp_path):
    rows = [
        {"image": str(table.parent / f"{n}.png"), "question": f"Q{n % 2}", "answer": "a"}
        for n in range(12)
    ]
    audited("shuffle", save_table(tmp_path / "t.csv", rows), tmp_path / "o", Fake(lambda *_: "a"))
    assert "swapping the question changes little" in (tmp_path / "o/report.html").read_text()


def test_each_image_is_encoded_once_over_all_conditions(trained, table, tmp_path, monkeypatch):
    monkeypatch.setenv("MMICL_CACHE", str(tmp_path / "cache"))
    model = mmicl.load(trained)
    audited("shuffle", table, tmp_path / "a", model, limit=60)
    audited("pid", table, tmp_path / "b", model, limit=60)
    assert model.features.encoded == 60
    assert len(json.loads((tmp_path / "b/results.json").read_text())["layers"]) == 3
