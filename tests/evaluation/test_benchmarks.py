"""Each benchmark, on data written as its publisher describes it, with predictors of known skill."""

import base64
import json

import datasets
import numpy as np
import pytest

from fakes import Fake, configured, evaluated, perfect
from helpers import image_bytes, save_image, save_json, save_lines, save_text, save_video
from mmicl.layouts.pictures import PictureBank
from mmicl.prompt import render
from mmicl_eval.benchmarks import BUILT_IN

FOUR = range(4)
WORDS = [
    "a red bus on wet roads",
    "two dogs chase one ball",
    "fresh snow covers old barns",
    "x y z w",
]
YES_NO = ["yes", "no", "yes", "no"]


def pictures(root, names):
    for name in names:
        save_image(root / name, name)


def mme(root):
    for n, folder in enumerate(
        ["count", "count", "code_reasoning", "artwork/questions_answers_YN"]
    ):
        save_text(root / folder / f"{n}.txt", f"Is it {n}?\tYes\r\nIs it not {n}?\tNo\r\n")
        pictures(root, [f"{folder.replace('questions_answers_YN', 'images')}/{n}.png"])


def winoground(root):
    records = [
        {"id": n, "caption_0": f"a on b {n}", "caption_1": f"b on a {n}"}
        | {"image_0": f"{n}_0", "image_1": f"{n}_1"}
        for n in FOUR
    ]
    save_lines(root / "examples.jsonl", records)
    pictures(root, [f"images/{n}_{k}.png" for n in FOUR for k in (0, 1)])


def raven(root):
    names = ["query-1", "query-2", "query-3", *(f"answer-{c}" for c in "abcdef")]
    pictures(root, [f"exp-{n}/{name}.png" for n in range(12) for name in names])


def coco(root):
    images = [{"id": n + 1, "file_name": f"{n + 1:012}.jpg"} for n in FOUR]
    notes = [{"image_id": n + 1, "caption": WORDS[n]} for n in FOUR]
    save_json(root / "annotations/captions_val2017.json", {"images": images, "annotations": notes})
    pictures(root, [f"val2017/{entry['file_name']}" for entry in images])


def flickr30k(root):
    images = [
        {"filename": f"{n}.jpg", "split": "test", "sentences": [{"raw": WORDS[n]}]} for n in FOUR
    ]
    save_json(root / "dataset_flickr30k.json", {"images": images})
    pictures(root, [f"flickr30k-images/{n}.jpg" for n in FOUR])


def vqav2(root, split="val2014"):
    asked = [{"question_id": n, "image_id": n, "question": f"Q{n}?"} for n in FOUR]
    notes = [{"question_id": n, "answers": [{"answer": f"w{n}"}] * 10} for n in FOUR]
    save_json(root / f"OpenEnded_mscoco_{split}_questions.json", {"questions": asked})
    if "test" not in split:
        save_json(root / f"mscoco_{split}_annotations.json", {"annotations": notes})
    pictures(root, [f"{split}/COCO_{split}_{n:012}.jpg" for n in FOUR])


def textvqa(root):
    data = [
        {"question_id": n, "image_id": n, "question": "Q", "answers": ["ab"] * 10} for n in FOUR
    ]
    save_json(root / "TextVQA_0.5.1_val.json", {"data": data})
    pictures(root, [f"train_images/{n}.jpg" for n in FOUR])


def vizwiz(root):
    names, answers = [f"VizWiz_val_{n}.jpg" for n in FOUR], [{"answer": "unanswerable"}] * 10
    save_json(root / "val.json", [{"image": n, "question": "Q", "answers": answers} for n in names])
    pictures(root, [f"val/{name}" for name in names])


def websrc(root):
    rows = "".join(f"Q{n},bo010000{n}00001,None\n" for n in FOUR)
    save_text(root / "book/01/dataset.csv", f"question,id,answer\n{rows}")
    pictures(root, [f"book/01/processed_data/010000{n}.png" for n in FOUR])


def hateful_memes(root):
    records = [{"id": n, "img": f"img/{n}.png", "text": "{x}", "label": n % 2} for n in FOUR]
    save_lines(root / "dev_seen.jsonl", records)
    pictures(root, [record["img"] for record in records])


