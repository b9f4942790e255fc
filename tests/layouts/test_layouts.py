"""Each layout, on a few records written as its publisher describes them."""

import base64
import json

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from helpers import (
    built,
    image,
    image_bytes,
    save_image,
    save_json,
    save_lines,
    save_text,
    save_video,
)
from mmicl.episodes.prompt import render
from mmicl.io.errors import UserError
from mmicl.io.files import Folder
from mmicl.shards.writer import write_tar

COCO_2014 = "train2014/COCO_train2014_000000000007.jpg"
CLIP = "TrainValVideo/video7.mp4"
TEN = [{"answer": "red"}] * 3 + [{"answer": "blue"}] * 7

# Each layout's files, and then the split, question, first answer and image count of its row.
LAYOUTS = {
    "karpathy": (
        {
            "dataset_coco.json": {
                "images": [
                    {"filename": "x.jpg", "filepath": "train2014", "cocoid": 7, "imgid": 0}
                    | {"split": "restval", "sentences": [{"raw": "A cat."}]}
                ]
            },
            COCO_2014: None,
        },
        ("train", "", "A cat.", 1),
    ),
    "flickr30k": (
        {"results_20130124.token": '7.jpg#0\t"A" dog .\n', "flickr30k-images/7.jpg": None},
        ("train", "", '"A" dog .', 1),
    ),
    "diffusiondb": (
        {"part-000001/part-000001.json": {"a.png": {"p": "a moon"}}, "part-000001/a.png": None},
        ("train", "", "a moon", 1),
    ),
    "okvqa": (
        {
            "OpenEnded_mscoco_train2014_questions.json": {
                "questions": [{"question_id": 1, "image_id": 7, "question": "Why?"}]
            },
            "mscoco_train2014_annotations.json": {
                "annotations": [{"question_id": 1, "answers": TEN}]
            },
            COCO_2014: None,
        },
        ("train", "Why?", "blue", 1),
    ),
    "textvqa": (
        {
            "TextVQA_0.5.1_val.json": {
                "data": [{"question_id": 1, "image_id": "f", "question": "Q", "answers": ["007"]}]
            },
            "train_images/f.jpg": None,
        },
        ("validation", "Q", "007", 1),
    ),
    "stvqa": (
        {
            f"train_task_{task}.json": {
                "data": [{"file_path": "vg/1.jpg", "question": "Q", "answers": ["stop"]}]
            }
            for task in (1, 2)
        }
        | {"vg/1.jpg": None},
        ("train", "Q", "stop", 1),
    ),
    "gqa": (
        {
            "testdev_balanced_questions.json": {
                "09": {"imageId": "n1", "question": "Q", "answer": "no"}
            },
            "images/n1.jpg": None,
        },
        ("validation", "Q", "no", 1),
    ),
    "wikiart": (
        {
            "artist_train.csv": "Cubism/a.jpg,12\n",
            "artist_class.txt": "12 Some_Name\n",
            "Cubism/a.jpg": None,
        },
        ("train", "Who painted this picture?", "Some Name", 1),
    ),
    "nlvr2": (
        {
            "dev.json": '{"identifier": "dev-7-2-1", "sentence": "Two.", "label": "False"}',
            "dev/dev-7-2-img0.png": None,
            "dev/dev-7-2-img1.png": None,
        },
        ("validation", "With {image_0} on the left and {image_1} on the right: Two.", "no", 2),
    ),
    "msrvtt": (
        {
            "train_val_videodatainfo.json": {
                "videos": [{"video_id": "video7", "split": "validate"}],
                "sentences": [{"video_id": "video7", "caption": "dawn"}],
            },
            CLIP: None,
        },
        ("validation", "", "dawn", 8),
    ),
    "msrvtt_qa": (
        {"test_qa.json": [{"video_id": 7, "question": "Who?", "answer": "man"}], CLIP: None},
        ("test", "Who?", "man", 8),
    ),
    "llava": (
        {
            "llava_instruct_150k.json": [
                {
                    "id": "7",
                    "image": "000000000007.jpg",
                    "conversations": [
                        {"from": "human", "value": "<image>\nWhat?"},
                        {"from": "gpt", "value": "A cat."},
                    ],
                }
            ],
            COCO_2014: None,
        },
        ("train", "What?", "A cat.", 1),
    ),
    "conversations": (
        {
            "chat.json": [
                {
                    "images": ["a.png", "b.png"],
                    "messages": [
                        {"role": "user", "content": "Is <image> like <image>?"},
                        {"role": "assistant", "content": "No."},
                    ],
                }
            ],
            "a.png": None,
            "b.png": None,
        },
        ("train", "Is {image_0} like {image_1}?", "No.", 2),
    ),
}


