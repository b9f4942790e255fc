"""An evaluation gives the right figure, or refuses: nothing is cut, leaked or ignored."""

import json
import random
import re
from pathlib import Path

import pytest
from PIL import Image

import mmicl
from fakes import Fake, configured, evaluated, guess, perfect
from helpers import built, class_folders, question_rows, save_lines, save_table, save_text
from mmicl.api.evaluate import check_evaluation
from mmicl.episodes.formats import Format, family_wording
from mmicl.episodes.replies import CutReply
from mmicl.io.errors import UserError
from mmicl.io.images.bank import ImageBank
from mmicl.io.images.sets import ImageSet
from mmicl_eval.audits.runner import run_audit
from mmicl_eval.benchmarks.scoring import read_predictions
from mmicl_eval.benchmarks.submissions import ReplyFile
from mmicl_eval.metrics import statistics
from mmicl_eval.reports import plots
from mmicl_eval.reports.views import trial_text
from published_data import laid_out

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(statistics, "RESAMPLES", 20)
    monkeypatch.setattr(plots, "evaluation_figures", lambda _: {})
    monkeypatch.setattr(plots, "audit_figures", lambda _: {})


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    rows = [row | {"options": "a0|a1|a2"} for row in question_rows(20)]
    return save_table(tmp_path_factory.mktemp("table") / "t.csv", rows)


def predictions_of(out):
    return read_predictions(max(out.glob("predictions/*")))[1]


def trained_on(model, paths):
    """It knows them by their pixels alone, as if training had read other files."""
    bank = ImageBank()
    model.training_images = ImageSet.of(bank.pixel_hash(bank.add(Image.open(p))) for p in paths)
    return model


# A reply is read alone.


def credits(questions, replies, path):
    lines = [{"id": f"r{n}", "prediction": reply} for n, reply in enumerate(replies)]
    file, benchmark = ReplyFile(save_lines(path, lines)), configured("table", questions)
    return benchmark.score([[p] for p in file.checked(benchmark.read_submission(file))]).values


@pytest.mark.parametrize(
    ("options", "say"),
    [
        (["1", "2", "3", "4"], lambda place: str(place + 1)),
        (["red", "green", "blue"], str),
        (["red", "green", "blue"], "ABC".__getitem__),
        (["red", "green", "blue"], lambda place: f"```\noption {place}\n```"),
        (None, lambda place: f"Answer: {place}"),
    ],
)
def test_changing_one_reply_changes_one_questions_credit(tmp_path, options, say):
    rng, count = random.Random(0), 20
    places = [rng.randrange(3) for _ in range(count)]
    rows = [
        {"id": f"r{n}", "question": f"Q{n}?", "answer": options[place] if options else str(place)}
        | ({"options": options} if options else {})
        for n, place in enumerate(places)
    ]
    questions, right = save_lines(tmp_path / "q.jsonl", rows), [say(place) for place in places]
    assert credits(questions, right, tmp_path / "p.jsonl").tolist() == [1] * count
    for stray in ("7", "99", "unsure", "", "Z", "```", "<think>", None):
        row = rng.randrange(count)
        wrong = say((places[row] + 1) % 3) if stray is None else stray
        changed = credits(questions, [*right[:row], wrong, *right[row + 1 :]], tmp_path / "p.jsonl")
        assert changed.tolist() == [n != row for n in range(count)], stray


@pytest.mark.parametrize(
    ("options", "first"), [(["red", "green", "blue"], 1), (["2", "30", "1"], 0)]
)
def test_places_that_could_be_misread_are_refused_until_settled(cli, tmp_path, options, first):
    rows = [
        {"id": n, "question": f"Q{n}", "options": options, "answer": "ABC"[n % 3]} for n in range(9)
    ]
    replies = [{"id": n, "prediction": n % 3 + first} for n in range(9)]
    words = "score", "table", "--data", save_lines(tmp_path / "q.jsonl", rows), "--json"
    words += "--predictions", save_lines(tmp_path / "p.jsonl", replies)
    assert "--numbered-from" in cli(*words, status=2).err
    assert json.loads(cli(*words, "--numbered-from", first).out)["metrics"] == {"accuracy": 100}


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"answer": None}, "'r0' has no answer"), ({"options": ["x", "x"]}, "options are all 'x'")],
)
def test_a_row_that_cannot_be_judged_is_named(tmp_path, change, cause):
    rows = [{"id": f"r{n}", "question": f"Q{n}", "answer": "x", "split": "test"} for n in range(3)]
    data = save_lines(tmp_path / "q.jsonl", [rows[0] | change, *rows[1:]])
    with pytest.raises(UserError, match=cause):
        evaluated("table", data, None, tmp_path / "out")
    results = evaluated("table", data, Fake(lambda *_: "x"), tmp_path / "out", on_error="skip")
    assert (results["trials"][0]["n"], results["metrics"]["accuracy"]) == (2, 100)