def scienceqa(root):
    problem = {"question": "Q", "choices": ["None", "b"], "split": "test", "hint": ""}
    problems = {n: problem | {"answer": n % 2, "image": "image.png" if n else None} for n in FOUR}
    save_json(root / "problems.json", problems)
    pictures(root, [f"images/test/{n}/image.png" for n in FOUR])


def vsr(root):
    records = [{"image": f"{n:012}.jpg", "caption": "C.", "label": n % 2} for n in FOUR]
    save_lines(root / "splits/random/test.jsonl", records)
    pictures(root, [f"train2017/{record['image']}" for record in records])


def iconqa(root):
    for n in FOUR:
        record = {"question": "Q", "choices": ["0.png", "1.png"], "answer": n % 2}
        save_json(root / f"test/choose_img/{n}/data.json", record)
        pictures(root, [f"test/choose_img/{n}/{name}.png" for name in ("image", 0, 1)])


def visdial(root):
    rounds = [{"question": 0, "answer": n, "answer_options": [0, 1, 2, 3]} for n in (0, 1)]
    dialogs = [{"image_id": n, "caption": "c", "dialog": rounds} for n in (1, 2)]
    data = {"questions": ["is it"], "answers": list("abcd"), "dialogs": dialogs}
    save_json(root / "visdial_1.0_val.json", {"data": data})
    pictures(root, [f"VisualDialog_val2018/VisualDialog_val2018_{n:012}.jpg" for n in (1, 2)])


def bongard_hoi(root):
    def side(name):
        return [{"im_path": f"./{name}/{n}.png", "crop_bbox": [0, 0, 20, 20]} for n in range(7)]

    task = [side("hake"), side("openimages"), "ride"]
    save_json(root / "bongard_hoi_test_seen_obj_seen_act.json", [task])
    pictures(root, [f"{name}/{n}.png" for name in ("hake", "openimages") for n in range(7)])


def nlvr2(root):
    records = [{"identifier": f"dev-{n}-0-0", "sentence": "S", "label": str(n < 2)} for n in FOUR]
    save_lines(root / "dev.json", records)
    pictures(root, [f"dev/dev-{n}-0-img{k}.png" for n in FOUR for k in (0, 1)])


def nlvr(root):
    base = {"directory": "0", "sentence": "S"}
    records = [base | {"identifier": f"{n}-0", "label": str(n < 2).lower()} for n in FOUR]
    save_lines(root / "dev/dev.json", records)
    pictures(root, [f"dev/images/0/dev-{n}-0-0.png" for n in FOUR])


def pope(root):
    names = [f"COCO_val2014_{n:012}.jpg" for n in FOUR]
    for subset in ("random", "popular"):
        records = [
            {"question_id": n, "image": names[n], "text": "Q", "label": YES_NO[n]} for n in FOUR
        ]
        save_lines(root / f"coco_pope_{subset}.json", records)
    pictures(root, [f"val2014/{name}" for name in names])


def mmbench(root):
    data = [base64.b64encode(image_bytes(0)).decode(), "0", "0", "0"]
    rows = "".join(f"{n}\t=Q{n}\t\tNone\tb\tc\t\t{'ABCA'[n]}\tkind\t{data[n]}\n" for n in FOUR)
    header = "index\tquestion\thint\tA\tB\tC\tD\tanswer\tcategory\timage\n"
    save_text(root / "mmbench_dev_en.tsv", header + rows)


def puzzlevqa(root):
    records = [
        {"image": f"{n}.png", "question": "Q", "options": ["1", "2"], "answer": 1 + n % 2}
        for n in FOUR
    ]
    save_lines(root / "data/venn.json", records)
    pictures(root, [f"data/{n}.png" for n in FOUR])


def video_qa(root):
    save_json(
        root / "test_qa.json", [{"video_id": 7, "question": f"Q{n}", "answer": "man"} for n in FOUR]
    )
    save_text(root / "youtube_mapping.txt", "abc vid7\n")
    save_video(root / "YouTubeClips/abc.avi")


def nextqa(root):
    rows = "".join(f"9,{n},CW,Q{n},a,b,c,d,e,{n}\n" for n in FOUR)
    save_text(root / "val.csv", f"video,qid,type,question,a0,a1,a2,a3,a4,answer\n{rows}")
    save_json(root / "map_vid_vidorID.json", {"9": "01/9"})
    save_video(root / "01/9.mp4")


