"""Chats in the forms that other trainers write."""

import base64
import json
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet
import pytest

from helpers import built, image_bytes, save_image, save_json, save_lines, save_video
from mmicl.episodes.formats import TURNS
from mmicl.episodes.prompt import render
from mmicl.io.errors import UserError
from mmicl.layouts.chats.conversations import Conversations
from mmicl.layouts.rows import Row
from mmicl.shards.reader import Dataset

RED = image_bytes("red")
URI = "data:image/png;base64," + base64.b64encode(RED).decode()
TEXT = {"type": "text", "text": "Which?"}
ASKED = "<image>Which?"


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content} | more


def chat(question, answer="red", **more):
    return {"messages": [user(question), assistant(answer)]} | more


def read(folder, *records, **settings):
    (folder / "red.png").write_bytes(RED)
    path = save_lines(folder / "chats.jsonl", records)
    return list(Conversations(path=str(path), **settings).rows())


def said(row):
    return [*((turn.role, turn.text) for turn in row.turns), row.answers[0]]


def only_query(dataset):
    (episode,) = dataset.episodes("train")
    return episode.query


ONE_IMAGE = {
    "path": chat(ASKED, images=["red.png"]),
    "one path": chat(ASKED, image="red.png"),
    "object": chat(ASKED, images=[{"bytes": None, "path": "red.png"}]),
    "data URI": chat(ASKED, images=[URI]),
    "base64": chat(ASKED, images=[URI.split(",")[1]]),
    "img tag": chat("<img>red.png</img>Which?"),
    "TRL": chat([{"type": "image"}, TEXT], images=["red.png"]),
    "TRL with index": chat([{"type": "image", "text": None, "index": 0}, TEXT], images=["red.png"]),
    "OpenAI": chat([{"type": "image_url", "image_url": {"url": URI, "detail": "low"}}, TEXT]),
    "OpenAI responses": chat(
        [{"type": "input_image", "image_url": URI}, {"type": "input_text", "text": "Which?"}],
        [{"type": "output_text", "text": "red"}],
    ),
    "image in a part": chat([{"type": "image", "image": "red.png"}, TEXT]),
    "values": chat(
        [{"type": "image_url", "value": "red.png"}, {"type": "text", "value": "Which?"}]
    ),
    "prompt and completion": {"prompt": [user(ASKED)], "completion": [assistant("red")]}
    | {"images": ["red.png"]},
    "preference": {"conversations": [{"from": "human", "value": ASKED}], "images": ["red.png"]}
    | {"chosen": {"from": "gpt", "value": "red"}, "rejected": {"from": "gpt", "value": "blue"}},
    "alpaca": {"instruction": ASKED, "input": "", "output": "red", "images": ["red.png"]},
    "query and response": {"query": ASKED, "response": "red", "images": ["red.png"]},
    "exchanges": {"conversation": [{"human": ASKED, "assistant": "red"}], "images": ["red.png"]},
}


@pytest.mark.parametrize("form", ONE_IMAGE)
def test_each_form_is_recognised_and_keeps_its_image(tmp_path, form):
    (tmp_path / "red.png").write_bytes(RED)
    dataset = built(save_lines(tmp_path / "chats.jsonl", [ONE_IMAGE[form]]), tmp_path / "out")
    query = only_query(dataset)
    assert (query.question, said(query)) == ("Which?", [("user", "{image_0}Which?"), "red"])
    assert [dataset.image_bytes(image.hash) for image in query.images] == [RED]


@pytest.mark.parametrize("stored", ["file", "folder", "saved"])
def test_chats_in_parquet_and_in_saved_data_sets(tmp_path, stored):
    parts = [{"type": "image", "text": None}, TEXT]
    records = [chat(parts, [TEXT | {"text": "red"}], images=[{"bytes": RED, "path": None}])]
    if stored == "saved":
        datasets.Dataset.from_list(records).save_to_disk(source := tmp_path / "set")
    else:
        (file := tmp_path / "set/data/train-00000-of-00001.parquet").parent.mkdir(parents=True)
        pyarrow.parquet.write_table(pa.Table.from_pylist(records), file)
        source = file if stored == "file" else tmp_path / "set"
    dataset = built(source, tmp_path / "out")
    assert said(only_query(dataset)) == [("user", "{image_0}Which?"), "red"]
    assert dataset.image_bytes(only_query(dataset).images[0].hash) == RED


