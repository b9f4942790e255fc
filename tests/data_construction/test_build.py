import json
import shutil
from collections import Counter

import pytest
import webdataset
import yaml

from helpers import (
    built,
    class_folders,
    digests,
    episodes_by_id,
    image,
    question_rows,
    save_image,
    save_table,
    save_text,
)
from mmicl.episodes.prompt import render
from mmicl.io.errors import UserError
from mmicl.io.images.decoding import content_hash
from mmicl_data.build.inputs import load_data_config
from mmicl_data.build.mixing import share_episodes


def test_the_stock_webdataset_library_reads_the_shards(tmp_path):
    rows = [row | {"id": f"v1.{n}"} for n, row in enumerate(question_rows(12, pictures=6))]
    built(save_table(tmp_path / "t.csv", rows), tmp_path / "out", "shots=2", "shard_episodes=5")

    def read(pattern):
        paths = sorted(map(str, (tmp_path / "out").glob(pattern)))
        return list(webdataset.WebDataset(paths, shardshuffle=False))

    episodes = [json.loads(item["json"]) for item in read("episodes-*.tar")]
    media = {item["__key__"]: item["png"] for item in read("media-*.tar")}
    assert sorted(e["query"]["id"] for e in episodes) == sorted(row["id"] for row in rows)
    assert len(media) == 6
    for episode in episodes:
        query, shown = episode["query"], episode["demonstrations"]
        assert episode["images"] == [digest for s in (*shown, query) for digest in s["images"]]
        assert episode["input_text"].count("图") == len(episode["images"]) == 3
        assert episode["output_text"] == query["answers"][0]
        assert query["images"][0] not in episode["images"][:2]
        assert all(content_hash(media[digest]) == digest for digest in episode["images"])


def test_n_way_episodes_are_split_by_class_and_relabelled_afresh(classes, tmp_path):
    dataset = built(classes, tmp_path / "out", "ways=3", "shots=2", "labels=made_up")
    names = dataset.manifest.classes
    assert sum(map(len, names.values())) == len({n for ns in names.values() for n in ns}) == 12
    words = {}
    for split in ("train", "test"):
        for episode in dataset.episodes(split):
            shown = Counter(s.answers[0] for s in episode.demonstrations)
            assert sorted(shown.values()) == [2, 2, 2]
            assert episode.query.answers[0] in shown.keys() <= set(names[split])
            assert episode.query.id not in {s.id for s in episode.demonstrations}
            assert "kind" not in render(episode).text
            words.setdefault(split, set()).add(render(episode).target)
    assert len(words["train"]) > len(names["train"])
    assert words["train"].isdisjoint(words["test"])


def test_few_classes_lower_the_ways_and_say_so(cli, tmp_path):
    root = class_folders(tmp_path / "few", classes=3, pictures=2)
    assert "lowering 5 ways to 3" in cli("build", root, "--out", tmp_path / "out").err


def test_copies_and_groups_never_demonstrate_each_other(tmp_path):
    rows = [row | {"group": "g0" if n < 2 else ""} for n, row in enumerate(question_rows(6))]
    path = save_table(tmp_path / "t.csv", rows)
    shutil.copy(tmp_path / "0.png", tmp_path / "2.png")
    shown = episodes_by_id(built(path, tmp_path / "out", "shots=3"))["r0"].demonstrations
    assert {s.id for s in shown} == {"r3", "r4", "r5"}
    with pytest.raises(UserError, match="row 2: 4 demonstrations were asked for, but only 3"):
        built(path, tmp_path / "more", "shots=4")


def test_a_table_can_fix_its_demonstrations(tmp_path):
    rows = question_rows(6)
    rows[0]["demonstrations"] = "r4, r2"
    dataset = built(save_table(tmp_path / "t.csv", rows), tmp_path / "out")
    assert [s.id for s in episodes_by_id(dataset)["r0"].demonstrations] == ["r4", "r2"]
    rows[0]["demonstrations"] = "r0"
    with pytest.raises(UserError, match="is the row itself"):
        built(save_table(tmp_path / "t.csv", rows), tmp_path / "again")


def test_an_evaluation_set_stays_out_even_as_a_rescaled_copy(tmp_path):
    path = save_table(tmp_path / "t.csv", question_rows(8))
    shutil.copy(tmp_path / "1.png", save_image(tmp_path / "bench" / "same.png"))
    image("5.png").resize((96, 64)).save(tmp_path / "bench" / "alike.jpg")
    dataset = built(path, tmp_path / "out", f"exclude={tmp_path / 'bench'}")
    used = {s.id for e in dataset.episodes("train") for s in (e.query, *e.demonstrations)}
    assert used == {"r0", "r2", "r3", "r4", "r6", "r7"}


