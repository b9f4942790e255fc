"""Four questions of each published data set, in its own files and in its Hugging Face form."""

import base64

import datasets

from helpers import image_bytes, save_image, save_json, save_lines, save_text, save_video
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
        {"question_id": n, "image_id": n, "question": f"Q{n}", "answers": [f"w{n}"] * 10}
        for n in FOUR
    ]
    save_json(root / "TextVQA_0.5.1_val.json", {"data": data})
    pictures(root, [f"train_images/{n}.jpg" for n in FOUR])


def vizwiz(root):
    names, answers = [f"VizWiz_val_{n}.jpg" for n in FOUR], ["unanswerable", "b", "c", "d"]
    records = [
        {"image": names[n], "question": f"Q{n}", "answers": [{"answer": answers[n]}] * 10}
        for n in FOUR
    ]
    save_json(root / "val.json", records)
    pictures(root, [f"val/{name}" for name in names])


def websrc(root):
    rows = "".join(f"Q{n},bo010000{n}00001,{[None, 1, 2, 3][n]}\n" for n in FOUR)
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
        root / "test_qa.json",
        [{"video_id": 7, "question": f"Q{n}", "answer": f"w{n}"} for n in FOUR],
    )
    save_text(root / "youtube_mapping.txt", "abc vid7\n")
    save_video(root / "YouTubeClips/abc.avi")


def nextqa(root):
    rows = "".join(f"9,{n},CW,Q{n},a,b,c,d,e,{n}\n" for n in FOUR)
    save_text(root / "val.csv", f"video,qid,type,question,a0,a1,a2,a3,a4,answer\n{rows}")
    save_json(root / "map_vid_vidorID.json", {"9": "01/9"})
    save_video(root / "01/9.mp4")


MODULES = ("choices", "matching", "open_answers", "yes_no")
NAMES = [name for name, kind in BUILT_IN.items() if kind.__module__.split(".")[-1] in MODULES]
SAME_LAYOUT = {"winoground_mmicl": "winoground", "okvqa": "vqav2"}


def laid_out(name, tmp_path):
    globals()[SAME_LAYOUT.get(name, name)](tmp_path / "data")
    return tmp_path / "data"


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
        | {"answers": [{"answer": "x"}] * 3 + [{"answer": f"w{n}"}] * 7}
    ),
    "vizwiz": lambda n: {
        "question_id": str(n),
        "image": picture(n),
        "question": "Q",
        "answers": [f"w{n}"] * 10,
    },
    "coco": lambda n: {"question_id": f"{n}.jpg", "image": picture(n), "answer": [WORDS[n]]},
    "flickr30k": lambda n: {"img_id": str(n), "image": picture(n), "caption": [WORDS[n]]},
    "websrc": lambda n: (
        {"id": str(n), "image": base64.b64encode(image_bytes(n)).decode()}
        | {"question": "Q", "answer": f"w{n}"}
    ),
    "scienceqa": lambda n: (
        {"image": picture(n) if n else None, "question": "Q", "hint": ""}
        | {"choices": ["a", "b"], "answer": n % 2}
    ),
    "iconqa": lambda n: (
        {"query_image": picture(n), "question": "Q", "ques_type": "choose_img"}
        | {
            "choices": "0.png,1.png",
            "answer": ["1", "0", "1.png", "0.png"][n],
            "choice_image_0": picture(7),
            "choice_image_1": picture(8),
        }
    ),
    "pope": lambda n: {"question_id": n, "image": picture(n), "question": "Q", "answer": YES_NO[n]},
    "mmbench": lambda n: (
        {"index": n, "image": picture(n), "question": "Q", "hint": "nan"}
        | {"A": "nan", "B": "None", "C": "c", "D": "nan", "answer": "BC"[n % 2]}
    ),
    "nlvr2": lambda n: {
        "left_image": picture(n),
        "right_image": picture(9),
        "sentence": "S",
        "label": str(n < 2),
    },
    "puzzlevqa": lambda n: {
        "image": picture(n),
        "question": "Q",
        "options": ["1", "2"],
        "answer": "21"[n % 2],
    },
    "vsr": lambda n: {"image": picture(n), "caption": "C.", "label": n % 2},
    "hateful_memes": lambda n: {"id": n, "image": picture(n), "text": "t", "label": n % 2},
}


def saved(folder, **splits):
    """A `datasets` folder with these records in each split."""
    parts = {name: datasets.Dataset.from_list(records) for name, records in splits.items()}
    datasets.DatasetDict(parts).save_to_disk(folder)
    return folder


def hub_records(name, numbers=FOUR):
    return [HUB_FORMS[name](n) for n in numbers]