def lay_out(root, files):
    for name, content in files.items():
        if content is None:
            (save_video if name.endswith(".mp4") else save_image)(root / name)
        else:
            (save_text if isinstance(content, str) else save_json)(root / name, content)
    return root


def everything(dataset):
    return [(split, e) for split in dataset.manifest.episodes for e in dataset.episodes(split)]


@pytest.mark.parametrize("kind", LAYOUTS)
def test_a_layout_gives_its_row(tmp_path, kind):
    files, expected = LAYOUTS[kind]
    dataset = built(lay_out(tmp_path / "in", files), tmp_path / "out", f"kind={kind}")
    ((split, episode),) = everything(dataset)
    query = episode.query
    assert (split, query.question, query.answers[0], len(query.images)) == expected


@pytest.mark.parametrize("kind", LAYOUTS)
def test_a_wrong_folder_is_refused(tmp_path, kind):
    with pytest.raises(UserError, match="expected layout"):
        built(lay_out(tmp_path / "in", {"a.txt": "x"}), tmp_path / "out", f"kind={kind}")


def test_miniimagenet_gives_n_way_episodes(tmp_path):
    names = [(f"{label}_{n}.jpg", label) for label in ("n01", "n02") for n in range(2)]
    files = {"train.csv": "filename,label\n" + "".join(f"{a},{b}\n" for a, b in names)}
    root = lay_out(tmp_path / "in", files | {f"images/{name}": None for name, _ in names})
    dataset = built(root, tmp_path / "out", "kind=miniimagenet", "ways=2", "labels=made_up")
    assert [set(e.labels) for e in dataset.episodes("train")] == [{"n01", "n02"}] * 4


def vcr(root, box=(20, 8, 44, 30, 0.9)):
    record = {
        "annot_id": "train-0",
        "img_fn": "film/a@1.png",
        "metadata_fn": "film/a.json",
        "objects": ["person", "cup", "dog"],
        "question": ["Why", "do", [2, 0], "run", "?"],
        "answer_choices": [[[0], "is", "late", "."], ["Rain", "."]],
        "answer_label": 0,
    }
    save_lines(root / "train.jsonl", [record])
    save_image(root / "vcr1images/film/a@1.png", "scene")
    boxes = [[0, 0, 16, 16, 1], [1, 1, 9, 9, 1], box]
    save_json(root / "vcr1images/film/a.json", {"boxes": boxes})
    return root


def test_vcr_objects_become_named_crops(tmp_path):
    dataset = built(vcr(tmp_path / "in"), tmp_path / "out", "kind=vcr")
    (prompt,) = map(render, dataset.episodes("train"))
    assert "Why do image 2 and image 1 run?" in prompt.text
    assert prompt.target == "image 1 is late."
    crop = np.asarray(dataset.image(prompt.images[2]), float)
    assert np.abs(crop - np.asarray(image("scene").crop((20, 8, 44, 30)))).mean() < 10


def test_without_interconnected_images_crops_become_words(tmp_path):
    dataset = built(vcr(tmp_path / "in"), tmp_path / "out", "kind=vcr", "interconnected=false")
    (prompt,) = map(render, dataset.episodes("train"))
    assert (len(prompt.images), prompt.target) == (1, "the person at [0, 0, 16, 16] is late.")


def test_a_box_outside_its_image_is_named(tmp_path):
    with pytest.raises(UserError, match=r"train\.jsonl, line 1: the box .* outside"):
        built(vcr(tmp_path / "in", (40, 8, 90, 30, 1)), tmp_path / "out", "kind=vcr")