@pytest.mark.parametrize(
    "record",
    [
        chat("Which?", system="In French."),
        {"messages": [{"role": "system", "content": "In French."}, *chat("Which?")["messages"]]},
        {"messages": [{"role": "developer", "content": "In French."}, *chat("Which?")["messages"]]},
    ],
)
def test_a_system_text_is_a_turn_and_a_line_of_its_own(tmp_path, record):
    (episode,) = built(save_lines(tmp_path / "c.jsonl", [record]), tmp_path / "o").episodes("train")
    assert said(episode.query) == [("system", "In French."), ("user", "Which?"), "red"]
    assert render(episode).text == "System: In French.\nUser: Which?\nAssistant:"


def test_each_answer_sees_the_turns_and_images_before_it(tmp_path):
    save_image(tmp_path / "b.png")
    turns = [
        user("See <image>"),
        assistant("Red."),
        user("And <image>, {image_0}?"),
        assistant("No."),
    ]
    first, second = read(tmp_path, {"messages": turns, "images": ["red.png", "b.png"]})
    assert (said(first), len(first.pictures)) == ([("user", "See {image_0}"), "Red."], 1)
    assert said(second)[1:] == [
        ("assistant", "Red."),
        ("user", "And {image_1}, {{image_0}}?"),
        "No.",
    ]
    assert [Path(p.path).name for p in second.pictures] == ["red.png", "b.png"]
    assert second.question == "See {image_0}\nAssistant: Red.\nUser: And {image_1}, {{image_0}}?"


@pytest.mark.parametrize(
    ("record", "answers"),
    [
        ({"messages": [user("1"), assistant("a", weight=0), user("2"), assistant("b")]}, ["b"]),
        ({"messages": [user("1"), assistant("a"), user("2"), assistant("b", loss=False)]}, ["a"]),
        ({"messages": [assistant("Hello."), user("1"), assistant("a")]}, ["a"]),
        ({"prompt": [user("1"), assistant("a"), user("2")], "completion": [assistant("b")]}, ["b"]),
        ({"instruction": "2", "output": "b", "history": [["1", "a"]]}, ["a", "b"]),
        ({"chosen": chat("1", "a")["messages"], "rejected": chat("1", "b")["messages"]}, ["a"]),
        (chat("1", "a", kto_tag=False), []),
        ({"prompt": "1", "completion": "a", "label": False}, []),
    ],
)
def test_only_answers_that_are_meant_to_be_learnt_are_targets(tmp_path, record, answers):
    rows = read(tmp_path, record)
    assert [row.answers[0] for row in rows if isinstance(row, Row)] == answers
    assert not any(row.fault for row in rows if not isinstance(row, Row))


def test_objects_fill_their_placeholders(tmp_path):
    objects = {"ref": ["dot"], "bbox": [[1, 2, 4, 5], [0, 0, 3, 3]]}
    record = chat("Find the <ref-object>.", "<bbox> and <bbox>", objects=objects)
    (row,) = read(tmp_path, record, boxes="as_written")
    assert said(row) == [("user", "Find the dot."), "[1, 2, 4, 5] and [0, 0, 3, 3]"]
    with pytest.raises(UserError, match="Set boxes=thousandths"):
        read(tmp_path, record)


@pytest.mark.parametrize(
    "objects",
    [{"bbox": [[20, 10, 150, 50]]}, {"bbox": [[0.1, 0.2, 0.75, 1]], "bbox_type": "norm1"}],
)
def test_boxes_in_thousandths_of_the_images_sides(tmp_path, objects):
    save_image(tmp_path / "wide.png", size=(200, 50))
    record = chat("<image>Where?", "<bbox>", images=["wide.png"], objects=objects)
    (row,) = read(tmp_path, record, boxes="thousandths")
    assert row.answers == ("[100, 200, 750, 1000]",)


