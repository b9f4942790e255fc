"""Data sets written for other trainers, and read back."""

import io
import json
import tarfile

import pytest

from damage import alter, cut, cut_padding, file_size_limit, remove
from helpers import built, class_folders, digests, question_rows, save_table, save_text
from mmicl.episodes.formats import TURNS
from mmicl.episodes.prompt import render
from mmicl.episodes.records import Episode, Sample, Template, Turn
from mmicl.io.errors import UserError
from mmicl.shards.streaming import open_dataset
from mmicl_data.exports.chats import as_sharegpt
from mmicl_data.exports.data import export_data
from mmicl_data.exports.lines import Inexpressible

FORMATS = ["messages", "sharegpt", "webdataset"]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """One training episode with a demonstration, one with no image, and one for validation."""
    root = tmp_path_factory.mktemp("pair")
    rows = [
        {"id": "d", "image": "d.png", "question": "Kočka?", "answer": "ano"},
        {"id": "q", "image": "q.jpg", "question": "Pes?", "answer": "ne", "demonstrations": "d"},
        {"id": "v", "question": "1+1?", "answer": "2", "split": "validation"},
    ]
    words = save_text(root / "words.yaml", 'mine: ["Q: {question}"]')
    table = save_table(root / "t.csv", rows)
    built(table, root / "set", "shots=0", "task=mine", f"templates={words}")
    return root


