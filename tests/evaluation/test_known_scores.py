"""Other people's predictions give the scores that they published."""

import gzip
import json
from collections import Counter

import pytest

from fakes import Fake, evaluated
from helpers import save_json, save_lines
from mmicl.io.images.bank import ImageBank
from mmicl.layouts import ImageSource
from mmicl_eval.metrics.cider import ptb_tokens


@pytest.fixture
def score(cli):
    return lambda *words: json.loads(cli("score", *words, "--json").out)


def lines(path):
    return [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]


def test_mme(samples, score):
    metrics = score("mme", "--predictions", samples / "mme/eval_tool/LaVIN")["metrics"]
    expected = {"perception": 963.61, "cognition": 249.64, "existence": 185.0, "count": 88.33}
    expected |= {"OCR": 107.5, "celebrity": 47.35}
    assert {key: round(metrics[key], 2) for key in expected} == expected


def test_textvqa(samples, score, tmp_path):
    folder = samples / "textvqa"
    (asked,) = lines(folder / "val_questions_vqa_format.json.gz")
    replies = {
        (line["question_id"], line["prompt"].split("\n")[0].lower()): line["text"]
        for line in lines(folder / "answers/llava-v1.5-13b.jsonl.gz")
    }
    answers = [
        {"question_id": q["question_id"], "answer": replies[q["image_id"], q["question"].lower()]}
        for q in asked["questions"]
    ]
    results = score(
        "textvqa", "--predictions", save_json(tmp_path / "a.json", answers), "--data", folder
    )
    assert round(results["metrics"]["accuracy"], 2) == 61.25


def test_pope(samples, score, tmp_path):
    folder = samples / "pope/full"
    replies = {
        a["question_id"]: a["text"] for a in lines(folder / "answers/llava-v1.5-13b.jsonl.gz")
    }
    answers = []
    for subset in ("random", "popular", "adversarial"):
        theirs = [q for q in lines(folder / "llava_pope_test.jsonl.gz") if q["category"] == subset]
        for own, other in zip(
            lines(folder / f"coco/coco_pope_{subset}.json.gz"), theirs, strict=True
        ):
            answers.append(
                {"id": f"{subset}-{own['question_id']}", "text": replies[other["question_id"]]}
            )
    results = score(
        "pope", "--predictions", save_lines(tmp_path / "a.jsonl", answers), "--data", folder
    )
    f1 = {name: round(part["metrics"]["f1"], 2) for name, part in results["categories"].items()}
    assert f1 == {"random": 87.14, "popular": 86.25, "adversarial": 84.46}


def test_scienceqa(samples, score, tmp_path):
    folder = samples / "scienceqa/results"
    key = json.loads((folder / "test_answer_key.json").read_text())
    chosen = json.loads(next(folder.glob("gpt3/*.json")).read_text())["results"]
    problem = {"question": "Q", "choices": list("vwxyz"), "image": None, "split": "test"}
    save_json(tmp_path / "problems.json", {n: problem | {"answer": a} for n, a in key.items()})
    path = save_json(tmp_path / "a.json", {name: "ABCDE"[index] for name, index in chosen.items()})
    results = score("scienceqa", "--predictions", path, "--data", tmp_path)
    assert (round(results["metrics"]["accuracy"], 2), results["n"]) == (75.17, 4241)


def test_cider_and_its_tokenizer(samples, score, tmp_path):
    folder = samples / "coco_caption_eval"
    results = next(folder.glob("results/*.json"))
    scored = score("coco", "--predictions", results, "--data", folder)
    assert scored["metrics"]["cider"] == pytest.approx(62.7722, abs=1e-4)
    official = json.loads((folder / "ptb_tokenized.json").read_text())["references"]
    ours = {}
    for note in json.loads(next(folder.glob("annotations/*.json")).read_text())["annotations"]:
        ours.setdefault(str(note["image_id"]), []).append(" ".join(ptb_tokens(note["caption"])))
    assert ours == official


def test_all_of_iq_50(samples, tmp_path, capfd):
    folder = samples / "raven_iq50"
    right = {}
    for puzzle in folder.glob("exp-*"):
        files = [*sorted(puzzle.glob("query-*.png")), puzzle / "answer-a.png"]
        right[tuple(ImageBank().add(ImageSource(str(file))) for file in files)] = "yes"
    model = Fake(lambda prompt, _: right.get(tuple(prompt.images), "no"))
    (trial,) = evaluated("raven", folder, model, tmp_path)["trials"]
    assert (trial["n"], trial["published_set"], trial["metrics"]["accuracy"]) == (50, "IQ-50", 100)
    assert Counter(len(prompt.images) for prompt in model.asked) == {4: 228, 5: 18, 9: 54}
    assert "Warning" not in capfd.readouterr().err