@pytest.mark.parametrize("record", [{"videos": ["v.mp4"]}, {"video": "v.mp4"}])
def test_a_video_is_its_frames(tmp_path, record):
    save_video(tmp_path / "v.mp4")
    marker = "<video>" if "videos" in record else "<image>"
    path = save_lines(tmp_path / "c.jsonl", [chat(f"{marker}What?", **record)])
    query = only_query(built(path, tmp_path / "a", "frames=2"))
    assert query.turns[0].text == "{image_0}{image_1}What?"
    assert [image.frame for image in query.images] == [0, 1]
    query = only_query(built(path, tmp_path / "b", "interconnected=false"))
    assert (query.turns[0].text, len(query.images)) == ("{image_0}What?", 1)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (chat(ASKED, imgs=["red.png"]), "1 <image> markers for 0 images. columns.images="),
        (chat([{"type": "image"}, TEXT]), "1 <image> markers for 0 images"),
        (chat(ASKED, images=["red.png"] * 2), "1 <image> markers for 2 images"),
        (chat(ASKED, images=["https://example.invalid/a.png"]), "is not fetched"),
        (chat([{"type": "input_audio"}]), "the type 'input_audio'"),
        (chat("Hear.", audios=["a.wav"]), "it has audio"),
        (chat("Draw.", [{"type": "image", "image": "red.png"}]), "assistant's turn holds an image"),
        ({"messages": [user("1"), assistant(None, tool_calls=[{"id": "1"}])]}, "calls a tool"),
        ({"messages": [{"role": "judge", "content": "1"}]}, "the role 'judge'"),
        ({"messages": [user("1")]}, "no assistant turn"),
        (chat("<bbox> <bbox>", objects={"bbox": [[1, 1, 2, 2]]}), "more <bbox> than"),
        ({"messages": [user("1"), assistant("a")] * 501}, "more than 1000 turns"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(tmp_path, record, message):
    (row,) = read(tmp_path, record, boxes="as_written")
    assert row.fault and row.where.endswith("line 1") and message in row.reason


def test_settings_name_other_keys_and_markers(tmp_path):
    record = chat("<|pic|>Is <image> a tag?", imgs=["red.png"])
    (row,) = read(tmp_path, record, columns={"images": "imgs"}, marker="<|pic|>")
    assert (row.turns[0].text, len(row.pictures)) == ("{image_0}Is <image> a tag?", 1)
    (row,) = read(tmp_path, chat("Is <image> a tag?"), marker="")
    assert row.question == "Is <image> a tag?"


def test_a_folder_keeps_its_splits_and_follows_its_dataset_info(tmp_path):
    turns = [{"who": "Q", "says": ASKED}, {"who": "A", "says": "red"}]
    save_json(tmp_path / "in/mine.json", [{"id": 1, "talk": turns, "pics": ["images/a.png"]}])
    save_lines(tmp_path / "in/eval.jsonl", [chat("Held out?", id=1), chat("Own?", split="test")])
    tags = {"role_tag": "who", "content_tag": "says", "user_tag": "Q", "assistant_tag": "A"}
    entry = {"file_name": "mine.json", "columns": {"messages": "talk", "images": "pics"}}
    save_json(tmp_path / "in/dataset_info.json", {"mine": entry | {"tags": tags}})
    save_image(tmp_path / "in/images/a.png")
    dataset = built(tmp_path / "in", tmp_path / "out")
    questions = {
        s: [e.query.question for e in dataset.episodes(s)] for s in dataset.manifest.episodes
    }
    assert questions == {"train": ["Which?"], "validation": ["Held out?"], "test": ["Own?"]}


def test_a_chat_build_has_the_identity_that_the_first_release_gave_it(tmp_path):
    turns = [user("One?"), assistant("1"), user("Two?"), assistant("2")]
    built(save_lines(tmp_path / "chats.jsonl", [{"messages": turns}]), tmp_path / "out")
    identity = json.loads((tmp_path / "out/.mmicl.json").read_text())["identity"]
    assert identity["the digest of rows and pictures"] == "53d7cc46135db374"


@pytest.mark.parametrize("form", ["messages", "sharegpt"])
def test_an_export_builds_into_the_same_conversations(cli, data, tmp_path, form):
    cli("export-data", data, "--format", form, "--out", tmp_path / "export")
    again = built(tmp_path / "export", tmp_path / "again")
    for split in ("train", "validation"):
        before, after = (
            sorted(repr((p.messages(), p.target)) for p in (render(e, TURNS) for e in episodes))
            for episodes in (Dataset(data).episodes(split), again.episodes(split))
        )
        assert before == after


def test_an_address_is_fetched_only_when_asked_and_only_once(tmp_path, monkeypatch):
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "red.png").write_bytes(RED)
    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        root = f"http://127.0.0.1:{server.server_port}"
        path = save_lines(tmp_path / "c.jsonl", [chat(ASKED, images=[f"{root}/red.png"])])
        try:
            with pytest.raises(UserError, match="set download=true"):
                built(path, tmp_path / "out")
            assert asked == []
            for _ in range(2):
                dataset = built(path, tmp_path / "out", "download=true")
            assert asked == ["/red.png"]
            assert dataset.image_bytes(only_query(dataset).images[0].hash) == RED
            for name, message in (("gone.png", "HTTP Error 404"), ("c.jsonl", "is not one of")):
                (row,) = read(tmp_path, chat(ASKED, images=[f"{root}/{name}"]), download=True)
                assert message in row.reason
        finally:
            server.shutdown()