def test_refcoco_keeps_its_splits_and_never_loads_a_pickle(tmp_path):
    names = {s: f"COCO_train2014_{n:012}.jpg" for n, s in enumerate(("train", "val", "testA"))}
    rows = [
        {"split": split, "captions": [split], "bbox": [4, 4, 20, 30]}
        | {"raw_image_info": json.dumps({"file_name": name})}
        for split, name in names.items()
    ]
    photographs = {f"train2014/{name}": None for name in names.values()}
    root = lay_out(tmp_path / "in", photographs | {"refs(unc).p": "x"})
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), root / "all.parquet")
    episodes = everything(built(root, tmp_path / "out", "kind=refcoco"))
    assert [(split, e.query.answers[0], e.query.images[1].box) for split, e in episodes] == [
        ("train", "train", (4, 4, 20, 30)),
        ("validation", "val", (4, 4, 20, 30)),
        ("test", "testA", (4, 4, 20, 30)),
    ]
    with pytest.raises(UserError, match="is a pickle"):
        built(root / "refs(unc).p", tmp_path / "other", "kind=refcoco")


def test_frames_are_spread_over_the_clip_in_time_order(tmp_path):
    root = lay_out(tmp_path / "in", {"t.csv": "video,answer\na.mp4,dawn", "a.mp4": None})
    dataset = built(root / "t.csv", tmp_path / "out")
    (prompt,) = map(render, dataset.episodes("train"))
    levels = [np.asarray(dataset.image(digest)).mean() for digest in prompt.images]
    assert levels == pytest.approx([20 * i for i in range(1, 9)], abs=4)


@pytest.mark.parametrize("content", [b"junk", b"ffconcat version 1.0\nfile b.mp4\n"])
def test_a_corrupt_video_or_a_playlist_is_named(tmp_path, content):
    root = lay_out(tmp_path / "in", {"t.csv": "video,answer\na.mp4,dawn", "b.mp4": None})
    (root / "a.mp4").write_bytes(content)
    with pytest.raises(UserError, match=r"row 2: video .*a\.mp4 is damaged"):
        built(root / "t.csv", tmp_path / "out")


def test_mic_records_with_repeated_numbers_base64_and_video(tmp_path):
    inline = base64.b64encode(image_bytes(1)).decode()
    twice = "image 0 is <image0>图. Name image 0: a. image 0 is <image0>图. Name image 0:"
    records = [
        {"input_text": twice, "input_image": [inline, ".data/x/a.png"], "output_text": "b"},
        {"input_text": "图" * 8 + " What?", "input_image": "./data/v.mp4", "output_text": "c"},
    ]
    root = lay_out(tmp_path / "in", {"data/x/a.png": None, "data/v.mp4": None})
    dataset = built(save_lines(root / "train.json", records), tmp_path / "out")
    prompts = {p.target: p for p in map(render, dataset.episodes("train"))}
    assert prompts["b"].text == (
        "image 0 is <image0>图. Name image 0: a. image 1 is <image1>图. Name image 1:"
    )
    assert dataset.image_bytes(prompts["b"].images[0]) == image_bytes(1)
    assert len(set(prompts["c"].images)) == 8


def test_caption_shards_are_read_without_their_pickles(tmp_path):
    members = [("1.png", image_bytes(1)), ("1.pkl", b"junk"), ("1.txt", b"one")]
    write_tar(Folder(tmp_path), "00000.tar", [*members, ("2.png", image_bytes(2))])
    dataset = built(tmp_path / "{00000..00000}.tar", tmp_path / "out")
    assert [e.query.answers for e in dataset.episodes("train")] == [("one",)]
    assert dataset.manifest.sources["webdataset"]["dropped"] == {"left out": 1}


def test_a_saved_hugging_face_data_set_with_class_labels(tmp_path):
    features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=["cat", "dog"])}
    columns = {"image": [{"bytes": image_bytes(n)} for n in (0, 1)], "label": [1, 0]}
    part = datasets.Dataset.from_dict(columns, datasets.Features(features))
    datasets.DatasetDict(test=part).save_to_disk(tmp_path / "in")
    dataset = built(tmp_path / "in", tmp_path / "out")
    queries = [episode.query for episode in dataset.episodes("test")]
    by_answer = {q.answers[0]: dataset.image_bytes(q.images[0].hash) for q in queries}
    assert by_answer == {"dog": image_bytes(0), "cat": image_bytes(1)}