def records(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def longest(path):
    return max(records(path), key=lambda record: len(record["images"]))


def text(words):
    return {"type": "text", "text": words}


def episodes(dataset):
    return {
        split: sorted(map(repr, dataset.episodes(split))) for split in dataset.manifest.episodes
    }


def test_messages_hold_each_demonstration_as_two_turns(cli, pair, tmp_path):
    said = cli("export-data", pair / "set", "--format", "messages", "--out", tmp_path).err
    assert "2 train, 1 validation episodes" in said
    record = longest(tmp_path / "train.jsonl")
    assert record["messages"] == [
        {"role": "user", "content": [{"type": "image"}, text("Q: Kočka?")]},
        {"role": "assistant", "content": [text("ano")], "weight": 0},
        {"role": "user", "content": [{"type": "image"}, text("Q: Pes?")]},
        {"role": "assistant", "content": [text("ne")], "weight": 1},
    ]
    shown = [(tmp_path / name).read_bytes() for name in record["images"]]
    assert shown == [(pair / name).read_bytes() for name in ("d.png", "q.jpg")]
    assert [record["images"] for record in records(tmp_path / "validation.jsonl")] == [[]]


def test_sharegpt_has_a_marker_for_each_image_and_lists_its_files(cli, pair, tmp_path):
    cli("export-data", pair / "set", "--format", "sharegpt", "--out", tmp_path)
    record = longest(tmp_path / "train.jsonl")
    assert [(turn["from"], turn["value"]) for turn in record["conversations"]] == [
        ("human", "<image>Q: Kočka?"),
        ("gpt", "ano"),
        ("human", "<image>Q: Pes?"),
        ("gpt", "ne"),
    ]
    assert (tmp_path / record["images"][1]).read_bytes() == (pair / "q.jpg").read_bytes()
    assert json.loads((tmp_path / "dataset_info.json").read_text())["validation"] == {
        "file_name": "validation.jsonl",
        "formatting": "sharegpt",
        "columns": {"messages": "conversations", "images": "images"},
    }


@pytest.mark.parametrize("marker", ["<image>", "<video>"])
def test_text_that_sharegpt_would_take_for_a_file_is_refused_or_skipped(cli, tmp_path, marker):
    rows = question_rows(3)
    rows[1]["answer"] = f"the tag {marker}"
    built(save_table(tmp_path / "t.csv", rows), tmp_path / "set", "shots=0")
    words = "export-data", tmp_path / "set", "--format", "sharegpt", "--out", tmp_path / "out"
    said = cli(*words, status=2).err
    assert "'r1'" in said and marker in said and "--skip" in said
    assert not (tmp_path / "out" / "train.jsonl").exists()
    assert "'r1'" in cli(*words, "--skip").err
    assert len(records(tmp_path / "out" / "train.jsonl")) == 2


def test_sharegpt_keeps_a_system_turn_and_needs_the_others_to_alternate():
    def chat(*roles):
        turns = tuple(Turn(role, role) for role in roles)
        return Episode(Sample("a", question="q", answers=("x",), turns=turns), (), Template(""))

    written = as_sharegpt(chat("system", "user"), str)["conversations"]
    assert [turn["from"] for turn in written] == ["system", "human", "gpt"]
    with pytest.raises(Inexpressible, match="in turn"):
        as_sharegpt(chat("user", "user"), str)


def test_a_stock_webdataset_pipeline_yields_whole_episodes(pair, tmp_path):
    import webdataset

    export_data(open_dataset(pair / "set"), tmp_path, "webdataset")
    stock = webdataset.WebDataset(f"{tmp_path}/train-000000.tar", shardshuffle=False)
    samples = {sample["json"]["output_text"]: sample for sample in stock.decode("pil")}
    assert samples.keys() == {"ano", "ne"}
    record = samples["ne"]["json"]
    assert record["input_text"] == (
        "image 0 is <image0>图. Q: Kočka? ano\n\nimage 1 is <image1>图. Q: Pes?"
    )
    assert record["input_image"] == record["chat"]["images"] == ["0.png", "1.jpg"]
    assert [samples["ne"][field].size for field in record["input_image"]] == [(48, 32)] * 2


def test_shards_end_at_their_size_and_can_live_at_any_url(data, tmp_path):
    source, url = open_dataset(data), f"memory://{tmp_path.name}"
    export_data(source, url, "webdataset", shard_megabytes=0.03)
    shards = open_dataset(url).shards("train")
    assert len(shards) >= 3 and all(31_457 <= shard.bytes < 60_000 for shard in shards[:-1])
    assert episodes(open_dataset(url)) == episodes(source)
    assert open_dataset(f"{url}/train-*.tar").count("train") == source.count("train")


@pytest.mark.parametrize("made_of", ["questions", "classes"])
def test_a_webdataset_export_builds_the_same_episodes(data, tmp_path, made_of):
    source = open_dataset(data)
    if made_of == "classes":  # Each episode has more images than one row may.
        folders = class_folders(tmp_path / "classes", classes=3, pictures=24)
        settings = "labels=made_up", "ways=3", "shots=22", "episodes=3"
        source = built(folders, tmp_path / "set", *settings)
    export_data(source, tmp_path / "out", "webdataset")
    again = built(tmp_path / "out", tmp_path / "again")
    assert episodes(again) == episodes(source)
    for fact in ("pictures", "classes", "made_up_labels"):
        assert getattr(again.manifest, fact) == getattr(source.manifest, fact)
    assert again.manifest.dropped == 0


@pytest.mark.parametrize("form", ["messages", "sharegpt"])
def test_a_chat_export_builds_the_same_turns(data, tmp_path, capsys, form):
    def turns(dataset, split):
        prompts = (render(episode, TURNS) for episode in dataset.episodes(split))
        return sorted(repr((prompt.messages(), prompt.target)) for prompt in prompts)

    export_data(source := open_dataset(data), tmp_path / "out", form)
    again = built(tmp_path / "out", tmp_path / "again")
    assert (again.count("train"), again.count("validation")) == (22, 5)
    for split in ("train", "validation"):
        assert turns(again, split) == turns(source, split)
    assert "Not read" not in capsys.readouterr().err


def test_a_build_names_what_an_export_lacks_or_has_besides(cli, pair, tmp_path):
    export_data(open_dataset(pair / "set"), out := tmp_path / "out", "webdataset")
    assert "Not read" not in cli("build", out, "--out", tmp_path / "a", "--workers", "1").err
    with tarfile.open(out / "validation-000000.tar", "a") as tar:
        tar.add(pair / "t.csv", "validation-000000000.notes")
    assert "altered" in cli("build", out, "--out", tmp_path / "b", status=2).err
    assert ".notes" in cli("build", out / "validation-000000.tar", "--out", tmp_path / "b").err
    remove(out / "train-000000.tar")
    with pytest.raises(UserError, match=r"train-000000\.tar is missing"):
        built(out, tmp_path / "c")


def test_exclusion_sees_the_demonstrations_of_whole_episodes(pair, tmp_path):
    export_data(open_dataset(pair / "set"), tmp_path / "out", "webdataset")
    table = save_table(tmp_path / "t.csv", [{"image": str(pair / "d.png"), "answer": "x"}])
    again = built(tmp_path / "out", tmp_path / "again", f"exclude={table}")
    assert (again.count("train"), again.count("validation")) == (0, 1)


@pytest.mark.parametrize("form", FORMATS)
def test_the_same_export_repairs_any_file(pair, tmp_path, form):
    export_data(source := open_dataset(pair / "set"), tmp_path, form)
    whole = digests(tmp_path)
    for name in whole.keys() - {".mmicl.json"}:
        cut(tmp_path / name)
    export_data(source, tmp_path, form)
    assert digests(tmp_path) == whole
    with pytest.raises(UserError, match=f"format was '{form}'"):
        export_data(source, tmp_path, FORMATS[FORMATS.index(form) - 1])


def test_an_export_that_failed_is_not_trained_on(pair, tmp_path):
    failure = r"train-000000\.tar cannot be written"
    with pytest.raises(OSError, match=failure), file_size_limit(3000):
        export_data(open_dataset(pair / "set"), tmp_path, "webdataset")
    assert not any(tmp_path.iterdir())
    export_data(open_dataset(pair / "set"), tmp_path, "webdataset")
    remove(tmp_path / "shards.json")
    with pytest.raises(UserError, match="interrupted, run it again"):
        open_dataset(tmp_path)


def alter_image(path):
    path.write_bytes(path.read_bytes().replace(b"IDAT", b"IDAX"))


@pytest.mark.parametrize(
    ("given", "damage"),
    [("", damage) for damage in (cut, alter, alter_image, remove)]
    + [("/train-{000000..000001}.tar", d) for d in (cut, cut_padding, alter_image, remove)],
)
def test_a_damaged_shard_is_named(pair, tmp_path, damage, given):
    export_data(open_dataset(pair / "set"), tmp_path, "webdataset", shard_megabytes=1e-4)
    damage(tmp_path / "train-000001.tar")
    with pytest.raises(UserError, match=r"train-000001\.tar"):
        episodes(open_dataset(f"{tmp_path}{given}"))


def test_a_shard_that_the_list_lacks_is_not_passed_over(pair, tmp_path):
    export_data(open_dataset(pair / "set"), tmp_path, "webdataset")
    (tmp_path / "train-more.tar").write_bytes((tmp_path / "train-000000.tar").read_bytes())
    with pytest.raises(UserError, match=r"train-more\.tar is not in shards\.json"):
        open_dataset(tmp_path)
    assert open_dataset(f"{tmp_path}/*.tar").count("train") == 4


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"version": 2}, "Upgrade mmicl"),
        ({"query": None}, "holds no episode"),
        ({"labels": {"2": 5}}, "its labels.2"),
        ({"template": {"text": "{question.__class__}"}}, "unknown field"),
        ({"source": "\ud800"}, "cannot be written out"),
    ],
)
def test_a_bad_record_is_named_by_shard_and_key(pair, tmp_path, change, problem):
    export_data(open_dataset(pair / "set"), tmp_path / "out", "webdataset")
    with tarfile.open(tmp_path / "out" / "validation-000000.tar") as tar:
        record = json.load(tar.extractfile(tar.next()))
    with tarfile.open(tmp_path / "mine.tar", "w") as tar:
        member, content = tarfile.TarInfo("k.json"), json.dumps(record | change).encode()
        member.size = len(content)
        tar.addfile(member, io.BytesIO(content))
    with pytest.raises(UserError, match=rf"mine\.tar, key k.*{problem}"):
        built(tmp_path / "mine.tar", tmp_path / "set", "kind=episodes")
    with pytest.raises(UserError, match=rf"mine\.tar, key k.*{problem}"):
        open_dataset(tmp_path / "mine.tar")
