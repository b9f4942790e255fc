import json

import pytest

from helpers import built, episodes_by_id, save_image
from mmicl.io.errors import UserError
from mmicl.layouts import find_layout
from mmicl.layouts.tables.table import Table


def table(path, answers, encoding, before=0):
    rows = [f"{n},What is this?,{answer}\r\n" for n, answer in enumerate(["a"] * before + answers)]
    path.write_bytes("".join(["id,question,answer\r\n", *rows]).encode(encoding))
    return path


def answers_in(path, **settings):
    return [row.answers[0] for row in Table(path=str(path), **settings).rows()]


WESTERN = [
    *("café", "naïve", "größer", "piñata", "crème brûlée", "smørrebrød", "5 €", "it’s “so”"),
    *("20°C", "São João", "perché è così", "très", "zèbre", "pâté", "Ångström", "µm ½", "œuf"),
    *("à", "Škoda", "résumé", "¿Qué?", "BMW–Werk"),
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("given", [None, "cp1250"])
def test_unicode_is_read_as_it_is_whatever_the_setting(tmp_path, encoding, given):
    for answers in (WESTERN, ["汽车", "飞机"], ["plain"]):
        assert answers_in(table(tmp_path / "t.csv", answers, encoding), encoding=given) == answers


@pytest.mark.parametrize(
    ("encoding", "word"),
    [
        ("cp1252", "crème brûlée"),
        *(("cp1250", word) for word in ("kočka", "łódź")),
        ("cp1254", "ağaç"),
        ("cp1257", "katė"),
        ("cp1251", "кошка"),
        ("cp1253", "γάτα"),
        ("cp932", "これは猫です"),
        ("gb18030", "这是一只猫"),
    ],
)
def test_other_bytes_are_refused_with_the_setting_that_reads_them(tmp_path, encoding, word):
    path = table(tmp_path / "t.csv", ["dog", word], encoding)
    with pytest.raises(UserError, match=f"line 3 is not UTF-8.* encoding={encoding} for '{word}'"):
        answers_in(path)
    assert answers_in(path, encoding=encoding) == ["dog", word]


def test_one_word_far_down_a_table_is_named(tmp_path):
    with pytest.raises(UserError, match=r"line 60002 .*set encoding=cp1252 for 'café'"):
        answers_in(table(tmp_path / "t.csv", ["café"], "cp1252", before=60_000))


def test_an_unknown_encoding_is_named(tmp_path):
    with pytest.raises(UserError, match="encoding=czech is unknown"):
        answers_in(table(tmp_path / "t.csv", ["a"], "ascii"), encoding="czech")


CHAT = {"messages": [{"role": "user", "content": "Co?"}, {"role": "assistant", "content": "kočka"}]}


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("encoding", ["cp1250", "utf-16", "utf-8-sig"])
def test_chats_are_recognised_and_read_in_their_encoding(tmp_path, listed, encoding):
    text = json.dumps([CHAT] if listed else CHAT, ensure_ascii=False)
    (path := tmp_path / "chats.json").write_bytes(f"\n{text}".encode(encoding))
    if encoding == "cp1250":
        with pytest.raises(UserError, match="set encoding="):
            built(path, tmp_path / "refused")
    given = ["encoding=cp1250"] if encoding == "cp1250" else []
    dataset = built(path, tmp_path / "out", *given)
    answers = {name: episode.query.answers for name, episode in episodes_by_id(dataset).items()}
    assert answers == {"chats@1#1" if listed else "chats@2#1": ("kočka",)}


def test_a_folders_unicode_files_stay_unicode_beside_others(tmp_path):
    for name, encoding in (("a", "cp1250"), ("b", "utf-8")):
        save_image(tmp_path / f"{name}.png")
        (tmp_path / f"{name}.txt").write_bytes("kočka".encode(encoding))
    layout = find_layout("caption_files")
    assert "set encoding=" in next(layout(path=str(tmp_path)).rows()).reason
    rows = layout(path=str(tmp_path), encoding="cp1250").rows()
    assert [row.answers for row in rows] == [("kočka",), ("kočka",)]


@pytest.mark.parametrize("replied_in", ["cp1250", "utf-8"])
def test_score_reads_questions_and_replies_in_the_encoding(cli, tmp_path, replied_in):
    data = table(tmp_path / "q.csv", ["kočka", "pes"], "cp1250")
    (path := tmp_path / "p.csv").write_bytes("id,prediction\n0,kočka\n1,kůň\n".encode(replied_in))
    words = "score", "table", "--data", data, "--predictions", path, "--json"
    assert json.loads(cli(*words, "encoding=cp1250").out)["metrics"]["accuracy"] == 50