@pytest.mark.parametrize(
    "path", ["v1-commands/chat-eval/predictions/0-shot.jsonl", "v2-predictions/0-shot.jsonl"]
)
def test_stored_predictions_have_their_options(path):
    assert [p.options for p in read_predictions(STORED / path)[1]] == [["a0", "a1", "a2"]] * 3


def test_options_are_not_read_back_from_the_prompt(tmp_path):
    rows = [{"question": "Which?", "options": ["red\nB. pink", "blue"], "answer": "blue"}]
    data, model = save_lines(tmp_path / "q.jsonl", rows), Fake(lambda *_: "Blue.")
    evaluated("table", data, model, tmp_path / "out", letters=True, answer_by="generation")
    (prediction,) = predictions_of(tmp_path / "out")
    assert (prediction.options, prediction.answer) == (["red\nB. pink", "blue"], "B")


# Nothing is cut unasked.


class Writer(Fake):
    """Each character of its text is a token."""

    def __init__(self, text):
        super().__init__(None)
        self.text, self.limits = text, []

    def generate_prompts(self, prompts, images, max_new_tokens=32):
        self.limits.append(max_new_tokens)
        whole = len(self.text) < max_new_tokens
        return [self.text if whole else CutReply(self.text[:max_new_tokens])] * len(prompts)


COUNTING = " ".join(map(str, range(2000)))


@pytest.mark.parametrize(
    ("truth", "text", "settings", "limits", "right"),
    [
        (COUNTING[:3000], COUNTING[:3000], {}, [4096], True),
        ("cat", f"{COUNTING[:300]}\nAnswer: cat", {}, [32, 256, 1024], True),
        ("cat", f"cat\n\nQuestion: {COUNTING}", {}, [32], True),
        ("cat", f"cat\n{COUNTING}", {}, [32, 256, 1024], False),
        ("cat", "cat\n" * 999, {}, [32], False),
        ("cat", "cattle", {"max_new_tokens": 3}, [3], False),
    ],
    ids=["long answer", "reasons first", "goes on", "rambles", "loops", "limit is set"],
)
def test_a_reply_gets_room_or_counts_as_no_answer(tmp_path, truth, text, settings, limits, right):
    data = save_lines(tmp_path / "q.jsonl", [{"question": "Which?", "answer": truth}])
    model = Writer(text)
    for _ in range(2):  # The second time, from the saved answers.
        (trial,) = evaluated("table", data, model, tmp_path / "out", **settings)["trials"]
        assert (trial["metrics"]["accuracy"], model.limits) == (100 if right else 0, limits)
        assert trial.get("cut_replies") == (None if right else 1)
    assert ("1 replies had not ended" in trial_text(trial)) != right


def test_episodes_that_would_lose_a_label_are_refused_before_any_is_asked(classes, tmp_path):
    model = Fake(guess, most_images=4)
    with pytest.raises(UserError, match="needs 5 of the demonstrations, and only 3 fit"):
        evaluated("fewshot", classes, model, tmp_path / "out", split="all", ways=[2, 5], limit=4)
    assert not model.asked and not (tmp_path / "out").exists()


@pytest.mark.parametrize("is_built", [False, True])
def test_named_demonstrations_are_all_shown_or_refused(tmp_path, is_built):
    rows = [row | {"split": "train", "demonstrations": ""} for row in question_rows(4)]
    rows[0] |= {"split": "test", "demonstrations": "r1|r2|r3"}
    data = save_table(tmp_path / "t.csv", rows)
    if is_built:
        built(data, data := tmp_path / "set", "shots=0")
    with pytest.raises(UserError, match="needs 3 of the demonstrations, and only 2 fit"):
        evaluated("table", data, Fake(guess, most_images=3), tmp_path / "out")
    evaluated("table", data, model := Fake(lambda *_: "a0"), tmp_path / "out")
    assert [len(prompt.images) for prompt in model.asked] == [4]


# No leak.


def test_training_images_are_left_out_and_others_fill_the_limit(table, tmp_path):
    model = trained_on(Fake(guess), [table.parent / f"{n}.png" for n in range(14)])
    unseen = {f"r{n}" for n in range(14, 20)}
    (trial,) = evaluated("table", table, model, tmp_path / "all")["trials"]
    assert {p.id for p in predictions_of(tmp_path / "all")} == unseen
    assert trial["left_out_as_trained"] == 14
    evaluated("table", table, model, tmp_path / "some", limit=5)
    assert len({p.id for p in predictions_of(tmp_path / "some")} & unseen) == 5
    with pytest.raises(UserError, match="10 distinct images that the model was not trained on"):
        mmicl.audit("shuffle", "table", [Fake(guess), model], table, tmp_path / "audit")