SAME_LAYOUT = {"winoground_mmicl": "winoground", "okvqa": "vqav2"}
NAMES = [name for name in BUILT_IN if not name.startswith(("fewshot", "table", "generated"))]
BEST = {"mme": 600, "coco": 1000, "flickr30k": 1000}


def laid_out(name, tmp_path):
    globals()[SAME_LAYOUT.get(name, name)](tmp_path / "data")
    return tmp_path / "data"


@pytest.mark.parametrize("name", NAMES)
def test_a_perfect_model_scores_the_most_and_its_files_score_the_same(cli, tmp_path, name):
    data, out = laid_out(name, tmp_path), tmp_path / "out"
    metrics = evaluated(name, data, perfect(configured(name, data)), out)["metrics"]
    assert next(iter(metrics.values())) == pytest.approx(BEST.get(name, 100))
    (folder,) = (out / "submission").iterdir()
    official = folder if name == "mme" else next(folder.iterdir())
    for given in ([out], [official, "--data", data]):
        assert (
            json.loads(cli("score", name, "--json", "--predictions", *given).out)["metrics"]
            == metrics
        )


YES, FIRST, TIED = Fake(lambda *_: "yes"), Fake(lambda _, row: row[0]), Fake(lambda *_: None)


@pytest.mark.parametrize(
    ("name", "predictor", "expected"),
    [
        ("mme", YES, {"perception": 100, "cognition": 50, "count": 50}),
        ("pope", YES, {"f1": 200 / 3, "accuracy": 50, "yes": 100}),
        ("hateful_memes", YES, {"auc": 50}),
        ("winoground", YES, {"text": 0, "image": 0, "group": 0}),
        ("winoground_mmicl", TIED, {"text": 0, "image": 0, "group": 0}),
        ("raven", YES, {"accuracy": 0}),
        ("mmbench", FIRST, {"accuracy": 0}),
        ("nextqa", FIRST, {"accuracy": 25}),
        ("nextqa", TIED, {"accuracy": 0}),
        ("visdial", TIED, {"mrr": 25}),
        ("visdial", FIRST, {"mrr": 62.5}),
        ("bongard_hoi", YES, {"accuracy": 50}),
        ("scienceqa", FIRST, {"with_image": 100 / 3, "without_image": 100, "image_gap": 200 / 3}),
    ],
)
def test_blind_models_score_what_theory_gives(tmp_path, name, predictor, expected):
    metrics = evaluated(name, laid_out(name, tmp_path), predictor, tmp_path / "out")["metrics"]
    assert {key: metrics[key] for key in expected} == pytest.approx(expected)


def asked(name, data, **settings):
    benchmark = configured(name, data, **settings)
    questions = benchmark.asked(benchmark.trials(PictureBank())[-1].questions)
    return [render(question.episode) for question in questions]


def test_the_two_winoground_protocols_show_one_picture_or_both(tmp_path):
    data = laid_out("winoground", tmp_path)
    single, both = asked("winoground", data), asked("winoground_mmicl", data)
    assert (
        [p.target for p in single[:4]] == [p.target for p in both[:4]] == ["yes", "no", "no", "yes"]
    )
    assert {len(p.images) for p in single} == {1} and "b on a" not in single[0].text
    assert {len(p.images) for p in both} == {2} and "b on a 0" in both[0].text


def test_iq_50_does_not_keep_the_right_answer_first(tmp_path):
    targets = np.array([p.target for p in asked("raven", laid_out("raven", tmp_path))])
    assert len(set(np.flatnonzero(targets == "yes") % 6)) > 3


def test_a_bongard_query_has_six_examples_of_each_side(tmp_path):
    for prompt in asked("bongard_hoi", laid_out("bongard_hoi", tmp_path)):
        assert (prompt.text.count("Answer: yes"), prompt.text.count("Answer: no")) == (6, 6)
        assert len(set(prompt.images)) == 13


def test_demonstrations_come_from_the_training_split_and_a_hidden_split_is_submitted(tmp_path):
    vqav2(tmp_path, "train2014")
    vqav2(tmp_path, "test2015")
    model, out = Fake(lambda *_: "cat"), tmp_path / "out"
    assert evaluated("vqav2", tmp_path, model, out, shots=2)["metrics"] == {}
    submitted = json.loads((out / "submission/2-shot/results.json").read_text())
    assert submitted == [{"question_id": n, "answer": "cat"} for n in FOUR]
    for n, prompt in enumerate(model.asked):
        assert prompt.text.count("Answer: w") == 2 and f"w{n}" not in prompt.text