def test_a_hidden_test_split_is_excluded_too(tmp_path):
    path = save_table(tmp_path / "t.csv", question_rows(4))
    shutil.copy(tmp_path / "1.png", save_image(tmp_path / "viz" / "test" / "VizWiz_test_0.png"))
    save_text(
        tmp_path / "viz" / "test.json", '[{"image": "VizWiz_test_0.png", "question": "What?"}]'
    )
    dataset = built(path, tmp_path / "out", f"exclude={{kind: vizwiz, path: {tmp_path / 'viz'}}}")
    assert set(episodes_by_id(dataset)) == {"r0", "r2", "r3"}


def test_an_excluded_url_stays_a_url():
    assert load_data_config("abilities", ["exclude=memory://set"]).exclude == ["memory://set"]


def test_holding_out_keeps_an_images_rows_together(tmp_path):
    path = save_table(tmp_path / "t.csv", question_rows(40, pictures=10))
    dataset = built(path, tmp_path / "out", "holdout.test=0.2", "holdout.validation=0.1")
    assert [dataset.count(split) for split in ("train", "validation", "test")] == [28, 4, 8]
    trained = {digest for e in dataset.episodes("train") for digest in render(e).images}
    for episode in dataset.episodes("test"):
        assert episode.query.images[0].hash not in trained
        assert {s.images[0].hash for s in episode.demonstrations} <= trained


@pytest.mark.parametrize(
    ("method", "quotas", "expected"),
    [
        ("all", [None, None], [4, 96]),
        ("sqrt", [None, None], [17, 83]),
        ("weight", [None, None], [75, 25]),
        ("sqrt", [30, None], [30, 70]),
    ],
)
def test_mixing_shares(method, quotas, expected):
    assert share_episodes(method, [100, 2500], [3, 1], quotas, 100) == expected


def test_a_config_mixes_sources_and_adds_templates(tmp_path):
    save_table(tmp_path / "a" / "t.csv", question_rows(9))
    save_table(tmp_path / "b" / "t.csv", question_rows(36))
    save_text(tmp_path / "mine.yaml", 'riddle: ["Riddle: {question}"]')
    sources = {name: {"kind": "table", "path": f"{name}/t.csv"} for name in "ab"}
    sources["a"]["task"] = "riddle"
    config = {"sources": sources, "mix": "sqrt", "episodes": 30, "templates": ["mine.yaml"]}
    dataset = built(save_text(tmp_path / "mix.yaml", yaml.dump(config)), tmp_path / "out")
    counts = Counter((e.source, "Riddle: Q" in render(e).text) for e in dataset.episodes("train"))
    assert counts == {("a", True): 10, ("b", False): 20}


def test_ablations_of_the_context_scheme(tmp_path):
    path = save_table(tmp_path / "t.csv", question_rows(6))
    bare = render(episodes_by_id(built(path, tmp_path / "a", "declarations=false"))["r0"])
    assert len(bare.images) == 5
    assert "<image" not in bare.text and "image 0" not in bare.text
    alone = render(episodes_by_id(built(path, tmp_path / "b", "in_context=false"))["r0"])
    assert len(alone.images) == 1


def test_bad_rows_stop_the_build_or_are_listed(cli, tmp_path):
    rows = question_rows(6)
    rows[1]["image"] = "missing<b>.png"
    path, out = save_table(tmp_path / "t.csv", rows), tmp_path / "out"
    (tmp_path / "4.png").write_bytes(b"not an image")
    assert "t.csv, row 3" in cli("build", path, "--out", out, status=2).err
    cli("build", path, "--out", out, "on_error=skip")
    dropped = [json.loads(line) for line in (out / "dropped.jsonl").read_text().splitlines()]
    assert [(d["row"], d["cause"]) for d in dropped] == [
        ("t.csv, row 3", "missing picture"),
        ("t.csv, row 6", "bad picture"),
    ]
    card = (out / "README.md").read_text()
    assert "t.csv, row 6" in card and "<b>" not in card and str(tmp_path) not in card
    counts = json.loads(cli("inspect", out, "--json").out)
    assert (counts["episodes"], counts["dropped"]) == (4, 2)


