"""A build that is run again checks every file, and writes those that are damaged."""

import json

import pytest

from damage import alter, cut, cut_padding, remove
from helpers import built, digests, question_rows, save_json, save_table
from mmicl.io.errors import UserError
from mmicl.io.files import Folder
from mmicl.shards.reader import Dataset
from mmicl.shards.writer import describe

SHARDS = ["media-000000.tar", "episodes-train-000001.tar"]
INDEXES = ["index/media.npy", "index/episodes-train-000000.npy"]


@pytest.fixture
def rebuild(tmp_path):
    table = save_table(tmp_path / "t.csv", question_rows(8))
    built(table, tmp_path / "out", "shard_episodes=4")
    return lambda: built(table, tmp_path / "out", "shard_episodes=4")


def written(out):
    paths = [*out.glob("*.tar"), *out.glob("index/*")]
    return {str(path.relative_to(out)): path.stat().st_ino for path in paths}


@pytest.mark.parametrize(
    ("name", "damage"),
    [(name, damage) for name in SHARDS for damage in (cut, cut_padding, alter)]
    + [(name, alter) for name in INDEXES],
)
def test_damage_is_found_without_the_manifest(rebuild, tmp_path, capsys, name, damage):
    whole, before = digests(out := tmp_path / "out"), written(out)
    remove(out / "manifest.json")
    damage(out / name)
    rebuild()
    assert digests(out) == whole
    assert [key for key, inode in written(out).items() if inode != before[key]] == [name]
    assert f"{name} is damaged" in capsys.readouterr().err


def test_a_manifest_that_recorded_a_cut_media_shard_is_not_believed(rebuild, tmp_path):
    whole = digests(out := tmp_path / "out")
    cut(out / SHARDS[0])
    manifest = json.loads((out / "manifest.json").read_text())
    for entry in manifest["media"]:
        entry |= describe(Folder(out), entry["name"], entry["count"]).model_dump()
    save_json(out / "manifest.json", manifest)
    rebuild()
    assert digests(out) == whole


def test_a_later_releases_data_set_is_not_written_over(rebuild, tmp_path):
    save_json(tmp_path / "out" / "manifest.json", {"format": "mmicl-dataset", "version": 99})
    with pytest.raises(UserError, match="Upgrade"):
        rebuild()


def test_a_generated_image_that_was_cut_is_drawn_again(cli, tmp_path):
    cli(*(words := ("scenes", "--out", tmp_path, "classes=2", "pictures=2")))
    whole = digests(tmp_path)
    cut(min(tmp_path.glob("*/*.jpg")))
    cli(*words)
    assert digests(tmp_path) == whole


def change_an_answer(path):
    path.write_bytes(path.read_bytes().replace(b'"a1"', b'"a2"'))


@pytest.mark.parametrize(
    ("name", "damage"),
    [("episodes-train-000000.tar", damage) for damage in (change_an_answer, cut, remove)]
    + [(INDEXES[1], alter)],
)
def test_damage_is_found_when_episodes_are_read(rebuild, tmp_path, name, damage):
    damage(tmp_path / "out" / name)
    with pytest.raises(UserError, match=f"{name} is damaged"):
        Dataset(tmp_path / "out").episode("episodes-train-000000.tar", 0)
    with pytest.raises(UserError, match=f"{name} is damaged"):
        next(Dataset(tmp_path / "out").episodes("train"))


def test_damage_after_a_shards_first_read_is_found_too(rebuild, tmp_path):
    dataset, name = Dataset(tmp_path / "out"), "episodes-train-000000.tar"
    dataset.episode(name, 0)
    change_an_answer(tmp_path / "out" / name)
    with pytest.raises(UserError, match=r"episode \d was altered"):
        [dataset.episode(name, position) for position in range(4)]


def test_a_shard_that_was_struck_from_the_manifest_is_missed(rebuild, tmp_path):
    manifest = json.loads((path := tmp_path / "out" / "manifest.json").read_text())
    manifest["episodes"]["train"].pop()
    save_json(path, manifest)
    with pytest.raises(UserError, match="its list of shards was altered"):
        Dataset(tmp_path / "out")
    assert rebuild().count("train") == 8
