"""A failed write names its file and leaves nothing behind. A cache is optional."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from damage import file_size_limit
from helpers import built, question_rows, save_table, save_text
from mmicl.io import files
from mmicl.io.errors import UserError
from mmicl.io.files import (
    Folder,
    append_bytes,
    read_cache,
    write_bytes,
    write_cache,
)
from mmicl.outputs import owning as outputs
from mmicl.outputs.owning import OutputFolder, new_folder
from mmicl_data.build.spool import Spool


def names(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


@pytest.mark.parametrize(
    "write",
    [write_bytes, append_bytes, lambda path, data: Folder(path.parent).write(path.name, data)],
)
def test_a_full_disk_names_the_file_and_keeps_the_old_bytes(tmp_path, write):
    write(path := tmp_path / "a.bin", b"old")
    with pytest.raises(OSError) as raised, file_size_limit(100):
        write(path, bytes(200))
    assert str(raised.value) == f"{path} cannot be written: File too large."
    assert (names(tmp_path), path.read_bytes()) == (["a.bin"], b"old")


def test_a_failure_in_a_new_folder_names_the_file_by_its_final_path(tmp_path):
    with (
        pytest.raises(OSError) as raised,
        new_folder(tmp_path / "m") as folder,
        files.writing(folder / "w.safetensors"),
        file_size_limit(100),
    ):
        save_file({"w": np.zeros(100)}, folder / "w.safetensors")
    assert str(raised.value) == f"{tmp_path}/m/w.safetensors cannot be written: File too large."
    assert names(tmp_path) == []


def test_a_new_folder_clears_what_a_kill_left_of_it_and_nothing_else(tmp_path):
    for name in (".m.work.partial", ".m.a1_b2c3d.partial", ".m.adapter1.work.partial"):
        save_text(tmp_path / name / "folder" / "w", "left")
    save_text(tmp_path / ".m.lock.partial", "")
    with new_folder(tmp_path / "m") as folder:
        save_text(folder / "a", "new")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".m.adapter1.work.partial", "m"]
    assert names(tmp_path / "m") == ["a"]


def test_a_new_folder_that_is_being_written_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(outputs, "LOCK_WAIT_SECONDS", 0)
    with new_folder(tmp_path / "m") as folder:
        save_text(folder / "a", "first")
        with pytest.raises(UserError, match="Another process"), new_folder(tmp_path / "m"):
            pass
    assert names(tmp_path) == ["m", "m/a"]


def test_a_claim_clears_leftovers_at_any_depth_but_not_another_owners(tmp_path):
    for folder in (tmp_path, tmp_path / "inner"):
        with OutputFolder(folder).claim("run", {}):
            for name in (".1.partial", "deep/.2.partial/w", "deep/mine.partial"):
                save_text(folder / name, "")
    with OutputFolder(tmp_path).claim("run", {}):
        pass
    assert [name for name in names(tmp_path) if name.endswith(".partial")] == [
        "deep/mine.partial",
        "inner/.1.partial",
        "inner/deep/.2.partial",
        "inner/deep/mine.partial",
    ]


@pytest.mark.parametrize(("limit", "named"), [(500, "MMICL_CACHE"), (20_000, "out/episodes-train")])
def test_a_build_on_a_full_disk_names_where_and_carries_on(cli, tmp_path, limit, named):
    words = ["build", save_table(tmp_path / "t.csv", question_rows(40)), "--workers", "1"]
    with pytest.raises(OSError, match=f"{named}.* cannot be written: File too large"):
        built_under(limit, words[1], tmp_path / "out")
    assert not [name for name in names(tmp_path) if "partial" in name]
    cli(*words, "--out", tmp_path / "out")
    cli("inspect", tmp_path / "out", "--verify")


def built_under(limit, table, out):
    with file_size_limit(limit):
        built(table, out)


def test_work_goes_on_without_the_cache_and_says_so_once(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MMICL_CACHE", str(cache := save_text(tmp_path / "file", "") / "cache"))
    for name in "ab":
        write_cache(cache / name / "entry", b"x")
    spool = Spool()
    assert (spool[spool.append(b"row")], read_cache(cache / "a" / "entry")) == (b"row", None)
    spool.close()
    (line,) = capsys.readouterr().err.splitlines()
    assert f"MMICL_CACHE moves it from {cache}" in line and "Not a directory" in line


def test_a_build_needs_no_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MMICL_CACHE", str(save_text(tmp_path / "file", "") / "cache"))
    table = save_table(tmp_path / "t.csv", question_rows(3))
    assert built(table, tmp_path / "out").count("train") == 3