def test_an_audit_that_keeps_training_images_gives_the_figures_without_them(table, tmp_path):
    def rule(prompt, _):  # It is right only on the first 14, with their own question.
        number = int(re.findall(r"Q(\d+)", prompt.text)[-1])
        return f"a{number % 3}" if number < 14 else CutReply("")

    model = trained_on(Fake(rule), [table.parent / f"{n}.png" for n in range(14)])
    settings = {"training_images": "keep", "answer_by": "generation"}
    results = mmicl.audit("shuffle", "table", model, table, tmp_path, **settings).to_dict()
    rest = results["without_training_images"]
    assert (results["metrics"]["standard"], rest["n"], rest["metrics"]["standard"]) == (70, 6, 0)
    assert results["cut_replies"]["standard"] == 6
    assert "on 6 questions: standard 0.0" in (tmp_path / "report.html").read_text()


def test_a_run_is_refused_on_its_own_training_rows(cli, trained, data, tmp_path):
    words = "eval", "table", "--data", data, "split=train", "pictured=true", "--out", tmp_path / "e"
    assert "training_images=keep" in cli(*words, "--model", trained, status=2).err
    assert "was trained on" in cli(*words, "--model", "tiny", f"unseen_by={trained}", status=2).err
    given = "--model", trained, "training_images=keep", "--limit", 2, "--json"
    results = json.loads(cli(*words, *given).out)
    assert (results["trials"][0]["n"], results["trials"][0]["without_training_images"]["n"]) == (
        2,
        0,
    )
    assert {"precision": "fp32", "format": "mic"}.items() <= results["model_settings"].items()


def test_no_episode_of_classes_holds_a_training_image(tmp_path):
    root = class_folders(tmp_path / "in", classes=4, pictures=3)
    seen = [*root.glob("kind_0/*"), *root.glob("kind_1/[01].png"), root / "kind_2/0.png"]
    model = trained_on(Fake(guess), seen)
    evaluated("fewshot", root, model, tmp_path / "out", split="all", ways=2, limit=30)
    unseen = [*root.glob("kind_2/[12].png"), *root.glob("kind_3/*")]
    assert {h for prompt in model.asked for h in prompt.images} == set(map(ImageBank().add, unseen))


def test_a_published_benchmark_stays_whole_with_the_figure_without_them(tmp_path):
    data = laid_out("vsr", tmp_path / "in")  # Its answers are no, yes, no and yes.
    model = trained_on(Fake(lambda *_: "yes"), [data / "train2017/000000000001.jpg"])
    (trial,) = evaluated("vsr", data, model, tmp_path / "out")["trials"]
    rest = trial["without_training_images"]
    assert (trial["n"], trial["metrics"]["accuracy"]) == (4, 50)
    assert (rest["n"], rest["metrics"]["accuracy"]) == (3, pytest.approx(100 / 3))
    assert "was trained on: 3 questions" in trial_text(trial)
    assert "was trained on (3)" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize(("settings", "count"), [({}, 16), ({"limit": 18}, 18)])
def test_demonstrations_are_never_queries(cli, table, tmp_path, settings, count):
    model = perfect(configured("table", table, shots=2, **settings))
    evaluated("table", table, model, tmp_path, shots=2, **settings)
    asked = predictions_of(tmp_path)
    assert len(asked) == count
    assert {p.id for p in asked}.isdisjoint(name for p in asked for name in p.demonstrations)
    words = (
        "--predictions",
        tmp_path / "submission/2-shot/answers.jsonl",
        "--data",
        table,
        "shots=2",
    )
    given = [f"{key}={value}" for key, value in settings.items()]
    assert "100.00" in cli("score", "table", *words, *given).out


def test_a_published_benchmark_draws_from_its_queries_only_if_asked(tmp_path):
    data, model = laid_out("vsr", tmp_path / "in"), Fake(guess)
    with pytest.raises(UserError, match=f"set demonstrations={data}"):
        evaluated("vsr", data, model, tmp_path / "out", shots=1)
    evaluated("vsr", data, model, tmp_path / "out", shots=1, demonstrations=str(data))
    assert [len(prompt.images) for prompt in model.asked] == [2] * 4


