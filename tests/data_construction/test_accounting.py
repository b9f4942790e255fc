"""Nothing is left out in silence, and a build says what it made."""

import csv
import json
import random

import openpyxl
import pytest
from tokenizers import Tokenizer, models

from helpers import (
    built,
    class_folders,
    image_bytes,
    question_rows,
    save_image,
    save_table,
    save_text,
)
from mmicl.io.errors import UserError
from mmicl.io.ledger import Ledger
from mmicl.layouts import find_layout
from mmicl.layouts.chats.messages import FIELDS
from mmicl.layouts.source import Source
from mmicl.layouts.tables.columns import COLUMNS, IMAGE_NAMES, LABEL_NAMES
from mmicl.shards.writer import tar_blocks
from mmicl_data.build.inputs import load_data_config

IMAGE = None
TURNS = [
    {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Which?"}]},
    {"role": "assistant", "content": "red"},
]
RESULT = {"type": "choices", "from_name": "c", "value": {"choices": ["red"]}}
# Each reader's files. The source is the folder, or else the file whose name starts with `source`.
SOURCES = {
    "class_folders": {"a/1.png": IMAGE, "b/1.png": IMAGE},
    "table": {"source.csv": [{"image": "1.png", "question": "Q", "answer": "x"}], "1.png": IMAGE},
    "table, lines": {"source.jsonl": [{"question": "Q", "answer": "x"}] * 2},
    "imagefolder": {"train/metadata.jsonl": [{"file_name": "1.png", "text": "x"}]}
    | {"train/1.png": IMAGE},
    "imagefolder, Roboflow": {"_classes.csv": [{"filename": "1.png", "x": 1, "y": 0}]}
    | {"1.png": IMAGE},
    "caption_files": {"1.png": IMAGE, "1.txt": "x"},
    "label_studio": {"1.png": IMAGE}
    | {"source.json": [{"data": {"image": "1.png"}, "annotations": [{"result": [RESULT]}]}]},
    "conversations": {
        "train.jsonl": [{"messages": TURNS, "images": ["1.png"]}, {"query": "Q", "response": "x"}],
        "1.png": IMAGE,
    },
    "mic": {"train.jsonl": [{"input_text": "图", "input_image": ["1.png"], "output_text": "x"}]}
    | {"1.png": IMAGE},
    "vizwiz": {"train/V_train_1.png": IMAGE}
    | {"train.json": [{"image": "V_train_1.png", "question": "Q", "answers": [{"answer": "x"}]}]},
    "hateful_memes": {"train.jsonl": [{"id": 1, "img": "1.png", "text": "T", "label": 0}]}
    | {"1.png": IMAGE},
}
KNOWN_KEYS = [*COLUMNS, *IMAGE_NAMES, *LABEL_NAMES, *(k for keys in FIELDS.values() for k in keys)]
FILES = "new.png new.heif new notes.txt more.csv more.json 1.jpg 1.json x/new.png x/y/new.mp4"


def write(root, files):
    for name, content in files.items():
        path = root / name
        if content is IMAGE:
            save_image(path, name, (4, 4))
        elif isinstance(content, str):
            save_text(path, content)
        elif path.suffix == ".csv":
            with save_text(path, "").open("w", newline="") as stream:
                writer = csv.DictWriter(stream, list(content[0]))
                writer.writeheader()
                writer.writerows(content)
        else:
            lines = "\n".join(map(json.dumps, content))
            save_text(path, lines if path.suffix == ".jsonl" else json.dumps(content))
    return next(root.glob("source*"), root)


def outcome(kind, root, files):
    """The rows or the refusal, and what is named as unread."""
    ledger = Ledger()
    try:
        result = list(find_layout(kind.split(",")[0])(path=str(write(root, files))).rows(ledger))
    except UserError as error:
        result = error
    return repr(result).replace(str(root), ""), " ".join(ledger.unread())


def records_in(value, depth=0):
    """Every object at any depth, with that depth."""
    if isinstance(value, dict):
        yield value, depth
        for item in value.values():
            yield from records_in(item, depth + 1)
    elif isinstance(value, list):
        for item in value:
            yield from records_in(item, depth)


@pytest.mark.parametrize("kind", SOURCES)
def test_whatever_is_added_changes_the_result_or_is_named(tmp_path, kind):
    rng, before = random.Random(kind), outcome(kind, tmp_path / "clean", SOURCES[kind])
    assert before[0].startswith("[Row(") and "BadRow" not in before[0] and before[1] == ""
    in_folder = not any(name.startswith("source") for name in SOURCES[kind])
    for trial in range(60):
        files = {name: json.loads(json.dumps(value)) for name, value in SOURCES[kind].items()}
        if in_folder and (trial % 3 == 0 or not any(records_in(list(files.values())))):
            beside = rng.choice(sorted(files)).rpartition("/")[0]
            folder = rng.choice(["", beside])
            added = f"{folder}/{rng.choice(FILES.split())}".lstrip("/")
            files[added] = IMAGE if added.endswith(("png", "jpg")) else "[]"
        else:
            record, depth = rng.choice(list(records_in(list(files.values()))))
            names = [name for name in KNOWN_KEYS if name not in record and depth == 0]
            added = rng.choice(names if names and trial % 2 else ["extra", "note_2", "größe"])
            record[added] = rng.choice(["new", "1.png", 7, ["new"], {"deep": "new"}])
        result, unread = outcome(kind, tmp_path / str(trial), files)
        assert result != before[0] or added in unread, files


@pytest.mark.parametrize("kind", ["class_folders", "imagefolder", "conversations"])
def test_junk_is_neither_read_nor_named(tmp_path, kind):
    junk = ".DS_Store __MACOSX/a/._1.png Thumbs.db README.roboflow.txt LICENSE .git/x ~$t.xlsx"
    files = SOURCES[kind] | dict.fromkeys(junk.split(), "x")
    assert outcome(kind, tmp_path / "a", files) == outcome(kind, tmp_path / "b", SOURCES[kind])


def test_unread_files_and_folders_are_named_by_the_build_and_its_card(cli, tmp_path):
    root = class_folders(tmp_path / "in", classes=2, pictures=2)
    write(
        root,
        dict.fromkeys(["kind_0/3.dng", "eel/\x1b[2J*", *(f"raw/{n}.xml" for n in range(9))], ""),
    )
    (root / "gnu").mkdir()
    (root / "hen").symlink_to("nowhere")
    told = cli("build", root, "--out", root / "out", "workers=1").err
    card = (root / "out/README.md").read_text()
    parts = ["3.dng", "the empty folder gnu/", "the dead link hen", "9 files like raw/0.xml"]
    assert all(part in told and part in card for part in parts)
    assert "eel/\\x1b[2J*" in told and "\x1b" not in told + card and "2J\\*" in card
    assert (
        "out/"
        not in cli("build", root, "--out", root / "out", "workers=1").err.split("Not read")[1]
    )


def test_other_sheets_and_columns_without_a_header_are_named(tmp_path):
    book = openpyxl.Workbook()
    for row in (["question", None, "answer"], ["Q", "lost", "x"]):
        book.active.append(row)
    book.create_sheet("More").append(["a note"])
    book.save(tmp_path / "t.xlsx")
    list(find_layout("table")(path=str(tmp_path / "t.xlsx")).rows(ledger := Ledger()))
    assert ledger.unread() == ["the sheet 'More'", "column 2, which has no header"]


def test_recognising_says_what_else_it_could_be(tmp_path):
    write(
        tmp_path,
        SOURCES["class_folders"] | {"metadata.csv": [{"file_name": "a/1.png", "text": "x"}]},
    )
    assert str(Source.resolve(tmp_path)) == (
        "class folders (kind=class_folders). "
        "It could also be images with tables of labels (kind=imagefolder)"
    )


def test_a_build_shows_its_sources_classes_splits_and_one_episode(cli, tmp_path):
    root = class_folders(tmp_path / "in", classes=4, pictures=2)
    told = cli("build", root, "--out", tmp_path / "out", "ways=2", "workers=1").err
    assert f"Reading {root} as class folders" in told
    assert "(kind=class_folders): 8 rows, 4 train, 4 test episodes" in told
    assert "Train classes (2): 'kind" in told and "Test classes (2): 'kind" in told
    assert "  | image 2 is <image2>图." in told and "  | → kind " in told
    assert "Warning" not in told and "Not read" not in told


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        ({"question": "<image> or <image>?"}, "hold a marker like <image>"),
        ({"group": "one"}, "No demonstrations were found for its train"),
    ],
)
def test_a_surprising_result_is_pointed_out(tmp_path, capfd, change, warning):
    rows = [row | change for row in question_rows(6)]
    built(save_table(tmp_path / "in" / "t.csv", rows), tmp_path / "out")
    assert warning in capfd.readouterr().err
    assert "Warning for 'table'" in (tmp_path / "out/README.md").read_text()


