"""An output is locked, never replaces other work or an edit, and is free after a refusal."""

import json

import pytest

from damage import cut
from helpers import save_text
from mmicl.io.errors import UserError
from mmicl.outputs import owning as outputs
from mmicl.outputs.journal import append_entries, read_entries
from mmicl.outputs.owning import OutputFile, OutputFolder, new_folder, publish_file
from mmicl.outputs.receipts import Receipt, check_unaltered


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(outputs, "LOCK_WAIT_SECONDS", 0)


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def test_a_folder_with_other_work_is_left_alone(tmp_path):
    save_text(tmp_path / "thesis.tex", "mine")
    with pytest.raises(UserError, match="other work"), OutputFolder(tmp_path).claim("run", {}):
        pass
    assert files(tmp_path) == ["thesis.tex"]


def test_a_changed_identity_is_named(tmp_path):
    with (folder := OutputFolder(tmp_path)).claim("run", {"optimizer": {"lr": 1}}):
        folder.write("weights", b"1")
    with pytest.raises(UserError, match=r"optimizer\.lr was 1, is now 2"):
        folder.check_owner("run", {"optimizer": {"lr": 2}})


@pytest.mark.parametrize(
    "claim",
    [lambda path: OutputFolder(path).claim("run", {}), lambda path: OutputFile(path).claim()],
)
def test_two_writers_cannot_share_an_output(tmp_path, claim):
    out = tmp_path / "out"
    with claim(out), pytest.raises(UserError, match="Another process"), claim(out):
        pass


@pytest.mark.parametrize("root", ["{}", "memory://{}"])
def test_a_refused_run_leaves_nothing(tmp_path, root):
    folder = OutputFolder(root.format(tmp_path / "runs" / "a"))
    with pytest.raises(UserError, match="No"), folder.claim("audit", {"shots": 1}):
        folder.publish("plan.json", b"{}")
        raise UserError("No.")
    assert not folder.names() and not [*tmp_path.iterdir()]


def test_a_refused_run_keeps_its_answers_for_the_corrected_one(tmp_path):
    folder = OutputFolder(tmp_path)
    with pytest.raises(UserError), folder.claim("audit", {"shots": 1}, reusable=["answers"]):
        folder.write("answers/1.jsonl", b"paid for")
        folder.publish("predictions/1.jsonl", b"half")
        raise UserError("No.")
    with pytest.raises(UserError, match="other work"):
        folder.check_owner("build")
    with folder.claim("audit", {"shots": 2}, reusable=["answers"]):
        assert folder.identity() == {"shots": 2}
    assert files(tmp_path) == [".mmicl.json", "answers/1.jsonl"]


def test_a_failed_run_keeps_its_work_and_its_claim(tmp_path):
    folder = OutputFolder(tmp_path)
    with pytest.raises(KeyboardInterrupt), folder.claim("build", {"seed": 1}):
        folder.write("shard.tar", b"1")
        raise KeyboardInterrupt
    with pytest.raises(UserError, match="seed was 1"):
        folder.check_owner("build", {"seed": 2})


def test_a_document_is_replaced_until_it_is_edited(tmp_path):
    folder, page = OutputFolder(tmp_path), tmp_path / "pages" / "a.html"
    with folder.claim("report", {}):
        folder.publish("pages/a.html", b"first")
        folder.publish("pages/a.html", b"second")
        check_unaltered(page)
        page.write_bytes(b"second, checked")
        with pytest.raises(UserError, match=r"a\.html was edited"):
            folder.publish("pages/a.html", b"third")
        with pytest.raises(UserError, match="altered"):
            check_unaltered(page)
        page.rename(tmp_path / "mine.html")
        folder.publish("pages/a.html", b"third")
    assert (page.read_bytes(), folder.read("mine.html")) == (b"third", b"second, checked")
    assert Receipt.read(folder).find_damage() is None


def test_a_document_that_was_cut_short_is_written_again(tmp_path):
    (folder := OutputFolder(tmp_path)).publish("a.json", b"[1, 2, 3]")
    cut(tmp_path / "a.json")
    assert "a.json was altered or cut short" in Receipt.read(folder).find_damage()
    folder.publish("a.json", b"[1, 2, 3]")
    assert folder.read("a.json") == b"[1, 2, 3]"


def test_a_file_that_is_on_no_receipt_is_kept(tmp_path):
    save_text(tmp_path / "README.md", "mine")
    OutputFolder(tmp_path).publish("README.md", b"new")
    assert [path.read_text() for path in tmp_path.glob(".replaced/*")] == ["mine"]


def test_an_interrupted_replacement_is_not_taken_for_an_edit(tmp_path, monkeypatch):
    (folder := OutputFolder(tmp_path)).publish("a", b"old")
    move = type(folder.fs).mv

    def interrupted(fs, source, target):
        if target.endswith("/a"):
            raise KeyboardInterrupt
        move(fs, source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(type(folder.fs), "mv", interrupted)
        folder.publish("a", b"new")
    folder.publish("a", b"newer")
    assert folder.read("a") == b"newer"


@pytest.mark.parametrize("written_before", [False, True])
def test_a_single_file_replaces_only_itself(tmp_path, written_before):
    page = tmp_path / "a.html"
    if written_before:
        publish_file(page, b"first")
        publish_file(page, b"second")
    page.write_bytes(b"se")
    for attempt in (OutputFile(page).check, lambda: publish_file(page, b"second")):
        with pytest.raises(UserError, match="Nothing was changed"):
            attempt()
    OutputFile(page).withdraw()
    assert page.read_bytes() == b"se"


def test_a_new_folder_does_not_replace_what_appeared_meanwhile(tmp_path):
    with pytest.raises(UserError, match="already exists"), new_folder(tmp_path / "m") as folder:
        save_text(folder / "a", "new")
        save_text(tmp_path / "m" / "a", "mine")
    assert files(tmp_path) == ["m/a"] and (tmp_path / "m" / "a").read_text() == "mine"


def test_an_altered_entry_of_a_journal_is_not_used(tmp_path, capsys):
    path = save_text(tmp_path / "j.jsonl", json.dumps(["old", 0.1]) + "\n")
    append_entries(path, [["a", "apple"], ["b", "pear"], ["c", -1e30]])
    path.write_bytes(path.read_bytes().replace(b"apple", b"ample") + b'{"entry": ["d"')
    assert [*read_entries(path)] == [["old", 0.1], ["b", "pear"], ["c", -1e30]]
    assert "1 damaged" in capsys.readouterr().err