def test_a_growing_folder_is_noticed(tmp_path):
    root = class_folders(tmp_path / "classes", classes=3, pictures=2)
    built(root, tmp_path / "out")
    save_image(root / "kind_0" / "new.png")
    with pytest.raises(UserError, match="the number of rows was 6, is now 7"):
        built(root, tmp_path / "out")


@pytest.mark.parametrize("name", ["media-000000.tar", "episodes-train-000001.tar"])
@pytest.mark.parametrize("damage", [lambda b: b[:-2000], lambda b: b[:600] + b"\1" + b[601:]])
def test_verify_finds_damage_and_a_rerun_repairs_only_that(cli, tmp_path, name, damage):
    path, out = save_table(tmp_path / "t.csv", question_rows(8)), tmp_path / "out"
    built(path, out, "shard_episodes=4")
    whole, times = digests(out), {p.name: p.stat().st_mtime_ns for p in out.glob("*.tar")}
    assert "Every shard is whole" in cli("inspect", out, "--verify").out
    (out / name).write_bytes(damage((out / name).read_bytes()))
    assert name in cli("inspect", out, "--verify", status=2).err
    built(path, out, "shard_episodes=4")
    assert digests(out) == whole
    assert [p.name for p in out.glob("*.tar") if p.stat().st_mtime_ns != times[p.name]] == [name]


def test_shards_can_live_at_any_fsspec_url(tmp_path):
    path = save_table(tmp_path / "t.csv", question_rows(6))
    local, remote = built(path, tmp_path / "out"), built(path, f"memory://{tmp_path.name}")
    assert remote.manifest == local.manifest
    digest = remote.episode("episodes-train-000000.tar", 3).query.images[0].hash
    assert remote.image_bytes(digest) == local.image_bytes(digest)


def test_the_preview_shows_images_and_escapes_text(cli, tmp_path):
    rows = [{"image": "a.png", "question": "<script>x</script>", "answer": "<b>"}]
    built(save_table(tmp_path / "t.csv", rows), tmp_path / "out")
    cli("inspect", tmp_path / "out", "--html", tmp_path / "p.html")
    page = (tmp_path / "p.html").read_text()
    assert "&lt;script&gt;x" in page and "<script" not in page
    assert page.count("data:image/jpeg") == 1


@pytest.mark.parametrize("options", [[], ["--base64"]])
def test_mic_export_and_import_give_the_same_prompts(cli, tmp_path, options):
    ours = built(save_table(tmp_path / "t.csv", question_rows(8)), tmp_path / "out")
    cli("export-data", tmp_path / "out", "--format", "mic", "--out", tmp_path / "mic", *options)
    again = built(tmp_path / "mic" / "train.jsonl", tmp_path / "again")
    assert set(map(render, again.episodes("train"))) == set(map(render, ours.episodes("train")))


def test_retrieval_with_real_encoders_finds_the_same_class(samples, tmp_path):
    kinds = sorted(path for path in (samples / "caltech101").iterdir() if path.is_dir())[:6]
    rows = [
        {"image": str(path), "question": "What is it?", "answer": kind.name}
        for kind in kinds
        for path in sorted(kind.iterdir())[:4]
    ]
    path = save_table(tmp_path / "t.csv", rows)
    for method in ("rices", "mmices"):
        settings = [f"selection={method}", "shots=2"]
        if method == "mmices":
            settings.append("selection.shortlist=2")
        episodes = list(built(path, tmp_path / method, *settings).episodes("train"))
        assert sum(e.demonstrations[-1].answers == e.query.answers for e in episodes) >= 20


def test_columns_that_are_not_read_are_named(tmp_path, capfd):
    rows = [row | {"Second image": "1.png"} for row in question_rows(3)]
    built(save_table(tmp_path / "t.csv", rows), tmp_path / "out")
    assert "second_image" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("answer", "options", "target"),
    [("B", "bowl|cup", "cup"), ("No", "yes|no", "no"), ("a", "B|A", "A"), ("1", "bowl|cup", None)],
)
def test_an_answer_is_one_of_the_options(tmp_path, answer, options, target):
    table = save_table(
        tmp_path / "t.csv", [question_rows(1)[0] | {"answer": answer, "options": options}]
    )
    if target is None:
        with pytest.raises(UserError, match="Set answer_is=place_from_0"):
            built(table, tmp_path / "out")
    else:
        assert next(built(table, tmp_path / "out").episodes("train")).query.answers == (target,)


def test_a_misplaced_key_is_sent_to_its_section():
    with pytest.raises(UserError, match=r"sources\.NAME\.ways"):
        load_data_config("abilities", ["ways=3"])