def test_a_row_that_the_named_tokenizer_cannot_spell_is_refused(tmp_path):
    vocabulary = {"<unk>": 0, " ": 1, "猫": 2, "Q": 3}
    Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>")).save(str(tmp_path / "tokenizer.json"))
    table = save_table(tmp_path / "t.csv", [{"question": "Q", "answer": a} for a in ("猫", "猫犬")])
    settings = "shots=0", f"tokenizer={tmp_path}"
    with pytest.raises(UserError, match=r"row 3: .* cannot represent '犬'"):
        built(table, tmp_path / "out", *settings)
    assert built(table, tmp_path / "out", *settings, "on_error=skip").count("train") == 1
    assert built(table, tmp_path / "bytes", "shots=0", "tokenizer=tiny").count("train") == 2


@pytest.mark.parametrize(
    ("change", "settings", "problem"),
    [
        ({"group": "one"}, ["shots=0,2"], "No demonstrations were found"),
        ({}, ["shots=0", "selection=rices"], "has no effect without shots"),
        ({}, ["selection.shortlist=3"], "shortlist has no effect on random"),
        ({}, ["weight=2"], "no effect without mix=weight"),
        ({}, ["exclude_distance=2"], "no effect without exclude"),
        ({"question": ""}, ["ways=5"], "has 3 training classes, too few for 5 ways"),
    ],
)
def test_a_setting_that_cannot_be_met_is_refused(tmp_path, change, settings, problem):
    table = save_table(tmp_path / "t.csv", [row | change for row in question_rows(6)])
    with pytest.raises(UserError, match=problem):
        built(table, tmp_path / "out", *settings)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("key", ["episodes", "quota", "limit", "workers", "shard_megabytes"])
def test_counts_have_stated_limits(classes, key):
    with pytest.raises(UserError, match=rf"{key}: Input should be less than or equal to \d"):
        load_data_config(str(classes), [f"{key}={10**20}"])


def test_a_tars_other_members_are_named(tmp_path):
    members = {"0.png": image_bytes(1), "0.jpg": image_bytes(2, "JPEG"), "0.txt": b"a cat"}
    members |= {"0.json": b"{}", "0.seg.npy": b"", "notes": b"", "._0.jpg": b"", "README": b""}
    (tmp_path / "a.tar").write_bytes(b"".join(tar_blocks(members.items())))
    (row,) = find_layout("webdataset")(path=str(tmp_path / "a.tar")).rows(ledger := Ledger())
    assert row.answers == ("a cat",)
    assert ledger.unread() == [
        "the members named *.png",
        "the members named *.json",
        "the members named *.seg.npy",
        "the members without a suffix",
    ]