def picture(n):
    return {"bytes": image_bytes(n), "path": None}


HUB_FORMS = {
    "mme": lambda n: (
        {"question_id": f"count/{n // 2}.jpg", "image": picture(n // 2), "category": "count"}
        | {"question": f"Q{n}", "answer": YES_NO[n].title()}
    ),
    "winoground": lambda n: (
        {"id": n, "image_0": picture(n), "image_1": picture(9 + n)}
        | {"caption_0": "a b", "caption_1": "b a"}
    ),
    "vqav2": lambda n: (
        {"question_id": n, "image": picture(n), "question": "Q"}
        | {"answers": [{"answer": "x"}] * 10}
    ),
    "vizwiz": lambda n: {
        "question_id": str(n),
        "image": picture(n),
        "question": "Q",
        "answers": ["x"] * 10,
    },
    "coco": lambda n: {"question_id": f"{n}.jpg", "image": picture(n), "answer": [WORDS[n]]},
    "flickr30k": lambda n: {"img_id": str(n), "image": picture(n), "caption": [WORDS[n]]},
    "websrc": lambda n: (
        {"id": str(n), "image": base64.b64encode(image_bytes(n)).decode()}
        | {"question": "Q", "answer": "x"}
    ),
    "scienceqa": lambda n: (
        {"image": picture(n) if n else None, "question": "Q", "hint": ""}
        | {"choices": ["a", "b"], "answer": n % 2}
    ),
    "iconqa": lambda n: (
        {"query_image": picture(n), "question": "Q", "ques_type": "choose_img"}
        | {
            "choices": "0.png,1.png",
            "answer": "1",
            "choice_image_0": picture(7),
            "choice_image_1": picture(8),
        }
    ),
    "pope": lambda n: {"question_id": n, "image": picture(n), "question": "Q", "answer": YES_NO[n]},
    "mmbench": lambda n: (
        {"index": n, "image": picture(n), "question": "Q", "hint": "nan"}
        | {"A": "a", "B": "None", "C": "nan", "D": "nan", "answer": "B"}
    ),
    "nlvr2": lambda n: {
        "left_image": picture(n),
        "right_image": picture(9),
        "sentence": "S",
        "label": "True",
    },
    "puzzlevqa": lambda n: {
        "image": picture(n),
        "question": "Q",
        "options": ["1", "2"],
        "answer": "2",
    },
}


@pytest.mark.parametrize("name", HUB_FORMS)
def test_the_hugging_face_form(tmp_path, name):
    part = datasets.Dataset.from_list([HUB_FORMS[name](n) for n in FOUR])
    datasets.DatasetDict(test=part).save_to_disk(data := tmp_path / "data")
    results = evaluated(name, data, perfect(configured(name, data)), tmp_path / "out")
    assert results["trials"][0]["n"] == 4
    assert next(iter(results["metrics"].values())) == pytest.approx(
        {**BEST, "mme": 200}.get(name, 100)
    )


@pytest.mark.parametrize("name", NAMES)
def test_a_wrong_layout_is_named_before_any_model_loads(cli, tmp_path, name):
    save_text(tmp_path / "data" / "notes.md", "x")
    words = "--model", tmp_path, "--data", tmp_path / "data", "--out", tmp_path / "out"
    assert "expected layout" in cli("eval", name, *words, status=2).err


def test_the_list_says_what_each_needs(cli):
    listing = cli("eval", "--list").out
    assert listing.count("Needs ") == len(BUILT_IN) and "facebook/winoground" in listing


def test_a_suite_prints_ours_beside_the_published(cli, trained, tmp_path):
    winoground(tmp_path / "root" / "winoground")
    words = "--model", trained, "--data", tmp_path / "root", "--out", tmp_path / "out"
    lines = {
        line.split("  ")[1]: line
        for line in cli("eval", "paper", *words).out.splitlines()
        if "  " in line
    }
    assert "not run" in lines["MME perception"] and "1381.74" in lines["MME perception"]
    assert " to " in lines["Winoground group, MMICL's way"]
    assert "MMICL-XXL (published)" in (tmp_path / "out" / "report.html").read_text()