def test_given_examples_are_shown_but_for_copies_of_a_query(table, tmp_path):
    Image.open(table.parent / "3.png").save(tmp_path / "copy.bmp")
    rows = [{"id": name, "image": name, "answer": "a0"} for name in ("x.png", "copy.bmp", "y.png")]
    examples = save_table(tmp_path / "examples.csv", rows)
    evaluated("table", table, Fake(guess), tmp_path / "out", demonstrations=str(examples))
    shown = {frozenset(p.demonstrations) for p in predictions_of(tmp_path / "out")}
    assert shown == {frozenset({"x.png", "y.png"})}


def test_an_image_in_two_classes_is_refused(tmp_path):
    root = class_folders(tmp_path / "in", classes=2, pictures=3)
    Image.open(root / "kind_0/0.png").save(root / "kind_1/copy.bmp")
    with pytest.raises(UserError, match="has the same image as"):
        evaluated("fewshot", root, None, tmp_path / "out", split="all")


@pytest.mark.parametrize("block", [None, 2])
def test_a_class_is_never_shown_from_the_querys_group(tmp_path, block):
    rows = [
        {"id": f"{n // 2}-{n}", "image": f"{n}.png", "label": "ab"[n // 6], "group": f"g{n // 2}"}
        for n in range(12)
    ]
    settings = {"split": "all", "ways": 2, "limit": 40, "block": block}
    benchmark = configured("fewshot", save_table(tmp_path / "t.csv", rows), **settings)
    for question in benchmark.trials(ImageBank())[0].questions:
        episode = question.episode
        assert episode.query.group not in {"", *(s.group for s in episode.demonstrations)}


# What was asked is what ran.


def chat(rule=guess):
    model = Fake(rule)
    model.format = Format(turns=True, wording=family_wording())
    return model


@pytest.mark.parametrize(
    "settings",
    [
        *[{"seeds": 3}, {"selection": "balanced"}, {"block": 4}, {"pool": 9}],
        *[{"demonstrations": "other.csv", "shots": 0}, {"max_new_tokens": 9}],
        *[{"letters": True, "show_options": False}, {"after_image": ":"}],
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_setting_without_effect_is_refused_and_leaves_no_folder(table, tmp_path, settings):
    with pytest.raises(UserError, match=f"{next(iter(settings))} has no effect"):
        evaluated("table", table, model := chat(), tmp_path / "out", **settings)
    assert not model.asked and not (tmp_path / "out").exists()


def test_a_suite_refuses_a_setting_that_no_run_uses(table, tmp_path):
    runs = "runs:\n  a: {benchmark: table, data: t.csv, limit: 3}\n"
    suite = save_text(tmp_path / "one.yaml", runs)
    with pytest.raises(UserError, match="seeds has no effect"):
        mmicl.evaluate(suite, Fake(guess), table.parent, tmp_path / "out", seeds=2)
    save_text(suite, runs + "  b: {benchmark: table, data: t.csv, limit: 3, shots: 1}\n")
    result = mmicl.evaluate(suite, Fake(guess), table.parent, tmp_path / "out", seeds=2)
    assert [run.to_dict()["settings"]["seeds"] for run in result.runs.values()] == [1, 2]


def test_score_refuses_what_it_cannot_use(cli):
    words = "score", "table", "--predictions", STORED / "v2-predictions/0-shot.jsonl"
    assert "limit has no effect" in cli(*words, "limit=2", status=2).err


def test_results_record_what_the_settings_came_to(table, tmp_path):
    names = "letters", "answer_by", "max_new_tokens", "shots", "split"
    speaking = chat(lambda *_: "A")
    speaking.scores_any_text = False
    for out, model, expected in (
        ("flat", Fake(guess), [False, "scoring", None, [0], "train"]),
        ("chat", speaking, [True, "generation", 1024, [0], "train"]),
    ):
        settings = evaluated("table", table, model, tmp_path / out, limit=2)["settings"]
        assert [settings[name] for name in names] == expected


def test_a_users_template_is_kept_even_if_it_equals_one_of_ours(table, tmp_path):
    template = "{question} {options} Answer:"
    evaluated("table", table, model := chat(), tmp_path, template=template, limit=1)
    assert model.asked[0].text.endswith("option 2: a2. Answer:")


def test_a_refused_audit_leaves_no_folder(table, tmp_path):
    benchmark, models = configured("table", table, shots=1), {"m": lambda: Fake(guess)}
    with pytest.raises(UserError, match="Set --shots"):
        run_audit("demos", "table", benchmark, models, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_an_evaluation_can_be_checked_before_its_model_exists(table):
    check_evaluation("table", str(table), {"limit": 3})
    with pytest.raises(UserError, match="seeds has no effect"):
        check_evaluation("table", str(table), {"seeds": 2})
    everything = trained_on(Fake(guess), table.parent.glob("*.png")).training_images
    with pytest.raises(UserError, match="trained on the images of 20 rows"):
        check_evaluation("table", str(table), {}, everything)
